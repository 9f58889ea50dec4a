#pragma once

#include <memory>
#include <mutex>
#include <span>

#include "core/layout.hpp"
#include "store/publish.hpp"
#include "store/version.hpp"

namespace tensorshm {

/// What a framework knows of the tensors that it puts. Each list is empty or has one item for each.
struct PutDetails {
  std::vector<std::uintptr_t> storages{};  ///< As group_views() takes them.
  std::vector<Device> devices{};           ///< In the place of PutOptions::device.
  std::string mark{};
};

/// The memory of a version that is not yet published. put, create, load and move each fill one.
class Unpublished {
 public:
  enum class Lifetime : std::uint8_t { one_call, draft };

  /// Checks the name and the options, and reserves and allocates the regions, with undefined
  /// content.
  Unpublished(const Store& store, std::string_view name, Manifest layout, const PutOptions& options,
              Lifetime lifetime = Lifetime::one_call);

  /// Allocates, and copies `tensors` in after the work on `stream`.
  static Unpublished copy_of(const Store& store, StreamRef stream, std::string_view name,
                             const NamedViews& tensors, const PutOptions& options,
                             const PutDetails& details = {},
                             Lifetime lifetime = Lifetime::one_call);

  const std::shared_ptr<MappedVersion>& version() const { return version_; }
  /// The descriptors of each region.
  std::vector<std::span<const os::Fd>> segments() const {
    return {segments_.begin(), segments_.end()};
  }
  /// The sources must have the same layout. With `stream`, a copy within its GPU is only queued.
  void copy_regions(std::span<const std::shared_ptr<Mapping>> sources,
                    std::optional<StreamRef> stream) const;
  void zero() const;
  /// Has this process charged for every page now, also for those that it never writes.
  void allocate_host_pages() const;
  /// See Provenance.
  void set_mark(std::string mark) { mark_ = std::move(mark); }
  void keep_spare() { publisher_.keep_spare(); }

  /// Publishes memory that nobody else has a pointer to, and that no queued work uses.
  std::uint64_t publish_and_unmap(const protocol::Publish& request = {});
  /// Publishes memory that this process goes on holding.
  std::uint64_t publish_and_hold();

 private:
  void allocate();
  Response<protocol::Publish> publish(const protocol::Publish& request);

  Publisher publisher_;
  std::vector<std::vector<os::Fd>> segments_;  // Of each region.
  std::shared_ptr<MappedVersion> version_;
  std::string mark_;
};

/// As Store::put.
TENSORSHM_API std::uint64_t put_with(const Store& store, StreamRef stream, std::string_view name,
                                     const NamedViews& tensors, const PutOptions& options,
                                     const PutDetails& details);

/// As Store::create, with each tensor's device and tie given. The caller is about to write it all,
/// so it takes host pages only as they are touched.
TENSORSHM_API Draft create_slots(const Store& store, std::string_view name,
                                 std::span<const Slot> slots, const PutOptions& options);

/// A draft that starts as a copy of `tensors`, on which no work is queued.
TENSORSHM_API Draft create_copy(const Store& store, std::string_view name,
                                const NamedViews& tensors, const PutOptions& options,
                                const PutDetails& details);

class detail::DraftState {
 public:
  /// It zeroes the memory, unless that `is_filled`.
  static Draft make_draft(Unpublished unpublished, bool is_filled = false);
  explicit DraftState(Unpublished unpublished) : unpublished_(std::move(unpublished)) {}

  /// With no stream, waits for the whole device.
  std::uint64_t commit(std::optional<StreamRef> stream);

 private:
  std::mutex mutex_;
  std::optional<Unpublished> unpublished_;
  bool published_ = false;
};

}  // namespace tensorshm
