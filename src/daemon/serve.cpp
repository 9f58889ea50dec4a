#include "daemon/serve.hpp"

#include <sys/resource.h>
#include <sys/socket.h>

#include <csignal>

#include "daemon/endpoint.hpp"
#include "daemon/foreground.hpp"
#include "daemon/keeper_link.hpp"
#include "daemon/service.hpp"
#include "os/log.hpp"
#include "os/socket.hpp"

namespace tensorshm::daemon {
namespace {

using std::chrono::milliseconds;

const std::string options_key = "options";

struct KeptOptions {
  std::optional<gid_t> group;
  std::optional<std::int64_t> idle_exit_milliseconds{};
  std::vector<Limit> limits{};
  static auto fields(auto& self) {
    return std::tie(self.group, self.idle_exit_milliseconds, self.limits);
  }
};

void raise_descriptor_limit() {
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = limit.rlim_max;
  ::setrlimit(RLIMIT_NOFILE, &limit);
}

class Server {
 public:
  Server(const ServeOptions& options, Ledger& ledger, Partner keeper)
      : idle_exit_(options.idle_exit),
        foreground_(options.foreground),
        ledger_(ledger),
        signals_(events_, catch_stop_signals(), [this] { signalled_ = true; }),
        keeper_(events_, ledger, options.directory, std::move(keeper)),
        service_(events_, ledger, keeper_, options.limits),
        endpoint_(events_, ledger, options.directory, options.group,
                  [this](os::Fd& socket, const std::optional<Error>& refusal) {
                    service_.admit(socket, refusal);
                  }) {
    if (foreground_) foreground_watch_.emplace(events_, foreground_, [this] { on_foreground(); });
  }

  void run(bool replaces_keeper) {
    if (replaces_keeper) keeper_.replace();
    ledger_.commit();  // This starts the first keeper, or tells it that this server works.
    report(Report::serving);
    os::log([] { return "serving, as release " TENSORSHM_RELEASE; });
    os::Clock::time_point last_used = os::Clock::now();
    milliseconds keeper_pause = replacement_delay;
    while (!signalled_ && !service_.stop_requested() &&
           (!endpoint_.orphaned() || service_.has_clients())) {
      const bool was_idle = idle_exit_ && service_.idle();
      std::optional<milliseconds> pause;
      if (was_idle)
        pause = std::chrono::ceil<milliseconds>(last_used + *idle_exit_ - os::Clock::now());
      if (pause && *pause <= milliseconds::zero()) break;
      const bool lacks_keeper = !keeper_.pid();
      if (lacks_keeper) pause = std::min(keeper_pause, pause.value_or(keeper_pause));

      events_.dispatch(pause);
      ledger_.commit(Ledger::Wait::no);
      if (!was_idle) last_used = os::Clock::now();
      if (!lacks_keeper || keeper_.pid()) continue;
      keeper_pause = keeper_.replace() ? replacement_delay : milliseconds(1000);
    }
    keeper_.dismiss();
    report(Report::stopped);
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
  SharedFd foreground_;
  Ledger& ledger_;
  Events events_;
  bool signalled_ = false;
  Events::Watch signals_;
  std::optional<Events::Watch> foreground_watch_;
  KeeperLink keeper_;
  Service service_;
  // Destroyed before the service: when a client sees its connection end, the directory is free.
  Endpoint endpoint_;
};

}  // namespace

void serve(const ServeOptions& options, const std::function<void()>& on_ready) {
  raise_descriptor_limit();
  std::signal(SIGCHLD, SIG_IGN);  // So that no partner lingers as a zombie. They inherit both.
  Ledger ledger;
  KeptOptions kept{.group = options.group, .limits = options.limits};
  if (options.idle_exit) kept.idle_exit_milliseconds = options.idle_exit->count();
  ledger.put(options_key, kept,
             options.foreground ? std::vector{options.foreground} : std::vector<SharedFd>());
  Server server(options, ledger, {});
  on_ready();
  server.run(false);
}

void take_over(const std::filesystem::path& directory, int handover_fd) {
  Inheritance inheritance = inherit(handover_fd);
  if (inheritance.duty == Duty::keeper) {
    return keep(directory, std::move(inheritance.partner), std::move(inheritance.records));
  }
  if (inheritance.duty == Duty::trial) {
    os::send_packet(*inheritance.partner.socket, "ok");
    return;
  }
  Ledger ledger(std::move(inheritance.records));
  ServeOptions options{directory};
  ledger.for_each<KeptOptions>(options_key,
                               [&](const auto&, const KeptOptions& kept, const auto& fds) {
                                 if (!fds.empty()) options.foreground = fds[0];
                                 options.group = kept.group;
                                 options.limits = kept.limits;
                                 if (kept.idle_exit_milliseconds)
                                   options.idle_exit = milliseconds(*kept.idle_exit_milliseconds);
                               });
  Server(options, ledger, std::move(inheritance.partner))
      .run(inheritance.duty == Duty::upgraded_server);
}

}  // namespace tensorshm::daemon
