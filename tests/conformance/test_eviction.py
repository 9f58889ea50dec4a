"""What gives way, what never does, and what comes back."""

import os
import signal

import numpy as np
import pytest

import tensorshm
from support import groups, tiers
from support.peers import eventually
from support.system import cli, daemon_pid
from support.tiers import MIB, is_right, places, publish

pytestmark = pytest.mark.needs("virtual_memory")


def test_the_host_gives_up_the_least_recently_used_entry_that_nobody_holds(limited, rig):
    store = limited(None, host=16) if rig.is_gpu else limited(16)
    publish(store, rig, "k", device="cpu", evictable=False)
    publish(store, rig, "abc", device="cpu")
    held = store.get("a")
    store.get("c").close()
    store.get("b").close()
    assert store.usage()["cpu"] == tensorshm.Usage(16 * MIB, 8 * MIB, 16 * MIB)
    publish(store, rig, "d", device="cpu")
    assert places(store)[1] == "abdk" and is_right(rig, held)
    with pytest.raises(tensorshm.NotFound):
        store.get("c")
    again = store.get_or_create("c", lambda: bytes(4 * MIB), device="cpu", evictable=True)
    assert again.version == 2 and store.info("c").evictable and places(store)[1] == "acdk"


@pytest.mark.parametrize(
    "way", ["put", "small", "create", "load", "pool", "sender", "group", "move"]
)
def test_whatever_needs_room_gets_it(limited, rig, tmp_path, way):
    if way == "move" and not rig.is_gpu:
        pytest.skip("the host has nowhere to move from")
    store, device = limited(68), rig.device
    publish(store, rig, "b")
    store.save("b", tmp_path / "a.safetensors")
    publish(store, rig, "a", 64)
    store.get("b").close()
    kept = {
        "put": lambda: publish(store, rig, "n", evictable=False),
        "small": lambda: store.put("n", b"x", device=device),
        "create": lambda: store.create("n", {"x": (4 * MIB, "uint8")}, device=device),
        "load": lambda: store.load("n", tmp_path / "a.safetensors", device=device),
        "pool": lambda: store.put("n", tensorshm.Pool(device).empty(1000, "uint8"), copy=False),
        "sender": lambda: store.sender("n", device=device, capacity=MIB, depth=2),
        "group": lambda: store.group("n", rank=0, size=1, device=device),
        "move": lambda: (publish(store, rig, "n", device="cpu"), store.move("n", device)),
    }
    made = kept[way]()
    assert [it.name for it in store.list() if it.devices == [device] and it.name != "n"] == ["b"]
    assert store.usage()[device].used_bytes <= 68 * MIB
    del made


def test_a_request_that_cannot_be_met_evicts_nothing_and_names_the_holders(limited, rig, spawn):
    def holder(store, rig):
        with store.get("b"):
            yield

    store = limited(12)
    publish(store, rig, "k", evictable=False)
    publish(store, rig, "ab")
    peer = spawn(holder)
    peer.step()
    before = store.list()
    for mebibytes in 8, 10:
        with pytest.raises(
            tensorshm.OutOfMemory, match=rf"limit.*'b' \(4.0 MiB\), held by {peer.pid}"
        ):
            publish(store, rig, "c", mebibytes)
    assert not store.make_room(rig.device, 10 * MIB) and not store.make_room(rig.device, 2**63)
    assert store.list() == before
    peer.kill()
    assert store.make_room(rig.device, 0) and store.list()[0] == before[0]
    assert store.make_room(rig.device, 8 * MIB)
    assert store.usage()[rig.device] == tensorshm.Usage(4 * MIB, 0, 12 * MIB)


def test_an_entry_stays_while_a_slice_of_it_has_a_name(limited, rig):
    store = limited(4)
    publish(store, rig, "a")
    store.put("slice", store.get("a")["first"], copy=False)
    assert not store.make_room(rig.device, MIB)
    store.remove("slice")
    assert store.make_room(rig.device, MIB)


@pytest.mark.parametrize("way", ["if_version", "draft", "claim"])
def test_an_entry_is_not_dropped_under_a_call_that_depends_on_it(limited, rig, way):
    store = limited(None, host=4) if rig.is_gpu else limited(4)
    publish(store, rig, "a", device="cpu")
    with pytest.raises(tensorshm.OutOfMemory):
        if way == "if_version":
            publish(store, rig, "a", device="cpu", if_version=1)
        elif way == "draft":
            store.create("a", {"x": (MIB, "uint8")}, device="cpu")
        else:
            with store.claim("a"):
                publish(store, rig, "b", device="cpu")
    assert is_right(rig, store.get("a"))


def test_keys_and_metadata_count_in_what_is_wanted_and_in_what_gives_way(limited, rig):
    store = limited(None, host=8) if rig.is_gpu else limited(8)
    for number in range(1200):
        store.put(f"{number}", bytes(4096), device="cpu", evictable=True)
    before = store.list()
    with pytest.raises(tensorshm.OutOfMemory):
        store.put("n", bytes(7 * MIB), device="cpu", metadata={"k": "v" * 3 * MIB}, evictable=True)
    assert store.list() == before
    store.put("n", bytes(7 * MIB), device="cpu")
    assert 0 < len(store.list()) < len(before) / 2


def test_what_cannot_be_evicted_is_refused_as_evictable(store, rig):
    with pytest.raises(tensorshm.InvalidArgument, match="memory of its own"):
        store.put("a", tensorshm.Pool(rig.device).empty(8, "uint8"), copy=False, evictable=True)
    for device, nbytes in [(None, 1), ("cpu", -1), ("cpu", 1.5), ("disk", 1)]:
        with pytest.raises(tensorshm.InvalidArgument):
            store.make_room(device, nbytes)


@pytest.mark.two_gpus
def test_each_gpu_has_its_own_victims(limited, rig):
    store, other = limited(4), f"{rig.kind}:1"
    publish(store, rig, "a", device=other)
    publish(store, rig, "bc")
    publish(store, rig, "d", device=other)
    assert [it.evicted_from for it in store.list()] == [other, rig.device, None, None]
    assert store.get("a")["rest"].device == other and places(store) == ("ac", "bd", "a")
    both = {"x": rig.tensor(np.ones(4)), "y": rig.tensor(np.ones(4), 1)}
    with pytest.raises(tensorshm.Unsupported, match="only one GPU"):
        store.put("e", both, evictable=True)


@pytest.mark.gpu
class TestOnAGpu:
    @pytest.mark.parametrize("way", ["get", "follow", "refresh", "get_or_create"])
    def test_opening_brings_an_entry_back_with_its_version_and_its_spare(self, limited, rig, way):
        store = limited(8)
        publish(store, rig, "aab")
        follower = store.follow("a")
        address = follower["rest"].data_ptr
        follower.sleep()
        publish(store, rig, "cd")
        assert places(store) == ("cd", "ab", "") and store.info("a").evicted_from == rig.device
        opened = {
            "get": lambda: store.get("a"),
            "follow": lambda: store.follow("a"),
            "refresh": lambda: follower.refresh() and follower,
            "get_or_create": lambda: store.get_or_create("a", pytest.fail),
        }[way]()
        assert (opened.version, opened["rest"].device, opened.stale) == (2, rig.device, False)
        assert is_right(rig, opened) and follower["rest"].data_ptr == address
        assert places(store) == ("ad", "bc", "a") and store.info("a").evicted_from is None

    def test_an_awake_follower_brings_back_a_newer_version(self, limited, rig):
        store = limited(8)
        publish(store, rig, "a")
        follower = store.follow("a")
        publish(store, rig, "ab")
        assert places(store) == ("b", "a", "")
        assert follower.refresh() and follower.version == 2 and is_right(rig, follower)

    def test_looking_at_an_evicted_entry_leaves_it_on_the_host(self, limited, rig, tmp_path):
        store = limited(4)
        publish(store, rig, "ab")
        store.save("a", tmp_path / "a.safetensors")
        assert "rest" in cli(store.directory, "show", "a").stdout
        assert store.info("a").devices == ["cpu"] and "a" in store

    def test_an_entry_that_is_moved_to_the_host_stays_there(self, limited, rig):
        store = limited(4)
        publish(store, rig, "abc")
        store.get("b").close()
        for name in "ab":  # One is evicted, and the other has a spare.
            store.move(name, "cpu")
            assert store.get(name)["rest"].device == "cpu" and store.info(name).evictable

    def test_writes_survive_eviction(self, limited, rig):
        store = limited(4)
        store.put("w", bytes(4 * MIB), device=rig.device, writable=True, evictable=True)
        for value in range(3):
            with store.get("w", writable=True) as entry:
                assert entry.tensor.device == rig.device and set(rig.read_bytes(entry.tensor)) == {
                    value
                }
                rig.fill(entry.tensor, value + 1)
            assert store.info("w").spares == [] and store.make_room(rig.device, 4 * MIB)

    def test_tensors_on_the_host_and_kept_views_come_back_as_they_were(self, limited, rig):
        store, base = limited(2), np.arange(600).reshape(20, 30)
        arrays = {"all": base, "part": base[3:, ::2], "host": np.arange(5), "empty": base[:0]}
        tensors = {key: it if key == "host" else rig.tensor(it) for key, it in arrays.items()}
        store.put("a", tensors, keep_views=True, evictable=True)
        follower = store.follow("a")
        for _ in range(2):
            follower.sleep()
            assert store.make_room(rig.device, 2 * MIB) and follower.refresh()
            assert [follower[key].device for key in ("all", "host")] == [rig.device, "cpu"]
            assert all(np.array_equal(rig.read(follower[key]), it) for key, it in arrays.items())

    def test_a_victim_displaces_older_ones_on_the_host(self, limited, rig):
        store = limited(8, host=8)
        publish(store, rig, "abcde")
        assert places(store) == ("de", "bc", "")
        assert is_right(rig, store.get("b")) and places(store) == ("be", "d", "b")

    def test_nothing_leaves_a_gpu_if_the_host_cannot_take_it(self, limited, rig):
        store = limited(8, host=4)
        publish(store, rig, "k", device="cpu", evictable=False)
        publish(store, rig, "ab")
        with pytest.raises(tensorshm.OutOfMemory, match=r"host has no room.*'k'"):
            publish(store, rig, "c")
        assert places(store) == ("ab", "k", "")

    @pytest.mark.parametrize("how", ["kill", "restart"])
    def test_the_order_and_the_spares_survive_the_daemons_server(self, limited, rig, how):
        store = limited(8)
        publish(store, rig, "abc")
        for name in "acac":
            store.get(name).close()
        assert eventually(lambda: not any(it.holders for it in store.list()))
        before = store.list(), store.usage(), tiers.evictions(store)
        if how == "kill":
            os.kill(daemon_pid(store.directory), signal.SIGKILL)
        else:
            cli(store.directory, "restart")
        assert (store.list(), store.usage(), tiers.evictions(store)) == before
        assert is_right(rig, store.get("b")) and places(store) == ("bc", "a", "b")

    @pytest.mark.alone
    def test_entries_give_way_on_a_full_device_with_no_limit(self, store, rig, spawn):
        def fill_the_device(store, rig, mebibytes):
            tiers.publish(store, rig, "w", 64)  # This makes what the process keeps.
            store.move("w", "cpu")
            with rig.on() as driver:
                driver.allocate(driver.free_bytes() - (5 * mebibytes << 19))
            tiers.publish(store, rig, "abc", mebibytes)
            yield tiers.places(store)
            with store.get("a") as entry:
                yield tiers.is_right(rig, entry), tiers.places(store)
                yield groups.error_of(tiers.publish, store, rig, "d", 2 * mebibytes)
                yield store.make_room(rig.device, 2 * mebibytes << 20), tiers.places(store)
            assert store.make_room(rig.device, 2 * mebibytes << 20)
            with rig.on() as driver:
                yield bool(driver.allocate(2 * mebibytes << 20)), tiers.places(store)

        size = {"STANDIN_BYTES": str((300 << 20) + os.getpid())}
        peer = spawn(fill_the_device, 64 if rig.driver.is_standin else 256, env=size)
        assert peer.step() == ("bc", "aw", "")
        assert peer.step() == (True, ("ac", "bw", "a"))
        kind, reason = peer.step()
        assert kind == "OutOfMemory" and "free of" in reason and f"held by {peer.pid}" in reason
        assert peer.step() == (False, ("ac", "bw", "a"))
        assert peer.step() == (True, ("", "abcw", ""))

    @pytest.mark.alone
    def test_a_new_process_finds_room_on_a_device_that_has_not_a_page_free(self, rig, spawn):
        def put(store, rig, names):
            tiers.publish(store, rig, names, 8)
            yield tiers.places(store)

        if not rig.driver.is_standin:
            pytest.skip("a process could make no context on such a GPU")
        size = {"STANDIN_BYTES": str((16 << 20) + os.getpid() % (1 << 20))}
        assert spawn(put, "ab", env=size).step() == ("ab", "", "")
        assert spawn(put, "c", env=size).step() == ("bc", "a", "")
