"""One loader can feed several jobs, and none of them loses a message without being told."""

import contextlib
import select
import sys
import threading

import pytest

import tensorshm
from support import channels
from support.channels import post, value_of, values
from support.peers import eventually
from support.system import cli, kill_daemon


def loader(store, rig, count, mode="queue"):
    tx = store.sender("c", device=rig.device, mode=mode, capacity=1000)
    for value in range(count):
        channels.post(tx, rig, value)
    if count:
        channels.await_usage(tx, f"{count} not yet received", size=1000)
    yield


def fail_in(sender, error=None):
    with contextlib.suppress(BaseException), sender:
        raise error or ValueError("on purpose")


@pytest.mark.needs("virtual_memory")
@pytest.mark.parametrize("mode", ["queue", "broadcast"])
@pytest.mark.parametrize("count", [0, 2])
def test_a_death_is_told_once_after_that_senders_messages_while_others_go_on(
    store, rig, spawn, mode, count
):
    rx = store.receiver("c", strict=True)
    peer = spawn(loader, count, mode)
    peer.step()
    other = store.sender("c", device=rig.device, mode=mode)
    peer.kill()
    assert eventually(lambda: len(channels.listed(store)["senders"]) <= 1 + (count != 0))
    store.sender("c", mode=mode).close()  # It takes the dead one's member slot.
    assert [value_of(rig, rx.recv(30)) for _ in range(count)] == list(range(count))
    assert select.select([rx], [], [], 30)[0]
    with pytest.raises(tensorshm.PeerLost, match="messages may be missing"):
        rx.recv(30)
    post(other, rig, 9)
    other.close()
    assert values(rig, rx) == [9]


@pytest.mark.needs("virtual_memory")
def test_the_last_senders_death_is_told_once(store, spawn):
    rx, peer = store.receiver("c", strict=True), spawn(loader, 0)
    peer.step()
    peer.kill()
    with pytest.raises(tensorshm.PeerLost):
        rx.recv(30)
    with pytest.raises(tensorshm.Timeout):
        rx.recv(0.05)


def test_an_exception_is_a_failure_to_strict_receivers_alone(store, rig):
    strict, usual = store.receiver("c", strict=True), store.receiver("c")
    tx = store.sender("c", device=rig.device, mode="broadcast")
    post(tx, rig, 1)
    fail_in(tx)
    assert values(rig, usual) == [value_of(rig, strict.recv(30))] == [1]
    with pytest.raises(tensorshm.PeerLost):
        list(strict)
    assert list(strict) == []


@pytest.mark.parametrize(
    ("error", "fails"), [(SystemExit(0), False), (SystemExit(1), True), (KeyboardInterrupt(), True)]
)
def test_a_successful_exit_is_no_failure(store, error, fails):
    rx = store.receiver("c", strict=True)
    fail_in(store.sender("c"), error)
    with pytest.raises(tensorshm.PeerLost if fails else tensorshm.Closed):
        rx.recv(30)


@pytest.mark.parametrize("count", [0, 1])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_receiver_that_comes_after_the_failure_is_told_too(store, count, restarts):
    tx = store.sender("c", device="cpu")
    for _ in range(count):
        tx.send(b"1")
    fail_in(tx)
    assert eventually(lambda: ("c" in store) == bool(count))
    if restarts:
        cli(store.directory, "restart")
    with store.receiver("c", strict=True) as rx:
        assert [rx.recv(30).sequence for _ in range(count)] == list(range(count))
        with pytest.raises(tensorshm.PeerLost):
            rx.recv(30)
    assert eventually(lambda: "c" not in store)
    store.sender("c").close()
    assert list(store.receiver("c", strict=True)) == []


def test_an_exception_that_ends_the_program_is_a_failure_without_a_with(store, spawn):
    def crashes(store, rig):
        sys.kept = store.sender("c")
        yield
        raise KeyboardInterrupt

    rx, peer = store.receiver("c", strict=True), spawn(crashes)
    peer.step()
    peer.resume()
    with pytest.raises(tensorshm.PeerLost, match="messages may be missing"):
        rx.recv(30)


def test_jobs_that_a_loader_waits_for_miss_nothing(store, rig, spawn):
    def job(store, rig):
        yield channels.values(rig, store.receiver("c", strict=True))

    with store.sender("c", device=rig.device, mode="broadcast", depth=2) as tx:
        jobs = [spawn(job) for _ in range(3)]
        tx.wait_for_receivers(3, timeout=120)
        for value in range(20):
            post(tx, rig, value)
    assert [it.step() for it in jobs] == [list(range(20))] * 3


def test_waiting_for_receivers_counts_those_that_are_open(store):
    tx = store.sender("c")
    tx.wait_for_receivers(0, timeout=0)
    first, _lossy = store.receiver("c"), store.receiver("c", keep_last=1)
    tx.wait_for_receivers(2, timeout=0)
    first.close()
    with pytest.raises(tensorshm.Timeout, match="1 of 2 receivers"):
        tx.wait_for_receivers(2, timeout=0.02)
    for count in -1, 1.0, 1024:
        with pytest.raises(tensorshm.InvalidArgument, match="receivers"):
            tx.wait_for_receivers(count)
    threading.Timer(0.05, tx.close).start()
    with pytest.raises(tensorshm.Closed):
        tx.wait_for_receivers(2)


def test_waiting_for_receivers_ends_when_none_can_come(store):
    tx = store.sender("c")
    kill_daemon(store.directory)
    with pytest.raises(tensorshm.PeerLost, match="daemon"):
        tx.wait_for_receivers(1, timeout=30)
