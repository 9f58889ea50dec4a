#include "daemon/failover/standby_link.hpp"

#include <sys/socket.h>

#include "core/fail.hpp"
#include "os/socket.hpp"
#include "os/wait.hpp"

namespace tensorshm::daemon {
namespace {

constexpr std::chrono::milliseconds longest_stall{500};
constexpr std::chrono::seconds longest_silence{1};
/// A new standby must read the whole state first. Each that fails to doubles this for the next.
constexpr std::chrono::seconds time_to_start{5};

}  // namespace

StandbyLink::StandbyLink(os::EventLoop& events, ReplicatedState& state, std::string directory,
                         Partner standby)
    : events_(events),
      state_(state),
      directory_(std::move(directory)),
      timer_(events, [this] { on_timer(); }) {
  if (standby.socket) adopt(std::move(standby));
  take_spares();
  state_.set_mirror([this](const auto&... arguments) { mirror(arguments...); });
}

std::optional<pid_t> StandbyLink::pid() const {
  return standby_.socket ? std::optional(standby_.pid) : std::nullopt;
}

void StandbyLink::adopt(Partner standby) {
  standby_ = std::move(standby);
  unanswered_ = owed_ = 0;
  overdue_.reset();
  uses_.clear();
  for (const auto& [key, record] : state_.records()) {
    for (const os::SharedFd& fd : record.fds) ++uses_[fd->get()];
  }
  watch_.emplace(events_, standby_.socket, [this] {
    if (read_answers(os::Deadline(Seconds::zero())) && !os::has_hung_up(*standby_.socket)) return;
    watch_.reset();
    standby_ = {};
  });
}

void StandbyLink::take_spares() {
  for (os::Fd& spare : spares_) spare = os::open_spare();
}

bool StandbyLink::replace() noexcept {
  if (!has_started_ && overdue_ && overdue_->passed()) slow_starts_ = std::min(slow_starts_ + 1, 5);
  has_started_ = false;
  watch_.reset();
  spares_ = {};
  {
    const Partner old = std::exchange(standby_, {});
    try {
      if (!state_.records().empty())
        adopt(start_partner(Duty::standby, directory_, state_.records(), old));
    } catch (const Error&) {
      // Readers are served all the same, and it is tried again.
    }
    old.kill();  // Before its socket closes, or it would start a second server.
  }
  take_spares();
  return standby_.socket != nullptr;
}

void StandbyLink::require() {
  if (standby_.socket || replace()) return;
  throw_error(ErrorCode::system,
              "the daemon cannot start its keeper, and so could lose this; the machine is out of "
              "processes or memory");
}

void StandbyLink::upgrade(const os::Fd& program, HandoverFormat format,
                          const ReplicatedState::Records& records) {
  require();
  try_out(program, format, directory_, records);
  become(program, format, directory_, records, standby_);
}

void StandbyLink::dismiss() {
  state_.erase_all();
  state_.commit();
  if (!standby_.socket) return;
  ::shutdown(standby_.socket->get(), SHUT_WR);
  read_answers(os::Deadline(longest_silence), -1);  // Until it hangs up.
  standby_.kill();  // If it lags, it still has the directory's lock.
}

void StandbyLink::mirror(const ReplicatedState::Changes& changes,
                         const std::vector<Record>& displaced, ReplicatedState::Wait wait) {
  StandbyUpdate update;
  for (const auto& [key, record] : changes) {
    update.records.push_back(NumberedRecord::of(key, record ? &*record : nullptr));
    for (const int fd : update.records.back().fds) {
      if (uses_[fd]++ == 0) update.fresh_fds.push_back(fd);
    }
  }
  for (const Record& record : displaced) {
    for (const os::SharedFd& fd : record.fds) {
      if (--uses_[fd->get()] == 0) uses_.erase(fd->get());
    }
  }
  try {
    if (standby_.socket && transmit(update, wait)) return;
  } catch (const Error&) {
    // Too many descriptors are in flight for this user. A new standby inherits them instead.
  }
  replace();
}

bool StandbyLink::transmit(const StandbyUpdate& update, ReplicatedState::Wait wait) {
  constexpr std::size_t part_bytes = os::max_packet_bytes - 64;
  constexpr int most_unanswered = 8;  // So that a silent standby is noticed.
  const std::string encoded = Encoder::of(update);
  std::string_view bytes = encoded;
  std::span<const int> fds = update.fresh_fds;
  for (bool is_last = false; !is_last;) {
    const std::string_view part = bytes.substr(0, part_bytes);
    const std::span<const int> batch = fds.first(std::min(fds.size(), os::max_packet_fds));
    bytes.remove_prefix(part.size());
    fds = fds.subspan(batch.size());
    is_last = bytes.empty() && fds.empty();
    const bool wants_answer = wait == ReplicatedState::Wait::for_standby || !batch.empty() ||
                              part.size() > 4096 || ++unanswered_ == most_unanswered;
    const std::string packet = Encoder::of(StandbyPacket{std::string(part), is_last, wants_answer});
    if (!send(packet, batch)) return false;
    if (!wants_answer) continue;
    unanswered_ = 0;
    ++owed_;
    if (overdue_) continue;
    if (!read_answers(os::Deadline(longest_stall))) return false;
    if (owed_ == 0) continue;
    overdue_.emplace(has_started_ ? longest_silence - longest_stall
                                  : time_to_start * (1 << slow_starts_));
    timer_.start(longest_stall);
  }
  return true;
}

bool StandbyLink::send(const std::string& packet, std::span<const int> fds) {
  while (!os::send_packet(*standby_.socket, packet, fds)) {
    // The socket is full, unless the standby has ended. Each answer means that there is room.
    const int owed = owed_;
    if (!overdue_ || !read_answers(os::Deadline(overdue_->left()), owed - 1) || owed_ == owed)
      return false;
  }
  return true;
}

bool StandbyLink::read_answers(const os::Deadline& deadline, int most_owed) {
  while (owed_ > most_owed && os::await_readable(standby_.socket->get(), deadline)) {
    if (os::receive_packet(*standby_.socket).status != os::Packet::Status::ok) return false;
    has_started_ = true;
    slow_starts_ = 0;
    if (--owed_ == 0) overdue_.reset();
    if (overdue_) overdue_.emplace(longest_silence);
  }
  return true;
}

void StandbyLink::on_timer() {
  if (!overdue_ || !standby_.socket) return;
  if (!read_answers(os::Deadline(Seconds::zero())) || (overdue_ && overdue_->passed())) {
    replace();
  } else {
    timer_.start(longest_stall);
  }
}

}  // namespace tensorshm::daemon
