#include "daemon/serve.hpp"

#include <sys/resource.h>
#include <sys/socket.h>

#include <csignal>

#include "daemon/failover/standby_link.hpp"
#include "daemon/foreground.hpp"
#include "daemon/server/endpoint.hpp"
#include "daemon/service.hpp"
#include "os/log.hpp"
#include "os/socket.hpp"

namespace tensorshm::daemon {
namespace {

using std::chrono::milliseconds;

void save_options(const ServeOptions& options, ReplicatedState& state) {
  OptionsRecord saved{options.group};
  if (options.idle_exit) saved.idle_exit_milliseconds = options.idle_exit->count();
  for (const Limit& limit : options.limits)
    saved.limits.push_back(convert<OptionsRecord::Limit>(limit));
  state.put({}, saved,
            options.foreground ? std::vector{options.foreground} : std::vector<os::SharedFd>());
}

ServeOptions restore_options(const std::filesystem::path& directory, const ReplicatedState& state) {
  ServeOptions options{directory};
  state.for_each<OptionsRecord>([&](const auto&, const OptionsRecord& saved, const auto& fds) {
    if (!fds.empty()) options.foreground = fds[0];
    options.group = saved.group;
    for (const auto& limit : saved.limits) options.limits.push_back(convert<Limit>(limit));
    if (saved.idle_exit_milliseconds)
      options.idle_exit = milliseconds(*saved.idle_exit_milliseconds);
  });
  return options;
}

/// The standby inherits all of this.
void prepare_process() {
  std::signal(SIGCHLD, SIG_IGN);  // So that no partner lingers as a zombie.
  for (const int from_the_log : {SIGPIPE, SIGXFSZ}) std::signal(from_the_log, SIG_IGN);
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

class Server {
 public:
  Server(const ServeOptions& options, ReplicatedState& state, Partner standby)
      : idle_exit_(options.idle_exit),
        foreground_(options.foreground),
        state_(state),
        signals_(events_, catch_stop_signals(), [this] { signalled_ = true; }),
        standby_(events_, state, options.directory, std::move(standby)),
        service_(events_, state, standby_, options.limits),
        endpoint_(
            events_, state,
            {options.directory, options.group, !options.limits.empty(), !options.idle_exit},
            [this](os::Fd& socket, const std::optional<Error>& refusal) {
              service_.connections().admit(socket, refusal);
            },
            [this] { return service_.connections().size() != 0; }) {
    if (foreground_) foreground_watch_.emplace(events_, foreground_, [this] { on_foreground(); });
  }

  void run(bool replaces_standby) {
    if (replaces_standby) standby_.replace();
    state_.commit();  // This starts the first standby, or tells it that this server works.
    report(Report::serving);
    os::log([] { return "serving, as release " TENSORSHM_RELEASE; });
    os::Clock::time_point last_used = os::Clock::now();
    milliseconds standby_pause = replacement_delay;
    while (!signalled_ && !service_.stop_requested() &&
           (!endpoint_.is_abandoned() || service_.connections().size() != 0)) {
      const bool was_idle = idle_exit_ && service_.idle();
      std::optional<milliseconds> pause;
      if (was_idle)
        pause = std::chrono::ceil<milliseconds>(last_used + *idle_exit_ - os::Clock::now());
      if (pause && *pause <= milliseconds::zero()) break;
      const bool lacks_standby = !standby_.pid();
      if (lacks_standby) pause = std::min(standby_pause, pause.value_or(standby_pause));

      events_.dispatch(pause);
      state_.commit(ReplicatedState::Wait::no);
      if (!was_idle) last_used = os::Clock::now();
      if (!lacks_standby || standby_.pid()) continue;
      standby_pause = standby_.replace() ? replacement_delay : milliseconds(1000);
    }
    if (service_.stop_requested()) endpoint_.mark_limits(false);
    standby_.dismiss();
    report(endpoint_.is_displaced() ? Report::displaced : Report::stopped);
    os::log([] { return "stopped"; });
  }

 private:
  void report(Report report) const {
    if (foreground_) os::send_packet(*foreground_, std::string(1, static_cast<char>(report)));
  }

  // Its request is left unread, so that the next server sees it too. If it is killed, this goes on.
  void on_foreground() {
    char request = 0;
    signalled_ |= ::recv(foreground_->get(), &request, 1, MSG_PEEK) > 0;
    foreground_watch_.reset();
  }

  std::optional<milliseconds> idle_exit_;
  os::SharedFd foreground_;
  ReplicatedState& state_;
  os::EventLoop events_;
  bool signalled_ = false;
  os::EventLoop::Watch signals_;
  std::optional<os::EventLoop::Watch> foreground_watch_;
  StandbyLink standby_;
  Service service_;
  // Destroyed before the service: when a client sees its connection end, the directory is free.
  Endpoint endpoint_;
};

}  // namespace

void serve(const ServeOptions& options, const std::function<void()>& on_ready) {
  prepare_process();
  ReplicatedState state;
  save_options(options, state);
  Server server(options, state, {});
  on_ready();
  server.run(false);
}

void take_over(const std::filesystem::path& directory, int handover_fd) {
  Inheritance inheritance = inherit(handover_fd);
  if (inheritance.duty == Duty::standby) {
    return stand_by(directory, std::move(inheritance.partner), std::move(inheritance.records));
  }
  if (inheritance.duty == Duty::trial) {
    check_records(inheritance.records);
    os::send_packet(*inheritance.partner.socket, "ok");
    return;
  }
  prepare_process();
  ReplicatedState state(std::move(inheritance.records));
  Server(restore_options(directory, state), state, std::move(inheritance.partner))
      .run(inheritance.duty == Duty::upgraded_server);
}

}  // namespace tensorshm::daemon
