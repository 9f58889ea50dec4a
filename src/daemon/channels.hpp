#pragma once

#include <map>
#include <string>

#include "daemon/channel.hpp"
#include "daemon/session.hpp"

namespace tensorshm::daemon {

/// The channels by name. One exists while it has a member or an undelivered message.
class Channels {
 public:
  /// Goes on from what the ledger has.
  Channels(Events& events, Ledger& ledger, Closer& closer, Quota& quota);
  Channels(const Channels&) = delete;
  Channels& operator=(const Channels&) = delete;

  std::size_t size() const { return channels_.size(); }
  bool contains(const std::string& name);

  void join(Session& session, const protocol::Join& request, os::Fd lifeline);
  void add_ring(Session& session, const protocol::AddRing& request, std::vector<os::Fd> fds);
  void next_ring(Session& session, const protocol::NextRing& request);
  protocol::NextChannel::Reply next_channel(const protocol::NextChannel& request);

  /// Its members' calls throw Closed from now on.
  void remove(const std::string& name);

 private:
  struct Ending {
    std::uint64_t senders = 0;
    os::Clock::rep at = 0;
  };

  /// Null if there is none, or nothing is left of it.
  Channel* settle(std::string name);
  std::uint64_t take_ending(const std::string& name);

  Channel::Context context_;
  std::map<std::string, Channel> channels_;
  /// So that a late receiver of senders that had nothing to send does not wait for them for ever.
  std::map<std::string, Ending> unheard_endings_;
};

}  // namespace tensorshm::daemon
