#include "group/lockstep.hpp"

#include "backend/signal.hpp"
#include "core/text.hpp"

namespace tensorshm::group {
namespace {

// On a shared GPU each step costs a switch between processes, so slots are large. On the host they
// stay in the processor's cache.
constexpr std::int64_t gpu_slot_bytes = 16 << 20;
constexpr std::int64_t host_slot_bytes = 512 << 10;

}  // namespace

Lockstep::AttachedBoard::AttachedBoard(Backend& backend, std::shared_ptr<os::SharedMemory> memory)
    : backend(backend), memory(std::move(memory)) {
  backend.attach_flags(this->memory->bytes());
  if (backend.device().is_gpu()) usage.gpus = {&backend};
}

Lockstep::AttachedBoard::~AttachedBoard() {
  if (usage.gpus.empty()) return;
  const auto exclusive = hold_up_driver_users();
  backend.detach_flags(memory->bytes());
}

Lockstep::Lockstep(Seat& seat, Backend& backend, const std::atomic<bool>& closing)
    : seat_(seat),
      backend_(backend),
      closing_(closing),
      slot_bytes_(backend.device().is_gpu() ? gpu_slot_bytes : host_slot_bytes),
      board_(released_after_work(std::make_unique<AttachedBoard>(backend, seat.board_memory()))),
      posts_on_device_(static_cast<Post*>(backend.flags_on_device(seat.board().posts.data()))),
      stages_(Buffers::make(backend, seat, 2 * slot_bytes_ + sizeof(unsigned long long))) {
  stages_->zero(seat.rank(), 2 * slot_bytes_);
  // A kernel's first launch blocks while any stream waits.
  Transfer nothing{};
  nothing.tensor.word_bytes = 1;
  stage(own_stream(backend), nothing);
  exchange(*stages_, "stage");
  // Streams of one process can share a hardware queue, where one rank's wait would stop the other.
  waits_in_stream_ = backend.flag_waits() != FlagWaits::none && !stages_->has_neighbour();
}

unsigned long long* Lockstep::steps() const {
  return reinterpret_cast<unsigned long long*>(stages_->of(seat_.rank()) + 2 * slot_bytes_);
}

void Lockstep::signal(StreamRef stream, const Call& call) {
  backend_.signal(stream, {posts_on_device_, steps(), call.pack(), seat_.rank(), seat_.size()});
}

void Lockstep::step(StreamRef stream, const Call& call) {
  if (!waits_in_stream_ || (is_default(stream) && backend_.flag_waits() != FlagWaits::everywhere)) {
    return step_on_host(stream, call);
  }
  signal(stream, call);
  for (int rank = 0; rank < seat_.size(); ++rank) {
    if (rank != seat_.rank())
      backend_.await_flag(stream, &posts_on_device_[seat_.rank()].inbox[rank]);
  }
}

void Lockstep::step_on_host(StreamRef stream, const Call& call) {
  const bool on_gpu = backend_.device().is_gpu();
  signal(stream, call);
  if (on_gpu) wait_for_stream(backend_.device(), stream);
  protocol::Board& board = seat_.board();
  board.bell.ring();
  const auto look = [&] {
    const bool all_there = ranks_behind(board, seat_.rank(), seat_.size()) == 0;
    // A failure after everybody's arrival is news for the next call.
    if (all_there && load_shared(board.posts[seat_.rank()].clashed) == 0) return os::Progress::done;
    seat_.check();
    if (closing_) fail<Closed>("group {} was closed during the call", quote(seat_.name()));
    return on_gpu ? os::Progress::pending : os::Progress::idle;
  };
  os::wait_at(board.bell, os::Deadline(forever), look, [] {});  // The watchdog has the time-out.
}

void Lockstep::stage(StreamRef stream, Transfer& job) {
  job.action = Transfer::Action::stage;
  unstage(stream, job, seat_.rank(), 1);
}

void Lockstep::unstage(StreamRef stream, Transfer& job, int first, int count) {
  job.steps = steps();
  job.slot_bytes = slot_bytes_;
  job.stage_count = count;
  for (int i = 0; i < count; ++i) job.stages[i] = reinterpret_cast<char*>(stages_->of(first + i));
  backend_.transfer(stream, job);
}

void Lockstep::exchange(Buffers& buffers, const std::string& description) {
  const Call call{Call::Kind::symmetric};
  buffers.offer(seat_, description);
  step_on_host(own_stream(backend_), call);
  buffers.collect(seat_);
  step_on_host(own_stream(backend_), call);
  seat_.withdraw();
}

}  // namespace tensorshm::group
