"""Several processes that want one GPU's memory at once."""

import contextlib
import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import tensorshm
from support import groups, tiers
from support.peers import eventually
from support.system import paused
from support.tiers import is_right, places, publish

pytestmark = [pytest.mark.gpu, pytest.mark.needs("virtual_memory")]


def opener(store, rig, name, timeout):
    yield
    entry = store.get(name, timeout=timeout)
    yield tiers.is_right(rig, entry)
    entry.close()
    yield


def start_waiting(store, waiter, name):
    used = store.info(name).last_used
    waiter.resume()
    assert eventually(lambda: store.info(name).last_used > used and not store.info(name).holders)


def test_an_entry_is_brought_back_once_however_many_ask(limited, rig, spawn):
    store = limited(80)
    publish(store, rig, "abc", 40)
    peers = [spawn(opener, "a", 0) for _ in range(3)]
    groups.step_all(peers)
    with ThreadPoolExecutor(4) as pool:
        entries = pool.map(store.get, "aaaa")
        assert all(groups.step_all(peers)) and all(is_right(rig, it) for it in entries)
    assert places(store) == ("ac", "b", "a") and tiers.evictions(store) == 2


def test_a_call_with_a_time_out_waits_for_holders_and_then_names_them(limited, rig, spawn):
    store = limited(4)
    publish(store, rig, "ab")
    holder = spawn(opener, "b", 0)
    holder.step()
    holder.step()
    with pytest.raises(tensorshm.OutOfMemory, match=f"bring back 'a'.*held by {holder.pid}"):
        store.get("a", timeout=0.1)
    letting_go = threading.Timer(2.5, holder.step)  # Past what a call with no time-out waits.
    letting_go.start()
    assert is_right(rig, store.get("a", timeout=None))
    letting_go.join()


def test_holders_that_overlap_do_not_starve_a_waiter(limited, rig, spawn):
    def busy(store, rig):
        yield
        while "stop" not in store:
            with store.get("b", timeout=None):
                time.sleep(0.2)
        yield

    store = limited(4)
    publish(store, rig, "ab")
    peers = [spawn(busy) for _ in range(3)]
    groups.step_all(peers)
    for peer in peers:
        peer.resume()
        time.sleep(0.07)
    with store.get("a", timeout=60) as entry:
        assert is_right(rig, entry)
    store.put("stop", b"", device="cpu")
    groups.step_all(peers)


def test_of_two_that_would_wait_for_each_other_for_ever_one_is_refused(limited, rig, spawn):
    def greedy(store, rig, first, second):
        with store.get(first):
            yield
            try:
                result = tiers.is_right(rig, store.get(second, timeout=None))
            except tensorshm.OutOfMemory as error:
                result = str(error)
        yield result

    store = limited(8)
    publish(store, rig, "cdab")
    peers = [spawn(greedy, *names) for names in ("ac", "bd")]
    groups.step_all(peers)
    served, refused = sorted(groups.step_all(peers), key=lambda it: it is not True)
    assert served is True and "could wait for ever" in refused


def test_the_first_of_two_waiters_is_served_when_the_host_cannot_keep_both(limited, rig, spawn):
    store = limited(4, host=8)
    publish(store, rig, "abc")
    held, waiters = store.get("c"), [spawn(opener, name, None) for name in "ab"]
    groups.step_all(waiters)
    for name, waiter in zip("ab", waiters, strict=True):
        start_waiting(store, waiter, name)
        time.sleep(0.3)
    held.close()
    assert waiters[0].step() is True and places(store) == ("a", "c", "a")


@pytest.fixture
def slow_starter(rig, spawn, tmp_path):
    """Has a new process ask for an entry, and holds up its driver's start until the block ends."""
    if not rig.driver.is_standin:
        pytest.skip("needs the stand-in driver")
    gate = tmp_path / "gate"
    os.mkfifo(gate)

    @contextlib.contextmanager
    def start(name):
        waiter = spawn(opener, name, None, env={"STANDIN_GATE": str(gate)})
        waiter.step()
        waiter.resume()
        with gate.open("w"):
            time.sleep(0.6)  # The daemon takes one that is silent for so long to be paused.
            yield waiter

    return start


@pytest.mark.parametrize("call", ["get", "put"])
def test_an_entry_is_not_removed_while_the_driver_of_its_waiter_starts(
    limited, rig, slow_starter, call
):
    store = limited(4, host=8)
    publish(store, rig, "abc")
    with slow_starter("a") as waiter:
        with pytest.raises(tensorshm.OutOfMemory):
            store.get("b") if call == "get" else publish(store, rig, "d", 6, device="cpu")
        assert places(store) == ("c", "ab", "")
    assert waiter.step() is True


def test_a_waiter_that_is_killed_while_its_driver_starts_keeps_nothing(limited, rig, slow_starter):
    store = limited(4, host=8)
    publish(store, rig, "abc")
    with slow_starter("a") as waiter:
        waiter.kill()
    assert is_right(rig, store.get("b")) and places(store) == ("b", "c", "b")


def test_an_earlier_waiter_goes_before_one_whose_driver_starts(limited, rig, spawn, slow_starter):
    store = limited(4, host=8)
    publish(store, rig, "abc")
    held, earlier = store.get("c"), spawn(opener, "a", None)
    earlier.step()
    start_waiting(store, earlier, "a")
    with slow_starter("b"):
        held.close()
        assert earlier.step() is True and places(store) == ("a", "c", "a")


def test_a_slow_driver_delays_no_call_that_has_room(limited, rig, slow_starter):
    store = limited(4)
    publish(store, rig, "abc")
    with slow_starter("a") as waiter, store.get("b") as entry:
        assert is_right(rig, entry)
    assert waiter.step() is True


@pytest.mark.parametrize("what", ["old version", "draft", "entry"])
@pytest.mark.parametrize("call", ["get", "get_or_create"])
def test_a_time_out_holds_for_whatever_has_the_memory(limited, rig, what, call):
    store = limited(4)
    publish(store, rig, "ab")
    if what == "draft":
        held = store.create("n", {"x": (4 << 20, "uint8")}, device=rig.device)
    else:
        held = store.get("b")
    if what == "old version":
        store.remove("b")
    threading.Timer(2.3 if (what, call) == ("entry", "get_or_create") else 0.3, held.close).start()
    if call == "get":
        assert is_right(rig, store.get("a", timeout=60))
    else:
        options = {"device": rig.device, "evictable": True, "timeout": 60}
        assert store.get_or_create("m", lambda: bytes(4 << 20), **options).version == 1


@pytest.mark.parametrize("how", ["paused", "killed", "interrupted"])
def test_a_waiter_that_stops_asking_holds_nobody_up(limited, rig, spawn, how):
    store = limited(4)
    publish(store, rig, "abc")
    held, waiter = store.get("c"), spawn(opener, "a", None)
    waiter.step()
    start_waiting(store, waiter, "a")
    if how == "paused":
        with paused(waiter.pid):
            time.sleep(0.1)
            held.close()
            assert is_right(rig, store.get("b", timeout=60))
        assert waiter.step() is True
    else:
        os.kill(waiter.pid, signal.SIGKILL if how == "killed" else signal.SIGINT)
        waiter.process.wait(30)
        held.close()
        assert is_right(rig, store.get("b", timeout=60))
