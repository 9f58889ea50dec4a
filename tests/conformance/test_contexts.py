"""Streams of other contexts, and of each thread. Each test that makes a context has a process."""

import threading
import types

import numpy as np
import pytest

import tensorshm
from support import groups
from support.driver import PER_THREAD_STREAM

pytestmark = pytest.mark.gpu


@pytest.fixture
def cuda(rig):
    if rig.kind != "cuda":
        pytest.skip("HIP has one context for each device")


def test_a_stream_of_another_context_is_refused_by_name(spawn, cuda):
    def user(store, rig):
        with rig.on() as driver:
            stream = driver.stream_of_another_context()
        source, specs = rig.tensor(np.zeros(4, "int32")), {"data": (4, "int32")}
        pool, draft = tensorshm.Pool(rig.device), store.create("a", specs, device=rig.device)
        sender, receiver = store.sender("c", device=rig.device), store.receiver("c")
        group = store.group("g", rank=0, size=1, device=rig.device)
        sender.send(source)
        message = receiver.recv(60)
        sender.send(source)
        store.put("entry", source)
        calls = {
            "Tensor::record_stream": lambda: store.get("entry")._open().record_stream(stream),
            "put": lambda: store.put("b", source, stream=stream),
            "put from the host": lambda: store.put("b", b"abc", stream=stream),
            "commit": lambda: draft.commit(stream=stream),
            "empty": lambda: pool.empty(4, "int32", stream=stream),
            "pool.record_stream": lambda: pool.record_stream(pool.empty(4, "int32"), stream),
            "send": lambda: sender.send(source, stream=stream),
            "reserve": lambda: sender.reserve(specs, stream=stream),
            "recv": lambda: receiver.recv(60, stream=stream),
            "message.record_stream": lambda: message.record_stream(stream),
            "all_reduce": lambda: group.all_reduce(source, stream=stream),
        }
        yield {name: groups.error_of(call) for name, call in calls.items()}
        group.barrier()
        group.check()
        yield draft.commit(), receiver.recv(60).sequence - message.sequence, "b" in store

    peer = spawn(user)
    for name, (kind, text) in peer.step().items():
        assert kind == "InvalidArgument" and "another context" in text, (name, kind, text)
    assert peer.step() == (1, 1, False)


def test_a_stream_of_a_green_context_orders_the_work(spawn, cuda):
    def user(store, rig):
        zeros = np.zeros(8, "uint8")
        source = rig.tensor(zeros)
        with rig.on() as driver:
            if (stream := driver.green_stream()) is None:
                yield None
            driver.stall(stream, 0.2)
        rig.fill(source, 7, stream, wait=False)
        store.put("a", rig.tensor(zeros[::2]), stream=stream)
        yield rig.read_bytes(store.get("a").tensor)

    if (seen := spawn(user).step()) is None:
        pytest.skip("this driver has no green contexts")
    assert seen == b"\7" * 4


def test_put_comes_after_the_threads_own_stream(store, rig):
    source = rig.tensor(np.zeros(8, "uint8"))
    with rig.on() as driver:
        driver.stall(PER_THREAD_STREAM, 0.2)
        driver.fill(source.data_ptr, 7, 8, PER_THREAD_STREAM)
    store.put("a", source, stream=PER_THREAD_STREAM)
    assert rig.read_bytes(store.get("a").tensor) == b"\7" * 8


def test_a_message_dropped_by_another_thread_waits_for_the_receiving_threads_stream(store, rig):
    result = rig.tensor(np.zeros(8, "uint8"))
    sender = store.sender("c", device=rig.device, capacity=1 << 20, depth=1)
    receiver = store.receiver("c")
    sender.send(b"\7" * 8)
    held = [receiver.recv(60, stream=PER_THREAD_STREAM)]
    with rig.on() as driver:
        driver.stall(PER_THREAD_STREAM, 0.3)
        driver.copy(result.data_ptr, held[0].tensor.data_ptr, 8, PER_THREAD_STREAM)
    thread = threading.Thread(target=held.clear)
    thread.start()
    thread.join()
    sender.send(b"\0" * 8, timeout=60)
    with rig.on() as driver:
        driver.wait(PER_THREAD_STREAM)
    assert rig.read_bytes(result) == b"\7" * 8


def test_a_block_is_not_handed_to_another_threads_stream_while_it_is_in_use(rig):
    pool, result = tensorshm.Pool(rig.device), rig.tensor(np.zeros(8, "uint8"))
    first = pool.empty(8, "uint8", stream=PER_THREAD_STREAM)
    with rig.on() as driver:
        driver.fill(first.data_ptr, 7, 8, PER_THREAD_STREAM)
        driver.stall(PER_THREAD_STREAM, 0.3)
        driver.copy(result.data_ptr, first.data_ptr, 8, PER_THREAD_STREAM)
    del first
    thread = threading.Thread(
        target=lambda: rig.fill(
            pool.empty(8, "uint8", stream=PER_THREAD_STREAM), 0, PER_THREAD_STREAM
        )
    )
    thread.start()
    thread.join()
    with rig.on() as driver:
        driver.wait(PER_THREAD_STREAM)
    assert rig.read_bytes(result) == b"\7" * 8


def test_the_driver_gives_each_thread_a_stream_of_its_own(rig):
    if not rig.driver.is_standin:
        pytest.skip("this checks the stand-in")

    def look():
        with rig.on() as driver:
            seen.append(driver.busy(PER_THREAD_STREAM))

    seen, go_on = [], threading.Event()
    with rig.on() as driver:
        driver.hold(PER_THREAD_STREAM, go_on)
        thread = threading.Thread(target=look)
        thread.start()
        thread.join()
        look()
        go_on.set()
        driver.wait(PER_THREAD_STREAM)
    assert seen == [False, True]


def test_the_driver_launches_no_kernel_on_a_stream_of_another_context(spawn, cuda):
    def user(store, rig):
        with rig.on() as driver:
            stream = driver.stream_of_another_context()
            yield groups.error_of(driver.write_byte, driver.allocate(256), stream)

    kind, text = spawn(user).step()
    assert kind == "DriverError" and "cuLaunchKernel" in text


@pytest.mark.needs("virtual_memory")
def test_the_driver_faults_a_collective_that_writes_to_read_only_memory(rig, spawn):
    def rank(store, rig, interface):
        store.put("a", bytes(16), device=rig.device)
        tensor = store.get("a").tensor
        interface["data"] = tensor.data_ptr, False
        disguised = types.SimpleNamespace(__cuda_array_interface__=interface)
        group = store.group("g", rank=0, size=1, device=rig.device)
        with rig.on() as driver:
            groups.error_of(group.all_reduce, disguised)  # The fault may come during the call.
            yield groups.error_of(driver.wait)[1]

    if not rig.driver.is_standin:
        pytest.skip("this checks the stand-in's twins of the kernels")
    assert spawn(rank, {"version": 3, "shape": (4,), "typestr": "<i4"}).step().endswith(" 700")
