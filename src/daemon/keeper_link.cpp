#include "daemon/keeper_link.hpp"

#include <sys/socket.h>

#include "core/fail.hpp"
#include "os/socket.hpp"
#include "os/wait.hpp"

namespace tensorshm::daemon {
namespace {

bool hears_from(const os::Fd& keeper) {
  return os::await_readable(keeper.get(), os::Deadline(std::chrono::seconds(1)));
}

}  // namespace

KeeperLink::KeeperLink(Events& events, Ledger& ledger, std::string directory, Partner keeper)
    : events_(events), ledger_(ledger), directory_(std::move(directory)) {
  if (keeper.socket) adopt(std::move(keeper));
  take_spares();
  ledger_.set_mirror([this](const auto&... arguments) { mirror(arguments...); });
}

std::optional<pid_t> KeeperLink::pid() const {
  return keeper_.socket ? std::optional(keeper_.pid) : std::nullopt;
}

void KeeperLink::adopt(Partner keeper) {
  keeper_ = std::move(keeper);
  unanswered_ = 0;
  uses_.clear();
  for (const auto& [key, record] : ledger_.records()) {
    for (const SharedFd& fd : record.fds) ++uses_[fd->get()];
  }
  // Answers are read at once, so only a hang-up makes it readable here.
  hang_up_.emplace(events_, keeper_.socket, [this] {
    if (!os::has_hung_up(*keeper_.socket)) return;
    hang_up_.reset();
    keeper_ = {};
  });
}

void KeeperLink::take_spares() {
  for (os::Fd& spare : spares_) spare = os::open_spare();
}

bool KeeperLink::replace() noexcept {
  hang_up_.reset();
  spares_ = {};
  {
    const Partner old = std::exchange(keeper_, {});
    try {
      if (!ledger_.records().empty())
        adopt(start_partner(Duty::keeper, directory_, ledger_.records(), old));
    } catch (const Error&) {
      // Readers are served all the same, and it is tried again.
    }
    old.kill();  // Before its socket closes, or it would start a second server.
  }
  take_spares();
  return keeper_.socket != nullptr;
}

void KeeperLink::require() {
  if (keeper_.socket || replace()) return;
  throw_error(ErrorCode::system,
              "the daemon cannot start its keeper, and so could lose this; the machine is out of "
              "processes or memory");
}

void KeeperLink::upgrade(const os::Fd& program) {
  ledger_.commit();
  require();
  try_out(program, directory_, ledger_.records());
  become(program, directory_, ledger_.records(), keeper_);
}

void KeeperLink::dismiss() {
  ledger_.erase_all();
  ledger_.commit();
  if (!keeper_.socket) return;
  ::shutdown(keeper_.socket->get(), SHUT_WR);
  hears_from(*keeper_.socket);
}

void KeeperLink::mirror(const Ledger::Changes& changes,
                        const std::vector<Ledger::Record>& displaced, Ledger::Wait wait) {
  KeeperUpdate update;
  for (const auto& [key, record] : changes) {
    update.records.push_back(NumberedRecord::of(key, record ? &*record : nullptr));
    for (const int fd : update.records.back().fds) {
      if (uses_[fd]++ == 0) update.fresh_fds.push_back(fd);
    }
  }
  for (const Ledger::Record& record : displaced) {
    for (const SharedFd& fd : record.fds) {
      if (--uses_[fd->get()] == 0) uses_.erase(fd->get());
    }
  }
  try {
    if (keeper_.socket && transmit(update, wait)) return;
  } catch (const Error&) {
    // Too many descriptors are in flight for this user. A new keeper inherits them instead.
  }
  replace();
}

bool KeeperLink::transmit(const KeeperUpdate& update, Ledger::Wait wait) {
  constexpr std::size_t part_bytes = os::max_packet_bytes - 64;
  constexpr int most_unanswered = 8;  // So that the socket never fills.
  const std::string encoded = Encoder::of(update);
  std::string_view bytes = encoded;
  std::span<const int> fds = update.fresh_fds;
  for (bool is_last = false; !is_last;) {
    const std::string_view part = bytes.substr(0, part_bytes);
    const std::span<const int> batch = fds.first(std::min(fds.size(), os::max_packet_fds));
    bytes.remove_prefix(part.size());
    fds = fds.subspan(batch.size());
    is_last = bytes.empty() && fds.empty();
    const bool wants_answer = wait == Ledger::Wait::for_keeper || !batch.empty() ||
                              part.size() > 4096 || ++unanswered_ == most_unanswered;
    const std::string packet = Encoder::of(KeeperPacket{std::string(part), is_last, wants_answer});
    if (!os::send_packet(*keeper_.socket, packet, batch)) return false;
    if (!wants_answer) continue;
    if (!await_answer()) return false;
    unanswered_ = 0;
  }
  return true;
}

bool KeeperLink::await_answer() const {
  return hears_from(*keeper_.socket) &&
         os::receive_packet(*keeper_.socket).status == os::Packet::Status::ok;
}

}  // namespace tensorshm::daemon
