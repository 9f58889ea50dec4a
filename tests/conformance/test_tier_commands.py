"""What the command line does with spares and evictable entries, and shows of them."""

import json
import re

import numpy as np
import pytest

from support.peers import eventually
from support.system import cli
from support.tiers import MIB, places, publish

pytestmark = pytest.mark.needs("virtual_memory")


def printed(store, *arguments):
    return re.sub(" +", " ", cli(store.directory, *arguments).stdout)


@pytest.mark.parametrize("suffix", ["npy", "npz"])
def test_load_evictable_make_room_and_usage(limited, rig, tmp_path, suffix):
    store, path = limited(8), tmp_path / f"a.{suffix}"
    (np.save if suffix == "npy" else np.savez)(path, np.zeros(4 * MIB, "uint8"))
    cli(store.directory, "load", path, "--evictable", "--device", rig.device)
    publish(store, rig, "k", evictable=False)
    usage = json.loads(printed(store, "usage", "--json"))[rig.device]
    assert usage == {"used_bytes": 8 * MIB, "evictable_bytes": 4 * MIB, "limit_bytes": 8 * MIB}
    assert f"{rig.device} 8.0 MiB 4.0 MiB 8.0 MiB" in printed(store, "usage")
    assert "'k' (4.0 MiB)" in cli(store.directory, "make-room", rig.device, "5MiB", status=1).stderr
    assert "is no size" in cli(store.directory, "make-room", rig.device, "lots", status=2).stderr
    cli(store.directory, "make-room", rig.device, "4MiB")
    assert store.usage()[rig.device].used_bytes == 4 * MIB
    assert "no entry 'none'" in cli(store.directory, "info", "none", status=1).stderr


@pytest.mark.gpu
def test_ls_top_info_and_metrics_show_spares_last_use_and_evictions(limited, rig):
    store, gpu = limited(8), rig.device
    publish(store, rig, "ab")
    publish(store, rig, "k", device="cpu", evictable=False)
    cli(store.directory, "move", "k", gpu, "--keep")
    assert places(store) == ("bk", "a", "k")
    assert eventually(lambda: not any(it.holders for it in store.list()))
    for command in "ls", "top":
        text = printed(store, command)
        assert "DEVICE SPARE LAST USE EVICTIONS HOLDERS" in text
        assert re.search(rf"a 1 2 4.0 MiB cpu \(from {gpu}\) - \d+ s ago 1 -", text)
        assert re.search(rf"k 1 2 4.0 MiB {gpu} cpu \d+ s ago - -", text)
    assert "~ SPARES" in text and "\ncpu 4.0 MiB 4.0 MiB 0 B" in text
    described = json.loads(printed(store, "info", "a", "--json"))
    assert described == json.loads(printed(store, "ls", "--json"))[0]
    assert (described["evicted_from"], described["evictions"]) == (gpu, 1)
    assert described["last_used"] == pytest.approx(store.info("a").last_used, abs=1e-3)
    assert f"device cpu (from {gpu})\n" in printed(store, "info", "a")
    metrics = printed(store, "metrics")
    for line in [
        rf'evictions_total{{device="{gpu}",uuid="[^"]+"}} 1',
        rf'memory_bytes{{device="cpu",use="spares"}} {4 * MIB}',
        rf'memory_evictable_bytes{{device="cpu"}} {8 * MIB}',
        r'entry_evicted{name="a"} 1',
        r'entry_evictions_total{name="b"} 0',
        r'entry_spares{name="k"} 1',
    ]:
        assert re.search(f"^tensorshm_{line}$", metrics, re.M), line
