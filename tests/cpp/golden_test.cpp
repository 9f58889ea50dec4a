// The bytes that processes of different releases share.

#include "golden.hpp"
#include "cache/blocks.hpp"

#include <fmt/format.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include "core/codec.hpp"
#include "core/dtype.hpp"
#include "fuzz/samples.hpp"
#include "os/memfd.hpp"
#include "protocol/channel_tail.hpp"
#include "protocol/group_control.hpp"
#include "protocol/messages.hpp"
#include "protocol/ring.hpp"
#include "protocol/tier_messages.hpp"

namespace tensorshm::test {
namespace {

/// Records each cache line that is not all zeros, under its offset.
void record_lines(GoldenRecords& records, const char* name, std::span<const std::byte> memory) {
  const std::string_view bytes(reinterpret_cast<const char*>(memory.data()), memory.size());
  const std::string zeros(64, '\0');
  for (std::size_t at = 0; at < bytes.size(); at += zeros.size()) {
    const std::string_view line = bytes.substr(at, zeros.size());
    if (line != zeros) records[fmt::format("{}+{:06x}", name, at)] = line;
  }
}

void fill_channel_control(protocol::ChannelControl& control) {
  using namespace protocol;
  constexpr MemberId last = 2 * max_members - 1;
  control.admit({.member_id = max_members, .role = Role::sender, .presence = Presence::active},
                0x11);
  control.admit({.member_id = last, .role = Role::lossy_receiver, .presence = Presence::closed},
                0x12);
  control.members[member_index(last)].rings_seen.store(0x13);
  control.members[member_index(last)].uses_gpu.store(1);
  control.layout.store(first_channel_layout);
  control.removed.store(0x14);
  control.rings_added.store(0x15);
  control.senders_joined.store(0x16);
  control.lost_sender.store(0x17);
  control.dropped.store(0x18);
  for (int change = 0; change < 3; ++change) control.announce_change();
  control.arrivals.arm();
}

/// What the first release lacks has lines of its own, since released lines never change.
void record_tail(GoldenRecords& records) {
  using namespace protocol;
  const os::SharedMemory memory(os::make_memfd("hub", sizeof(ChannelMemory)),
                                sizeof(ChannelMemory));
  ChannelTail& tail = memory.as<ChannelMemory>().tail;
  for (const MemberId sender : {max_members + 0x31, 2 * max_members - 1}) tail.give_hint(sender);
  tail.own_bell(2 * max_members - 1).arm();
  record_lines(records, "tail", memory.bytes());
  records["tail.end"] = Encoder::of(sizeof(ChannelMemory));

  ChannelControl& control = memory.as<ChannelMemory>().control;
  while (!ChannelTail::is_crowded(control)) control.members_used.add(1);
  records["tail.crowd"] = Encoder::of(control.members_used.load());

  records["control.failed_sender"] =
      Encoder::of(std::uint64_t{offsetof(ChannelControl, failed_sender)}, earlier_sender);

  const os::SharedMemory ring(os::make_memfd("ring", sizeof(Ring::Header)), sizeof(Ring::Header));
  Ring::Header& header = ring.as<Ring::Header>();
  header.gives_hints.store(0x32);
  header.has_own_bell.store(0x33);
  record_lines(records, "tail.ring", std::as_bytes(std::span(&header, 1)));
}

void fill_ring(const protocol::Ring& ring) {
  using namespace protocol;
  constexpr MemberId receiver = max_members + 2;
  const std::uint32_t index = ring.depth() - 1;
  ring.header().retired.store(1);
  ring.header().cut.store(0x21);
  ring.header().sent.store(0x22);
  ring.header().sent_bytes.store(0x23);
  Ring::Slot& slot = ring.slot(index);
  slot.claim.store(SlotClaim{.holder = receiver, .generation = 0x24}.word());
  slot.sequence.store(0x25);
  slot.nbytes.store(0x26);
  slot.sent_at.store(0x27);
  slot.ready.store(0x28);
  slot.envelope = {.data_at = 0x29,
                   .table_serial = 0x2A,
                   .notes_at = 0x2B,
                   .table_bytes = 0x2C,
                   .metadata_bytes = 0x2D};
  ring.list(0x25, index);
  ring.row(receiver).admitted.store(receiver);
  ring.row(receiver).first_sequence.store(0x2E);
  ring.row(receiver).next_sequence.store(0x2F);
  ring.taken(receiver, index).store(0x30);
  ring.released(receiver, index).store(0x31);
}

}  // namespace

TEST(Golden, MessagesAreWrittenAndReadAsRecorded) {
  using namespace protocol;
  using E = ErrorCode;
  using Purpose = Reserve::Purpose;
  using Step = Reserve::Step;
  GoldenRecords ours{
      {"enum.ErrorCode",
       Encoder::of(E::system, E::not_found, E::conflict, E::timeout, E::invalid_argument, E::format,
                   E::out_of_memory, E::permission_denied, E::unsupported, E::closed, E::peer_lost,
                   E::device)},
      {"enum.NameKind",
       Encoder::of(NameKind::absent, NameKind::entry, NameKind::channel, NameKind::group)},
      {"enum.Placing",
       Encoder::of(Placing::plain, Placing::evictable, Placing::keeps_spare, Placing::spare)},
      {"enum.Purpose", Encoder::of(Purpose::lasting, Purpose::evictable, Purpose::spare,
                                   Purpose::wake, Purpose::framework)},
      {"enum.Step", Encoder::of(Step::granted, Step::again, Step::copy, Step::open)},
      {"enum.Verdict", Encoder::of(Verdict::granted, Verdict::changed, Verdict::taken)}};
  const std::vector<fuzz::SampleMessage> samples = fuzz::sample_messages();
  for (const fuzz::SampleMessage& sample : samples) ours[sample.name] = sample.packet;
  GoldenRecords golden = expect_golden("protocol", protocol::version, ours);
  for (const fuzz::SampleMessage& sample : samples) {
    EXPECT_EQ(to_hex(sample.recode(golden[sample.name])), to_hex(sample.packet)) << sample.name;
  }
}

TEST(Golden, ManifestsAreLaidOutWrittenAndReadAsRecorded) {
  GoldenRecords ours{
      {"copied", fuzz::sample_copied_manifest().encode()},
      {"shared", fuzz::sample_shared_manifest().encode()},
      {"enum.DeviceKind", Encoder::of(DeviceKind::cpu, DeviceKind::cuda, DeviceKind::hip)}};
  for (const DTypeInfo& type : all_dtypes())
    ours[fmt::format("dtype.{}", type.name)] = Encoder::of(type.dtype);
  GoldenRecords golden = expect_golden("manifest", first_manifest_format, ours);
  for (const char* name : {"copied", "shared"}) {
    EXPECT_EQ(to_hex(Manifest::decode(golden[name]).encode()), to_hex(ours[name])) << name;
  }
}

TEST(Golden, EveryWordOfAChannelLiesWhereItIsRecorded) {
  using namespace protocol;
  if (::getpagesize() != 4096) GTEST_SKIP() << "the records are for pages of 4 KiB";
  using P = Presence;
  GoldenRecords ours{
      {"enum.Presence", Encoder::of(P::left, P::joining, P::active, P::closed, P::dead)},
      {"enum.Role", Encoder::of(Role::sender, Role::receiver, Role::lossy_receiver)},
      {"enum.SlotClaim", Encoder::of(SlotClaim::open, SlotClaim::gone)},
      {"hub.size", Encoder::of(sizeof(ChannelControl))}};
  const os::SharedMemory control(os::make_memfd("hub", sizeof(ChannelControl)),
                                 sizeof(ChannelControl));
  fill_channel_control(control.as<ChannelControl>());
  record_lines(ours, "hub", control.bytes());

  // The largest has rows of several pages.
  for (const std::uint32_t depth : {1U, 20U, max_depth}) {
    const std::uint64_t size_bytes = Ring::size_bytes(depth);
    const os::SharedMemory memory(os::make_memfd("ring", size_bytes), size_bytes);
    const Ring ring(memory.bytes(), depth);
    fill_ring(ring);
    const std::string name = fmt::format("ring{}", depth);
    record_lines(ours, name.c_str(), {memory.bytes().data(), ring.receiver_pages(3).data()});
    ours[name + ".notes_and_size"] =
        Encoder::of(ring.notes().data() - memory.bytes().data(), size_bytes);
  }
  record_tail(ours);
  expect_golden("channel", first_channel_layout, ours);
}

TEST(Golden, EveryWordOfAGroupLiesWhereItIsRecorded) {
  using namespace protocol;
  using C = GroupFailure::Cause;
  GoldenRecords ours{{"enum.Cause", Encoder::of(C::died, C::left, C::gave_up, C::timed_out,
                                                C::clashed, C::removed)},
                     {"board.size", Encoder::of(sizeof(GroupControl), RankState::call_bits,
                                                RankState::release_byte)}};
  const os::SharedMemory memory(os::make_memfd("board", sizeof(GroupControl)),
                                sizeof(GroupControl));
  auto& control = memory.as<GroupControl>();
  RankState& state = control.ranks.back();
  state.step = 0x41;
  state.tagged_call = 0x42;
  state.clashed = 0x43;
  state.inbox[1] = 0x44;
  control.joined.store(0x45);
  control.leased.store(0x46);
  control.left.store(0x47);
  control.awaited.back().store(0x48);
  control.pids.back().store(0x49);
  control.bell.arm();
  record_lines(ours, "board", memory.bytes());
  control.fail(C::clashed, 5);
  ours["board.failure"] =
      Encoder::of(reinterpret_cast<std::byte*>(&control.failure_word) - memory.bytes().data(),
                  control.failure_word.load());
  expect_golden("group", first_group_layout, ours);
}

TEST(Golden, EveryWordOfACacheLiesWhereItIsRecorded) {
  using namespace protocol;
  constexpr std::uint32_t blocks = 5;
  constexpr std::uint8_t member = 0xC1;
  const os::SharedMemory memory(os::make_memfd("index", CacheIndex::size_bytes(blocks)),
                                CacheIndex::size_bytes(blocks));
  const CacheIndex index(memory.bytes(), blocks);
  cache::Blocks own(index, 0x5EED, member);
  const std::string longest = std::string(63, 'k') + "!";
  const std::array<std::string_view, 4> keys{"short", "between two words", longest, "absent"};
  const auto hold = [&](cache::Direction direction, std::size_t count) {
    cache::Held held{direction, {0x102, 0x103}};
    cache::Taking taking = own.begin(std::span(keys).first(count), {}, held);
    own.take(taking, count, held);
    index.flag(member, held.ticket).store(held.ticket.value);
  };
  hold(cache::Direction::put, 3);
  own.match(keys);
  hold(cache::Direction::get, 1);
  index.note_freed(4);
  index.header().activity[member].store(CacheActivity::on_gpu);
  index.header().removed.store(0x51);
  index.header().evictions.store(0x52);
  using P = BlockPhase;
  GoldenRecords ours{
      {"enum.Phase", Encoder::of(P::free, P::claimed, P::writing, P::ready, P::discarded)},
      {"index.size", Encoder::of(memory.bytes().size(), CacheIndex::probe_slots)}};
  record_lines(ours, "index", memory.bytes());
  expect_golden("cache", first_cache_layout, ours);
}

}  // namespace tensorshm::test
