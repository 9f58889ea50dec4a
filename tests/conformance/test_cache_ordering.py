"""A cache's copies are queued on a stream, and its blocks are safe meanwhile."""

import threading

import pytest

import tensorshm
from support.caches import get, keys_of, open_cache, put, rows_of, start_get, start_put
from support.peers import eventually
from support.rigs import HostRig

pytestmark = pytest.mark.gpu
HOST = HostRig()


@pytest.fixture
def cache(store, rig):
    """Of four blocks. It has loaded its kernel, which would wait for a stream that is held."""
    with open_cache(store, 4) as cache:
        put(cache, rig, [0])
        cache.clear()
        yield cache


@pytest.fixture
def held(rig, cache):
    """A stream, and the function that lets it run."""
    go = threading.Event()
    with rig.on() as driver:
        driver.hold(stream := driver.new_stream(), go)
    yield stream, go.set
    go.set()


def test_a_block_is_visible_once_it_is_whole_with_no_further_call(store, rig, cache, held):
    stream, let_go = held
    done, other = start_put(cache, rig, [1, 2], stream), open_cache(store, 4)
    assert (done.count, done.ready(), other.match(keys_of([1]))) == (2, False, 0)
    assert start_put(cache, rig, [1, 2, 3], stream).count == 1
    with pytest.raises(tensorshm.Timeout):
        done.wait(0.01)
    let_go()
    assert eventually(lambda: get(other, HOST, [1, 2, 3]) == 3)


def test_a_block_is_not_reused_while_it_is_read(store, rig, cache, held):
    stream, let_go = held
    other = open_cache(store, 4)
    put(other, HOST, [1, 2, 3])
    finish = start_get(cache, rig, [1, 2, 3], stream)
    assert put(other, HOST, [11, 12]) == 1
    other.clear()
    assert (put(other, HOST, [21, 22]), other.match(keys_of([1]))) == (1, 0)
    let_go()
    numbers = [21, 22, 23, 24]
    assert eventually(lambda: (put(other, HOST, numbers), get(other, HOST, numbers)) == (0, 4))
    assert finish() == 3


def test_a_put_that_is_on_its_way_does_not_outlast_clear(rig, cache, held):
    stream, let_go = held
    done = start_put(cache, rig, [1, 2], stream)
    cache.clear()
    assert put(cache, HOST, [5, 6, 7]) == 2
    let_go()
    done.wait()
    assert (cache.match(keys_of([1])), put(cache, HOST, [7, 8]), cache.stats().blocks) == (0, 2, 4)


def test_a_late_writer_keeps_no_other_from_storing_its_keys(store, rig, cache, held):
    stream, let_go = held
    done, other = start_put(cache, rig, [1, 2], stream), open_cache(store, 4)
    assert put(other, HOST, [1, 2]) == get(other, HOST, [1, 2]) == 2
    let_go()
    done.wait()
    assert cache.stats().blocks == 2 == get(cache, rig, [1, 2])


def test_transfers_go_on_when_their_cache_is_dropped_or_removed(store, rig):
    cache = open_cache(store, 4)
    put(cache, rig, [1])
    stream = rig.late_stream(0.3)
    start_put(cache, rig, [2], stream)
    finish = start_get(cache, rig, [1], stream)
    cache = open_cache(store, 4)
    assert eventually(lambda: get(cache, HOST, [1, 2]) == 2) and finish() == 1
    finish = start_get(cache, rig, [1, 2], rig.late_stream(0.3))
    store.remove("kv")
    cache = None
    assert finish() == 2


def test_more_transfers_than_a_member_has_flags_wait_their_turn(store, rig):
    cache, numbers = open_cache(store, 700), range(700)
    tensors, stream = list(map(rig.tensor, rows_of(numbers))), rig.late_stream(0.5)
    for number in numbers:
        cache.put(keys_of([number]), tensors, [number], stream=stream)
    cache.close()
    assert get(open_cache(store, 700), rig, numbers) == 700


def test_a_graph_capture_is_refused(rig, cache):
    tensors = list(map(rig.tensor, rows_of([1])))

    def work():
        with pytest.raises(tensorshm.InvalidArgument, match="cannot be captured"):
            cache.put(keys_of([1]), tensors, [0], stream=stream)

    with rig.on() as driver:
        driver.capture(stream := driver.new_stream(), work)
    assert cache.stats().blocks == 0


@pytest.mark.two_gpus
@pytest.mark.needs("virtual_memory")
def test_a_second_gpu_reaches_an_arena_on_the_host_or_on_its_peer(store, rig):
    second = [rig.tensor(it, 1) for it in rows_of([1])]
    for home in "cpu", rig.device:
        cache = open_cache(store, device=home, name=home)
        cache.put(keys_of([1]), second, [0]).wait()
        assert get(cache, rig, [1]) == 1
    with pytest.raises(tensorshm.InvalidArgument, match="give each GPU keys of its own"):
        cache.put(keys_of([2]), [second[0], rig.tensor(rows_of([2])[1])], [0])
