"""Publishing, versions and waiting."""

import pickle
import threading
import time

import numpy as np
import pytest

import tensorshm
from support.peers import eventually


def test_another_process_reads_what_was_put(store, rig, spawn):
    def reader(store, rig):
        entry = store.get("model")
        yield {key: (rig.read(t), t.device, t.writable) for key, t in entry.items()}, entry.metadata

    arrays = {"z": np.arange(6.0).reshape(2, 3), "a": np.array([True, False])}
    tensors = {key: rig.tensor(array) for key, array in arrays.items()}
    assert store.put("model", tensors, metadata={"step": "7"}) == 1
    seen, metadata = spawn(reader).step()
    assert list(seen) == ["z", "a"]
    assert metadata == {"step": "7"}
    for key, (array, device, writable) in seen.items():
        np.testing.assert_array_equal(array, arrays[key], strict=True)
        assert (device, writable) == (rig.device, False)


def test_an_entry_is_a_read_only_mapping(store, rig):
    store.put("one", np.arange(4, dtype="int16"), device=rig.device)
    with store.get("one") as entry:
        assert (entry.name, entry.version, entry.nbytes, len(entry)) == ("one", 1, 8, 1)
        assert "data" in entry and 3 not in entry and entry.get("other") is None
        tensor = entry.tensor
        with pytest.raises(KeyError, match="'other'"):
            entry["other"]
        with pytest.raises(TypeError):
            entry["data"] = tensor
    with pytest.raises(tensorshm.Closed):
        entry["data"]
    assert (tensor.shape, tensor.strides, tensor.dtype, tensor.nbytes) == ((4,), (1,), "int16", 8)
    assert rig.read(tensor).tolist() == [0, 1, 2, 3]


def test_versions_grow_and_old_readers_keep_theirs(store, rig):
    store.put("a", np.full(3, 1), device=rig.device)
    old = store.get("a")
    assert not old.stale
    assert store.put("a", np.full(5, 2), device=rig.device) == 2
    assert old.stale
    store.remove("a")
    assert "a" not in store
    assert store.put("a", np.full(3, 3), device=rig.device) == 3
    assert rig.read(old.tensor).tolist() == [1, 1, 1]


def test_if_version_acts_only_on_that_version(store, rig):
    data = rig.tensor(np.zeros(1))
    assert store.put("a", data, if_version=0) == 1
    for wrong in (0, 2):
        with pytest.raises(tensorshm.Conflict, match="at version 1"):
            store.put("a", data, if_version=wrong)
        with pytest.raises(tensorshm.Conflict):
            store.remove("a", if_version=wrong)
    assert store.put("a", data, if_version=1) == 2
    store.remove("a", if_version=2)
    with pytest.raises(tensorshm.NotFound):
        store.remove("a")


def test_racing_compare_and_swap_loses_no_update(store, rig):
    def add_five():
        for _ in range(5):
            while True:
                entry = store.get("count")
                try:
                    value = rig.read(entry.tensor) + 1
                    store.put("count", value, device=rig.device, if_version=entry.version)
                    break
                except tensorshm.Conflict:
                    pass

    store.put("count", np.zeros(1), device=rig.device)
    threads = [threading.Thread(target=add_five) for _ in range(4)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert rig.read(store.get("count").tensor) == 20


def test_get_waits_for_a_publisher(store, rig):
    with pytest.raises(tensorshm.NotFound, match="'late'"):
        store.get("late")
    with pytest.raises(tensorshm.Timeout, match="'late'"):
        store.get("late", timeout=0.05)
    threading.Timer(0.1, store.put, ("late", np.ones(2)), {"device": rig.device}).start()
    assert rig.read(store.get("late", timeout=None).tensor).tolist() == [1, 1]


def test_tied_tensors_are_stored_once_and_slices_are_not_mistaken_for_them(store, rig):
    weight = np.arange(1000.0)
    store.put(
        "a", {"x": rig.tensor(weight), "head": rig.tensor(weight[:10]), "y": rig.tensor(weight)}
    )
    entry = store.get("a")
    assert entry["x"].data_ptr == entry["y"].data_ptr != entry["head"].data_ptr
    assert entry.nbytes == 8080
    assert all(tensor.data_ptr % 256 == 0 for tensor in entry.values())


def test_tensors_stay_on_their_own_devices_by_default(store, rig):
    store.put("a", {"host": np.arange(3), "device": rig.tensor(np.arange(4))})
    entry = store.get("a")
    assert (entry["host"].device, entry["device"].device) == ("cpu", rig.device)
    assert store.list()[0].devices == sorted({"cpu", rig.device})
    store.put("b", entry, device=rig.device)
    assert [rig.read(t).tolist() for t in store.get("b").values()] == [[0, 1, 2], [0, 1, 2, 3]]


def test_writers_share_a_writable_entry(store, rig, spawn):
    def writer(store, rig):
        rig.fill(store.get("cache", writable=True).tensor, 7)
        yield

    store.put("fixed", bytes(4), device=rig.device)
    with pytest.raises(PermissionError, match="writable=True"):
        store.get("fixed", writable=True)
    store.put("cache", bytes(4), device=rig.device, writable=True)
    reader = store.get("cache").tensor
    spawn(writer).step()
    assert rig.read(reader).tolist() == [7] * 4


@pytest.mark.needs("virtual_memory")
def test_a_write_through_a_readers_mapping_fails_in_that_process_alone(store, rig, spawn):
    def vandal(store, rig):
        tensor = store.get("a").tensor
        yield
        rig.fill(tensor, 7)
        yield

    store.put("a", bytes(4), device=rig.device)
    peer = spawn(vandal)
    peer.step()
    with pytest.raises(AssertionError, match="the peer ended"):
        peer.step()
    assert rig.read(store.get("a").tensor).tolist() == [0] * 4


@pytest.mark.parametrize("ending", ["finish", "kill"])
def test_a_transient_entry_ends_with_its_publisher(store, rig, spawn, ending):
    def publisher(store, rig):
        for name in ("gone", "replaced"):
            store.put(name, b"abc", device=rig.device, transient=True)
        store.put("kept", b"abc")
        store.close()
        yield

    peer = spawn(publisher)
    peer.step()
    tensor = store.get("gone").tensor
    store.put("replaced", b"new")
    getattr(peer, ending)()
    assert [entry.name for entry in store.list()] == ["kept", "replaced"]
    assert rig.read_bytes(tensor) == b"abc"


def test_list_shows_entries_and_holders(store, rig, spawn):
    def holder(store, rig):
        first, second = store.get("m/1"), store.get("m/1")
        yield
        first.close()
        second.close()
        yield

    for name in [f"m/{i}" for i in range(40)] + ["other"]:
        store.put(name, {"x": np.zeros(3), "y": b"ab"}, device=rig.device, metadata={"n": name})
    peer = spawn(holder)
    peer.step()
    assert [entry.name for entry in store.list("m/")] == sorted(f"m/{i}" for i in range(40))
    info = store.list("m/1")[0]
    assert (info.version, info.nbytes, info.tensor_count) == (1, 26, 2)
    assert (info.devices, info.metadata) == ([rig.device], {"n": "m/1"})
    assert [(pid, "python" in command) for pid, command in info.holders] == [(peer.pid, True)]
    peer.step()
    assert eventually(lambda: not store.list("m/1")[0].holders)


def test_remove_can_wait_for_holders(store, rig):
    store.put("a", b"1", device=rig.device)
    entry = store.get("a")
    with pytest.raises(tensorshm.Timeout, match="still held by process"):
        store.remove("a", wait=0.05)
    store.put("a", b"2", device=rig.device)
    closed_at = []
    threading.Timer(0.1, lambda: (closed_at.append(time.monotonic()), entry.close())).start()
    store.remove("a", wait=30)
    assert closed_at


def test_a_store_and_an_entry_pickle_by_reference(store, rig, spawn):
    def reader(_, rig, entry):
        yield rig.read(entry.tensor).sum()

    store.put("a", np.ones(100_000), device=rig.device)
    pickled = pickle.dumps(store.get("a"))
    assert len(pickled) < 500
    assert spawn(reader, store.get("a")).step() == 100_000
    pickle.loads(pickle.dumps(store)).put("a", b"new")
    assert (pickle.loads(pickled).version, store.get("a").version) == (1, 2)


def test_too_much_memory_is_refused_and_changes_nothing(store, rig):
    store.put("a", b"old", device=rig.device)
    with pytest.raises(MemoryError, match="TiB"):
        store.create("a", {"x": ((1 << 41,), "uint8")}, device=rig.device)
    assert rig.read_bytes(store.get("a").tensor) == b"old"
