"""Where vLLM engines' entries lie and when they go. This part needs no vLLM."""

import numpy as np
import pytest

import tensorshm
from tensorshm.vllm._entries import Tenancy, remove_superseded

MIB = 1 << 20

pytestmark = pytest.mark.needs("virtual_memory")


def publish(store, rig, name, value=1, **metadata):
    metadata = {"checkpoint": name, "model": "m", "files": "1", "variant": "v"} | metadata
    weights = {"w": np.full(3 * MIB, value, "uint8")}
    store.put(name, weights, device=rig.device, metadata=metadata, evictable=True)
    return metadata


def engine(store, rig, name="vllm/m"):
    return Tenancy(store, name, rig.device, framework=None)


def value(rig, tenancy):
    (byte,) = set(rig.read_bytes(tenancy.follower["w"], 0, 4096))
    return byte


def places(store):
    return {it.name: it.devices[0] for it in store.list() if it.nbytes}


def test_the_last_engine_to_sleep_parks_the_entry(store, rig):
    publish(store, rig, "vllm/m")
    first, second = engine(store, rig), engine(store, rig)
    first.sleep()
    assert places(store) == {"vllm/m": rig.device} and value(rig, second) == 1
    second.sleep()
    assert places(store) == {"vllm/m": "cpu"}
    third = engine(store, rig)
    first.wake()
    second.wake()
    assert [value(rig, it) for it in (first, second, third)] == [1] * 3
    assert store.usage()[rig.device].used_bytes < 5 * MIB and len(store.list()) == 1


def test_superseded_entries_go_unless_an_engine_needs_them(store, rig):
    for name in "awake", "asleep", "idle":
        publish(store, rig, f"vllm/{name}", files="0")
    publish(store, rig, "vllm/other settings")
    publish(store, rig, "vllm/other rank", variant="w")
    publish(store, rig, "vllm/other model", model="n", files="0")
    publish(store, rig, "vllm/m/update", checkpoint="vllm/m")
    store.put("vllm/not ours", np.zeros(1))
    current = publish(store, rig, "vllm/m")
    awake, asleep = engine(store, rig, "vllm/awake"), engine(store, rig, "vllm/asleep")
    asleep.sleep()
    remove_superseded(store, current)
    kept = "awake", "asleep", "other rank", "other model", "not ours", "m"
    assert set(places(store)) == {f"vllm/{it}" for it in kept} and value(rig, awake) == 1


def test_updated_weights_go_with_their_last_engine(store, rig):
    publish(store, rig, "vllm/m")
    first, second = engine(store, rig), engine(store, rig)
    with first.edit("vllm/m/update", has_room=True):
        rig.fill(first.follower["w"], 2)
    second.switch("vllm/m/update")
    assert places(store) == {"vllm/m": "cpu", "vllm/m/update": rig.device}
    first.sleep()
    second.switch("vllm/m")
    first.wake()
    assert (value(rig, first), value(rig, second)) == (2, 1)
    first.end()
    assert places(store) == {"vllm/m": rig.device}


@pytest.mark.gpu
def test_a_gpu_with_room_for_one_model_serves_edits_and_wakes(limited, rig):
    store = limited(6)
    publish(store, rig, "vllm/m")
    tenancy = engine(store, rig)
    with pytest.raises(ZeroDivisionError), tenancy.edit("vllm/m/1", has_room=False):
        rig.fill(tenancy.follower["w"], 2)
        raise ZeroDivisionError
    tenancy.wake()
    with tenancy.edit("vllm/m/1", has_room=False):
        assert value(rig, tenancy) == 1
        rig.fill(tenancy.follower["w"], 3)
    tenancy.sleep()
    publish(store, rig, "vllm/idle")
    tenancy.wake()
    assert value(rig, tenancy) == 3
    assert places(store) == {"vllm/idle": "cpu", "vllm/m": "cpu", "vllm/m/1": rig.device}


@pytest.mark.gpu
def test_an_engine_whose_weights_the_host_cannot_take_stays_awake(limited, rig):
    store = limited(6, host=1)
    publish(store, rig, "vllm/m")
    tenancy = engine(store, rig)
    with pytest.raises(tensorshm.OutOfMemory):
        tenancy.sleep()
    assert value(rig, tenancy) == 1 and len(store.list()) == 1
