"""Python runs a signal's handler inside our waits, and it may close the handle that waits."""

import signal
import sys

import numpy as np
import pytest

import tensorshm
from support import channels, groups
from support.system import stopped_server


def interrupted(store, rig, setup, call):
    """Evaluates `call` while a timer's handler closes `handle`. Yields how both ended."""
    scope = {"store": store, "rig": rig, "post": channels.post}
    exec(setup, scope)
    closes = []
    signal.signal(signal.SIGALRM, lambda *_: closes.append(groups.error_of(scope["handle"].close)))
    yield
    signal.setitimer(signal.ITIMER_REAL, 0.2)
    yield groups.error_of(eval, call, scope)[0], closes


CLOSED_QUIETLY = [("nothing", "")]
SENDER = "tx = store.sender('c', device=rig.device, depth=1)"
WAITS = {
    "receiver": ("handle = store.receiver('c'); handle.fileno()", "handle.recv()", "Closed"),
    "sender": (f"handle = {SENDER}; post(tx, rig, 1)", "post(tx, rig, 2)", "Closed"),
    "reservation": (f"{SENDER}; handle = tx.reserve({{}})", "post(tx, rig, 1)", "nothing"),
    "message": (
        f"{SENDER}; post(tx, rig, 1); handle = store.receiver('c').recv()",
        "post(tx, rig, 2)",
        "nothing",
    ),
    "store": ("handle = store", "store.get('absent', timeout=None)", "Closed"),
    "follower": (
        "store.put('a', b'x', device='cpu'); handle = store.follow('a')",
        "handle.refresh(None)",
        "Closed",
    ),
    "store of a group": (
        "handle = store",
        "store.group('g', rank=0, size=2, device=rig.device, timeout=None)",
        "Closed",
    ),
}


@pytest.mark.parametrize("handle", WAITS)
def test_a_handler_closes_the_handle_that_a_wait_depends_on(spawn, handle):
    setup, call, ending = WAITS[handle]
    peer = spawn(interrupted, setup, call)
    peer.step()
    assert peer.step() == (ending, CLOSED_QUIETLY)
    peer.finish()


GROUP = "handle = store.group('g', rank=0, size={}, device=rig.device, timeout=None)"
DAEMON_WAITS = {
    "receiver": (f"handle = store.receiver('c'); {SENDER}", "handle.recv()"),
    "sender": ("handle = store.sender('c')", "post(handle, rig, 1)"),
    "group": (GROUP.format(1), "handle.symmetric(4, 'uint8')"),
}


@pytest.mark.parametrize("handle", DAEMON_WAITS)
def test_a_handler_closes_a_handle_that_waits_for_a_stopped_daemon(store, spawn, handle):
    peer = spawn(interrupted, *DAEMON_WAITS[handle])
    peer.step()
    with stopped_server(store.directory):
        assert peer.step() == ("Closed", CLOSED_QUIETLY)
    peer.finish()


def test_a_handler_closes_a_rank_in_the_middle_of_a_call_and_the_others_are_told(store, rig, spawn):
    peer = spawn(interrupted, GROUP.format(2), "handle.symmetric(4, 'uint8')")
    group = store.group("g", rank=1, size=2, device=rig.device)
    peer.step()
    assert peer.step() == ("Closed", CLOSED_QUIETLY)
    assert "g" not in store
    with pytest.raises(tensorshm.PeerLost, match="was interrupted"):
        group.barrier()


@pytest.mark.needs("stream_waits")
@pytest.mark.parametrize("call", ["check", "close"])
def test_a_handler_that_closes_a_rank_and_exits_lets_its_queued_calls_finish(
    store, rig, spawn, call
):
    def rank(store, rig, call):
        group = store.group("g", rank=0, size=2, device=rig.device)
        group.all_reduce(groups.upload(store, rig, np.int32([2])), stream=rig.late_stream(0.5))
        signal.signal(signal.SIGALRM, lambda *_: (group.close(), sys.exit(0)))
        signal.setitimer(signal.ITIMER_REAL, 0.1)
        getattr(group, call)()
        yield

    peer = spawn(rank, call)
    group = store.group("g", rank=1, size=2, device=rig.device)
    total = group.all_reduce(groups.upload(store, rig, np.int32([3])))
    peer.finish()
    group.check()
    assert rig.read(total).item() == 5


def test_any_other_call_of_a_group_from_a_handler_is_refused(store, rig, spawn):
    def rank(store, rig):
        group = store.group("g", rank=0, size=2, device=rig.device)
        signal.signal(signal.SIGALRM, lambda *_: group.barrier())
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        yield groups.error_of(group.symmetric, 4, "uint8")

    peer = spawn(rank)
    _group = store.group("g", rank=1, size=2, device=rig.device)
    kind, words = peer.step()
    assert kind == "Conflict" and "can only close it" in words


@pytest.mark.gpu
def test_a_handler_closes_a_draft_whose_commit_waits_for_its_stream(store, spawn):
    setup = "handle = store.create('a', {'x': (4, 'uint8')}, device=rig.device)"
    peer = spawn(interrupted, setup, "handle.commit(stream=rig.late_stream(0.6))")
    peer.step()
    assert peer.step() == ("nothing", CLOSED_QUIETLY)
    assert "a" in store
