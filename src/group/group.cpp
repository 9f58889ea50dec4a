// The public handle, and closing at exit.

#include <cstdlib>

#include "group/core.hpp"

namespace tensorshm {
namespace {

struct OpenGroups {
  std::mutex mutex;
  std::vector<std::weak_ptr<detail::GroupCore>> groups;
};

void close_without_throwing(detail::GroupCore& core) noexcept {
  try {
    core.close();
  } catch (const std::exception&) {
    // The other ranks have been told.
  }
}

void close_open_groups() {
  OpenGroups& open = os::process_wide<OpenGroups>();
  const std::lock_guard lock(open.mutex);
  for (const auto& weak : open.groups) {
    if (const auto core = weak.lock()) close_without_throwing(*core);
  }
}

void close_at_exit(const std::shared_ptr<detail::GroupCore>& core) {
  // Handlers run last to first, and this one must come before the driver's.
  static std::array<std::atomic<bool>, 2> registered{};
  if (!registered[core->device().is_gpu() ? 1 : 0].exchange(true)) std::atexit(close_open_groups);
  OpenGroups& open = os::process_wide<OpenGroups>();
  const std::lock_guard lock(open.mutex);
  std::erase_if(open.groups, [](const auto& weak) { return weak.expired(); });
  open.groups.push_back(core);
}

}  // namespace

Group::Group(const Store& store, std::string_view name, const GroupOptions& options) {
  // A forked child lacks the watchdog's thread and the board, and leaves it all alone.
  const std::shared_ptr<detail::GroupCore> core(new detail::GroupCore(store, name, options),
                                                [](detail::GroupCore* last) {
                                                  if (!last->inherited()) delete last;
                                                });
  // The releasing thread may hold the core for a moment, but only handles keep it open.
  core_ = {core.get(), [kept = core](detail::GroupCore* /*same*/) mutable {
             close_without_throwing(*std::exchange(kept, nullptr));
           }};
  if (core->device().is_gpu()) defer_drains_to(core);
  close_at_exit(core);
}

std::vector<Tensor> Group::symmetric(const TensorSpec& spec) const {
  return core_->symmetric(spec);
}

void Group::barrier(StreamRef stream) const { core_->barrier(stream); }

void Group::all_reduce(StreamRef stream, const TensorView& tensor, Reduction op) const {
  core_->all_reduce(stream, tensor, op);
}

void Group::all_gather(StreamRef stream, const TensorView& tensor, const TensorView& out) const {
  core_->all_gather(stream, tensor, out);
}

void Group::broadcast(StreamRef stream, const TensorView& tensor, int root) const {
  core_->broadcast(stream, tensor, root);
}

void Group::check() const { core_->check(); }

void Group::close() const { core_->close(); }

const std::string& Group::name() const noexcept { return core_->seat().name(); }

int Group::rank() const noexcept { return core_->seat().rank(); }

int Group::size() const noexcept { return core_->seat().size(); }

Device Group::device() const noexcept { return core_->device(); }

}  // namespace tensorshm
