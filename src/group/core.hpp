#pragma once

#include <atomic>
#include <mutex>
#include <optional>
#include <thread>

#include "group/lockstep.hpp"
#include "group/operand.hpp"
#include "memory/release.hpp"

namespace tensorshm::detail {

/// What is behind a Group: it checks calls, keeps them in order, and cuts them into steps.
class GroupCore final : public PeerWaits {
 public:
  GroupCore(const Store& store, std::string_view name, const GroupOptions& options);

  const group::Membership& membership() const { return membership_; }
  Device device() const { return backend_.device(); }
  bool inherited() const { return stamp_.inherited(); }

  std::vector<Tensor> symmetric(const TensorSpec& spec);
  void barrier(StreamRef stream);
  void all_reduce(StreamRef stream, const TensorView& tensor, Reduction op);
  void all_gather(StreamRef stream, const TensorView& tensor, const TensorView& out);
  void broadcast(StreamRef stream, const TensorView& tensor, int root);
  void check();
  void close();
  /// Closes without waiting for the others, who are told if a collective is left unfinished.
  TENSORSHM_API void abandon();
  /// Keeps `owner` until the work queued on `stream` by now is done.
  TENSORSHM_API void keep(StreamRef stream, std::shared_ptr<void> owner);
  bool is_open() const { return !closing_ && !inherited(); }
  bool was_captured() const { return was_captured_; }
  static GroupCore& of(const Group& group) { return *group.core_; }

  bool is_blocked() const override;
  bool has_queued() const override;

 private:
  /// In each step, `from` goes to this rank's stage, and `to` is made from some ranks' stages.
  struct Plan {
    group::Call call;
    std::int64_t bytes = 0;
    Transfer* from = nullptr;
    Transfer* to = nullptr;
    Transfer::Action action = Transfer::Action::gather;
    int first_rank = 0;
    int rank_count = 0;
  };

  /// A thread's sole use of the rank. A signal's handler may run during it, on that same thread.
  class Turn {
   public:
    /// `lock` is the core's, and is held.
    Turn(GroupCore& core, std::unique_lock<std::mutex> lock);
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;
    ~Turn();

   private:
    GroupCore& core_;
    std::unique_lock<std::mutex> lock_;
  };

  Turn take_turn();
  bool has_turn() const { return turn_holder_ == std::this_thread::get_id(); }
  void finish_and_leave();
  void check_open() const;
  StreamFacts check_stream(StreamRef stream) const;
  void run(StreamRef stream, const Plan& plan);
  void take_steps(StreamRef stream, const Plan& plan);
  void finish_all(bool ends_on_closing = true);
  void tell_failure(bool for_new_call);
  template <class Work>
  void or_give_up(const Work& work);
  template <class Work>
  void take_part(const Work& work);

  os::ForkStamp stamp_;
  Backend& backend_;
  Event last_call_;
  Event last_captured_call_;
  group::Membership membership_;
  std::atomic<bool> closing_{false};
  std::mutex turn_;
  std::atomic<std::thread::id> turn_holder_;
  bool is_taking_steps_ = false;
  std::optional<group::Lockstep> lockstep_;
  StreamFacts last_stream_;
  StreamFacts last_captured_stream_;
  std::atomic<bool> was_captured_{false};
  bool has_unchecked_ = false;
  bool failure_was_told_ = false;
};

}  // namespace tensorshm::detail
