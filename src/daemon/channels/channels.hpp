#pragma once

#include "daemon/channels/channel.hpp"
#include "daemon/members/registry.hpp"
#include "os/wait.hpp"

namespace tensorshm::daemon {

/// Answers the requests about channels. One exists while it has a member or an undelivered message.
class Channels final : public Registry<Channel> {
 public:
  explicit Channels(Context& context);

  /// Its members' calls throw Closed from now on.
  void on_removal(const std::string& name) override;

 private:
  struct Ending {
    EndingRecord record;
    bool has_failure = false;
  };

  void join(Call& call, const protocol::Join& request);
  void add_ring(Call& call, const protocol::AddRing& request);
  void next_ring(Call& call, const protocol::NextRing& request);

  void recount();
  void on_end(const std::string& name, const Channel& ending) override;
  Ending take_ending(const std::string& name);

  /// So that a late receiver of senders that had nothing to send does not wait for them for ever.
  std::map<std::string, Ending> unheard_endings_;
  os::Clock::time_point last_recount_;
};

}  // namespace tensorshm::daemon
