"""Writing in place, and making an entry once among many callers."""

import time

import numpy as np
import pytest

import tensorshm


def test_a_draft_starts_zeroed_and_appears_on_a_clean_exit(store, rig):
    specs = {"k": ((2, 3), "int32"), "t": ((2, 3), np.uint8, (1, 2))}
    with store.create("a", specs, device=rig.device, metadata={"m": "1"}) as draft:
        assert not rig.read(draft["k"]).any()
        assert draft["k"].writable
        rig.fill(draft["t"], 5)
        assert "a" not in store
    entry = store.get("a")
    assert (draft.version, entry.metadata, entry["t"].strides) == (1, {"m": "1"}, (1, 2))
    assert (rig.read(entry["t"]) == 5).all()


def test_an_abandoned_draft_publishes_nothing(store, rig):
    specs = {"k": (4, "uint8")}
    with pytest.raises(ZeroDivisionError), store.create("a", specs, device=rig.device):
        raise ZeroDivisionError
    store.create("a", specs, device=rig.device).close()
    assert store.list() == []


def test_with_no_device_a_draft_goes_to_the_gpu_if_there_is_one(store, rig):
    default = store.create("a", {"k": (4, "uint8")})["k"].device
    assert default == rig.device or (default, rig.device) == ("cuda:0", "cpu")


@pytest.mark.needs("virtual_memory")
def test_a_tensor_kept_from_a_draft_cannot_change_the_version(store, rig, spawn):
    def writer(store, rig):
        with store.create("a", {"k": (4, "uint8")}, device=rig.device) as draft:
            kept = draft["k"]
            rig.fill(kept, 1)
        yield kept.writable, rig.read(kept).tolist(), len(store.list()[0].holders)
        try:
            rig.fill(kept, 2)
        finally:
            yield

    peer = spawn(writer)
    assert peer.step() == (False, [1] * 4, 1)
    peer.step()
    assert rig.read(store.get("a")["k"]).tolist() == [1] * 4


def test_a_writable_draft_stays_writable(store, rig):
    with store.create("a", {"k": (4, "uint8")}, device=rig.device, writable=True) as draft:
        kept = draft["k"]
    rig.fill(kept, 3)
    assert rig.read(store.get("a")["k"]).tolist() == [3] * 4
    assert store.get("a", writable=True)["k"].data_ptr == kept.data_ptr


def test_a_draft_that_loses_a_race_keeps_its_data(store, rig):
    draft = store.create("a", {"k": (4, "uint8")}, device=rig.device, if_version=0)
    rig.fill(draft["k"], 3)
    store.put("a", b"first")
    with draft:
        with pytest.raises(tensorshm.Conflict):
            draft.commit()
        store.put("a", draft)
    assert rig.read(store.get("a")["k"]).tolist() == [3] * 4


def maker(store, rig, behaviour):
    ran = []

    def make():
        ran.append(True)
        if behaviour == "hang":
            store.put("making", b"")
            time.sleep(600)
        time.sleep(0.1)
        return {"x": np.arange(3)}

    yield
    entry = store.get_or_create("a", make, device=rig.device)
    yield len(ran), entry.version, rig.read(entry["x"]).tolist()


def start_makers(spawn, count, behaviour):
    makers = [spawn(maker, behaviour) for _ in range(count)]
    [peer.step() for peer in makers]
    [peer.resume() for peer in makers]
    return makers


def test_of_racing_processes_one_makes_the_entry(spawn):
    results = sorted(peer.step() for peer in start_makers(spawn, 4, "work"))
    assert results == [(0, 1, [0, 1, 2])] * 3 + [(1, 1, [0, 1, 2])]


def test_a_waiter_takes_over_from_a_killed_maker(store, spawn):
    (first,) = start_makers(spawn, 1, "hang")
    store.get("making", timeout=60)
    with pytest.raises(tensorshm.Timeout, match="still making"):
        store.get_or_create("a", dict, timeout=0.05)
    waiters = start_makers(spawn, 2, "work")
    time.sleep(0.1)
    first.kill()
    assert sorted(peer.step()[0] for peer in waiters) == [0, 1]


def test_a_makers_error_reaches_its_caller_and_frees_the_claim(store, rig):
    with pytest.raises(ZeroDivisionError):
        store.get_or_create("a", lambda: 1 / 0)
    assert store.get_or_create("a", lambda: b"x", device=rig.device, timeout=0).version == 1


def test_an_entry_with_other_metadata_is_never_served(store, rig, tmp_path):
    np.save(tmp_path / "new.npy", np.ones(2))
    store.put("a", np.zeros(2), metadata={"revision": "1", "note": "x"})
    assert store.get_or_create("a", dict, metadata={"revision": "1"}).version == 1
    for wanted in ({"revision": "2"}, {"absent": ""}):
        with pytest.raises(tensorshm.Conflict, match=next(iter(wanted))):
            store.get_or_create("a", dict, metadata=wanted)
    entry = store.get_or_create(
        "a",
        lambda: tmp_path / "new.npy",
        metadata={"revision": "2"},
        replace=True,
        device=rig.device,
    )
    assert (entry.version, entry.metadata["revision"]) == (2, "2")
    assert rig.read(entry.tensor).tolist() == [1, 1]


def test_a_plain_put_during_make_wins(store):
    entry = store.get_or_create("a", lambda: (store.put("a", b"put"), b"made")[1])
    assert bytes(entry.tensor) == b"put"


def test_a_put_and_a_remove_during_make_only_bring_another_try(store):
    calls = []

    def make():
        calls.append(True)
        if len(calls) == 1:
            store.put("a", b"put")
            store.remove("a")
            raise tensorshm.Conflict("as its own put would have, a moment earlier")
        return b"made"

    assert bytes(store.get_or_create("a", make).tensor) == b"made"
