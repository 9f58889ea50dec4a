#pragma once

#include <memory>
#include <string>

#include "client/fetched.hpp"
#include "client/provenance.hpp"
#include "store/version.hpp"
#include "tensorshm/store.hpp"

namespace tensorshm {

Entry open_entry(Fetched fetched, const std::shared_ptr<detail::Client>& client,
                 std::string_view name, Access access);

/// For reading, with no wait. An evicted entry stays on the host.
Entry open_where_it_is(const Store& store, std::string_view name);

/// As Store::get with no wait.
TENSORSHM_API std::pair<Entry, Provenance> get_with_provenance(const Store& store,
                                                               std::string_view name,
                                                               Access access);

/// Where an Entry or a Follower came from.
struct detail::Origin {
  std::shared_ptr<Client> client;
  std::string name;
  protocol::Current current;

  /// The store's client, or another if that has been closed.
  std::shared_ptr<Client> open_client() const;
  bool is_stale() const;

  static const Origin& of(const Entry& entry) { return *entry.origin_; }
  static Contents& contents_of(const Entry& entry) { return entry.contents(); }
  static Entry make_entry(std::shared_ptr<Hold> hold, Origin origin) {
    return {std::move(hold), std::make_shared<Origin>(std::move(origin))};
  }
};

}  // namespace tensorshm
