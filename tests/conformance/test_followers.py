"""Versions at fixed addresses, sleeping, and moving between devices."""

import contextlib
import itertools
import os
import random
import threading
import time

import numpy as np
import pytest

import tensorshm
from support.peers import eventually
from support.system import cli, daemon_pid, is_running

SIZE = 1 << 20

pytestmark = pytest.mark.needs("virtual_memory")


def publish(store, rig, value, size=SIZE, name="a"):
    arrays = {"x": np.full(size, value, "uint8"), "y": np.full(3, value, "uint8")}
    return store.put(name, arrays, device=rig.device, metadata={"value": str(value)})


def value_of(rig, tensors):
    (value,) = {byte for tensor in tensors for byte in set(rig.read_bytes(tensor))}
    return value


def test_refresh_maps_the_newest_version_under_the_same_tensors(store, rig):
    publish(store, rig, 1)
    entry, live = store.get("a"), store.follow("a")
    tensors = list(live.values())
    assert not live.refresh() and not live.stale and not tensors[0].writable
    publish(store, rig, 2)
    publish(store, rig, 3)
    assert live.stale and (value_of(rig, tensors), live.version) == (1, 1)
    assert live.refresh() and not live.refresh()
    assert (value_of(rig, tensors), live.version, live.metadata) == (3, 3, {"value": "3"})
    assert live["x"].data_ptr == tensors[0].data_ptr and value_of(rig, entry.values()) == 1
    store.remove("a")
    assert not live.refresh()
    live.close()
    assert value_of(rig, tensors) == 3


def test_follow_and_refresh_wait_for_a_version(store, rig):
    with pytest.raises(tensorshm.NotFound):
        store.follow("a")
    threading.Timer(0.05, publish, [store, rig, 1]).start()
    live = store.follow("a", timeout=30)
    assert not live.refresh(0.05)
    threading.Timer(0.05, publish, [store, rig, 2]).start()
    assert live.refresh(None) and value_of(rig, live.values()) == 2


def test_equal_specs_fit_however_they_were_copied_in(store, rig, tmp_path):
    def arrays(value):
        tied = np.full((4, 6), value, "uint8")
        return {"b": tied, "a": np.full((1, 5), value, "uint8"), "c": tied, "none": tied[:0]}

    store.put("a", arrays(1), device=rig.device)
    live = store.follow("a")
    tensors = list(live.values())
    store.put("a", {k: rig.tensor(v) for k, v in reversed(arrays(2).items())})
    assert live.refresh() and value_of(rig, tensors) == 2
    stepped = np.full((8, 6), 3, "uint8")[::2]
    store.put("a", {**arrays(3), "b": stepped, "c": stepped}, device=rig.device)
    assert live.refresh() and value_of(rig, tensors) == 3
    store.put("other", arrays(4))
    store.save("other", tmp_path / "file.safetensors")
    store.load("a", tmp_path / "file.safetensors", device=rig.device)
    assert live.refresh() and value_of(rig, tensors) == 4
    assert list(live) == ["b", "a", "c", "none"]


ONES = np.ones((2, 3), "uint8")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"b": None}, "it lacks tensor 'b'"),
        ({"z": ONES * 1}, "it has a new tensor 'z'"),
        ({"b": ONES.astype("int8")}, "'b' is int8, not uint8"),
        ({"b": ONES.reshape(3, 2) * 1}, r"'b' has the shape \[3, 2\], not \[2, 3\]"),
        ({"b": np.asfortranarray(ONES)}, r"'b' has the strides \[1, 2\], not \[3, 1\]"),
        ({"b": ONES}, "'b' is tied to 'a', but in the mapped version it has memory of its own"),
        ({"c": ONES * 1}, "'c' has memory of its own, but in the mapped version it is tied to 'a'"),
    ],
)
def test_another_layout_is_refused_by_its_first_difference(store, rig, changes, words):
    arrays = {"a": ONES, "b": ONES * 1, "c": ONES}
    store.put("a", arrays, device=rig.device)
    live = store.follow("a")
    store.put(
        "a", {k: v for k, v in (arrays | changes).items() if v is not None}, device=rig.device
    )
    with pytest.raises(tensorshm.Conflict, match=words):
        live.refresh()
    assert (live.version, value_of(rig, live.values())) == (1, 1)
    store.put("a", arrays, device=rig.device)
    assert live.refresh()


def test_a_version_that_was_not_copied_cannot_be_followed(store, rig):
    store.put("a", bytes(8), device=rig.device)
    live = store.follow("a")
    store.put("a", tensorshm.Pool(rig.device).empty(8, "uint8"), copy=False)
    for call in live.refresh, lambda: store.follow("a"):
        with pytest.raises(tensorshm.Unsupported, match="copy=False"):
            call()


@pytest.mark.gpu
@pytest.mark.parametrize("call", ["refresh", "sleep"])
def test_work_that_was_queued_before_reads_the_old_version(store, rig, call):
    result = rig.tensor(np.zeros(SIZE, "uint8"))
    publish(store, rig, 1)
    live = store.follow("a")
    publish(store, rig, 2)
    with rig.on() as driver:
        stream = rig.late_stream(0.2)
        driver.copy(result.data_ptr, live["x"].data_ptr, SIZE, stream)
        getattr(live, call)()
        driver.wait(stream)
    assert value_of(rig, [result]) == 1


@pytest.mark.alone
def test_sleep_lets_go_and_a_refresh_that_returns_has_woken_it(store, rig, used_bytes):
    publish(store, rig, 1, 32 << 20)
    live = store.follow("a")
    tensors = list(live.values())
    live.sleep()
    live.sleep()
    assert live.asleep and store.list()[0].holders == []
    assert live.refresh() and not live.asleep and value_of(rig, tensors) == 1
    live.sleep()
    store.remove("a")
    assert eventually(lambda: used_bytes() <= 0)
    with pytest.raises(tensorshm.NotFound):
        live.refresh()
    with pytest.raises(tensorshm.Timeout):
        live.refresh(0.01)
    publish(store, rig, 2, 32 << 20)
    assert live.refresh() and value_of(rig, tensors) == 2


@pytest.mark.alone
def test_killed_trainers_and_engines_see_whole_versions_and_leak_nothing(
    store, rig, spawn, used_bytes
):
    def trainer(store, rig):
        yield
        while True:
            value = (store.get("a").version + 1) % 256
            with store.create(
                "a", {"x": (1 << 20, "uint8"), "y": (3, "uint8")}, device=rig.device
            ) as new:
                for tensor in new.values():
                    rig.fill(tensor, value)
                del tensor

    def engine(store, rig):
        live = store.follow("a")
        tensors = list(live.values())
        yield
        while True:
            live.refresh(30)
            found = np.frombuffer(b"".join(map(rig.read_bytes, tensors)), "uint8")
            assert (found == live.version % 256).all()

    def start(role):
        peer = spawn(role)
        peer.step()
        peer.resume()
        return peer

    publish(store, rig, 1)
    roles, choose = [trainer, engine, engine], random.Random(1)
    running = [start(role) for role in roles]
    for _ in range(8):
        wanted = store.list()[0].version + 25
        assert eventually(lambda wanted=wanted: store.list()[0].version >= wanted)
        victim = choose.randrange(3)
        assert running[victim].process.poll() is None, running[victim].stderr()
        running[victim].kill()
        running[victim] = start(roles[victim])
    for peer in running:
        assert peer.process.poll() is None, peer.stderr()
        peer.kill()
    store.remove("a")
    assert eventually(lambda: used_bytes() <= 0)


def test_a_follower_outlives_its_store_and_is_inert_in_a_forked_child(store, rig, spawn):
    def parent(store, rig):
        live = store.follow("a")
        store.close()
        if (child := os.fork()) == 0:
            with contextlib.suppress(tensorshm.Closed):
                live.sleep()
                os._exit(1)
            os._exit(0)
        yield os.waitpid(child, 0)[1]
        yield live.refresh(30), rig.read_bytes(live["y"])

    publish(store, rig, 1)
    peer = spawn(parent)
    assert peer.step() == 0
    publish(store, rig, 2)
    assert peer.step() == (True, b"\2\2\2")


@pytest.mark.gpu
def test_move_keeps_everything_but_the_place(store, rig):
    tied = np.arange(24, dtype="int16").reshape(4, 6)
    arrays = {"z": tied, "t": tied.T * 2, "a": tied, "none": tied[:0], "big": np.arange(3 << 20)}
    store.put("a", b"")
    store.put("a", arrays, metadata={"k": "v"})
    before = store.get("a")
    for device in rig.device, rig.device, "cpu", rig.device:
        store.move("a", device) if device != "cpu" else cli(store.directory, "move", "a", "cpu")
        entry = store.get("a")
        assert (entry.version, entry.metadata, list(entry)) == (2, {"k": "v"}, list(arrays))
        assert entry["z"].data_ptr == entry["a"].data_ptr and entry["t"].strides == (1, 6)
        for key, array in arrays.items():
            assert entry[key].device == device
            np.testing.assert_array_equal(rig.read(entry[key]), array, strict=True)
    assert before.stale and (rig.read(before["z"]) == tied).all()
    assert "2 (old)" in cli(store.directory, "ls").stdout
    assert store.put("a", b"", if_version=2) == 3


@pytest.mark.gpu
@pytest.mark.alone
def test_models_take_turns_on_a_gpu_at_their_own_addresses(store, rig, used_bytes):
    size, models = 64 << 20, {}
    for value, name in enumerate("ab"):
        publish(store, rig, value, size, name)
        live = store.follow(name)
        models[name] = live, live["y"], value
        live.sleep()
        store.move(name, "cpu")
        assert used_bytes() < size
    for name in "abab":
        live, tensor, value = models[name]
        with pytest.raises(tensorshm.Conflict, match=f"is on cpu, not {rig.device}; move it back"):
            live.refresh()
        store.move(name, rig.device)
        assert live.refresh() and (value_of(rig, [tensor]), live.version) == (value, 1)
        assert size <= used_bytes() < 2 * size
        live.sleep()
        store.move(name, "cpu")


@pytest.mark.gpu
def test_a_moved_entry_stays_transient_and_outlives_the_server(store, rig, spawn):
    def owner(store, rig):
        yield store.put("a", b"abc", transient=True)

    peer = spawn(owner)
    peer.step()
    store.move("a", "cuda:0")
    os.kill(server := daemon_pid(store.directory), 9)
    assert eventually(lambda: not is_running(server)) and store.list()[0].devices == [rig.device]
    peer.kill()
    assert "a" not in store


@pytest.mark.gpu
def test_a_writable_entry_is_moved_only_while_nobody_could_write_to_it(store, rig):
    store.put("a", b"abc", device=rig.device, writable=True)
    with store.get("a", writable=True), pytest.raises(tensorshm.Conflict, match=str(os.getpid())):
        store.move("a", "cpu")
    store.move("a", "cpu")
    assert bytes(store.get("a", writable=True).tensor) == b"abc"


@pytest.mark.gpu
def test_no_write_is_lost_to_a_move(store, rig, spawn):
    def writer(store, rig):
        yield
        for value in range(1, 40):
            with store.get("a", writable=True) as entry:
                assert rig.read_bytes(entry["small"]) == bytes([value - 1])
                if entry["small"].device == "cpu":
                    memoryview(entry["small"])[0] = value
                else:
                    rig.fill(entry["small"], value)
            time.sleep(value * 0.001)
        yield store.put("done", b"")

    store.put("a", {"small": b"\0", "large": bytes(8 << 20)}, writable=True)
    peer = spawn(writer)
    peer.step()
    peer.resume()
    for device in itertools.cycle([rig.device, "cpu"]):
        if "done" in store or peer.process.poll() is not None:
            break
        with contextlib.suppress(tensorshm.Conflict):
            store.move("a", device)
    assert peer.step() == 1
    store.put("a", tensorshm.Pool("cpu").empty(1, "uint8"), copy=False, writable=True)
    with pytest.raises(tensorshm.Unsupported, match="writes would be lost"):
        store.move("a", rig.device)


@pytest.mark.two_gpus
def test_an_entry_on_several_devices_is_followed_and_gathered(store, rig):
    def put(value):
        array = np.full(8, value, "uint8")
        store.put("a", {"host": array, "zero": rig.tensor(array), "one": rig.tensor(array, 1)})

    put(1)
    live = store.follow("a")
    put(2)
    assert live.refresh() and value_of(rig, live.values()) == 2
    store.move("a", "cuda:1")
    assert (
        store.list()[0].devices == [f"{rig.kind}:1"] and value_of(rig, store.get("a").values()) == 2
    )
    with pytest.raises(tensorshm.Conflict, match="gathered it from several devices"):
        live.refresh()


@pytest.mark.gpu
@pytest.mark.alone
def test_a_move_that_does_not_fit_changes_nothing_and_names_who_is_there(store, rig):
    store.put("parked", bytes(256 << 20))
    publish(store, rig, 1, name="resident")
    _held = store.get("resident")
    with rig.on() as driver:
        ballast = driver.allocate(driver.free_bytes() - (128 << 20))
        try:
            with pytest.raises(tensorshm.OutOfMemory, match=f"'resident'.*held by {os.getpid()}"):
                store.move("parked", rig.device)
        finally:
            driver.free(ballast)
    assert store.list("parked")[0].devices == ["cpu"]


def test_move_refuses_what_is_no_entry_or_no_device(store):
    store.put("a", b"abc")
    store.move("a", "cpu")
    with pytest.raises(tensorshm.NotFound):
        store.move("b", "cpu")
    with pytest.raises(tensorshm.InvalidArgument, match="needs a device"):
        store.move("a", None)
    cli(store.directory, "move", "a", "gpu", status=2)
