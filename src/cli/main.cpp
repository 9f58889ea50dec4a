#include <CLI/CLI.hpp>
#include <cstdio>

#include "cli/commands/commands.hpp"
#include "cli/commands/limit_option.hpp"
#include "cli/terminal/output.hpp"
#include "core/limits.hpp"
#include "os/system_error.hpp"

namespace tensorshm::cli {
namespace {

using Run = int (*)(const Arguments&);

template <auto Parse>
std::string problem_with(const std::string& text) {
  try {
    Parse(text);
    return {};
  } catch (const InvalidArgument& error) {
    return error.what();
  }
}

/// Adds commands to `app`. Parsing then fills `to`, and sets `chosen`.
struct CommandLine {
  void add_directory(CLI::App* owner) {
    owner->add_option("--dir", to.directory,
                      "The store's directory (default: $TENSORSHM_DIR, else /tmp/tensorshm-UID)");
  }
  void add_json(CLI::App* owner) { owner->add_flag("--json", to.json, "Print JSON"); }
  CLI::App* command(const char* name, const char* help, Run run) {
    CLI::App* added = app.add_subcommand(name, help)->callback([this, run] { chosen = run; });
    add_directory(added);
    return added;
  }
  void define_store_commands();
  void define_tier_commands();
  void define_daemon_commands();

  CLI::App& app;
  Arguments to{};
  Run chosen = nullptr;
};

void CommandLine::define_store_commands() {
  CLI::App* load = command("load", "Load a checkpoint into the store", run_load);
  load->add_option("PATH", to.path,
                   "A safetensors, PyTorch or NumPy file, an index, a folder or a hub id")
      ->required();
  load->add_option("--name", to.name, "The entry's name (default: from PATH)");
  load->add_option("--device", to.device, "cpu, cuda:N or hip:N (default: the GPU if there is one)")
      ->check(problem_with<parse_device>);
  load->add_flag("--evictable", to.evictable, "Let it give way when the store needs room");

  CLI::App* ls =
      command("ls", "List entries, channels, groups and caches, and who holds what", run_ls);
  ls->add_option("PREFIX", to.name, "Only names that start with this");
  add_json(ls);

  CLI::App* show = command("show", "Show an entry's tensors, or one tensor's values", run_show);
  CLI::Option* name = show->add_option("NAME", to.name, "The entry");
  show->add_option_function<std::string>(
      "TENSOR", [this](const std::string& key) { to.tensor = key; }, "A key in it");
  CLI::Option* shm =
      show->add_option("--shm", to.shm_name, "Show a named raw handle instead")->excludes(name);
  shm->needs(show->add_option("--dtype", to.dtype, "What is behind it")
                 ->needs(shm)
                 ->check(problem_with<parse_dtype>));
  show->add_option("--shape", to.shape, "Its shape (default: the whole allocation)")
      ->needs(shm)
      ->delimiter(',');
  show->parse_complete_callback([name, shm] {
    if (name->empty() && shm->empty()) throw CLI::RequiredError("NAME or --shm");
  });
  add_json(show);

  CLI::App* save = command("save", "Write an entry as a safetensors file", run_save);
  save->add_option("NAME", to.name, "The entry")->required();
  save->add_option("PATH", to.path, "The file")->required();

  command("rm", "Remove entries, channels, groups and caches", run_rm)
      ->add_option("NAME", to.names, "Their names")
      ->required();

  command("top", "Watch memory, entries, channels and who holds what", run_top);
  command("metrics", "Print the same once, for Prometheus", run_metrics);
}

void CommandLine::define_tier_commands() {
  const auto add_device = [this](CLI::App* owner) {
    owner->add_option("DEVICE", to.device, "cpu, cuda:N or hip:N")
        ->required()
        ->check(problem_with<parse_device>);
  };
  CLI::App* move = command("move", "Move an entry to another device", run_move);
  move->add_option("NAME", to.name, "The entry")->required();
  add_device(move);
  move->add_flag("--keep", to.keep, "Keep the host's copy, so that moving back copies nothing");

  CLI::App* room = command("make-room", "Evict until a device has so much free", run_make_room);
  add_device(room);
  room->add_option("SIZE", to.size, "As in 20GiB")->required()->check(problem_with<parse_size>);

  CLI::App* info = command("info", "Say where an entry is, and who holds it", run_info);
  info->add_option("NAME", to.name, "The entry")->required();
  add_json(info);

  add_json(command("usage", "Say how much memory the store has on each device", run_usage));
}

void CommandLine::define_daemon_commands() {
  CLI::App* serve = command("serve", "Run the daemon in the foreground", run_serve);
  serve->add_option("--group", to.group, "Let this group's members connect too");
  serve
      ->add_option("--limit", to.limits,
                   "The most that it holds on a device, as in cuda:0=40GiB; cuda alone is each GPU")
      ->type_name("DEVICE=SIZE")
      ->check(problem_with<check_limit>);
  // How clients start a daemon, and its processes each other; so left out of the help.
  serve->add_flag("--detach", to.detach)->group("");
  serve->add_option("--idle-seconds", to.idle_seconds)->group("");
  serve->add_option("--inherit", to.handover_fd)->group("");
  serve->add_option("--as", to.name)->group("");  // Only for `ps` to show.

  add_json(command("status", "Say whether the daemon runs, and what it holds", run_status));
  command("doctor", "Try every device and mechanism between two processes", run_doctor);
  command("restart", "Move the daemon to this program, with nothing dropped", run_restart);
  command("stop", "Stop the daemon", run_stop)
      ->add_flag("--force", to.force,
                 "Stop it even if it holds entries, channels or groups, which are then lost");
}

int run(int argc, char** argv) {
  CLI::App app("Shared memory for tensors.", "tensorshm");
  app.set_version_flag("--version", "tensorshm " TENSORSHM_RELEASE);
  app.require_subcommand(0, 1);
  CommandLine line{app};
  line.add_directory(&app);
  line.define_store_commands();
  line.define_tier_commands();
  line.define_daemon_commands();
  constexpr int bad_usage = 2;
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& help) {
    return app.exit(help);
  } catch (const CLI::ParseError& error) {
    if (const auto rest = app.remaining();
        app.get_subcommands().empty() && !rest.empty() && !rest[0].starts_with('-')) {
      print_error(InvalidArgument(fmt::format("there is no command {}", quote(rest[0]))));
      std::fputs(app.help().c_str(), stderr);
      return bad_usage;
    }
    print_error(error);
    std::fputs("Run with --help for the usage.\n", stderr);
    return bad_usage;
  }
  if (line.chosen == nullptr) {
    std::fputs(app.help().c_str(), stderr);
    return bad_usage;
  }
  const int status = line.chosen(line.to);
  if (std::fflush(stdout) != 0) os::throw_errno("write the output");
  return status;
}

}  // namespace
}  // namespace tensorshm::cli

int main(int argc, char** argv) {
  try {
    return tensorshm::cli::run(argc, argv);
  } catch (const std::exception& error) {
    tensorshm::cli::print_error(error);
    return 1;
  }
}
