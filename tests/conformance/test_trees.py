"""A nested value stays whole wherever its tensors go."""

import numpy as np
import pytest


def contents(rig, mapping):
    (first, second), step = mapping.tree().values()
    return rig.read(first).tolist(), rig.read(second["cpu"]).tolist(), step


@pytest.mark.needs("virtual_memory")
def test_a_tree_survives_moves_a_file_and_a_channel(store, rig, tmp_path):
    value = {"parts": (rig.tensor(np.arange(3)), {"cpu": np.ones(1)}), "step": 3}
    wanted = [0, 1, 2], [1], 3
    store.put("a", value)
    for device in "cpu", rig.device:
        store.move("a", device)
        assert contents(rig, store.get("a")) == wanted
    store.save("a", tmp_path / "a.safetensors")
    store.load("b", tmp_path / "a.safetensors", device=rig.device)
    store.sender("c", device=rig.device).send(store.get("b"))
    assert contents(rig, store.receiver("c").recv(30)) == wanted


@pytest.mark.gpu
@pytest.mark.needs("virtual_memory")
def test_a_tree_survives_eviction(limited, rig):
    store = limited(8)
    store.put("a", [bytes(6 << 20), "text"], device=rig.device, evictable=True)
    assert store.make_room(rig.device, "6MiB") and store.info("a").evicted_from
    tensor, text = store.get("a").tree()
    assert (tensor.device, text) == (rig.device, "text")
