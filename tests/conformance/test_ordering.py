"""Nothing is read too early or released too soon (hazards 3 and 8)."""

import ctypes
import mmap
import os
import signal
import threading
import time

import numpy as np
import pytest

import tensorshm
from support.peers import eventually

SIZE = 1 << 20


def holders(store):
    return store.list("a")[0].holders


@pytest.mark.gpu
@pytest.mark.parametrize("target", ["cuda:0", "cpu"])
@pytest.mark.parametrize("named_by", ["argument", "array"])
def test_put_comes_after_a_late_side_stream(store, rig, target, named_by):
    source = rig.tensor(np.zeros(SIZE, "uint8"))
    stream = rig.late_stream(0.2)
    rig.fill(source, 7, stream, wait=False)
    if named_by == "array":
        source.__cuda_array_interface__["stream"] = stream
    store.put("a", source, device=target, stream=stream if named_by == "argument" else None)
    assert (rig.read(store.get("a").tensor) == 7).all()


@pytest.mark.gpu
def test_put_of_pinned_host_memory_comes_after_the_stream_that_fills_it(store, rig):
    pinned = np.frombuffer(mmap.mmap(-1, SIZE, mmap.MAP_PRIVATE), "uint8")
    source = rig.tensor(np.full(SIZE, 7, "uint8"))
    with rig.on() as driver:
        driver.pin(pinned)
        stream = rig.late_stream(0.2)
        driver.copy(pinned.ctypes.data, source.data_ptr, SIZE, stream)
    store.put("a", pinned, stream=stream)
    assert bytes(store.get("a").tensor) == b"\7" * SIZE


@pytest.mark.gpu
@pytest.mark.parametrize("names_stream", [False, True])
def test_commit_comes_after_a_late_side_stream(store, rig, names_stream):
    draft = store.create("a", {"x": (SIZE, "uint8")}, device=rig.device)
    stream = rig.late_stream(0.2)
    rig.fill(draft["x"], 7, stream, wait=False)
    draft.commit(stream=stream if names_stream else None)
    assert (rig.read(store.get("a").tensor) == 7).all()


@pytest.mark.gpu
@pytest.mark.parametrize("from_thread", [False, True])
def test_a_drop_returns_at_once_and_queued_work_still_ends_correctly(store, rig, from_thread):
    result = rig.tensor(np.zeros(SIZE, "uint8"))
    store.put("a", np.full(SIZE, 7, "uint8"), device=rig.device)
    held = [store.get("a").tensor]
    store.remove("a")
    stream = rig.late_stream(1)
    with rig.on() as driver:
        driver.copy(result.data_ptr, held[0].data_ptr, SIZE, stream)
        if from_thread:
            thread = threading.Thread(target=held.clear)
            thread.start()
            thread.join()
        held.clear()
        assert driver.busy(stream)
        store.put("a", np.full(SIZE, 9, "uint8"), device=rig.device)
        driver.wait(stream)
    assert rig.read_bytes(result) == b"\7" * SIZE


@pytest.mark.parametrize("max_version", [None, (1, 0)])
def test_an_unconsumed_capsule_holds_the_memory_and_lets_go_once(store, rig, max_version):
    store.put("a", b"abc", device=rig.device)
    capsule = store.get("a").tensor.__dlpack__(max_version=max_version)
    assert ("dltensor_versioned" in repr(capsule)) == (max_version is not None)
    assert holders(store)
    del capsule
    assert eventually(lambda: not holders(store))


def test_a_consumer_may_call_the_deleter_without_the_gil(store, rig):
    store.put("a", b"abc", device=rig.device)
    capsule = ctypes.py_object(store.get("a").tensor.__dlpack__(max_version=(1, 0)))
    api = ctypes.PyDLL(None)
    api.PyCapsule_GetPointer.restype = ctypes.c_void_p
    managed = api.PyCapsule_GetPointer(capsule, b"dltensor_versioned")
    api.PyCapsule_SetName(capsule, b"used_dltensor_versioned")
    del capsule
    assert holders(store)
    _, _, deleter, flags = (ctypes.c_uint64 * 4).from_address(managed)
    assert flags == 1, "read-only"
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(deleter)(managed)
    assert eventually(lambda: not holders(store))


def test_every_special_stream_value_is_handled_as_dlpack_says(store, rig):
    store.put("a", b"abc", device=rig.device)
    tensor = store.get("a").tensor
    allowed = [None, -1]
    if rig.is_gpu:
        allowed += [rig.late_stream(0), *{"cuda": [1, 2], "hip": [0]}[rig.kind]]
    for stream in allowed:
        assert "dltensor" in repr(tensor.__dlpack__(stream=stream))
    for stream in {0, 1, 2, -2} - set(allowed):
        with pytest.raises(tensorshm.InvalidArgument, match="stream"):
            tensor.__dlpack__(stream=stream)
    with pytest.raises(BufferError):
        tensor.__dlpack__(dl_device=(4, 0))


def test_exit_is_clean_with_work_queued_and_threads_waiting(store, rig, spawn):
    def user(store, rig):
        def churn():
            while True:
                store.get("a").close()

        def make_for_ever():
            while True:
                time.sleep(0.001)

        waits = [
            lambda: store.get("never", timeout=None),
            lambda: store.get_or_create("b", make_for_ever),
        ]
        for body in (churn, churn, *waits):
            threading.Thread(target=body, daemon=True).start()
        time.sleep(0.05)
        tensor = store.get("a").tensor
        if rig.is_gpu:
            rig.late_stream(0.3)
        yield tensor.nbytes

    store.put("a", b"abc", device=rig.device)
    peer = spawn(user)
    assert peer.step() == 3
    peer.finish()


@pytest.mark.parametrize("wait", ["get", "remove", "get_or_create", "put"])
def test_every_wait_answers_ctrl_c(store, rig, spawn, wait):
    def waiter(store, rig, wait):
        held = store.get("a")
        source = rig.tensor(np.zeros(4))
        waits = {
            "get": lambda: store.get("never", timeout=None),
            "remove": lambda: store.remove("a", wait=600),
            "get_or_create": lambda: store.get_or_create(
                "b", lambda: store.get_or_create("b", dict)
            ),
            "put": lambda: store.put("b", source, stream=rig.late_stream(30)),
        }
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        start = time.monotonic()
        try:
            waits[wait]()
        except KeyboardInterrupt:
            yield time.monotonic() - start < 25, "b" in store, held.nbytes

    if wait == "put" and not rig.is_gpu:
        pytest.skip("the host has no streams")
    store.put("a", b"abc", device=rig.device)
    assert spawn(waiter, wait).step() == (True, False, 3)
