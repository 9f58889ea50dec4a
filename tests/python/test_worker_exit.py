"""A multiprocessing worker's end is to its peers what a main process's would be."""

import itertools
import multiprocessing
import subprocess
import sys

import pytest

import tensorshm
from support.system import ROOT

METHODS = ["fork", "forkserver", "spawn"]


def start(store, method, kind):
    program = ROOT / "tests/programs/workers.py"
    return subprocess.Popen([sys.executable, program, store.directory, method, kind])


@pytest.mark.parametrize(
    ("method", "kind"),
    [
        *itertools.product(METHODS, ["return", "exception", "thread", "pool", "executor"]),
        ("forkserver", "import"),
        ("fork", "loader"),
    ],
)
def test_a_workers_sender_is_closed_after_its_last_thread(store, method, kind):
    with store.receiver("c") as rx:
        assert start(store, method, kind).wait(120) == 0
        assert len(list(rx)) == (2 if kind == "thread" else 1)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", ["exception", "exception with a local sender", "exit"])
def test_only_a_workers_exception_is_a_failure_to_a_strict_receiver(store, method, kind):
    with store.receiver("c", strict=True) as rx:
        start(store, method, kind).wait(120)
        assert rx.recv(30).sequence == 0
        with pytest.raises(tensorshm.Closed if kind == "exit" else tensorshm.PeerLost):
            rx.recv(30)


def test_a_worker_that_a_signal_ends_has_died(store):
    with store.receiver("c") as rx:
        assert start(store, "fork", "signal").wait(120) == 0
        with pytest.raises(tensorshm.PeerLost, match="died without closing"):
            list(rx)


def test_a_workers_rank_is_closed(store):
    parent = start(store, "fork", "group")
    group = store.group("g", rank=1, size=2, device="cpu")
    assert parent.wait(120) == 0
    with pytest.raises(tensorshm.PeerLost, match="closed it"):
        group.barrier()


def test_a_forked_workers_exit_leaves_its_parents_ends_open(spawn):
    def parent(store, rig):
        tx, rx = store.sender("c"), store.receiver("c")
        worker = multiprocessing.get_context("fork").Process(target=store.sender, args=["other"])
        worker.start()
        worker.join()
        yield worker.exitcode, tx.send({}), rx.recv(30).sequence

    assert spawn(parent).step() == (0, 0, 0)


def test_a_program_that_has_no_workers_does_not_import_multiprocessing(store):
    code = "import sys, tensorshm; tensorshm.connect(sys.argv[1]).sender('c'); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, store.directory], text=True)
    assert "tensorshm" in modules.split() and "multiprocessing" not in modules.split()
