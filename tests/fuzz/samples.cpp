#include "fuzz/samples.hpp"

#include <iterator>

#include "core/layout.hpp"
#include "protocol/cache_messages.hpp"
#include "protocol/channel_messages.hpp"
#include "protocol/frame.hpp"
#include "protocol/group_messages.hpp"
#include "protocol/tier_messages.hpp"

namespace tensorshm::fuzz {
namespace {

template <class Body>
std::string recode_as(std::string_view packet) {
  return protocol::encode(protocol::decode_header(packet), protocol::decode_body<Body>(packet));
}

template <class Request>
std::vector<SampleMessage> round_trip(const std::string& name, const Request& request,
                                      const typename Request::Reply& reply = {}) {
  return {{name, protocol::encode({Request::type}, request), recode_as<Request>},
          {name + ".reply", protocol::encode({Request::type, 3}, reply),
           recode_as<typename Request::Reply>}};
}

// Fields are set by name: by position, a sample would follow a change in their order.

Region sample_region() {
  return {.id = counting_from(0x10),
          .kind = DeviceKind::cuda,
          .device_uuid = counting_from(0x20),
          .bytes = 4 << 20,
          .segment_bytes = 2 << 20};
}

protocol::Publish sample_publish() {
  return {.request = {.client = counting_from(0x30), .number = 1},
          .name = "entry",
          .id = counting_from(0x40),
          .nbytes = 2,
          .regions = {{.id = counting_from(0x50), .fd_count = 3}},
          .if_version = 4,
          .owner = counting_from(0x60),
          .wants_lease = true,
          .sources = {{.name = "source", .id = counting_from(0x70)}},
          .lenders = {counting_from(0x80)},
          .moved_from = counting_from(0x90),
          .if_opens = 5,
          .waits_for_freeing = false};
}

protocol::Reserve sample_reserve() {
  return {.id = counting_from(0xA0),
          .regions = {sample_region()},
          .purpose = protocol::Reserve::Purpose::wake,
          .name = "entry",
          .overhead_bytes = 1,
          .timeout_milliseconds = 2,
          .free = {{{.kind = DeviceKind::hip, .device_uuid = counting_from(0x30), .bytes = 3}}}};
}

protocol::Tier sample_tier() {
  return {.last_used_nanoseconds = 1,
          .evictable = true,
          .evictions = 2,
          .evicted_from = sample_region(),
          .spare = {Region{.bytes = 3, .segment_bytes = 4}}};
}

protocol::Status::Reply sample_status() {
  return {.release = "1.2.3",
          .daemon = counting_from(0x10),
          .server = counting_from(0x20),
          .pids = {1, 2},
          .entries = 3,
          .nbytes = 4,
          .channels = 5,
          .clients = 6,
          .uptime_seconds = 7,
          .groups = 8};
}

protocol::RingInfo sample_ring() {
  return {.id = counting_from(0x30),
          .sender = 1,
          .broadcast = true,
          .depth = 2,
          .capacity_bytes = 3,
          .alignment_bytes = 4,
          .first_sequence = 5,
          .region = sample_region()};
}

protocol::ChannelReport sample_channel_report() {
  return {.name = "channel",
          .id = counting_from(0x30),
          .broadcast = false,
          .regions = {sample_region()},
          .depth = 1,
          .capacity_bytes = 2,
          .waiting = 3,
          .sent = 4,
          .sent_bytes = 5,
          .dropped = 6,
          .lost = 7,
          .members = {{.process = {.pid = 8, .command = "python"},
                       .role = protocol::Role::receiver,
                       .held = 9,
                       .held_bytes = 10,
                       .waiting = 11}}};
}

protocol::Offered sample_offer() {
  return {.region = sample_region(), .process = counting_from(0x30), .description = "int8 [2]"};
}

protocol::GroupReport sample_group_report() {
  return {.name = "group",
          .size = 2,
          .kind = DeviceKind::cuda,
          .ranks = {{.rank = 3, .process = {.pid = 4, .command = "python"}, .steps = 5}}};
}

// With no default case, the compiler asks for a sample of each new type.
std::vector<SampleMessage> samples_of(protocol::Type type) {  // NOLINT(*-function-size)
  using namespace protocol;
  const Id id = counting_from(0xA0);
  const Current current{
      .version = 1, .id = id, .latest = 2, .kind = NameKind::entry, .moves = 3, .opens = 4};
  switch (type) {
    case Type::failure:
      return {{"failure", encode({}, Failure{.code = ErrorCode::conflict, .message = "no"}),
               recode_as<Failure>}};
    case Type::hello:
      return round_trip("hello", Hello{.greeting = {}, .process = id, .pid = 1, .command = "sh"});
    case Type::stage:
      return round_trip("stage", Stage{});
    case Type::more:
      return round_trip("more", More{});
    case Type::get:
      return round_trip("get", Get{.name = "entry", .known = id}, current);
    case Type::stat:
      return round_trip("stat", Stat{.name = "entry"}, current);
    case Type::wait:
      return round_trip("wait", Wait{{.name = "entry"}}, current);
    case Type::publish:
      return round_trip("publish", sample_publish(), current);
    case Type::remove:
      return round_trip(
          "remove",
          Remove{.request = {.client = id, .number = 1}, .name = "entry", .if_version = 2},
          current);
    case Type::claim:
      return round_trip(
          "claim", protocol::Claim{.name = "entry", .owner = id, .seen_version = 2, .waits = true},
          Verdict::taken);
    case Type::list:
      return round_trip(
          "list",
          List{.prefix = "e", .after_name = "earlier", .after_version = 1, .after_moves = 2},
          {.versions = {{.name = "entry",
                         .version = 3,
                         .moves = 4,
                         .current = true,
                         .holders = {{.pid = 5, .command = "sh"}}}},
           .more = false});
    case Type::status:
      return round_trip("status", Status{}, sample_status());
    case Type::stop:
      return round_trip("stop", Stop{.force = true});
    case Type::join:
      return round_trip("join",
                        Join{.name = "channel",
                             .member = id,
                             .role = Role::lossy_receiver,
                             .broadcast = true,
                             .transient = false,
                             .keep_last = 3},
                        {.channel = id, .member_id = 4});
    case Type::add_ring:
      return round_trip("add_ring",
                        AddRing{.name = "channel", .channel = id, .ring = sample_ring()});
    case Type::next_ring:
      return round_trip("next_ring", NextRing{.name = "channel", .channel = id, .after = 6},
                        {.number = 7, .ring = sample_ring()});
    case Type::next_channel:
      return round_trip("next_channel", NextChannel{.prefix = "c", .after = "before"},
                        sample_channel_report());
    case Type::restart:
      return round_trip("restart", Restart{.server = id});
    case Type::join_group:
      return round_trip(
          "join_group",
          JoinGroup{.name = "group", .member = id, .rank = 2, .size = 3, .kind = DeviceKind::cuda},
          id);
    case Type::offer:
      return round_trip("offer",
                        Offer{.name = "group", .group = id, .rank = 2, .offered = sample_offer()});
    case Type::collect:
      return round_trip("collect", Collect{.name = "group", .group = id, .rank = 2},
                        sample_offer());
    case Type::room:
      return round_trip("room", Room{{Region{.bytes = 1 << 30, .segment_bytes = 1 << 30}}},
                        Nothing{});
    case Type::features:
      return round_trip("features", Features{}, {.names = {"first", "second"}});
    case Type::reserve:
      return round_trip("reserve", sample_reserve(),
                        {.step = Reserve::Step::copy,
                         .regions = {sample_region()},
                         .name = "victim",
                         .found = current});
    case Type::usage:
      return round_trip(
          "usage", protocol::Usage{.waits_for_freeing = true},
          {.devices = {{DeviceKind::cuda, id, 5, 6, 8, 9, 10}}, .limit_of_each_gpu = 7});
    case Type::place:
      return round_trip("place", Place{.publish = sample_publish(), .placing = Placing::spare},
                        {.placed = current});
    case Type::park:
      return round_trip("park", Park{.name = "entry"}, {.is_parked = true});
    case Type::list_tiers:
      return round_trip("list_tiers", ListTiers{{.prefix = "e"}},
                        {.page = {}, .tiers = {sample_tier()}});
    case Type::join_cache:
      return round_trip("join_cache",
                        JoinCache{.name = "cache",
                                  .member = id,
                                  .shape = {2, 3, DeviceKind::cuda, counting_from(0x20)},
                                  .arena = sample_region()},
                        {.arena = sample_region(), .blocks = 3, .member = 4});
    case Type::next_cache:
      return round_trip("next_cache", NextCache{.prefix = "c", .after = "before"},
                        {CacheReport{"cache", sample_region(), 2, 3, 4, 5, 6, 7, {{8, "python"}}}});
    case Type::get_held:
      return round_trip("get_held", GetHeld{.name = "entry", .id = id},
                        {.found = {.version = 2, .id = id, .latest = 3, .moves = 4}});
    case Type::next_group:
      return round_trip("next_group", NextGroup{.prefix = "g", .after = "before"},
                        sample_group_report());
  }
  return {};
}

}  // namespace

std::vector<SampleMessage> sample_messages() {
  std::vector<SampleMessage> all;
  for (int number = 0; number < 256; ++number) {
    std::ranges::move(samples_of(static_cast<protocol::Type>(number)), std::back_inserter(all));
  }
  return all;
}

Manifest sample_copied_manifest() {
  const Placement host{.granularity_bytes = 4096};
  const Placement gpu{DeviceKind::cuda, counting_from(0x20), 2 << 20};
  const Dims matrix{30, 7};
  const Dims column_major{1, 30};
  const Dims empty{0, 5};
  const std::vector<Slot> slots{{"weight", DType::bfloat16, matrix, {}, gpu},
                                {"bias", DType::float32, matrix, column_major, gpu},
                                {"tied", DType::bfloat16, matrix, {}, gpu, 0},
                                {"step", DType::int64, {}, {}, host},
                                {"empty", DType::boolean, empty, {}, host}};
  Manifest manifest = lay_out(slots);
  manifest.summary.id = counting_from(0x30);
  manifest.summary.regions.at(0).id = counting_from(0x40);
  manifest.summary.regions.at(1).id = counting_from(0x50);
  manifest.summary.metadata = {{"step", "7"}, {"by", "\xC3\xA9"}};
  return manifest;
}

Manifest sample_shared_manifest() {
  Manifest manifest;
  manifest.summary = {.id = counting_from(0x30),
                      .writable = true,
                      .copied = false,
                      .nbytes = 44,
                      .regions = {sample_region(), sample_region()},
                      .lenders = {},
                      .metadata = {}};
  manifest.summary.regions[1].id = counting_from(0x40);
  manifest.summary.regions[1].raw = counting_from<RawHandle>(0x80);
  manifest.add("slice", DType::float32, Dims{2, 3}, Dims{16, 2}, 0);
  manifest.set_offset(0, 1024);
  manifest.set_lender(0, counting_from(0x50));
  manifest.add("raw", DType::int16, Dims{10}, Dims{0}, 1);
  manifest.set_offset(1, 6);
  manifest.sort_keys();
  return manifest;
}

}  // namespace tensorshm::fuzz
