"""Channel ends and ranks while their daemon is stopped or replaced, and after it has ended."""

import asyncio
import concurrent.futures
import os
import select
import signal
import time

import pytest

import tensorshm
from support.channels import post, value_of, values
from support.groups import error_of
from support.peers import eventually
from support.system import cli, daemon_pid, daemon_pids, is_running, kill_daemon, stopped_server


def errors_of(*calls):
    """They run at the same time, and must end long before the daemon's two minutes are over."""
    threads = concurrent.futures.ThreadPoolExecutor(len(calls))
    try:
        return [it.result(30) for it in [threads.submit(error_of, call) for call in calls]]
    finally:
        threads.shutdown(wait=False)


def is_blamed_on_daemon(error):
    return error[0] == "Timeout" and "daemon" in error[1]


@pytest.mark.parametrize("timeout", [0, 0.1])
def test_calls_time_out_while_the_daemon_is_stopped_and_work_afterwards(store, rig, timeout):
    def join(**options):
        return store.group("g", rank=0, size=1, device=rig.device, **options)

    rx, fresh, tx = store.receiver("c"), store.sender("c"), store.sender("c", device=rig.device)
    post(tx, rig, 1)
    with stopped_server(store.directory):
        errors = errors_of(
            *[lambda: post(fresh, rig, 9, timeout=timeout)] * 2,
            *[lambda: rx.recv(timeout)] * 2,
            lambda: asyncio.run(rx.arecv(timeout)),
            lambda: join(timeout=timeout),
        )
    assert all(map(is_blamed_on_daemon, errors)), errors
    assert value_of(rig, rx.recv(30)) == 1
    post(fresh, rig, 2)
    message = rx.recv(30)
    assert (message.sequence, value_of(rig, message)) == (0, 2)
    assert eventually(lambda: "g" not in store)
    join().barrier()


def test_symmetric_keeps_the_groups_time_out_while_the_daemon_is_stopped(store, rig):
    group = store.group("g", rank=0, size=1, device=rig.device, timeout=0.1)
    with stopped_server(store.directory):
        assert is_blamed_on_daemon(*errors_of(lambda: group.symmetric(4, "uint8")))


def test_a_sender_that_cannot_move_to_new_memory_in_time_goes_on_with_the_old(store, rig):
    tx, rx = store.sender("c", device=rig.device, capacity=24 << 20), store.receiver("c")
    for value in range(3):
        post(tx, rig, value, 8 << 20)
    _middle = sorted((rx.recv(30) for _ in range(3)), key=lambda m: m.tensor.data_ptr)[1]
    with stopped_server(store.directory):
        assert is_blamed_on_daemon(*errors_of(lambda: post(tx, rig, 9, 16 << 20, timeout=2)))
        post(tx, rig, 3)
        assert value_of(rig, rx.recv(30)) == 3
    post(tx, rig, 4, 16 << 20)
    tx.close()
    assert [message.sequence for message in rx] == [4]


@pytest.mark.parametrize("way", ["recv", "arecv", "select"])
def test_open_rings_deliver_while_the_daemon_withholds_another(store, rig, way):
    def receive():
        if way == "select":
            assert select.select([rx], [], [], 30)[0]
        return value_of(rig, asyncio.run(rx.arecv(30)) if way == "arecv" else rx.recv(30))

    known = store.sender("c", device=rig.device)
    rx, new = store.receiver("c"), store.sender("c", device=rig.device)
    post(new, rig, 99)
    with stopped_server(store.directory):
        for value in range(50):
            post(known, rig, value)
            assert receive() == value
    assert receive() == 99


def test_arecv_leaves_the_loop_free_while_the_daemon_is_stopped(store, rig):
    async def main():
        with stopped_server(store.directory):
            waiting = asyncio.create_task(rx.arecv())
            for _ in range(10):
                await asyncio.sleep(0)
                assert not select.select([rx], [], [], 0)[0]
            # The loop's thread has asked for nothing, so all the grace is left for an answer.
            assert rx._expects_a_ring() and not waiting.done()
        return await asyncio.wait_for(waiting, 30)

    rx, tx = store.receiver("c"), store.sender("c", device=rig.device)
    post(tx, rig, 1)
    assert value_of(rig, asyncio.run(main())) == 1


def terminate(directory):
    pids = daemon_pids(directory)
    os.kill(pids[0], signal.SIGTERM)
    assert eventually(lambda: not any(map(is_running, pids)))


def waits_for_newcomers(store, rig, threads):
    """Each kind of wait that only a new member can end, in progress."""
    receivers, full = [store.receiver(it) for it in "abc"], store.sender("d", depth=1)
    ringless = store.sender("c")
    full.send({})
    calls = [
        lambda: receivers[0].recv(60),
        lambda: asyncio.run(receivers[1].arecv(60)),
        lambda: receivers[2].recv(60),
        lambda: full.send({}, timeout=60),
        lambda: store.group("g", rank=0, size=2, device="cpu"),
    ]
    waits = [threads.submit(error_of, call) for call in calls]
    assert eventually(lambda: "g" in store)
    return waits, ringless


@pytest.mark.parametrize("end", [lambda it: cli(it, "stop", "--force"), terminate, kill_daemon])
def test_those_who_wait_for_a_newcomer_learn_that_the_daemon_has_ended(store, rig, end):
    with concurrent.futures.ThreadPoolExecutor(5) as threads:
        waits, _kept = waits_for_newcomers(store, rig, threads)
        end(store.directory)
        tensorshm.connect(store.directory).sender("a").send({})
        for kind, words in (it.result() for it in waits):
            assert kind == "PeerLost" and words.startswith("the daemon that knew")


def test_a_failover_and_a_restart_end_no_wait(store, rig):
    with concurrent.futures.ThreadPoolExecutor(5) as threads:
        waits, ringless = waits_for_newcomers(store, rig, threads)
        os.kill(daemon_pid(store.directory), signal.SIGKILL)
        cli(store.directory, "restart")
        time.sleep(1.2)  # A sleeper looks once a second.
        for sender in store.sender("a"), store.sender("b"), ringless:
            sender.send({})
        store.receiver("d").recv(30)
        store.group("g", rank=1, size=2, device="cpu")
        assert [it.result() for it in waits] == [("nothing", "")] * 5


def test_connected_ends_wait_for_each_other_and_end_in_order_with_no_daemon(store, rig, spawn):
    def both(store, rig):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # As in a C++ program.
        tx, rx = store.sender("own", device=rig.device), store.receiver("own")
        yield
        tx.close()
        yield list(rx), rx.close()

    peer = spawn(both)
    peer.step()
    tx, rx = store.sender("c", device=rig.device, depth=1), store.receiver("c")
    cli(store.directory, "stop", "--force")
    assert error_of(rx.recv, 0.1)[0] == "Timeout"
    post(tx, rig, 1)
    assert error_of(post, tx, rig, 2, timeout=0.1)[0] == "Timeout"
    tx.close()
    assert values(rig, rx) == [1]
    assert peer.step() == ([], None)
