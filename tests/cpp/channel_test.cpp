#include <poll.h>

#include <random>
#include <thread>

#include "backend/devices.hpp"
#include "client/client.hpp"
#include "memory/release.hpp"
#include "protocol/channel_messages.hpp"
#include "rig.hpp"

namespace tensorshm::test {
namespace {

NamedSpecs bytes_spec(std::int64_t count) { return {{"x", {{count}, DType::uint8}}}; }

/// Both ends of a long exchange, each on a stream of its own that is often behind.
class LateEnd {
 public:
  LateEnd(Device device, unsigned seed) : backend_(backend_for(device)), random_(seed) {}

  static std::int64_t size_of(std::uint64_t sequence) { return 8 + sequence * 97 % 500; }

  /// Every message is a window on one pattern.
  void send(const Sender& sender, const Tensor& pattern, std::uint64_t count) {
    for (std::uint64_t sequence = 0; sequence < count; ++sequence) {
      fall_behind();
      const std::byte* from = pattern.data<std::byte>() + sequence % 251;
      const TensorView view{from, {size_of(sequence)}, DType::uint8, pattern.device()};
      if (sequence % 2 == 0) {
        sender.send(stream_, {{"x", view}});
        continue;
      }
      Reservation out = sender.reserve(stream_, bytes_spec(size_of(sequence)));
      backend_.kernels().copy(stream_, out["x"].data(), from, size_of(sequence));
      out.commit();
    }
  }

  /// Copies each message aside on the stream, drops it at once, and checks whole batches later.
  void receive(const Receiver& receiver, const Tensor& scratch, const Bytes& pattern,
               const std::function<void()>& after_batch) {
    std::vector<std::uint64_t> batch;
    for (bool more = true; more;) {
      for (batch.clear(); (batch.size() + 1) * 512 <= scratch.nbytes();) {
        const std::optional<Message> message = receiver.next(stream_, Seconds(60));
        more = message.has_value();
        if (!more) break;
        ASSERT_EQ(message->sequence(), received++);
        ASSERT_EQ(message->nbytes(), size_of(message->sequence()));
        fall_behind();
        backend_.kernels().copy(stream_, scratch.data<std::byte>() + batch.size() * 512,
                                (*message)["x"].data(), message->nbytes());
        batch.push_back(message->sequence());
      }
      Bytes seen(scratch.nbytes());
      backend_.kernels().copy(stream_, seen.data(), scratch.data(), seen.size());
      wait_for_stream(backend_.device(), stream_);
      for (std::size_t i = 0; i < batch.size(); ++i) {
        const auto wanted = pattern.begin() + batch[i] % 251;
        ASSERT_TRUE(std::equal(wanted, wanted + size_of(batch[i]), seen.begin() + i * 512))
            << "message " << batch[i];
      }
      after_batch();
    }
  }

  std::uint64_t received = 0;

 private:
  void fall_behind() {
    if (!backend_.device().is_gpu() || random_() % 500 != 0) return;
    CUcontext context = nullptr;
    DRIVER(cuDevicePrimaryCtxRetain, &context, 0);
    DRIVER(cuCtxPushCurrent, context);
    stall_stream(stream_, 1);
    DRIVER(cuCtxPopCurrent, &context);
  }

  Backend& backend_;
  StreamRef stream_ = backend_.streams().create();
  std::mt19937 random_;
};

}  // namespace

TEST_P(DeviceTest, ManyMessagesBetweenLateStreamsArriveWholeAndInOrder) {
  const bool real_gpu = device().is_gpu() && driver_symbol("standin_count") == nullptr;
  const bool is_soak = std::getenv("TEST_ENDURANCE") != nullptr;
  const std::uint64_t count = !real_gpu ? 5'000 : is_soak ? 1'000'000 : 100'000;
  const Bytes bytes = pattern(1024);
  const Tensor source = upload(bytes);
  const Tensor scratch = upload(Bytes(512 << 10));
  const Sender sender(store, "c", {.device = device(), .capacity_bytes = 4096});
  const Receiver receiver(store, "c");
  const std::jthread sending([&] {
    LateEnd(device(), 1).send(sender, source, count);
    sender.close();
  });
  LateEnd end(device(), 2);
  std::vector<std::size_t> free_bytes;
  std::string changes;
  end.receive(receiver, scratch, bytes, [&] {
    std::size_t total = 0;
    if (!device().is_gpu()) return;
    DRIVER(cuMemGetInfo, &free_bytes.emplace_back(), &total);
    if (free_bytes.size() == 1 || free_bytes.back() != free_bytes.rbegin()[1])
      changes += fmt::format("\n{} after message {}", free_bytes.back(), end.received);
  });
  EXPECT_EQ(end.received, count);
  if (device().is_gpu()) {
    // The real driver takes a page of its own once, early on. The stand-in counts only ours.
    const std::size_t drivers_own_bytes = real_gpu ? 2 << 20 : 0;
    EXPECT_GE(free_bytes[free_bytes.size() - 2] + drivers_own_bytes, free_bytes[0])
        << "free bytes:" << changes;
  }
}

TEST_P(DeviceTest, ThreadsCanShareBothEnds) {
  const Sender sender(store, "c", {.device = device(), .depth = 4});
  const Receiver receiver(store, "c");
  std::vector<std::atomic<int>> seen(1200);
  std::vector<std::jthread> receivers;
  std::vector<std::jthread> senders;
  for (int thread = 0; thread < 3; ++thread) {
    receivers.emplace_back([&] {
      while (const auto message = receiver.next({}, Seconds(60))) ++seen.at(message->sequence());
    });
    senders.emplace_back([&, thread] {
      for (int i = 0; i < 400; ++i) sender.reserve({}, bytes_spec(1 + thread)).commit();
    });
  }
  pollfd request{receiver.fileno(), POLLIN, 0};
  senders.clear();
  sender.close();
  receivers.clear();
  EXPECT_TRUE(std::ranges::all_of(seen, [](const auto& count) { return count == 1; }));
  EXPECT_EQ(::poll(&request, 1, 20'000), 1);
  EXPECT_THROW(receiver.recv({}), Closed);
}

TEST_P(DeviceTest, AReservationThatIsDestroyedSendsNothingAndFreesItsSpace) {
  const Sender sender(store, "c", {.device = device(), .capacity_bytes = 100, .depth = 1});
  const Receiver receiver(store, "c");
  stall(100);
  fill(sender.reserve(stream, bytes_spec(100))["x"], 1);
  const Bytes bytes = pattern(100);
  EXPECT_EQ(sender.send({}, {{"x", view_of(bytes)}}, {.timeout = Seconds(20)}), 0);
  const Message message = receiver.recv({});
  if (device().is_gpu()) wait_for_stream(device(), stream);
  EXPECT_EQ(read(message["x"]), bytes);
}

TEST_P(DeviceTest, TheLastCopyOfASenderClosesItEvenIfAReservationLives) {
  const Receiver receiver(store, "c");
  std::optional<Sender> sender(std::in_place, store, "c", SenderOptions{.device = device()});
  Reservation sent = sender->reserve(stream, bytes_spec(1));
  Reservation late = sender->reserve(stream, bytes_spec(1));
  stall(100);
  fill(sent["x"], 7);
  sent.commit();
  EXPECT_THROW(sent.commit(), Closed);
  sender.reset();
  EXPECT_THROW(late.commit(), Closed);
  EXPECT_EQ(read(receiver.recv({}, Seconds(0))["x"]), Bytes{7});
  EXPECT_FALSE(receiver.next({}));
}

TEST_P(GpuTest, AMessageDroppedDuringACaptureIsNotCaptured) {
  const Sender sender(store, "c", {.device = device(), .depth = 1});
  const Receiver receiver(store, "c");
  sender.reserve({}, bytes_spec(1)).commit();
  std::optional<Message> message = receiver.recv(stream);
  auto* const native = static_cast<CUstream>(stream.handle);
  DRIVER(cuStreamBeginCapture, native, CU_STREAM_CAPTURE_MODE_GLOBAL);
  message.reset();
  EXPECT_THROW(sender.send(stream, {}), InvalidArgument);
  EXPECT_TRUE(finish_releases(os::Deadline(Seconds(20))));
  CUgraph graph = nullptr;
  DRIVER(cuStreamEndCapture, native, &graph);
  EXPECT_EQ(sender.send(stream, {}, {.timeout = Seconds(20)}), 1);
}

TEST_P(StandinTest, TheHotPathMapsNothingAndNeedsNoDaemon) {
  const Sender sender(store, "c", {.device = device()});
  const Receiver receiver(store, "c");
  detail::Client({folder / "store"}).call(protocol::Stop{true});
  const long maps = count("maps");
  const long allocations = count("ids");
  for (std::uint8_t value = 0; value < 100; ++value) {
    Reservation out = sender.reserve(stream, bytes_spec(1 + value));
    fill(out["x"], value);
    out.commit();
    EXPECT_EQ(read(receiver.recv(stream)["x"]), Bytes(1 + value, value));
  }
  EXPECT_EQ(count("maps"), maps);
  EXPECT_EQ(count("ids"), allocations);
}

TEST_P(StandinTest, AFailureOfAnyDriverCallInAChannelLeaksNothing) {
  const Tensor source = upload(pattern(64));
  const auto live = [] {
    count("maps");  // One release can bring on another.
    return std::array{count("maps") - count("unmaps"), count("reservations"), count("pins")};
  };
  const auto before = live();
  long nth = 0;
  for (long left = 0; left == 0; left = fail_call(0)) {
    fail_call(++nth);
    try {
      const Receiver receiver(store, "c");
      const Sender sender(store, "c", {.capacity_bytes = 64, .depth = 1, .transient = true});
      for (int i = 0; i < 2; ++i) {
        sender.send(stream, {{"x", source.view()}}, {.timeout = Seconds(20)});
        receiver.recv(stream, Seconds(20)).record_stream({});
      }
    } catch (const DeviceError&) {
    }
    ASSERT_TRUE(eventually([&] { return live() == before && !store.contains("c"); })) << nth;
  }
  EXPECT_GT(nth, 30);
}

TEST_F(StoreTest, ASenderThatAnExceptionDestroysHasFailedForStrictReceiversAlone) {
  const Receiver strict(store, "c", {.strict = true});
  const Receiver usual(store, "c");
  const auto load = [&](bool fails) {
    const Sender sender(store, "c", {.mode = ChannelMode::broadcast});
    sender.wait_for_receivers(2, Seconds(20));
    sender.send({}, {});
    sender.wait_for_receivers(fails ? 3 : 2, Seconds(0));
  };
  load(false);
  EXPECT_TRUE(strict.next({}, Seconds(20)));
  EXPECT_FALSE(strict.next({}, Seconds(20)));
  EXPECT_THROW(load(true), Timeout);
  EXPECT_TRUE(strict.next({}, Seconds(20)));
  EXPECT_THROW(strict.next({}, Seconds(20)), PeerLost);
  for (const bool has_one : {true, true, false})
    EXPECT_EQ(usual.next({}, Seconds(20)).has_value(), has_one);
}

TEST_F(StoreTest, AnotherChannelLayoutIsRefusedWithBothNumbers) {
  const os::LivenessPipe liveness_pipe;
  const std::array fds{liveness_pipe.watched.get()};
  try {
    detail::Client::of(store)->call(protocol::Join{.layout = 77, .name = "c"}, fds);
    ADD_FAILURE() << "it joined";
  } catch (const Unsupported& error) {
    EXPECT_NE(std::string(error.what()).find("layout 77 and the daemon has layout 1"),
              std::string::npos);
  }
}

TEST_F(StoreTest, ARetriedJoinGetsTheSameIdAndABadRingIsRefused) {
  detail::Client& client = *detail::Client::of(store);
  const os::LivenessPipe liveness_pipe;
  const std::array fds{liveness_pipe.watched.get()};
  const protocol::Join request{.name = "c", .member = Id{1}};
  const protocol::Join::Reply index = client.call(request, fds).body;
  EXPECT_EQ(client.call(request, fds).body.member_id, index.member_id);
  const protocol::RingInfo ring{
      .sender = index.member_id, .depth = 1, .region = {.segment_bytes = 1}};
  EXPECT_THROW(client.call(protocol::AddRing{"c", index.channel, ring}, fds), FormatError);
  EXPECT_THROW(client.call(protocol::AddRing{"c", index.channel, ring}), FormatError);
  EXPECT_THROW(client.call(protocol::AddRing{"c", Id{}, ring}, fds), NotFound);
}

}  // namespace tensorshm::test
