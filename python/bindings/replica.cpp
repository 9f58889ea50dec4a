// What copies of entries in other stores need beyond the public interface.

#include <fmt/ranges.h>
#include <sys/mman.h>
#include <unistd.h>

#include "backend/devices.hpp"
#include "bindings.hpp"
#include "store/draft.hpp"
#include "store/listing.hpp"

namespace tensorshm::python {
namespace {

using namespace nb::literals;
/// A tensor's device, and the earlier tensor whose memory it shares.
using Place = std::pair<std::string_view, std::optional<std::size_t>>;

Draft create_replica(const Store& store, nb::handle name, const std::vector<SpecFields>& fields,
                     const std::vector<Place>& places, const PutOptions& options) {
  const std::string_view checked = to_name(name);
  const NamedSpecs specs = to_specs(fields);
  const Unlocked unlocked;
  std::vector<Slot> slots;
  for (const auto& [key, spec] : specs) {
    const auto& [device, tied_to] = places.at(slots.size());
    if (tied_to >= slots.size()) throw FormatError("a tensor is tied to a later one");
    slots.push_back({key, spec.dtype, spec.shape, spec.strides,
                     backend_for(parse_device(device)).placement(), tied_to});
  }
  return create_slots(store, checked, slots, options);
}

Draft copy_replica(const Store& store, nb::handle name, const Entry& base,
                   const std::vector<std::string_view>& devices, const PutOptions& options) {
  const std::string_view checked = to_name(name);
  const Unlocked unlocked;
  NamedViews views;
  for (std::size_t i = 0; i < base.size(); ++i)
    views.emplace_back(base.key(i), base.tensor(i).view());
  PutDetails details;
  for (const std::string_view device : devices) details.devices.push_back(parse_device(device));
  return create_copy(store, checked, views, options, details);
}

/// The addresses are those of Delta's arrays, which the caller has made to fit.
void run_delta(std::string_view device, std::uintptr_t stream, Delta::Action action,
               std::pair<std::uintptr_t, long long> tensors, std::pair<long long, long long> tiles,
               std::uint64_t seed, std::uintptr_t sums, std::uintptr_t counts,
               std::uintptr_t starts, std::uintptr_t records) {
  Delta job{action,
            reinterpret_cast<const Delta::Tensor*>(tensors.first),
            tensors.second,
            tiles.first,
            tiles.second,
            reinterpret_cast<Delta::Word*>(sums),
            reinterpret_cast<unsigned*>(counts),
            reinterpret_cast<const long long*>(starts),
            reinterpret_cast<unsigned*>(records)};
  delta::set_seed(job, seed);
  backend_for(parse_device(device)).kernels().delta(to_stream(stream), job);
}

/// The caller knows that the tensor's owner keeps that many bytes mapped.
Tensor bytes_from(const Tensor& tensor, std::int64_t nbytes) {
  return adopt({tensor.data(), {nbytes}, DType::uint8, tensor.device()},
               std::make_shared<Tensor>(tensor), tensor.writable());
}

/// It changes no byte of a shared mapping, so a kernel that refuses does no harm.
void advise(std::uintptr_t address, std::size_t nbytes, int advice) {
  const std::uintptr_t skipped = address % static_cast<std::uintptr_t>(::sysconf(_SC_PAGESIZE));
  ::madvise(reinterpret_cast<void*>(address - skipped), nbytes + skipped, advice);
}

void map_pages(std::uintptr_t address, std::size_t nbytes, bool for_writing) {
  constexpr int populate_read = 22;  // Since Linux 5.14, and so not in every C library.
  constexpr int populate_write = 23;
  advise(address, nbytes, for_writing ? populate_write : populate_read);
}

void unmap_pages(std::uintptr_t address, std::size_t nbytes) {
  advise(address, nbytes, MADV_DONTNEED);
}

}  // namespace

void bind_replica(nb::module_& module) {
  module.def("create_replica", create_replica, "store"_a, "name"_a.none(), "specs"_a, "places"_a,
             "options"_a);
  module.def("copy_replica", copy_replica, "store"_a, "name"_a.none(), "base"_a, "devices"_a,
             "options"_a);
  nb::enum_<Delta::Action>(module, "DeltaAction")
      .value("checksum", Delta::Action::checksum)
      .value("compare", Delta::Action::compare)
      .value("encode", Delta::Action::encode)
      .value("apply", Delta::Action::apply);
  module.attr("DELTA_TILE_BYTES") = Delta::tile_bytes;
  module.attr("DELTA_SUM_SLOTS") = Delta::sum_slots;
  module.def("run_delta", run_delta, "device"_a, "stream"_a, "action"_a, "tensors"_a, "tiles"_a,
             "seed"_a = 0, "sums"_a = 0, "counts"_a = 0, "starts"_a = 0, "records"_a = 0,
             WithoutGil());
  module.def("bytes_from", bytes_from);
  module.def("map_pages", map_pages, WithoutGil());
  module.def("unmap_pages", unmap_pages, WithoutGil());
  module.def(
      "daemon_id",
      [](const Store& store) { return fmt::format("{:02x}", fmt::join(daemon_id(store), "")); },
      WithoutGil());
}

}  // namespace tensorshm::python
