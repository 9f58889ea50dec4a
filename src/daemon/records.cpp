#include "daemon/records.hpp"

#include "core/text.hpp"
#include "daemon/caches/records.hpp"
#include "daemon/channels/records.hpp"
#include "daemon/entries/records.hpp"
#include "daemon/groups/records.hpp"
#include "daemon/server/endpoint.hpp"
#include "daemon/server/reservations.hpp"

namespace tensorshm::daemon {
namespace {

using AllRecords = decltype(std::tuple_cat(
    std::tuple<OptionsRecord, StartRecord, EndpointRecord, ReservationRecord>(), EntryRecords(),
    ChannelRecords(), GroupRecords(), CacheRecords()));

template <class T>
HandoverFormat check_as(const Record& record) {
  const auto value = decode_record<T>(record);
  const bool is_added = requires { T::is_added; } || !encode_additions(value).empty();
  return is_added ? HandoverFormat::any_records : HandoverFormat::first_records;
}

struct RecordKind {
  std::string_view prefix;
  HandoverFormat (*check)(const Record&);
};

template <class... T>
std::vector<RecordKind> kinds_of(const std::tuple<T...>& /*records*/) {
  return {{T::prefix, check_as<T>}...};
}

HandoverFormat check_record(const std::string& key, const Record& record) {
  static const std::vector<RecordKind> kinds = kinds_of(AllRecords());
  for (const RecordKind& kind : kinds) {
    if (key.starts_with(kind.prefix)) return kind.check(record);
  }
  fail<FormatError>("it is of an unknown kind");
}

}  // namespace

HandoverFormat check_records(const ReplicatedState::Records& records) {
  HandoverFormat format = HandoverFormat::first_records;
  for (const auto& [key, record] : records) {
    try {
      format = std::max(format, check_record(key, record));
    } catch (const FormatError& error) {
      fail<Unsupported>("release {} cannot read the daemon's record {}: {}", TENSORSHM_RELEASE,
                        quote(key), error.what());
    }
  }
  return format;
}

}  // namespace tensorshm::daemon
