#include <poll.h>
#include <pthread.h>

#include <array>
#include <cmath>
#include <thread>

#include "core/text.hpp"
#include "rig.hpp"
#include "tensorshm/dlpack.hpp"
#include "tensorshm/tensorshm.h"

namespace tensorshm::test {
namespace {

#define ASSERT_OK(call) ASSERT_EQ(call, TSHM_OK) << tshm_last_error()
#define EXPECT_REFUSED(call, status, words) \
  EXPECT_EQ(call, status);                  \
  EXPECT_PRED_FORMAT2(testing::IsSubstring, words, tshm_last_error())

tshm_store* connect_from_c(const Store& store) {
  const tshm_connect_options options{sizeof options, 0, store.directory().c_str()};
  tshm_store* handle = nullptr;
  EXPECT_EQ(tshm_connect(&options, &handle), TSHM_OK) << tshm_last_error();
  return handle;
}

template <class Options>
Options c_options(std::uint64_t flags = 0) {
  Options options{};
  options.size = sizeof options;
  options.flags = flags;
  return options;
}

Tensor borrowed(const DLTensor& tensor) { return adopt(from_dlpack(tensor), nullptr); }

std::int64_t hundred = 100;
const tshm_named_tensor hundred_bytes{"x", {nullptr, {}, 1, {kDLUInt, 8, 1}, &hundred, nullptr, 0}};

/// Any pointer type's view of one address.
struct AnyPointer {
  template <class T>
  operator T*() const {
    return static_cast<T*>(address);
  }
  void* address;
};

/// Those of every call that takes a handle which is no store.
std::vector<tshm_status> statuses_with(AnyPointer it, AnyPointer out) {
  return {tshm_commit_draft(it, nullptr, out),
          tshm_version(it, out),
          tshm_is_stale(it, out),
          tshm_count(it, out),
          tshm_tensor(it, "x", out),
          tshm_tensor_at(it, 0, out),
          tshm_export(it, "x", out),
          tshm_metadata(it, "x", out),
          tshm_record_stream(it, nullptr),
          tshm_refresh(it, 0, out),
          tshm_sleep(it),
          tshm_send(it, nullptr, nullptr, 0, 0, nullptr),
          tshm_reserve(it, nullptr, nullptr, 0, 0, nullptr, out),
          tshm_commit_reservation(it),
          tshm_wait_for_receivers(it, 1, 0),
          tshm_abort_sender(it),
          tshm_recv(it, nullptr, 0, out),
          tshm_fileno(it, out),
          tshm_sequence(it, out, out)};
}

std::vector<tshm_status> statuses_with_store(AnyPointer it, AnyPointer out) {
  return {tshm_put(it, nullptr, "a", nullptr, 0, nullptr, out),
          tshm_create(it, "a", nullptr, 0, nullptr, out),
          tshm_get(it, "a", 0, nullptr, out),
          tshm_remove(it, "a"),
          tshm_list(
              it, "", [](const char*, void*) {}, nullptr),
          tshm_follow(it, "a", 0, out),
          tshm_open_sender(it, "c", nullptr, out),
          tshm_open_receiver(it, "c", nullptr, out)};
}

}  // namespace

TEST_P(DeviceTest, CPutsAViewThatCppReads) {
  tshm_store* handle = connect_from_c(store);
  const Tensor source = upload({0, 1, 2, 3, 4, 5, 6, 7});
  std::int64_t three = 3;
  std::int64_t two = 2;
  const tshm_named_tensor odd{
      "odd", {source.data(), to_dlpack(device()), 1, {kDLUInt, 8, 1}, &three, &two, 1}};
  const tshm_pair step{"step", "7"};
  auto options = c_options<tshm_put_options>(TSHM_IF_VERSION | TSHM_EVICTABLE);
  options.metadata = &step;
  options.metadata_count = 1;
  std::uint64_t version = 0;
  ASSERT_OK(tshm_put(handle, stream.handle, "a", &odd, 1, &options, &version));
  EXPECT_EQ(version, 1);
  EXPECT_EQ(store.get("a")["odd"].device(), device());
  EXPECT_EQ(read(store.get("a")["odd"]), (Bytes{1, 3, 5}));
  EXPECT_EQ(store.info("a").metadata, (Metadata{{"step", "7"}}));
  EXPECT_TRUE(store.info("a").evictable);
  EXPECT_EQ(tshm_put(handle, stream.handle, "a", &odd, 1, &options, nullptr), TSHM_CONFLICT);

  std::string names;
  const auto add = [](const char* name, void* all) { *static_cast<std::string*>(all) += name; };
  ASSERT_OK(tshm_list(handle, "a", add, &names));
  EXPECT_EQ(names, "a");
  ASSERT_OK(tshm_remove(handle, "a"));
  EXPECT_REFUSED(tshm_remove(handle, "a"), TSHM_NOT_FOUND, "tshm_remove: ");
  ASSERT_OK(tshm_close(handle));
}

TEST_P(DeviceTest, CReadsAnEntryAndAnExportedTensorOutlivesIt) {
  store.put({}, "a", {{"x", view_of(pattern(100))}, {"y", view_of(pattern(7, 2))}},
            {.device = device(), .metadata = {{"step", "7"}}});
  tshm_store* handle = connect_from_c(store);
  tshm_entry* entry = nullptr;
  ASSERT_OK(tshm_get(handle, "a", 0, nullptr, &entry));
  ASSERT_OK(tshm_close(handle));

  std::size_t count = 0;
  tshm_named_tensor second{};
  const char* step = nullptr;
  ASSERT_OK(tshm_count(entry, &count));
  ASSERT_OK(tshm_tensor_at(entry, 1, &second));
  ASSERT_OK(tshm_metadata(entry, "step", &step));
  EXPECT_EQ(count, 2);
  EXPECT_STREQ(second.key, "y");
  EXPECT_STREQ(step, "7");
  EXPECT_EQ(from_dlpack(second.tensor.device), device());
  EXPECT_EQ(read(borrowed(second.tensor)), pattern(7, 2));
  EXPECT_REFUSED(tshm_tensor_at(entry, 2, &second), TSHM_INVALID_ARGUMENT, "no tensor 2 of 2");
  EXPECT_REFUSED(tshm_tensor(entry, "z", &second.tensor), TSHM_NOT_FOUND, "no tensor 'z'");
  EXPECT_REFUSED(tshm_metadata(entry, "z", &step), TSHM_NOT_FOUND, "no key 'z'");

  DLManagedTensorVersioned* kept = nullptr;
  ASSERT_OK(tshm_export(entry, "x", &kept));
  ASSERT_OK(tshm_record_stream(entry, stream.handle));
  ASSERT_OK(tshm_close(entry));
  EXPECT_EQ(kept->flags, DLPACK_FLAG_BITMASK_READ_ONLY);
  EXPECT_EQ(read(borrowed(kept->dl_tensor)), pattern(100));
  EXPECT_TRUE(held("a"));
  kept->deleter(kept);
  EXPECT_TRUE(eventually([&] { return !held("a"); }));
}

TEST_P(DeviceTest, CWritesADraftAndThenTheWritableEntry) {
  tshm_store* handle = connect_from_c(store);
  auto options = c_options<tshm_put_options>(TSHM_WRITABLE);
  options.device = to_dlpack(device());
  tshm_draft* draft = nullptr;
  DLTensor tensor{};
  ASSERT_OK(tshm_create(handle, "a", &hundred_bytes, 1, &options, &draft));
  ASSERT_OK(tshm_tensor(draft, "x", &tensor));
  stall(20);
  fill(borrowed(tensor), 5);
  EXPECT_FALSE(store.contains("a"));
  ASSERT_OK(tshm_commit_draft(draft, stream.handle, nullptr));
  EXPECT_EQ(tshm_commit_draft(draft, stream.handle, nullptr), TSHM_CLOSED);
  ASSERT_OK(tshm_close(draft));
  EXPECT_EQ(read(store.get("a")["x"]), Bytes(100, 5));

  const auto to_write = c_options<tshm_get_options>(TSHM_WRITABLE);
  tshm_entry* entry = nullptr;
  DLManagedTensorVersioned* kept = nullptr;
  ASSERT_OK(tshm_get(handle, "a", 0, &to_write, &entry));
  ASSERT_OK(tshm_export(entry, "x", &kept));
  EXPECT_TRUE(from_dlpack(kept).writable());
  ASSERT_OK(tshm_close(entry));
  ASSERT_OK(tshm_close(handle));
}

TEST_P(DeviceTest, ACFollowersTensorShowsEachVersion) {
  const auto publish = [&](unsigned seed) {
    store.put({}, "a", {{"x", view_of(pattern(100, seed))}},
              {.device = device(), .metadata = {{"seed", std::to_string(seed)}}});
  };
  publish(1);
  tshm_store* handle = connect_from_c(store);
  tshm_follower* follower = nullptr;
  DLTensor tensor{};
  ASSERT_OK(tshm_follow(handle, "a", 0, &follower));
  ASSERT_OK(tshm_tensor(follower, "x", &tensor));
  for (unsigned seed = 2; seed < 5; ++seed) {
    bool is_so = true;
    ASSERT_OK(tshm_refresh(follower, 0, &is_so));
    EXPECT_FALSE(is_so);
    publish(seed);
    ASSERT_OK(tshm_is_stale(follower, &is_so));
    EXPECT_TRUE(is_so);
    if (seed == 3) {
      ASSERT_OK(tshm_sleep(follower));
    }
    std::uint64_t version = 0;
    const char* text = nullptr;
    ASSERT_OK(tshm_refresh(follower, TSHM_FOREVER, nullptr));
    ASSERT_OK(tshm_version(follower, &version));
    ASSERT_OK(tshm_metadata(follower, "seed", &text));
    EXPECT_EQ(version, seed);
    EXPECT_EQ(text, std::to_string(seed));
    EXPECT_EQ(read(borrowed(tensor)), pattern(100, seed));
  }
  ASSERT_OK(tshm_close(follower));
  ASSERT_OK(tshm_close(handle));
}

TEST_P(DeviceTest, CSendsReservesAndReceivesUntilTheChannelEnds) {
  tshm_store* handle = connect_from_c(store);
  auto options = c_options<tshm_sender_options>(TSHM_BROADCAST);
  options.device = to_dlpack(device());
  options.depth = 2;
  tshm_sender* sender = nullptr;
  tshm_receiver* receiver = nullptr;
  ASSERT_OK(tshm_open_sender(handle, "c", &options, &sender));
  EXPECT_EQ(tshm_wait_for_receivers(sender, 1, 0), TSHM_TIMEOUT);
  ASSERT_OK(tshm_open_receiver(handle, "c", nullptr, &receiver));
  ASSERT_OK(tshm_close(handle));
  ASSERT_OK(tshm_wait_for_receivers(sender, 1, 30));

  const Tensor source = upload(Bytes(100, 0));
  const tshm_named_tensor given{"x", detail::describe(source)};
  tshm_reservation* reservation = nullptr;
  DLTensor tensor{};
  ASSERT_OK(tshm_send(sender, stream.handle, &given, 1, TSHM_FOREVER, nullptr));
  ASSERT_OK(tshm_reserve(sender, stream.handle, &hundred_bytes, 1, 30, nullptr, &reservation));
  ASSERT_OK(tshm_tensor(reservation, "x", &tensor));
  stall(20);
  fill(borrowed(tensor), 1);
  ASSERT_OK(tshm_commit_reservation(reservation));
  ASSERT_OK(tshm_close(reservation));
  EXPECT_EQ(tshm_send(sender, stream.handle, &given, 1, 0, nullptr), TSHM_TIMEOUT);
  ASSERT_OK(tshm_close(sender));

  pollfd ready{-1, POLLIN, 0};
  ASSERT_OK(tshm_fileno(receiver, &ready.fd));
  EXPECT_EQ(::poll(&ready, 1, 30'000), 1);
  tshm_message* message = nullptr;
  for (std::uint8_t at = 0; at < 2; ++at) {
    std::uint64_t sequence = 9;
    ASSERT_OK(tshm_recv(receiver, stream.handle, 30, &message));
    ASSERT_OK(tshm_sequence(message, &sequence, nullptr));
    ASSERT_OK(tshm_tensor(message, "x", &tensor));
    EXPECT_EQ(sequence, at);
    EXPECT_EQ(read(borrowed(tensor)), Bytes(100, at));
    ASSERT_OK(tshm_close(message));
  }
  EXPECT_EQ(tshm_recv(receiver, stream.handle, 30, &message), TSHM_END_OF_CHANNEL);
  EXPECT_EQ(message, nullptr);
  ASSERT_OK(tshm_close(receiver));
}

TEST_P(GpuTest, CNeverGivesGpuMemoryForSpecsThatNameTheHost) {
  tshm_store* handle = connect_from_c(store);
  tshm_named_tensor spec = hundred_bytes;
  spec.tensor.device = {kDLCPU, 0};
  tshm_draft* draft = nullptr;
  DLTensor tensor{};
  ASSERT_OK(tshm_create(handle, "a", &spec, 1, nullptr, &draft));
  ASSERT_OK(tshm_tensor(draft, "x", &tensor));
  EXPECT_EQ(tensor.device.device_type, kDLCPU);
  ASSERT_OK(tshm_close(draft));
  auto on_gpu = c_options<tshm_put_options>();
  on_gpu.device = to_dlpack(device());
  EXPECT_REFUSED(tshm_create(handle, "a", &spec, 1, &on_gpu, &draft), TSHM_INVALID_ARGUMENT,
                 "the specs are for cpu, but the memory would be on cuda:0");

  auto one_deep = c_options<tshm_sender_options>();
  one_deep.depth = 1;
  tshm_sender* sender = nullptr;
  tshm_reservation* reservation = nullptr;
  ASSERT_OK(tshm_open_sender(handle, "c", &one_deep, &sender));
  EXPECT_REFUSED(tshm_reserve(sender, nullptr, &spec, 1, 30, nullptr, &reservation),
                 TSHM_INVALID_ARGUMENT, "in the sender's options");
  spec.tensor.device = {kDLCUDA, -1};
  ASSERT_OK(tshm_reserve(sender, nullptr, &spec, 1, 30, nullptr, &reservation));
  for (void* it : std::array<void*, 3>{reservation, sender, handle}) ASSERT_OK(tshm_close(it));
}

TEST_F(StoreTest, ClosingAnyCHandleEndsTheCallThatWaitsOnIt) {
  store.put({}, "a", {{"x", view_of(pattern(1))}});
  tshm_store* handle = connect_from_c(store);
  tshm_follower* follower = nullptr;
  tshm_sender* sender = nullptr;
  tshm_entry* entry = nullptr;
  ASSERT_OK(tshm_follow(handle, "a", 0, &follower));
  ASSERT_OK(tshm_open_sender(handle, "c", nullptr, &sender));
  const auto expect_closed = [](void* it, const std::function<tshm_status()>& wait) {
    const std::jthread waiter([&] { EXPECT_EQ(wait(), TSHM_CLOSED) << tshm_last_error(); });
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
    ASSERT_OK(tshm_close(it));
  };
  expect_closed(follower, [&] { return tshm_refresh(follower, TSHM_FOREVER, nullptr); });
  expect_closed(sender, [&] { return tshm_wait_for_receivers(sender, 1, TSHM_FOREVER); });
  expect_closed(handle, [&] { return tshm_get(handle, "b", TSHM_FOREVER, nullptr, &entry); });
}

TEST_F(StoreTest, AStrictCReceiverLearnsOfASenderThatAborts) {
  tshm_store* handle = connect_from_c(store);
  const auto strict = c_options<tshm_receiver_options>(TSHM_STRICT);
  tshm_receiver* receiver = nullptr;
  tshm_sender* sender = nullptr;
  tshm_message* message = nullptr;
  ASSERT_OK(tshm_open_receiver(handle, "c", &strict, &receiver));
  ASSERT_OK(tshm_open_sender(handle, "c", nullptr, &sender));
  ASSERT_OK(tshm_abort_sender(sender));
  EXPECT_EQ(tshm_close(sender), TSHM_CLOSED);
  EXPECT_EQ(tshm_recv(receiver, nullptr, 30, &message), TSHM_PEER_LOST);
  ASSERT_OK(tshm_close(receiver));
  ASSERT_OK(tshm_close(handle));
}

TEST_F(StoreTest, ClosingACHandleEndsAWaitThatCancellingTheThreadDoesNot) {
  tshm_store* handle = connect_from_c(store);
  tshm_receiver* receiver = nullptr;
  ASSERT_OK(tshm_open_receiver(handle, "c", nullptr, &receiver));
  tshm_status status = TSHM_OK;
  std::thread waiter([&] {
    tshm_message* message = nullptr;
    ::pthread_cancel(::pthread_self());
    status = tshm_recv(receiver, nullptr, TSHM_FOREVER, &message);
    ::pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, nullptr);
  });
  std::this_thread::sleep_for(std::chrono::milliseconds(50));
  EXPECT_REFUSED(tshm_close(nullptr), TSHM_INVALID_ARGUMENT, "null");
  ASSERT_OK(tshm_close(receiver));
  waiter.join();
  EXPECT_EQ(status, TSHM_CLOSED);
  EXPECT_STREQ(tshm_last_error(), "tshm_close: the handle is null");  // Each thread has its own.
  ASSERT_OK(tshm_close(handle));
}

TEST_F(StoreTest, EveryCCallRefusesANullClosedForgedOrWrongHandle) {
  store.put({}, "a", {{"x", view_of(pattern(1))}});
  tshm_store* closed = connect_from_c(store);
  ASSERT_OK(tshm_close(closed));
  tshm_store* open = connect_from_c(store);
  tshm_entry* entry = nullptr;
  ASSERT_OK(tshm_get(open, "a", 0, nullptr, &entry));
  std::array<std::uint64_t, 16> room{};
  const AnyPointer out{room.data()};
  const auto expect_all = [](const std::vector<tshm_status>& statuses, tshm_status status) {
    EXPECT_EQ(statuses, std::vector(statuses.size(), status));
  };
  for (void* bad : std::array<void*, 3>{nullptr, room.data(), closed}) {
    const tshm_status status = bad == closed ? TSHM_CLOSED : TSHM_INVALID_ARGUMENT;
    expect_all(statuses_with({bad}, out), status);
    expect_all(statuses_with_store({bad}, out), status);
    EXPECT_EQ(tshm_close(bad), status);
  }
  expect_all(statuses_with({open}, out), TSHM_INVALID_ARGUMENT);
  expect_all(statuses_with_store({entry}, out), TSHM_INVALID_ARGUMENT);
  EXPECT_STREQ(tshm_last_error(),
               "tshm_open_receiver: this call does not take the handle of an entry");
  ASSERT_OK(tshm_close(entry));
  ASSERT_OK(tshm_close(open));
}

TEST_F(StoreTest, CRefusesMalformedArgumentsAndPublishesNothing) {
  tshm_store* handle = connect_from_c(store);
  const Bytes bytes = pattern(100);
  const auto put = [&](auto change) {
    tshm_named_tensor it = hundred_bytes;
    it.tensor.data = const_cast<std::uint8_t*>(bytes.data());
    it.tensor.device = {kDLCPU, 0};
    auto options = c_options<tshm_put_options>();
    change(it, options);
    return tshm_put(handle, nullptr, "a", &it, 1, &options, nullptr);
  };
#define PUT_WITH(change) \
  put([](auto& it [[maybe_unused]], auto& options [[maybe_unused]]) { change; })
  constexpr tshm_status invalid = TSHM_INVALID_ARGUMENT;
  EXPECT_REFUSED(PUT_WITH(it.key = nullptr), invalid, "the key of tensor 0 is null");
  EXPECT_REFUSED(PUT_WITH(it.key = "\xff"), invalid, "not UTF-8");
  EXPECT_REFUSED(PUT_WITH(it.tensor.data = nullptr), invalid, "null");
  EXPECT_REFUSED(PUT_WITH(it.tensor.shape = nullptr), invalid, "the tensor 'x': `shape` is null");
  EXPECT_REFUSED(PUT_WITH(it.tensor.ndim = 1 << 30), invalid, "`ndim` is 1073741824");
  EXPECT_REFUSED(PUT_WITH(it.tensor.dtype.bits = 7), TSHM_UNSUPPORTED, "the tensor 'x'");
  EXPECT_REFUSED(PUT_WITH(it.tensor.device = {}), invalid, "`device` is not set");
  EXPECT_REFUSED(PUT_WITH(it.tensor.dtype.lanes = 0), invalid, "set it to 1");
  EXPECT_REFUSED(PUT_WITH(options.size = 0), invalid, "sizeof");
  EXPECT_REFUSED(PUT_WITH(options.flags = TSHM_STRICT), invalid, "flags 0x80");
  EXPECT_REFUSED(PUT_WITH(options.if_version = 3), invalid, "TSHM_IF_VERSION");
  EXPECT_REFUSED(PUT_WITH(options.device.device_id = 1), invalid, "`device_type`");
  EXPECT_REFUSED(PUT_WITH(options.metadata_count = 1), invalid, "`metadata` is null");
#undef PUT_WITH
  EXPECT_REFUSED(tshm_put(handle, nullptr, nullptr, nullptr, 0, nullptr, nullptr), invalid, "name");
  EXPECT_REFUSED(tshm_put(handle, nullptr, "a", &hundred_bytes, -1, nullptr, nullptr), invalid,
                 "limit");
  EXPECT_REFUSED(tshm_get(handle, "a", 0, nullptr, nullptr), invalid, "`entry` is null");
  auto* entry = reinterpret_cast<tshm_entry*>(handle);
  for (const double timeout : {-2.0, std::nan("")}) {
    EXPECT_REFUSED(tshm_get(handle, "a", timeout, nullptr, &entry), invalid, "TSHM_FOREVER");
  }
  EXPECT_EQ(entry, nullptr);
  EXPECT_TRUE(store.list().empty());
  ASSERT_OK(tshm_close(handle));
}

TEST_F(StoreTest, CTakesALaterReleasesOptionsUnlessANewFieldIsSet) {
  struct {
    tshm_connect_options known;
    std::uint64_t later;
  } options{{sizeof options, TSHM_NO_AUTOSTART, store.directory().c_str()}, 1};
  tshm_store* handle = nullptr;
  EXPECT_REFUSED(tshm_connect(&options.known, &handle), TSHM_UNSUPPORTED, tshm_library_version());
  options.later = 0;
  ASSERT_OK(tshm_connect(&options.known, &handle));
  ASSERT_OK(tshm_close(handle));
}

TEST_F(StoreTest, CGetsNoTextThatWasCutShortUnawaresAndNoException) {
  const std::string with_nul("a\0b", 3);
  store.put({}, "a", {{with_nul, view_of(pattern(1))}}, {.metadata = {{"k", with_nul}}});
  tshm_store* handle = connect_from_c(store);
  tshm_entry* entry = nullptr;
  tshm_named_tensor tensor{};
  const char* value = nullptr;
  ASSERT_OK(tshm_get(handle, "a", 0, nullptr, &entry));
  EXPECT_REFUSED(tshm_tensor_at(entry, 0, &tensor), TSHM_UNSUPPORTED, "NUL");
  EXPECT_REFUSED(tshm_metadata(entry, "k", &value), TSHM_UNSUPPORTED, "NUL");
  const auto throw_long = [](const char* /*name*/, void* /*context*/) {
    std::string message;
    while (message.size() < 10'000) message += "\u20ac";
    throw std::runtime_error(message);
  };
  EXPECT_REFUSED(tshm_list(handle, "", throw_long, nullptr), TSHM_SYSTEM_ERROR, "\u20ac");
  EXPECT_TRUE(is_utf8(tshm_last_error()));
  ASSERT_OK(tshm_close(entry));
  ASSERT_OK(tshm_close(handle));
}

}  // namespace tensorshm::test
