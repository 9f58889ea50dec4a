#pragma once

#include <memory>
#include <vector>

#include "group/membership.hpp"
#include "memory/mapping.hpp"
#include "memory/usage.hpp"

namespace tensorshm::group {

/// A stream on which nothing ever waits for another rank.
StreamRef own_stream(Backend& backend);

/// One buffer of each rank, all mapped for this rank's device. They are unmapped after queued work.
class Buffers {
 public:
  /// Allocates this rank's.
  static std::shared_ptr<Buffers> make(Backend& backend, Membership& membership,
                                       std::uint64_t bytes);

  /// To its end, on own_stream().
  void zero(int rank, std::uint64_t first_byte = 0) const;
  /// Lets the others map it. They must give the same `description`.
  void offer(Membership& membership, const std::string& description);
  /// Maps the others', once all have been offered.
  void collect(Membership& membership);

  std::byte* of(int rank) const { return mappings_[rank]->range().data(); }
  /// Whether another rank is in this process and on this device.
  bool has_neighbour() const { return has_neighbour_; }
  /// A rank's buffer, which keeps them all mapped.
  static Tensor tensor(const std::shared_ptr<Buffers>& all, int rank, const TensorSpec& spec);

  Usage usage;

 private:
  explicit Buffers(Backend& backend) : backend_(backend) {}
  void reserve(Membership& membership, std::vector<Region> regions,
               const std::function<void()>& allocate);
  void check_reach(const Region& region, int rank) const;

  Backend& backend_;
  os::MappedFile reservation_;  // For every buffer that is mapped here.
  protocol::Offered own_;
  std::vector<os::Fd> segments_;
  std::vector<std::shared_ptr<Mapping>> mappings_;
  bool has_neighbour_ = false;
};

}  // namespace tensorshm::group
