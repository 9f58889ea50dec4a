#include "group/lockstep.hpp"

#include "backend/signal.hpp"
#include "core/text.hpp"

namespace tensorshm::group {
namespace {

// On a shared GPU each step costs a switch between processes, so slots are large. On the host they
// stay in the processor's cache.
constexpr std::int64_t gpu_slot_bytes = 16 << 20;
constexpr std::int64_t host_slot_bytes = 512 << 10;

RankState* ranks_as_seen_by(Backend& backend, protocol::GroupControl& control) {
  if (!backend.device().is_gpu()) return control.ranks.data();
  return static_cast<RankState*>(backend.flags().on_device(control.ranks.data()));
}

}  // namespace

Lockstep::AttachedControl::AttachedControl(Backend& backend,
                                           std::shared_ptr<os::SharedMemory> memory)
    : backend(backend), memory(std::move(memory)) {
  if (!backend.device().is_gpu()) return;
  backend.flags().attach(this->memory->bytes());
  usage.gpus = {&backend};
}

Lockstep::AttachedControl::~AttachedControl() {
  if (usage.gpus.empty()) return;
  const auto exclusive = lock_out_driver_users();
  backend.flags().detach(memory->bytes());
}

Lockstep::Lockstep(Membership& membership, Backend& backend, const std::atomic<bool>& closing)
    : membership_(membership),
      backend_(backend),
      closing_(closing),
      slot_bytes_(backend.device().is_gpu() ? gpu_slot_bytes : host_slot_bytes),
      control_(released_after_work(
          std::make_unique<AttachedControl>(backend, membership.control_memory()))),
      ranks_on_device_(ranks_as_seen_by(backend, membership.control())),
      stages_(Buffers::make(backend, membership, 2 * slot_bytes_ + sizeof(unsigned long long))) {
  stages_->zero(membership.rank(), 2 * slot_bytes_);
  // A kernel's first launch blocks while any stream waits.
  Transfer nothing{};
  nothing.tensor.word_bytes = 1;
  stage(own_stream(backend), nothing);
  exchange(*stages_, "stage");
  // Streams of one process can share a hardware queue, where one rank's wait would stop the other.
  waits_in_stream_ = backend.flag_waits() != FlagWaits::none && !stages_->has_neighbour();
}

unsigned long long* Lockstep::steps() const {
  return reinterpret_cast<unsigned long long*>(stages_->of(membership_.rank()) + 2 * slot_bytes_);
}

void Lockstep::signal(StreamRef stream, const Call& call) {
  backend_.kernels().signal(
      stream, {ranks_on_device_, steps(), call.pack(), membership_.rank(), membership_.size()});
}

void Lockstep::step(StreamRef stream, const Call& call) {
  if (!waits_in_stream_ || (is_default(stream) && backend_.flag_waits() != FlagWaits::everywhere)) {
    return step_on_host(stream, call);
  }
  signal(stream, call);
  for (int rank = 0; rank < membership_.size(); ++rank) {
    if (rank != membership_.rank())
      backend_.flags().await(stream, &ranks_on_device_[membership_.rank()].inbox[rank]);
  }
}

void Lockstep::step_on_host(StreamRef stream, const Call& call) {
  const bool on_gpu = backend_.device().is_gpu();
  signal(stream, call);
  if (on_gpu) wait_for_stream(backend_.device(), stream);
  protocol::GroupControl& control = membership_.control();
  control.bell.ring();
  const auto look = [&] {
    const bool all_there = ranks_behind(control, membership_.rank(), membership_.size()) == 0;
    // A failure after everybody's arrival is news for the next call.
    if (all_there && load_shared(control.ranks[membership_.rank()].clashed) == 0)
      return os::Progress::done;
    if (closing_) fail<Closed>("group {} was closed during the call", quote(membership_.name()));
    membership_.check();
    return on_gpu ? os::Progress::pending : os::Progress::idle;
  };
  os::wait_at(control.bell, os::Deadline(forever), look, [] {});  // The watchdog has the time-out.
}

void Lockstep::stage(StreamRef stream, Transfer& job) {
  job.action = Transfer::Action::stage;
  unstage(stream, job, membership_.rank(), 1);
}

void Lockstep::unstage(StreamRef stream, Transfer& job, int first, int count) {
  job.steps = steps();
  job.slot_bytes = slot_bytes_;
  job.stage_count = count;
  for (int i = 0; i < count; ++i) job.stages[i] = reinterpret_cast<char*>(stages_->of(first + i));
  backend_.kernels().transfer(stream, job);
}

void Lockstep::exchange(Buffers& buffers, const std::string& description) {
  const Call call{Call::Kind::symmetric};
  buffers.offer(membership_, description);
  step_on_host(own_stream(backend_), call);
  buffers.collect(membership_);
  step_on_host(own_stream(backend_), call);
  membership_.withdraw();
}

}  // namespace tensorshm::group
