#include "store/follower.hpp"

#include <mutex>

#include "backend/devices.hpp"
#include "client/account.hpp"
#include "core/limits.hpp"
#include "core/text.hpp"
#include "store/compatibility.hpp"
#include "store/draft.hpp"
#include "store/entry.hpp"
#include "store/reference.hpp"
#include "store/weak_list.hpp"
#include "tiers/wake.hpp"

namespace tensorshm {
namespace detail {

/// A version that is in a follower's addresses, or is about to be.
struct Followed {
  Followed(Fetched version, const Manifest& manifest)
      : fetched(std::move(version)), segments(fetched.segments(manifest.summary)) {}

  Fetched fetched;  // An imported GPU segment cannot be mapped again without its descriptor.
  std::vector<std::span<const os::Fd>> segments;
  std::optional<os::MappedFile> lease_for_children{};
};

/// The next version, while the follower writes it.
struct Edit {
  struct Source {
    std::shared_ptr<Followed> version;
    std::vector<std::shared_ptr<Mapping>> mappings;
  };

  std::string name;
  Source source;  // A queued copy may still read it.
  Unpublished memory;
};

/// What a follower's tensors keep alive.
struct Windows {
  std::shared_ptr<Followed> version;  // Null while it sleeps. It outlives the mappings.
  std::optional<Edit> edit;           // Mapped in the version's place.
  std::vector<std::shared_ptr<Mapping>> mappings;
  Usage usage;
};

}  // namespace detail

namespace {

Manifest followable_manifest(const Fetched& fetched) {
  Manifest manifest = fetched.manifest();
  if (!manifest.summary.has_own_memory()) {
    fail<Unsupported>(
        "version {} was published with copy=False, and so lies wherever its owner had it; let it "
        "be copied, or use get()",
        fetched.version());
  }
  if (std::ranges::any_of(manifest.summary.regions, &Region::has_token)) {
    fail<Unsupported>(
        "its GPU cannot export virtual memory, so versions cannot take turns at fixed addresses; "
        "use get(), or send_weights");
  }
  return manifest;
}

/// The daemon keeps an old version for its holders, and frees it a moment after the last has gone.
void wait_if_old(const detail::Origin& origin) {
  constexpr std::chrono::seconds patience{1};
  try {
    const auto client = origin.open_client();
    if (client->call(protocol::Stat{origin.name}, {}, patience).body.id != origin.current.id)
      wait_for_freeing(*client, patience);
  } catch (const Error&) {
    // The daemon has gone, and its descriptors with it, or will free them when it goes on.
  }
}

}  // namespace

class detail::FollowerState final : public StreamUser, public Contents {
 public:
  static std::shared_ptr<FollowerState> open(const Store& store, std::string_view name,
                                             const FollowOptions& options) {
    Fetched first = fetch_in_place(*Client::of(store), name, options.timeout);
    return in_context([&] { return "cannot follow " + quote(name); },
                      [&] {
                        auto state = std::make_shared<FollowerState>(
                            released_after_work(std::make_unique<Windows>()), store, name,
                            followable_manifest(first));
                        if (options.copy_on_write) state->access_ = Access::copy_on_write;
                        state->replace(std::move(first), state->table_);
                        os::process_wide<WeakList<FollowerState>>().add(state);
                        return state;
                      });
  }

  FollowerState(const std::shared_ptr<Windows>& windows, const Store& store, std::string_view name,
                Manifest table)
      : StreamUser({windows, &windows->usage}),
        windows_(*windows),
        store_(store),
        origin_{Client::of(store), std::string(name), {}},
        table_(std::move(table)) {
    for (const Region& region : table_.summary.regions) {
      Backend& backend = backend_for(region);
      windows_.mappings.push_back(Mapping::reserve(backend, region));
      if (windows_.mappings.back()->has_gpu_memory()) windows_.usage.gpus.push_back(&backend);
    }
  }

  bool writable() const noexcept override { return false; }
  const Manifest& manifest() const noexcept override { return table_; }
  const Metadata& metadata() const noexcept override { return metadata_; }
  Location locate(std::uint32_t region) override {
    const Mapping& mapping = *windows_.mappings[region];
    return {this, mapping.range().data(), mapping.backend().device(), mapping.present()};
  }

  bool refresh(Seconds timeout) {
    const auto [origin, awake] = snapshot();
    lock_for_change().unlock();
    std::optional<Fetched> next = fetch_next(origin, awake, timeout);
    if (!next) return false;
    return in_context([&] { return "cannot refresh " + quote(origin.name); },
                      [&] {
                        const Manifest table = followable_manifest(*next);
                        check_fit(next->current(), table);
                        const auto lock = lock_for_change();
                        // Another thread may have mapped this one, or a later one, meanwhile.
                        if (origin_.name != origin.name ||
                            (windows_.version && origin_.current.id != origin.current.id))
                          return false;
                        // If this is the old version's last holder, closing it frees its memory,
                        // which takes long.
                        if (auto old = replace(std::move(*next), table))
                          release_after_work({}, {}, std::move(old));
                        return true;
                      });
  }

  void switch_to(std::string_view name, Seconds timeout) {
    lock_for_change().unlock();
    const os::EndWaitsIf condition(waits_ended_, "the follower was closed during the call");
    Fetched next = fetch_in_place(*snapshot().first.open_client(), name, timeout);
    const auto lock = lock_for_change();
    in_context([&] { return "cannot switch to " + quote(name); },
               [&] { adopt(name, std::move(next)); });
  }

  void edit(std::string_view name, const EditOptions& options) {
    const auto lock = lock_for_change();
    in_context([&] { return "cannot edit " + quote(origin_.name); },
               [&] { begin_edit(name, options); });
  }

  void commit(const Metadata& metadata) {
    check_own_process();
    const std::lock_guard lock(mutex_);
    if (!windows_.edit) fail<Closed>("the follower of {} is not being edited", quote(name()));
    try {
      drain();
      check_metadata(metadata);
      Edit& edit = *windows_.edit;
      edit.memory.version()->manifest.summary.metadata = metadata;
      edit.memory.publish_and_hold();  // Its lease keeps the version in place until it is fetched.
      adopt(edit.name, fetch_existing(*origin_.open_client(), edit.name, forever));
      windows_.edit.reset();
    } catch (...) {
      abandon_edit();
      throw;
    }
  }

  void discard() {
    check_own_process();
    const std::lock_guard lock(mutex_);
    if (!windows_.edit) return;
    drain();
    put_back();
    windows_.edit.reset();
  }

  void sleep() {
    std::unique_lock lock = lock_for_change();
    if (!windows_.version) return;
    drain();
    for (const auto& mapping : windows_.mappings) mapping->vacate();
    windows_.version.reset();
    const Origin origin = origin_;
    lock.unlock();
    wait_if_old(origin);
  }

  void end_waits() { waits_ended_ = true; }
  static FollowerState& of(const Follower& follower) { return follower.state(); }

  /// The version that was mapped last, and whether it still is.
  std::pair<Origin, bool> snapshot() const {
    const auto lock = lock_unless_inherited();
    return {origin_, windows_.version != nullptr};
  }
  Metadata copy_metadata() const {
    const auto lock = lock_unless_inherited();
    return metadata_;
  }
  const std::string& name() const { return origin_.name; }

  std::optional<Reference> reference_to(std::span<const std::byte> bytes) const {
    Reference found;
    if (!found.locate(windows_.mappings, bytes)) return std::nullopt;
    const auto lock = lock_unless_inherited();
    if (windows_.edit) return std::nullopt;
    found.directory = origin_.client->directory();
    found.name = origin_.name;
    found.id = origin_.current.id;
    return found;
  }

 private:
  std::unique_lock<std::mutex> lock_unless_inherited() const {
    return windows_.usage.stamp.inherited() ? std::unique_lock<std::mutex>()
                                            : std::unique_lock(mutex_);
  }

  void check_own_process() const {
    if (!windows_.usage.stamp.inherited()) return;
    fail<Closed>("this follower of {} is the parent process's; make another in the forked child",
                 quote(name()));
  }

  std::unique_lock<std::mutex> lock_for_change() const {
    check_own_process();
    std::unique_lock lock(mutex_);
    if (windows_.edit) fail<Conflict>("the follower of {} is being edited", quote(name()));
    return lock;
  }

  /// The version that was mapped last, without what this process has written to its own pages.
  Edit::Source map_for_copying() const {
    Edit::Source source{windows_.version, {}};
    std::vector<Region> regions = table_.summary.regions;
    if (!source.version) {
      Fetched fetched = fetch_existing(*origin_.open_client(), origin_.name, forever);
      const Manifest table = followable_manifest(fetched);
      if (fetched.version() != origin_.current.version ||
          table.summary.regions.size() != regions.size())
        fail<Conflict>("the version that it mapped last has been replaced, or gathered by move");
      regions = table.summary.regions;
      source.version = std::make_shared<Followed>(std::move(fetched), table);
    }
    for (std::size_t i = 0; i < regions.size(); ++i) {
      source.mappings.push_back(Mapping::reserve(backend_for(regions[i]), regions[i]));
      source.mappings.back()->fill(source.version->segments[i], Access::read);
    }
    return source;
  }

  void begin_edit(std::string_view name, const EditOptions& options) {
    Edit edit{std::string(name), options.copy ? map_for_copying() : Edit::Source{},
              Unpublished(store_, name, table_, {.evictable = options.evictable},
                          Unpublished::Lifetime::draft)};
    edit.memory.allocate_host_pages();
    drain();
    const Edit& begun = windows_.edit.emplace(std::move(edit));
    try {
      map(begun.memory.segments(), Access::write);
      if (!options.copy) begun.memory.zero();
      begun.memory.copy_regions(begun.source.mappings, options.stream);
    } catch (const Error&) {
      abandon_edit();
      throw;
    }
  }

  void abandon_edit() {
    put_back();
    // After a failure, the copy may still be queued.
    release_after_work(windows_.usage.gpus, {},
                       std::make_shared<Edit>(*std::exchange(windows_.edit, std::nullopt)));
  }

  void adopt(std::string_view name, Fetched next) {
    const Manifest table = followable_manifest(next);
    check_fit(next.current(), table);
    replace(std::move(next), table);
    origin_.name = name;
  }

  std::optional<Fetched> fetch_next(const Origin& origin, bool awake, Seconds timeout) const {
    const os::EndWaitsIf condition(waits_ended_, "the follower was closed during the call");
    const std::shared_ptr<Client> client = origin.open_client();
    if (!awake) return fetch_in_place(*client, origin.name, timeout);
    const os::Deadline deadline(timeout);
    std::optional<Fetched> next = fetch_other(*client, origin.name, origin.current.id, timeout);
    return next ? put_in_place(*client, origin.name, std::move(*next), deadline) : std::nullopt;
  }

  void check_fit(const protocol::Current& next, const Manifest& table) const {
    const std::string difference = first_difference(table_, table);
    if (difference.empty()) return;
    const auto device_of = [](const Manifest& it) { return it.summary.regions.at(0).device_uuid; };
    const char* remedy = "publish the same specs, or follow it anew";
    if (next.moves != 0 && table_.summary.regions.size() > 1) {
      remedy = "move has gathered it from several devices, so publish it anew";
    } else if (next.moves != 0 && table_.size() != 0 && device_of(table) != device_of(table_)) {
      remedy = "move it back first";
    }
    fail<Conflict>("in version {}, {}; {}", next.version, difference, remedy);
  }

  void drain() const {
    for (Backend* gpu : windows_.usage.gpus) drain_now(*gpu);
    for (Backend* gpu : windows_.usage.gpus) drain_peers_now(*gpu);
  }

  void map(const std::vector<std::span<const os::Fd>>& segments, Access access) const {
    for (std::size_t i = 0; i < segments.size(); ++i)
      windows_.mappings[i]->fill(segments[i], access);
  }

  /// Gives the version that was mapped, if any.
  std::shared_ptr<Followed> replace(Fetched fetched, const Manifest& table) {
    auto next = std::make_shared<Followed>(std::move(fetched), table);
    if (std::ranges::any_of(windows_.mappings, &Mapping::has_host_memory)) {
      next->lease_for_children.emplace(next->fetched.lease());
    }
    if (windows_.version) drain();
    try {
      map(next->segments, access_);
    } catch (const Error&) {
      put_back();
      throw;
    }
    origin_.current = next->fetched.current();
    metadata_ = table.summary.metadata;
    return std::exchange(windows_.version, std::move(next));
  }

  void put_back() {
    std::shared_ptr<Followed> old = std::move(windows_.version);
    try {
      if (old) map(old->segments, access_);
      windows_.version = std::move(old);
    } catch (const Error&) {
      // Then it sleeps.
    }
    if (windows_.version) return;
    for (const auto& mapping : windows_.mappings) mapping->vacate();
  }

  Windows& windows_;
  Access access_ = Access::read;
  std::atomic<bool> waits_ended_{false};
  mutable std::mutex mutex_;
  Store store_;
  Origin origin_;
  const Manifest table_;  // The first version's, since tensors point into it.
  Metadata metadata_;
};

std::optional<Reference> find_in_followers(std::span<const std::byte> bytes) {
  for (const auto& follower : os::process_wide<WeakList<detail::FollowerState>>().alive()) {
    if (auto found = follower->reference_to(bytes)) return found;
  }
  return std::nullopt;
}

void end_waits(const Follower& follower) { detail::FollowerState::of(follower).end_waits(); }

Follower::Follower(const Store& store, std::string_view name, const FollowOptions& options)
    : TensorMap(detail::FollowerState::open(store, name, options)) {}

detail::FollowerState& Follower::state() const noexcept {
  return static_cast<detail::FollowerState&>(contents());
}

bool Follower::refresh(Seconds timeout) const { return state().refresh(timeout); }

void Follower::switch_to(std::string_view name, Seconds timeout) const {
  state().switch_to(name, timeout);
}

void Follower::edit(std::string_view name, const EditOptions& options) const {
  state().edit(name, options);
}

void Follower::commit(const Metadata& metadata) const { state().commit(metadata); }

void Follower::discard() const { state().discard(); }

void Follower::sleep() const { state().sleep(); }

bool Follower::asleep() const { return !state().snapshot().second; }

const std::string& Follower::name() const noexcept { return state().name(); }

std::uint64_t Follower::version() const { return state().snapshot().first.current.version; }

Metadata Follower::metadata() const { return state().copy_metadata(); }

bool Follower::stale() const { return state().snapshot().first.is_stale(); }

}  // namespace tensorshm
