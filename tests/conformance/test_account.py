"""The daemon's account of memory, and old versions that it keeps for their holders."""

import json
import os
import pickle
import signal

import numpy as np
import pytest

import tensorshm
from support import groups
from support.peers import eventually
from support.system import accounted_bytes, cli, daemon_pid, serving

MIB = 1 << 20


def counts(directory, mebibytes):
    return eventually(lambda: accounted_bytes(directory) == mebibytes * MIB)


def test_a_draft_counts_from_its_creation_and_ends_with_its_process(directory, rig, spawn):
    def drafter(store, rig):
        with store.create("a", {"x": (6 << 20, "uint8")}, device=rig.device):
            yield

    with serving(directory, f"--limit={rig.device.partition(':')[0]}=10MiB"):
        store, peer = tensorshm.connect(directory), spawn(drafter)
        peer.step()
        os.kill(daemon_pid(directory), signal.SIGKILL)
        with pytest.raises(tensorshm.OutOfMemory, match="where it holds 6"):
            store.create("b", {"x": (6 * MIB, "uint8")}, device=rig.device)
        peer.kill()
        for _ in range(3):
            store.create("b", {"x": (10 * MIB, "uint8")}, device=rig.device).close()
        with store.create("b", {"x": (10 * MIB, "uint8")}, device=rig.device):
            assert counts(directory, 10)
        assert counts(directory, 10)


def test_a_ring_counts_while_a_receiver_keeps_a_message_of_it(store, rig):
    rx, kept = store.receiver("c"), []
    for _ in range(3):
        with store.sender("c", device=rig.device, capacity=2 * MIB - 4096, depth=1) as tx:
            tx.send(b"abc")
            kept.append(rx.recv().tensor)
    rx.close()
    assert eventually(lambda: "c" not in store)
    os.kill(daemon_pid(store.directory), signal.SIGKILL)
    assert counts(store.directory, 6)
    assert "+ OTHER" in cli(store.directory, "top").stdout
    del kept[1:]
    assert counts(store.directory, 2) and rig.read_bytes(kept[0]) == b"abc"


def test_kept_messages_cannot_take_a_channel_past_the_limit(directory, rig):
    with serving(directory, f"--limit={rig.device.partition(':')[0]}=80MiB"):
        store, kept = tensorshm.connect(directory), []
        tx, rx = store.sender("c", device=rig.device, capacity=24 * MIB), store.receiver("c")
        with pytest.raises(tensorshm.OutOfMemory, match=r"capacity of 24.0 MiB.*limit"):
            for _ in range(4):
                for _ in range(3):
                    tx.send(bytes(8 * MIB), timeout=30)
                kept.append(
                    sorted([rx.recv() for _ in range(3)], key=lambda m: m.tensor.data_ptr)[1]
                )
                tx.send(bytes(16 * MIB), timeout=30)  # This takes a new ring.
                rx.recv().close()
        assert len(kept) == 3 and 72 * MIB <= accounted_bytes(directory) <= 80 * MIB
        tx.send(b"the old ring still works")
        assert rig.read_bytes(rx.recv().tensor) == b"the old ring still works"


def test_a_groups_buffers_count_once_and_for_as_long_as_any_rank_has_them(store, rig, spawn):
    def member(store, rig, rank):
        group = store.group("g", rank=rank, size=2, device=rig.device)
        yield
        _buffers = group.symmetric(8 << 20, "uint8")
        yield

    ranks = [spawn(member, rank) for rank in range(2)]
    groups.step_all(ranks)
    stages = accounted_bytes(store.directory)
    groups.step_all(ranks)
    assert stages > 0 and accounted_bytes(store.directory) == stages + 16 * MIB
    ranks[0].kill()
    assert eventually(lambda: "g" not in store)
    assert accounted_bytes(store.directory) == stages + 16 * MIB
    ranks[1].kill()
    assert counts(store.directory, 0)


@pytest.mark.parametrize("kind", ["channel", "group"])
def test_host_memory_that_a_forked_child_inherits_counts_until_it_ends(store, spawn, kind):
    def parent(store, rig, kind):
        if kind == "channel":
            with store.sender("c", device="cpu", capacity=8 << 20, depth=1) as tx:
                tx.send(b"abc")
            with store.receiver("c") as rx:
                kept = rx.recv()
        else:
            with store.group("g", rank=0, size=1, device="cpu") as group:
                kept = group.symmetric(8 << 20, "uint8")
        if (child := os.fork()) == 0:
            signal.pause()
        yield child, len(kept)

    peer = spawn(parent, kind)
    child, _ = peer.step()
    try:
        peer.kill()
        assert not eventually(lambda: accounted_bytes(store.directory) < 8 * MIB, 0.3)
    finally:
        os.kill(child, signal.SIGKILL)
    assert counts(store.directory, 0)


def test_many_small_manifests_count_against_the_hosts_limit(directory, rig):
    with serving(directory, "--limit=cpu=2MiB"), pytest.raises(tensorshm.OutOfMemory):
        store = tensorshm.connect(directory)
        for number in range(64):
            store.put(str(number), {}, metadata={"k": "x" * 60_000})


def test_status_top_and_metrics_show_use_beside_the_limit(directory):
    with serving(directory, "--limit=cpu=8MiB", "--limit=cuda=1GiB"):
        tensorshm.connect(directory).put("a", bytes(2 * MIB), device="cpu")
        status = json.loads(cli(directory, "status", "--json").stdout)
        assert status["memory"] == [
            {"device": "cpu", "used_bytes": 2 * MIB, "limit_bytes": 8 * MIB}
        ]
        assert status["gpu_limit_bytes"] == 1 << 30
        assert "2.0 MiB on cpu, with a limit of 8.0 MiB" in cli(directory, "status").stdout
        assert "2.0 MiB  8.0 MiB" in cli(directory, "top").stdout
        metrics = cli(directory, "metrics").stdout.splitlines()
        assert f'tensorshm_memory_used_bytes{{device="cpu"}} {2 * MIB}' in metrics
        assert f'tensorshm_memory_limit_bytes{{device="cpu"}} {8 * MIB}' in metrics


@pytest.mark.parametrize("fate", ["replaced", "removed"])
@pytest.mark.parametrize("copy", [True, False])
def test_a_pickled_entry_opens_for_as_long_as_somebody_holds_it(store, rig, spawn, fate, copy):
    def worker(store, rig, pickled):
        entry = pickle.loads(pickled)
        yield entry.version, entry.stale, rig.read_bytes(entry.tensor)

    store.put("a" if copy else "lender", b"old", device=rig.device)
    if not copy:
        store.put("a", store.get("lender"), copy=False)
        store.remove("lender")
    entry = store.get("a")
    store.put("a", b"", device="cpu") if fate == "replaced" else store.remove("a")
    pickled = pickle.dumps(entry)
    os.kill(daemon_pid(store.directory), signal.SIGKILL)
    peer = spawn(worker, pickled)
    assert peer.step() == (1, True, b"old")
    entry.close()
    assert rig.read_bytes(pickle.loads(pickled).tensor) == b"old"
    peer.kill()
    assert counts(store.directory, 0)
    with pytest.raises(
        tensorshm.Conflict if fate == "replaced" else tensorshm.NotFound, match=fate
    ):
        pickle.loads(pickled)


@pytest.mark.alone
@pytest.mark.needs("virtual_memory")
def test_an_old_version_is_free_when_its_last_follower_has_slept(store, rig, used_bytes):
    store.put("a", np.ones(64 * MIB, "u1"), device=rig.device)
    live = store.follow("a")
    store.remove("a")
    assert used_bytes() >= 64 * MIB
    live.sleep()
    assert used_bytes() < 32 * MIB
