#include "group/core.hpp"

#include "backend/devices.hpp"
#include "core/text.hpp"

namespace tensorshm::detail {

using group::Call;
using group::Operand;

// The others must not wait for the rest of a call that this rank will never make.
template <class Work>
void GroupCore::or_give_up(const Work& work) {
  try {
    work();
  } catch (...) {
    if (!membership_.has_left()) membership_.give_up();
    failure_was_told_ = true;
    throw;
  }
}

// The same for work in which the others count on this rank.
template <class Work>
void GroupCore::take_part(const Work& work) {
  is_taking_steps_ = true;
  or_give_up(work);
  is_taking_steps_ = false;
  if (membership_.has_left()) check_open();
}

GroupCore::Turn::Turn(GroupCore& core, std::unique_lock<std::mutex> lock)
    : core_(core), lock_(std::move(lock)) {
  core_.turn_holder_ = std::this_thread::get_id();
}

// Only now, since a handler that closes the rank returns to a call that still uses the stages.
GroupCore::Turn::~Turn() {
  if (core_.membership_.has_left()) core_.lockstep_.reset();
  core_.is_taking_steps_ = false;
  core_.turn_holder_ = std::thread::id();
}

GroupCore::GroupCore(const Store& store, std::string_view name, const GroupOptions& options)
    : backend_(backend_or_default(options.device)),
      last_call_(backend_),
      last_captured_call_(backend_),
      membership_(store, name, options, device().kind) {
  or_give_up([this] { lockstep_.emplace(membership_, backend_, closing_); });
}

void GroupCore::check_open() const {
  if (inherited()) {
    fail<Closed>("this rank of group {} is the parent process's; a forked child cannot use it",
                 quote(membership_.name()));
  }
  if (closing_) fail<Closed>("group {} is closed", quote(membership_.name()));
}

GroupCore::Turn GroupCore::take_turn() {
  check_open();
  if (has_turn()) {
    fail<Conflict>("a signal has interrupted a call of group {}, so its handler can only close it",
                   quote(membership_.name()));
  }
  std::unique_lock turn(turn_, std::defer_lock);
  os::poll_until(os::Deadline(forever), [&] { return turn.try_lock(); });
  check_open();
  return {*this, std::move(turn)};
}

StreamFacts GroupCore::check_stream(StreamRef stream) const {
  if (!backend_.streams().owns(stream)) {
    fail<InvalidArgument>("the stream is not one of {}, where the group is", to_string(device()));
  }
  const StreamFacts facts = backend_.streams().inspect(stream);
  if (!facts.capturing) return facts;
  if (backend_.flag_waits() != FlagWaits::everywhere) {
    fail<Unsupported>("collectives cannot be captured on {}, whose graphs cannot wait for memory",
                      to_string(device()));
  }
  if (!lockstep_->waits_in_stream()) {
    fail<Unsupported>("collectives cannot be captured while two ranks share a process and a GPU");
  }
  return facts;
}

void GroupCore::run(StreamRef stream, const Plan& plan) {
  const auto turn = take_turn();
  const StreamFacts facts = check_stream(stream);
  tell_failure(true);
  if (!device().is_gpu() && stream != StreamRef{}) wait_for_stream(device(), stream);
  if (membership_.has_left()) check_open();
  if (facts.capturing) was_captured_ = true;
  has_unchecked_ = device().is_gpu();
  // A captured stream can wait only for events of its own capture.
  Event& last = facts.capturing ? last_captured_call_ : last_call_;
  const StreamFacts before =
      std::exchange(facts.capturing ? last_captured_stream_ : last_stream_, facts);
  take_part([&] {
    if (before.id != facts.id && before.capture == facts.capture &&
        before.capturing == facts.capturing)
      last.wait_event(stream);
    take_steps(stream, plan);
    last.record(stream);
  });
}

void GroupCore::take_steps(StreamRef stream, const Plan& plan) {
  const auto cut = [&](Transfer& job, std::int64_t first) -> Transfer& {
    job.first_byte = first;
    job.bytes = std::min(plan.bytes - first, lockstep_->slot_bytes());
    job.action = plan.action;
    return job;
  };
  if (plan.bytes == 0) return lockstep_->step(stream, plan.call);
  for (std::int64_t first = 0; first < plan.bytes; first += lockstep_->slot_bytes()) {
    if (plan.from != nullptr) lockstep_->stage(stream, cut(*plan.from, first));
    lockstep_->step(stream, plan.call);
    if (plan.to == nullptr) continue;
    lockstep_->unstage(stream, cut(*plan.to, first), plan.first_rank, plan.rank_count);
  }
}

void GroupCore::barrier(StreamRef stream) { run(stream, {{Call::Kind::barrier}}); }

void GroupCore::all_reduce(StreamRef stream, const TensorView& tensor, Reduction op) {
  using enum Transfer::Action;
  if (op > Reduction::max) fail<InvalidArgument>("there is no such reduction");
  constexpr std::array ways{std::pair(Call::Kind::sum, sum), std::pair(Call::Kind::min, min),
                            std::pair(Call::Kind::max, max)};
  const auto [kind, action] = ways.at(static_cast<std::size_t>(op));
  Operand both(tensor, device(), Operand::Use::write);
  both.prepare_reduction();
  run(stream, {{kind, both.dtype, both.elements},
               both.nbytes,
               &both.job,
               &both.job,
               action,
               0,
               membership_.size()});
}

void GroupCore::all_gather(StreamRef stream, const TensorView& tensor, const TensorView& out) {
  Operand from(tensor, device(), Operand::Use::read);
  Operand to(out, device(), Operand::Use::write);
  if (to.dtype != from.dtype || to.elements != from.elements * membership_.size()) {
    fail<InvalidArgument>("`out` has {} {}, and the {} ranks have {} {} each", to.elements,
                          to_string(to.dtype), membership_.size(), from.elements,
                          to_string(from.dtype));
  }
  to.prepare_gathering(from.nbytes);
  run(stream, {.call = {Call::Kind::all_gather, from.dtype, from.elements},
               .bytes = from.nbytes,
               .from = &from.job,
               .to = &to.job,
               .rank_count = membership_.size()});
}

void GroupCore::broadcast(StreamRef stream, const TensorView& tensor, int root) {
  if (root < 0 || root >= membership_.size()) {
    fail<InvalidArgument>("the root must be a rank from 0 to {}, not {}", membership_.size() - 1,
                          root);
  }
  const bool is_root = root == membership_.rank();
  Operand one(tensor, device(), is_root ? Operand::Use::read : Operand::Use::write);
  run(stream, {.call = {Call::Kind::broadcast, one.dtype, one.elements, root},
               .bytes = one.nbytes,
               .from = is_root ? &one.job : nullptr,
               .to = is_root ? nullptr : &one.job,
               .first_rank = root,
               .rank_count = 1});
}

std::vector<Tensor> GroupCore::symmetric(const TensorSpec& spec) {
  const std::uint64_t bytes = check_spec(spec);
  const auto turn = take_turn();
  tell_failure(true);
  std::shared_ptr<group::Buffers> buffers;
  take_part([&] {
    finish_all();
    membership_.start_call();
    buffers = group::Buffers::make(backend_, membership_, bytes);
    buffers->zero(membership_.rank());
    lockstep_->exchange(*buffers,
                        fmt::format("{} of {}", format_dims(spec.shape), to_string(spec.dtype)));
  });
  std::vector<Tensor> tensors;
  tensors.reserve(membership_.size());
  for (int rank = 0; rank < membership_.size(); ++rank) {
    tensors.push_back(group::Buffers::tensor(buffers, rank, spec));
  }
  return tensors;
}

void GroupCore::tell_failure(bool for_new_call) {
  const bool before = std::exchange(failure_was_told_, true);
  for_new_call ? membership_.check_complete() : membership_.check();
  failure_was_told_ = before;
}

void GroupCore::finish_all(bool ends_on_closing) {
  os::poll_until(os::Deadline(forever), [&] {
    if (ends_on_closing) check_open();
    return last_call_.reached() && !(was_captured_ && is_blocked());
  });
  if (was_captured_) drain_now(backend_);  // Any stream may have replays.
}

void GroupCore::check() {
  const auto turn = take_turn();
  finish_all();
  tell_failure(false);
  has_unchecked_ = was_captured_;
}

void GroupCore::keep(StreamRef stream, std::shared_ptr<void> owner) {
  if (!device().is_gpu() || backend_.streams().inspect(stream).capturing) return;
  keep_until_done(backend_, stream, std::move(owner));
}

void GroupCore::abandon() {
  if (!is_open()) return;
  try {
    if (is_blocked() || has_queued()) membership_.give_up();
    close();
  } catch (const Error&) {
    membership_.give_up();
  }
}

void GroupCore::close() {
  if (inherited()) return;
  closing_ = true;
  membership_.control().bell.wake_all();
  membership_.end_calls();
  if (has_turn()) return finish_and_leave();
  const Turn turn(*this, std::unique_lock(turn_));
  finish_and_leave();
}

void GroupCore::finish_and_leave() {
  if (membership_.has_left()) return;
  if (is_taking_steps_) {
    membership_.give_up();
    return membership_.leave();
  }
  const bool may_hide_failure = has_unchecked_ && !failure_was_told_;
  try {
    or_give_up([this] { finish_all(false); });
    group::fail_if_stuck(membership_.control(), membership_.rank(), membership_.size());
    if (may_hide_failure) membership_.check();
  } catch (...) {
    membership_.leave();
    throw;
  }
  membership_.leave();
}

bool GroupCore::is_blocked() const {
  return !membership_.control().failure() &&
         group::ranks_behind(membership_.control(), membership_.rank(), membership_.size()) != 0;
}

bool GroupCore::has_queued() const { return !last_call_.reached(); }

}  // namespace tensorshm::detail
