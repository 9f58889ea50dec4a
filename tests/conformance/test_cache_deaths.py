"""No death of a member, or of the daemon, gives a wrong block or costs capacity."""

import ctypes
import os
import signal
import time

import pytest

import tensorshm
from support import cache_chaos, caches
from support.caches import get, has_whole_capacity, open_cache, put
from support.peers import eventually
from support.rigs import HostRig
from support.system import cli, daemon_pids

HOST = HostRig()


def test_seeded_kills_under_load_give_no_wrong_block_and_lose_no_capacity(store, rig, spawn):
    def supervisor(store, rig, kills):
        yield cache_chaos.run(store, rig, kills)

    # A process takes a real GPU about a second to start on.
    kills = 1000 if not rig.is_gpu else 60 if rig.driver.is_standin else 25
    cache = open_cache(store, cache_chaos.BLOCKS)
    assert spawn(supervisor, kills).step() > kills
    assert eventually(lambda: has_whole_capacity(cache, rig))


def late_member(store, rig, forks):
    """It has read one block, and is about to write two."""
    cache = caches.open_cache(store, 4)
    caches.put(cache, rig, [1])
    child = None
    # With no fork handlers, as when a program forks before it loads the library.
    if forks and (child := ctypes.CDLL(None)._Fork()) == 0:
        for fd in os.listdir("/proc/self/fd"):
            if "nvidia" not in os.path.realpath(f"/proc/self/fd/{fd}"):
                ctypes.CDLL(None).close(int(fd))
        ctypes.PyDLL(None).sleep(60)
        os._exit(0)
    stream = rig.late_stream(30)
    caches.start_get(cache, rig, [1], stream)
    caches.start_put(cache, rig, [2, 3], stream)
    yield child


@pytest.mark.gpu
@pytest.mark.parametrize("event", ["nothing", "kill", "restart"])
def test_what_a_dead_member_held_comes_back_whatever_the_daemon_meets(store, rig, spawn, event):
    cache, peer = open_cache(store, 4), spawn(late_member, False)
    peer.step()
    assert put(cache, HOST, [11, 12]) == 1
    peer.kill()
    if event == "kill":
        os.kill(daemon_pids(store.directory)[0], signal.SIGKILL)
    elif event == "restart":
        cli(store.directory, "restart")
    assert get(cache, HOST, [2]) == 0
    assert eventually(lambda: has_whole_capacity(cache, rig))


@pytest.mark.usefixtures("real_gpu")
def test_blocks_that_a_dead_writers_gpu_can_still_reach_are_not_reused(store, rig, spawn):
    cache, peer = open_cache(store, 4), spawn(late_member, True)
    child = peer.step()
    try:
        peer.kill()
        time.sleep(1.5)
        assert put(cache, HOST, [11, 12, 13, 14]) == 2
    finally:
        os.kill(child, signal.SIGKILL)
    assert eventually(lambda: has_whole_capacity(cache, rig))


@pytest.mark.gpu
def test_a_normal_exit_waits_for_the_puts_of_a_cache_that_was_dropped(store, rig, spawn):
    def writer(store, rig):
        caches.put(caches.open_cache(store), rig, [0])  # Loading the kernel would wait.
        caches.start_put(caches.open_cache(store), rig, [1, 2], rig.late_stream(1))
        yield

    (peer := spawn(writer)).step()
    peer.finish()
    assert get(open_cache(store), HOST, [1, 2]) == 2


@pytest.mark.needs("virtual_memory")
def test_a_cache_outlasts_the_daemons_kill_and_restart(store, rig):
    with open_cache(store, device=rig.device) as cache:
        put(cache, rig, [1, 2])
    member = open_cache(store, device=rig.device)
    for number, victim in enumerate([0, 1, None]):
        if victim is None:
            cli(store.directory, "restart")
        else:
            os.kill(pid := daemon_pids(store.directory)[victim], signal.SIGKILL)
            assert eventually(lambda: len({*daemon_pids(store.directory)} - {pid}) == 2)
        put(member, rig, [3 + number])
        assert get(open_cache(store, device=rig.device), rig, range(1, 9)) == 3 + number
    assert store.usage()[rig.device].used_bytes >= 8 * caches.BLOCK_BYTES


def test_members_need_no_daemon(store, rig):
    cache = open_cache(store)
    cli(store.directory, "stop", "--force")
    assert put(cache, rig, [1, 2]) == get(cache, rig, [1, 2]) == 2


def test_a_forked_child_is_told_to_open_its_own(store, spawn):
    def parent(store, rig):
        cache = caches.open_cache(store)
        if (child := os.fork()) == 0:
            try:
                cache.match([b"key"])
            except tensorshm.Closed as error:
                del cache
                os._exit(int("forked child" not in str(error) or "kv" not in store))
            os._exit(2)
        yield os.waitpid(child, 0)[1], cache.match([b"key"])

    assert spawn(parent).step() == (0, 0)


def test_members_that_have_gone_leave_their_places(store):
    members = [open_cache(store) for _ in range(256)]
    with pytest.raises(tensorshm.InvalidArgument, match="open 256 times, which is the limit"):
        open_cache(store)
    members.pop().close()
    assert put(open_cache(store), HOST, [1]) == 1
