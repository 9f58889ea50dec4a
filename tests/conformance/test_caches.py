"""What a block cache stores, evicts and refuses."""

import json
import math
import random

import numpy as np
import pytest

import tensorshm
from support import caches
from support.caches import BLOCK_BYTES, get, keys_of, open_cache, put
from support.peers import eventually
from support.rigs import HostRig
from support.system import cli


@pytest.fixture(params=["host", "gpu"])
def home(request, rig):
    """Where the arena is."""
    if request.param == "gpu" and (not rig.is_gpu or "virtual_memory" not in rig.features):
        pytest.skip(f"{rig.device} can hold no arena of a GPU's")
    return "cpu" if request.param == "host" else rig.device


def test_another_process_gets_the_leading_blocks_that_are_present(store, rig, home, spawn):
    def writer(store, rig, home):
        yield caches.put(caches.open_cache(store, device=home), rig, [1, 2, 3, 5])

    peer = spawn(writer, home)
    assert peer.step() == 4
    peer.kill()
    with open_cache(store, device=home) as cache:
        assert (cache.name, cache.device) == ("kv", home)
        assert cache.match(keys_of([1, 2, 3, 4, 5])) == 3
        assert cache.match(tuple(keys_of([4, 1]))) == cache.match([]) == 0
        assert get(cache, rig, [1, 2, 3, 4, 5]) == get(cache, HostRig(), [5, 3, 3]) == 3
        assert put(cache, rig, [1, 2, 4, 4, 5]) == put(cache, HostRig(), [6]) == 1
        assert get(cache, rig, range(1, 7)) == 6


@pytest.mark.parametrize("seed", range(6))
def test_rows_of_any_size_and_stride_come_back(store, rig, home, seed):
    choose = random.Random(seed)
    layers, rows = [(1, 700), (3, 9), (300, 5), (40, 500), (2, 3), (7, 1)][seed]
    sizes = [1 << 20, 4096] if seed == 4 else [0, 1, 6, 16, 100, 4096, 8200]
    sizes = [choose.choice(sizes[:5] if rows > 100 else sizes) for _ in range(layers - 1)] + [48]
    sizes[0] = 1 << 20 if seed == 4 else sizes[0]
    block_bytes, numbers = sum(sizes), range(rows)
    cache = store.cache("kv", block_bytes=block_bytes, capacity=rows * block_bytes, device=home)
    wanted, order = caches.rows_of(numbers, sizes), choose.sample(numbers, rows)

    # The writer's layers lie side by side in one array, and some of the reader's are on the host.
    packed = np.split(np.hstack(wanted)[::-1].copy()[::-1], np.cumsum(sizes)[:-1], axis=1)
    assert cache.put(keys_of(order), list(map(rig.tensor, packed)), order).count == rows
    assert eventually(lambda: cache.match(keys_of(numbers)) == rows)
    rigs = [HostRig() if choose.random() < 0.1 else rig for _ in sizes]
    bases = [np.zeros((rows, size + choose.choice([0, 3, 16])), np.uint8) for size in sizes]
    targets = [on.tensor(it[:, :size]) for on, it, size in zip(rigs, bases, sizes, strict=True)]
    cache.get(keys_of(order), targets, np.array(order)).wait()
    for on, base, layer in zip(rigs, bases, wanted, strict=True):
        padded = np.pad(layer, [(0, 0), (0, base.shape[1] - layer.shape[1])])
        assert on.read_array(on.tensor(base)) == padded.tobytes()


def test_the_least_recently_used_go_first_and_of_one_call_the_last(store, rig):
    cache = open_cache(store, 6)
    put(cache, rig, [1, 2, 3])
    put(cache, rig, [11, 12, 13])
    assert cache.match(keys_of([1])) == 1
    put(cache, rig, [21, 22, 23])
    assert [it for it in range(30) if get(cache, rig, [it])] == [1, 11, 12, 21, 22, 23]
    assert put(cache, rig, range(30, 40)) == 6 == get(cache, rig, range(30, 40))
    assert cache.stats() == tensorshm.CacheStats(6, 6, hits=12, misses=28, evictions=9)
    cache.clear()
    assert (cache.stats().blocks, cache.match(keys_of([30]))) == (0, 0)


def test_keys_are_told_apart_by_every_byte_and_by_their_length(store):
    keys = [bytes(size) for size in range(1, 65)]
    keys += [it[:at] + b"\1" + it[at + 1 :] for it in keys for at in range(len(it))]
    cache, values = store.cache("kv", block_bytes=8, capacity=1 << 16), np.arange(len(keys))
    assert cache.put(keys, [values], values).count == len(keys)
    found = np.zeros_like(values)
    assert cache.get(keys, [found], values).count == len(keys)
    assert (found == values).all()


ROWS = np.ones((4, 16), np.uint8)
BAD_CALLS = [
    ("index 4 is out of range for its 4 rows", [b"new"], [ROWS], [4]),
    ("index -1 is out of range", [b"new"], [ROWS], [-1]),
    ("out of range", [b"new"], [ROWS], [1 << 70]),
    ("an index must be an int, not float", [b"new"], [ROWS], [1.0]),
    ("an index must be an int, not bool", [b"new"], [ROWS], np.array([True])),
    ("2 keys and 1 indices", [b"new", b"old"], [ROWS], [0]),
    ("adds up to 32 bytes, and the cache's blocks have 16", [b"new"], [ROWS, ROWS], [0]),
    ("adds up to 0 bytes", [b"new"], [], [0]),
    ("key 1 has 65 bytes", [b"new", bytes(65)], [ROWS], [0, 1]),
    ("key 0 has 0 bytes", [b""], [ROWS], [0]),
    ("key 0 must be bytes, not str", ["new"], [ROWS], [0]),
    ("the keys must come in a list, not bytes", b"n", [ROWS], [0]),
    ("the keys must come in a list, not set", {b"new"}, [ROWS], [0]),
    ("tensors must be a list", [b"new"], ROWS, [0]),
    ("tensor 0: its rows are not dense", [b"new"], [np.ones((4, 32), np.uint8)[:, ::2]], [0]),
    ("not dense and row-major", [b"new"], [ROWS.reshape(4, 2, 8).transpose(0, 2, 1)], [0]),
    ("tensor 1: it has no dimension", [b"new"], [ROWS, np.ones(())], [0]),
]


def test_bad_input_is_refused_with_its_cause_and_changes_nothing(store):
    cache = store.cache("kv", block_bytes=16, capacity=16)
    cache.put([b"old"], [ROWS * 9], [0])
    before = cache.stats()
    for cause, *arguments in BAD_CALLS:
        for call in cache.put, cache.get:
            with pytest.raises(tensorshm.InvalidArgument, match=cause):
                call(*arguments)
    overlapping = np.lib.stride_tricks.as_strided(ROWS, strides=(8, 1))
    for cause, tensor, indices in [
        ("index 1 is given twice", ROWS, [1, 1]),
        ("read-only", np.broadcast_to(ROWS, ROWS.shape), [0, 1]),
        ("its rows overlap", overlapping, [0, 1]),
    ]:
        with pytest.raises(tensorshm.InvalidArgument, match=cause):
            cache.get([b"old", b"old"], [tensor], indices)
    with pytest.raises(tensorshm.InvalidArgument, match="a tensor is given twice"):
        cache.get([b"old"], [ROWS[:, :8]] * 2, [0])
    with pytest.raises(tensorshm.InvalidArgument, match="key 1 has 65 bytes"):
        cache.match([b"old", bytes(65)])
    assert cache.stats() == before
    assert (ROWS == 1).all()


@pytest.mark.parametrize(
    ("block_bytes", "capacity", "error", "cause"),
    [
        (100, 99, tensorshm.InvalidArgument, "a capacity of 99 bytes is below one block"),
        (0, 99, tensorshm.InvalidArgument, "a block must have from 1 byte"),
        (1 << 40, 1 << 41, tensorshm.InvalidArgument, "a block must have from 1 byte"),
        (1, 1 << 40, tensorshm.InvalidArgument, "more than the limit of 16777216"),
        (16, 1e9, tensorshm.InvalidArgument, "write it as an int"),
        (16, "lots", tensorshm.InvalidArgument, "'lots' is no size"),
        (16, None, tensorshm.NotFound, "there is no cache 'kv'; give a capacity"),
        (1 << 30, 1 << 50, tensorshm.OutOfMemory, "cannot make cache 'kv' of"),
    ],
)
def test_a_cache_that_cannot_be_is_not_made(store, block_bytes, capacity, error, cause):
    with pytest.raises(error, match=cause):
        store.cache("kv", block_bytes=block_bytes, capacity=capacity)
    assert "kv" not in store


def test_a_cache_has_its_name_until_it_is_removed(store, rig):
    with open_cache(store) as first:
        put(first, rig, [1])
    with pytest.raises(tensorshm.Closed, match="'kv' is closed"):
        first.stats()
    with pytest.raises(
        tensorshm.Conflict, match=r"8 blocks of 5101 bytes \(39.9 KiB\) on the host, not 9"
    ):
        open_cache(store, 9)
    for other_use in store.get, store.receiver, lambda name: store.put(name, b"x", device="cpu"):
        with pytest.raises(tensorshm.Conflict, match="'kv' is a cache"):
            other_use("kv")
    store.put("entry", b"x", device="cpu")
    with pytest.raises(tensorshm.Conflict, match="is an entry, not a cache"):
        open_cache(store, name="entry")
    assert "holds 1 " in cli(store.directory, "stop", status=1).stderr

    cache = store.cache("kv", block_bytes=BLOCK_BYTES, capacity=None)
    assert cache.stats().capacity_blocks == 8 and "kv" in store and get(cache, rig, [1]) == 1
    store.remove("kv")
    with pytest.raises(tensorshm.Closed, match="'kv' was removed"):
        cache.match([b"x"])
    assert get(open_cache(store, 9), rig, [1]) == 0


def test_callers_who_come_together_share_one_arena_under_a_limit(limited, spawn):
    def opener(store, rig):
        yield
        yield store.cache("kv", block_bytes=1 << 20, capacity="60MiB").stats().capacity_blocks

    store = limited(64, host=64)
    peers = [spawn(opener) for _ in range(3)]
    for peer in peers:
        peer.step()
    for peer in peers:
        peer.resume()
    assert [peer.step() for peer in peers] == [60] * 3
    with pytest.raises(tensorshm.OutOfMemory, match="limit"):
        store.cache("other", block_bytes=1 << 20, capacity=8 << 20)


def test_its_memory_counts_until_the_last_member_lets_go(store, rig, home):
    cache = open_cache(store, 1000, home)
    put(cache, rig, [1])
    store.remove("kv")
    assert store.usage()[home].used_bytes >= 1000 * BLOCK_BYTES
    cache.close()
    assert eventually(lambda: store.usage()[home].used_bytes == 0)


def test_the_commands_show_it_with_its_hit_rate(store, rig, home):
    name = 'k"v\u00e9'
    cache = open_cache(store, device=home, name=name)
    put(cache, rig, [1, 2, 3])
    assert cache.match(keys_of([1, 2, 3, 4])) == get(cache, rig, [1, 2, 3]) == 3
    (listed,) = json.loads(cli(store.directory, "ls", "--json").stdout)
    wanted = {"name": name, "kind": "cache", "blocks": 3, "capacity_blocks": 8, "devices": [home]}
    assert wanted.items() <= listed.items() and len(listed["holders"]) == 1
    assert math.isclose(listed["hit_rate"], 0.75)
    for command in ["ls"], ["top"]:
        printed = cli(store.directory, *command).stdout
        assert name in printed and "3 of 8" in printed and "75.0%" in printed
    metrics = cli(store.directory, "metrics").stdout
    assert 'tensorshm_cache_hits_total{name="k\\"v\u00e9"} 3' in metrics
    assert json.loads(cli(store.directory, "status", "--json").stdout)["caches"] == 1
