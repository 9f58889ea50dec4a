"""Three times as many models as fit, for processes that are killed in the middle of copies."""

import collections
import contextlib
import os
import random
import signal
import time

import pytest

import tensorshm
from support import groups, tiers
from support.peers import eventually
from support.system import daemon_pid
from support.tiers import MIB

pytestmark = [pytest.mark.gpu, pytest.mark.needs("virtual_memory"), pytest.mark.alone]
NAMES = "abcdef"


def server(store, rig, seed, mebibytes, log):
    choose, followers = random.Random(seed), {}
    wanted = {name: tiers.weights(ord(name), mebibytes)["rest"].tobytes() for name in "abcdef"}
    with open(log, "ab", buffering=0) as answers:
        yield
        while "stop" not in store:
            name = choose.choice("abcdef")
            if choose.random() < 0.5:
                opened = store.get(name, timeout=None)
            elif (opened := followers.get(name)) is None:
                opened = followers[name] = store.follow(name, timeout=None)
            else:
                opened.refresh(None)
            assert rig.read_bytes(opened["rest"]) == wanted[name]
            opened.sleep() if opened is followers.get(name) else opened.close()
            answers.write(name.encode())
    yield


def find_copier(store, rig, size_bytes):
    """What some process is in the middle of, and its id. It checks the limit too."""
    usage, entries = store.usage(), store.list()
    assert usage[rig.device].used_bytes <= 2 * size_bytes
    on_host = sum(it.devices == ["cpu"] or bool(it.spares) for it in entries)
    for it in entries:
        # Room is reserved for a copy that is not yet listed.
        if (
            it.holders
            and it.evicted_from
            and usage[rig.device].used_bytes
            > size_bytes * sum(not other.evicted_from for other in entries)
        ):
            return "wake", it.holders[0].pid
        if (
            it.holders
            and not (it.evicted_from or it.spares)
            and usage["cpu"].used_bytes > on_host * size_bytes
        ):
            return "eviction", it.holders[0].pid
    return None, None


def test_every_answer_is_right_and_memory_ends_at_its_baseline(
    limited, rig, spawn, request, tmp_path
):
    mebibytes = 34 if rig.driver.is_standin else 128
    store, choose, log = limited(2 * mebibytes), random.Random(1), tmp_path / "answers"
    tiers.publish(store, rig, "w", mebibytes)  # This makes what the process keeps.
    store.move("w", "cpu")
    store.move("w", rig.device)
    store.remove("w", wait=30)
    used_bytes = request.getfixturevalue("used_bytes")
    tiers.publish(store, rig, NAMES, mebibytes)

    def start(count):
        started = [spawn(server, choose.random(), mebibytes, log) for _ in range(count)]
        groups.step_all(started)
        for peer in started:
            peer.resume()
        return {peer.pid: peer for peer in started}

    running, kills = start(3), collections.Counter()
    give_up_at = time.monotonic() + 200
    while min(kills["wake"], kills["eviction"]) < 3:
        assert time.monotonic() < give_up_at, kills
        assert all(it.process.poll() is None for it in running.values()), [
            it.stderr() for it in running.values()
        ]
        what, pid = find_copier(store, rig, mebibytes * MIB)
        if pid in running and kills[what] <= min(kills["wake"], kills["eviction"]):
            running.pop(pid).kill()
            kills[what] += 1
            if kills.total() % 2:
                os.kill(daemon_pid(store.directory), signal.SIGKILL)
            running |= start(1)
        elif kills["eviction"] <= kills["wake"] and all(
            it.evicted_from or it.spares for it in store.list()
        ):
            # Every model has a spare by now, and a new version has none.
            with contextlib.suppress(tensorshm.OutOfMemory):
                tiers.publish(store, rig, choose.choice(NAMES), mebibytes)
    answered = log.stat().st_size
    assert eventually(
        lambda: (
            find_copier(store, rig, mebibytes * MIB)
            and set(log.read_text()[answered:]) == set(NAMES)
        ),
        100,
    )
    store.put("stop", b"", device="cpu")
    for peer in running.values():
        peer.step()
        peer.finish()
    for name in NAMES:
        assert tiers.is_right(rig, store.get(name))
        store.remove(name, wait=30)
    assert eventually(lambda: not any(it.used_bytes for it in store.usage().values()))
    assert eventually(lambda: used_bytes() <= 0), used_bytes()
