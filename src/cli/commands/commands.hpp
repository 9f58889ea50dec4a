#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "core/fail.hpp"
#include "core/text.hpp"
#include "tensorshm/store.hpp"

// Each command returns the exit status, or throws an Error.

namespace tensorshm::cli {

/// The whole command line. A command reads the fields that it has flags for.
struct Arguments {
  std::string directory;
  bool json = false;
  bool force = false;
  bool detach = false;
  bool keep = false;
  bool evictable = false;
  std::string name;
  std::vector<std::string> names;
  std::optional<std::string> tensor;
  std::string path;
  std::string device;
  std::string size;
  std::string shm_name;
  std::string dtype;
  Dims shape;
  std::string group;
  std::vector<std::string> limits;
  double idle_seconds = 30;
  int handover_fd = -1;
};

int run_load(const Arguments& arguments);
int run_ls(const Arguments& arguments);
int run_info(const Arguments& arguments);
int run_usage(const Arguments& arguments);
int run_make_room(const Arguments& arguments);
int run_show(const Arguments& arguments);
int run_save(const Arguments& arguments);
int run_move(const Arguments& arguments);
int run_rm(const Arguments& arguments);
int run_top(const Arguments& arguments);
int run_metrics(const Arguments& arguments);
int run_doctor(const Arguments& arguments);
int run_serve(const Arguments& arguments);
int run_status(const Arguments& arguments);
int run_restart(const Arguments& arguments);
int run_stop(const Arguments& arguments);

/// For commands that only look at what is there, and so start no daemon.
inline ConnectOptions running_daemon(const Arguments& arguments) {
  return {.directory = arguments.directory, .autostart = false};
}

/// Throws NotFound if there is none.
inline Store connect_to_running(const Arguments& arguments) {
  return Store::connect(running_daemon(arguments));
}

/// The same, with an error that speaks of the entry that the user wants.
inline Store connect_to_find(const Arguments& arguments, std::string_view name) {
  return in_context([&] { return "cannot find " + quote(name); },
                    [&] { return connect_to_running(arguments); });
}

}  // namespace tensorshm::cli
