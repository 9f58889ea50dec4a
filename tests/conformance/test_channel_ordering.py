"""A channel and streams: nothing arrives too early, and no space returns too soon."""

import os
import signal
import threading
import weakref

import numpy as np
import pytest

import tensorshm
from support.channels import post, value_of
from support.peers import eventually

pytestmark = pytest.mark.gpu
SIZE = 1 << 20


@pytest.mark.parametrize("copies", [False, True])
def test_a_sender_does_not_wait_for_its_stream_and_the_message_does(store, rig, copies):
    source = rig.tensor(np.zeros(SIZE, "uint8"))
    with store.sender("c", device=rig.device) as tx, store.receiver("c") as rx:
        stream = rig.late_stream(1)
        if copies:
            rig.fill(source, 7, stream, wait=False)
            tx.send(source, stream=stream)
        else:
            post(tx, rig, 7, SIZE, stream)
        with pytest.raises(tensorshm.Timeout, match="stream has yet to finish"):
            rx.recv(0)
        assert value_of(rig, rx.recv(30)) == 7


def test_a_message_on_a_quick_stream_does_not_overtake(store, rig):
    with store.sender("c", device=rig.device) as tx, store.receiver("c") as rx:
        post(tx, rig, 1, stream=rig.late_stream(0.2))
        post(tx, rig, 2, stream=rig.late_stream(0))
        assert [value_of(rig, rx.recv(30)) for _ in range(2)] == [1, 2]


def test_what_was_sent_is_kept_until_it_is_copied_and_no_longer(store, rig):
    source = rig.tensor(np.zeros(SIZE, "uint8"))
    alive = weakref.ref(source)
    with store.sender("c", device=rig.device) as tx:
        tx.send(source, stream=rig.late_stream(1))
        del source
        assert alive() is not None
        assert eventually(lambda: alive() is None)


@pytest.mark.parametrize("device", [None, "cpu", "cuda:0"])
def test_an_empty_message_is_a_fence_for_memory_that_is_shared_otherwise(store, rig, spawn, device):
    def reader(store, rig):
        shared, rx = store.get("shared").tensor, store.receiver("c")
        yield
        rx.recv(30)
        yield set(rig.read_bytes(shared))

    store.put("shared", bytes(SIZE), device=rig.device, writable=True)
    shared = store.get("shared", writable=True).tensor
    peer = spawn(reader)
    peer.step()
    with store.sender("c", device=device, capacity=1) as tx:
        stream = rig.late_stream(0.3)
        rig.fill(shared, 7, stream, wait=False)
        tx.send({}, stream=stream)
        assert peer.step() == {7}


@pytest.mark.parametrize("mode", ["queue", "broadcast"])
@pytest.mark.parametrize("named_by", ["recv", "record_stream", "both"])
def test_space_returns_only_when_the_receivers_streams_have_passed(store, rig, mode, named_by):
    result = rig.tensor(np.zeros(SIZE, "uint8"))
    rx = store.receiver("c")
    with store.sender("c", device=rig.device, depth=1, mode=mode) as tx:
        post(tx, rig, 1, SIZE)
        stream = rig.late_stream(1)
        with rx.recv(30, None if named_by == "record_stream" else stream) as message:
            if named_by != "recv":
                message.record_stream(rig.late_stream(0) if named_by == "both" else stream)
            with rig.on() as driver:
                driver.copy(result.data_ptr, message.tensor.data_ptr, SIZE, stream)
        with rig.on() as driver:
            assert driver.busy(stream)
        post(tx, rig, 2, SIZE)
        with rig.on() as driver:
            driver.wait(stream)
    assert set(rig.read_bytes(result)) == {1}


def test_a_host_messages_space_waits_for_the_stream_given_to_recv(store, rig):
    with store.sender("c", depth=1) as tx, store.receiver("c") as rx:
        tx.send(b"1")
        stream = rig.late_stream(0.3)
        rx.recv(30, stream)
        tx.send(b"2", timeout=30)
        with rig.on() as driver:
            assert eventually(lambda: not driver.busy(stream), 0.05)


def test_a_lossy_receiver_is_not_starved_by_a_sender_that_runs_ahead_of_its_gpu(store, rig, spawn):
    def sender(store, rig):
        stream = rig.late_stream(0)
        with store.sender("c", device=rig.device, mode="broadcast", depth=4) as tx:
            while True:
                with rig.on() as driver:
                    driver.stall(stream, 0.002)
                tx.send({}, stream=stream)
                if tx.send({}, stream=stream) == 21:
                    yield

    rx = store.receiver("c", keep_last=1)
    peer = spawn(sender)
    peer.step()
    peer.resume()
    sequences = [rx.recv(30).sequence for _ in range(30)]
    assert sequences == sorted(set(sequences))


@pytest.mark.two_gpus
def test_tensors_and_streams_of_another_gpu_are_ordered_too(store, rig):
    source = rig.tensor(np.zeros(SIZE, "uint8"))
    with store.sender("c", device="cuda:1", depth=1) as tx, store.receiver("c") as rx:
        stream = rig.late_stream(0.2)
        rig.fill(source, 7, stream, wait=False)
        tx.send({"far": source, "near": rig.tensor(np.ones(4, "uint8"), 1)}, stream=stream)
        stream = rig.late_stream(0.3)
        with rx.recv(30, stream) as message:
            assert message["far"].device == f"{rig.kind}:1"
            assert [set(rig.read_bytes(tensor)) for tensor in message.values()] == [{7}, {1}]
        tx.send({}, timeout=30)
        with rig.on() as driver:
            assert eventually(lambda: not driver.busy(stream), 0.05)


@pytest.mark.parametrize("tensors", [{}, {"ids": b"ids"}])
def test_a_message_in_host_memory_comes_after_the_default_stream(store, rig, tensors):
    with store.sender("c", device="cpu") as tx, store.receiver("c") as rx, rig.on() as driver:
        tx.send({})
        rx.recv(30)
        driver.stall(0, 0.5)
        tx.send(tensors)
        with pytest.raises(tensorshm.Timeout):
            rx.recv(0)
        rx.recv(30)


def test_space_waits_for_a_stream_that_only_a_dlpack_consumer_named(store, rig):
    result = rig.tensor(np.zeros(SIZE, "uint8"))
    with store.sender("c", device=rig.device, depth=1) as tx, store.receiver("c") as rx:
        post(tx, rig, 1, SIZE)
        stream = rig.late_stream(0.3)
        with rx.recv(30) as message, rig.on() as driver:
            message.tensor.__dlpack__(stream=stream)
            driver.copy(result.data_ptr, message.tensor.data_ptr, SIZE, stream)
            driver.destroy_stream(stream)
        post(tx, rig, 2, SIZE)
    assert set(rig.read_bytes(result)) == {1}


def test_ctrl_c_ends_the_wait_of_a_sender_that_is_dropped(store, spawn):
    def sender(store, rig):
        tx = store.sender("c")
        tx.send({}, stream=rig.late_stream(5))
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        try:
            del tx
            threading.Event().wait(1)
        except KeyboardInterrupt:
            yield "interrupted"

    assert spawn(sender).step() == "interrupted"
