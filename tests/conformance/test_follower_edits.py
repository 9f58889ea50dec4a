"""A follower that changes its name, or writes the next version at its own addresses."""

import numpy as np
import pytest

import tensorshm
from support.peers import eventually

MIB = 1 << 20

pytestmark = pytest.mark.needs("virtual_memory")


def publish(store, rig, name, value, size=MIB, **options):
    arrays = {"x": np.full(size, value, "uint8"), "y": np.full(3, value, "uint8")}
    store.put(name, arrays, device=rig.device, metadata={"value": str(value)}, **options)


def values(rig, tensors):
    return [set(rig.read_bytes(tensors[key])) for key in "xy"]


def test_switch_follows_another_name_under_the_same_tensors(store, rig):
    publish(store, rig, "a", 1)
    publish(store, rig, "b", 2)
    live = store.follow("a")
    tensors = dict(live)
    live.switch("b")
    assert (live.name, live.metadata, values(rig, tensors)) == ("b", {"value": "2"}, [{2}, {2}])
    assert not store.info("a").holders
    publish(store, rig, "a", 3)
    assert not live.refresh()
    publish(store, rig, "b", 4)
    assert live.refresh() and values(rig, tensors) == [{4}, {4}]
    live.sleep()
    live.switch("a")
    assert not live.asleep and values(rig, tensors) == [{3}, {3}]


def test_a_switch_that_fails_changes_nothing(store, rig):
    publish(store, rig, "a", 1)
    publish(store, rig, "small", 2, size=8)
    live = store.follow("a")
    with pytest.raises(tensorshm.NotFound):
        live.switch("missing")
    with pytest.raises(tensorshm.Conflict, match=r"cannot switch to 'small'.*shape"):
        live.switch("small")
    assert (live.name, live.stale, values(rig, live)) == ("a", False, [{1}, {1}])


@pytest.mark.parametrize("name", ["a", "b"])
def test_an_edit_is_seen_by_others_only_once_it_is_whole(store, rig, name):
    publish(store, rig, "a", 1)
    live, other = store.follow("a"), store.follow("a")
    tensors = dict(live)
    with live.edit(name, evictable=True) as metadata:
        rig.fill(tensors["y"], 7)
        metadata["step"] = "1"
        assert values(rig, tensors) == [{1}, {7}] and values(rig, other) == [{1}, {1}]
        assert [(it.name, it.version) for it in store.list()] == [("a", 1)]
        for change in live.refresh, live.sleep, lambda: live.switch("a"):
            with pytest.raises(tensorshm.Conflict, match="is being edited"):
                change()
    assert (live.name, live.stale, live.metadata) == (name, False, {"value": "1", "step": "1"})
    assert store.info(name).evictable and values(rig, other) == [{1}, {1}]
    other.switch(name)
    assert values(rig, tensors) == values(rig, other) == [{1}, {7}]


@pytest.mark.parametrize("asleep", [False, True])
def test_an_edit_that_fails_puts_back_what_was_there(store, rig, asleep):
    publish(store, rig, "a", 1)
    live = store.follow("a")
    if asleep:
        live.sleep()
    with pytest.raises(ZeroDivisionError), live.edit("b", copy=False):
        assert values(rig, live) == [{0}, {0}]
        raise ZeroDivisionError
    with pytest.raises(tensorshm.InvalidArgument), live.edit("b") as metadata:
        metadata["step"] = 1
    assert (live.name, live.asleep, "b" in store) == ("a", asleep, False)
    live.refresh()
    assert values(rig, live) == [{1}, {1}]
    eventually(lambda: store.usage()[rig.device].used_bytes < 3 * MIB)


def test_kept_views_stay_views_in_an_edit(store, rig):
    whole = np.arange(8, dtype="uint8")
    store.put("a", {"x": whole, "y": whole[5:]}, device=rig.device, keep_views=True)
    live = store.follow("a")
    with live.edit("b"):
        rig.fill(live["y"], 0)
    assert list(rig.read_bytes(store.get("b")["x"])) == [0, 1, 2, 3, 4, 0, 0, 0]


@pytest.mark.gpu
def test_a_sleeping_follower_edits_a_parked_version_on_a_gpu_that_fits_one(limited, rig):
    store = limited(6)
    publish(store, rig, "a", 1, size=3 * MIB, evictable=True)
    live = store.follow("a")
    live.sleep()
    store.move("a", "cpu")
    with live.edit("b"):
        rig.fill(live["y"], 7)
    assert values(rig, live) == [{1}, {7}] and store.info("a").devices == ["cpu"]


def test_a_sleeping_follower_does_not_edit_another_version_than_its_own(store, rig):
    publish(store, rig, "a", 1)
    live = store.follow("a")
    live.sleep()
    publish(store, rig, "a", 2)
    with pytest.raises(tensorshm.Conflict, match="has been replaced"), live.edit("b"):
        pass


def test_an_edit_starts_from_the_version_and_not_from_stray_writes_on_the_host(store):
    store.put("a", np.ones(8, "uint8"), device="cpu")
    live = store.follow("a", framework="torch")
    live.tensor.fill_(9)
    with live.edit("b"):
        live.tensor[0] = 2
    assert store.get("b", framework="numpy").tensor.tolist() == [2] + [1] * 7


@pytest.mark.gpu
def test_an_edit_on_a_stream_copies_before_that_streams_later_writes(store, rig):
    publish(store, rig, "a", 1)
    live = store.follow("a")
    stream = rig.late_stream(0.05)
    with live.edit("b", stream=stream):
        rig.fill(live["y"], 7, stream=stream, wait=False)
    assert values(rig, store.get("b")) == [{1}, {7}] and not store.info("a").holders
