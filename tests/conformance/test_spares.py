"""Spares, and the copies between a GPU and the host."""

import os
import signal
import time

import numpy as np
import pytest

import tensorshm
from support import tiers
from support.peers import eventually
from support.system import daemon_pid, descriptors, paused
from support.tiers import MIB, is_right, places, publish

pytestmark = [pytest.mark.gpu, pytest.mark.needs("virtual_memory")]


def host_files(store):
    found = descriptors(daemon_pid(store.directory)).items()
    return {link.stat().st_ino for link, target in found if "tensorshm-segment" in target}


def used(store, device):
    return store.usage()[device].used_bytes // MIB


@pytest.mark.parametrize("mebibytes", [4, 101, 301])
def test_moving_back_to_a_spare_copies_nothing_and_frees_the_gpu(store, rig, mebibytes):
    publish(store, rig, "a", mebibytes, evictable=False)
    follower = store.follow("a")
    follower.sleep()
    store.move("a", "cpu")
    files = host_files(store)
    for _ in range(3):
        store.move("a", rig.device, keep=True)
        assert store.info("a").spares == ["cpu"] and store.info("a").devices == [rig.device]
        assert store.usage()["cpu"] == tensorshm.Usage(mebibytes * MIB, mebibytes * MIB, None)
        assert follower.refresh() and is_right(rig, follower)
        follower.sleep()
        store.move("a", "cpu")
        assert (used(store, rig.device), host_files(store), places(store)) == (
            0,
            files,
            ("", "a", ""),
        )
    with store.get("a") as entry:
        assert entry.version == 1 and entry["rest"].device == "cpu" and is_right(rig, entry)


@pytest.mark.parametrize("mebibytes", [4, 40])
@pytest.mark.parametrize("end", ["put", "remove", "move"])
def test_a_spare_ends_with_its_version(store, rig, end, mebibytes):
    publish(store, rig, "a", mebibytes, device="cpu", evictable=False)
    store.move("a", rig.device, keep=True)
    if end == "put":
        store.put("a", b"new", device=rig.device)
        assert store.info("a").spares == []
    elif end == "move":
        store.move("a", "cpu")
        store.move("a", rig.device)
    else:
        store.remove("a")
        assert used(store, "cpu") == 0
    assert eventually(lambda: used(store, "cpu") == 0 and not host_files(store))
    if end == "put":
        store.move("a", "cpu")
        assert bytes(store.get("a").tensor) == b"new"


def test_a_transient_entry_takes_its_spare_along(store, rig, spawn):
    def owner(store, rig):
        tiers.publish(store, rig, "a", device="cpu", transient=True)
        store.move("a", rig.device, keep=True)
        yield

    peer = spawn(owner)
    peer.step()
    assert places(store) == ("a", "", "a")
    peer.kill()
    assert eventually(lambda: used(store, "cpu") == used(store, rig.device) == 0)


def test_a_writable_entry_has_no_spare_to_lose_writes_to(store, rig):
    store.put("a", bytes(100), device="cpu", writable=True)
    store.move("a", rig.device, keep=True)
    with store.get("a", writable=True) as entry:
        rig.fill(entry.tensor, 7)
    assert store.info("a").spares == []
    store.move("a", "cpu")
    assert set(bytes(store.get("a").tensor)) == {7}


def test_a_slice_of_the_hosts_copy_outlives_its_time_as_a_spare(store, rig):
    publish(store, rig, "a", device="cpu", evictable=False)
    store.put("slice", store.get("a")["first"], copy=False)
    for _ in range(2):
        store.move("a", rig.device, keep=True)
        os.kill(daemon_pid(store.directory), signal.SIGKILL)
        store.move("a", "cpu")
    store.remove("a")
    assert np.array_equal(rig.read(store.get("slice").tensor), tiers.weights(ord("a"))["first"])
    store.remove("slice", wait=30)
    assert eventually(lambda: used(store, "cpu") == 0)


@pytest.mark.two_gpus
def test_a_spare_stays_between_gpus_only_if_it_is_kept(store, rig):
    publish(store, rig, "a", device="cpu", evictable=False)
    store.move("a", rig.device, keep=True)
    store.move("a", f"{rig.kind}:1", keep=True)
    assert store.info("a").spares == ["cpu"]
    store.move("a", rig.device)
    assert store.info("a").spares == [] and is_right(rig, store.get("a"))


def test_spares_count_and_go_before_any_entry(limited, rig):
    store = limited(None, host=12)
    publish(store, rig, "a", device="cpu")
    publish(store, rig, "bc", device="cpu", evictable=False)
    for name in "bc":
        store.move(name, rig.device, keep=True)
    store.get("b").close()
    for name, expected in [
        ("d", ("bc", "ad", "b")),
        ("e", ("bc", "ade", "")),
        ("f", ("bc", "def", "")),
    ]:
        publish(store, rig, name, device="cpu")
        assert places(store) == expected
    assert is_right(rig, store.get("b")) and is_right(rig, store.get("c"))


def keeps_a_registration(store, rig):
    tiers.publish(store, rig, "a", 40, device="cpu", evictable=False)
    store.move("a", rig.device, keep=True)
    yield
    yield


def test_a_process_that_keeps_a_spare_registered_lets_it_go(limited, rig, spawn):
    store = limited(None, host=60)
    spawn(keeps_a_registration).step()
    assert store.info("a").holders == [] and store.usage()["cpu"].evictable_bytes == 40 * MIB
    publish(store, rig, "b", 40, device="cpu")
    assert places(store) == ("a", "b", "") and used(store, "cpu") == 40


def test_memory_that_a_paused_process_has_registered_still_counts(limited, rig, spawn):
    store = limited(None, host=60)
    peer = spawn(keeps_a_registration)
    peer.step()
    with paused(peer.pid):
        with pytest.raises(tensorshm.OutOfMemory, match=f"old copy of 'a'.*held by {peer.pid}"):
            publish(store, rig, "b", 40, device="cpu")
        assert used(store, "cpu") == 40
    publish(store, rig, "b", 40, device="cpu")


@pytest.mark.parametrize("lacks", ["", "read-only-pins"])
def test_a_spare_is_registered_once_or_else_staged(store, rig, spawn, lacks):
    def waker(store, rig):
        counts = []
        for _ in range(3):
            store.move("a", rig.device, keep=True)
            assert tiers.is_right(rig, store.get("a"))
            counts.append(rig.driver.count("read-only pins"))
            store.move("a", "cpu")
        before = rig.driver.count("pins")
        store.remove("a")
        yield counts, before - rig.driver.count("pins")

    if not rig.driver.is_standin:
        pytest.skip("only the stand-in counts registrations")
    publish(store, rig, "a", 100, device="cpu", evictable=False)
    counts, unpinned = spawn(waker, env={"STANDIN_LACKS": lacks}).step()
    assert counts == [unpinned] * 3 and (unpinned == 0) == bool(lacks)


def test_info_tells_of_the_last_use_and_is_none_itself(store, rig):
    start = time.time()
    publish(store, rig, "ab", evictable=False)
    published = store.info("a").last_used
    assert start <= published < store.info("b").last_used <= time.time()
    assert store.info("a").last_used == store.list()[0].last_used == published
    store.get("a").close()
    opened = store.info("a").last_used
    os.kill(daemon_pid(store.directory), signal.SIGKILL)
    assert store.info("a").last_used == opened > store.info("b").last_used
    with pytest.raises(tensorshm.NotFound, match="no entry 'c'"):
        store.info("c")


@pytest.mark.parametrize("count", [255, 700])
def test_many_small_tensors_arrive_whatever_their_sizes_and_alignments(store, rig, count):
    random = np.random.default_rng(count)
    base = random.integers(0, 256, 6 * MIB, dtype="uint8")
    sizes = [*random.integers(1, 5000, count - 3), 70_001, 2 * MIB, 3 * MIB + 1]
    starts = random.integers(0, MIB // 16, count) * 16 + random.choice([0, 0, 1, 4, 8], count)
    arrays = {
        f"t{i}": base[at : at + n] for i, (at, n) in enumerate(zip(starts, sizes, strict=True))
    }
    arrays["strided"] = base[:1000:3]
    store.put("a", {key: rig.tensor(it) for key, it in arrays.items()})
    entry = store.get("a")
    assert all(np.array_equal(rig.read(entry[key]), it) for key, it in arrays.items())
