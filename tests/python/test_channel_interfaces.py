"""Channels with frameworks, event loops, signals and the command line."""

import asyncio
import contextlib
import ctypes
import os
import pickle
import select
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import tensorshm
from support import channels
from support.peers import eventually
from support.system import cli, descriptors


@pytest.mark.parametrize("framework", ["torch", "numpy"])
def test_every_framework_receives_and_lets_go(store, framework):
    channels.check_framework(store, framework)


@pytest.mark.parametrize("size", [100, 1 << 20])
def test_a_write_to_a_broadcast_reaches_no_other_receiver_and_no_other_message(store, size):
    careless, other = store.receiver("c", framework="torch"), store.receiver("c", framework="numpy")
    with store.sender("c", mode="broadcast", depth=2) as tx:
        held = None
        for value in range(1, 9):
            tx.send(np.full(size, value, "uint8"), timeout=30)
            held = careless.recv(30).tensor
            assert (held == value).all()
            held.zero_()
            assert (other.recv(30).tensor == value).all()


def test_specs_that_change_their_order_are_reserved_in_the_new_one(store):
    tx, specs = store.sender("c", device="cpu"), {"a": (1, "int8"), "b": (1, "int8")}
    assert list(tx.reserve(specs)) == ["a", "b"]
    specs["a"] = specs.pop("a")
    assert list(tx.reserve(specs)) == ["b", "a"]


def test_a_commit_that_needs_space_in_new_memory_keeps_its_time_out(store):
    tx = store.sender("c", depth=1)
    with pytest.raises(tensorshm.Timeout), tx.reserve({}, timeout=0.01):
        tx.send(b"decides the device, and so replaces the ring", timeout=30)


def test_a_large_host_message_is_copied_whole(store):
    array = np.arange(10 << 20, dtype="uint32").reshape(1024, -1)
    store.sender("c").send({"small": array[0, :3], "large": array, "flipped": array[::-1]})
    message = store.receiver("c", framework="numpy").recv(30)
    assert (message["large"] == array).all() and (message["flipped"] == array[::-1]).all()
    assert message["small"].tolist() == [0, 1, 2]


def is_readable(receiver, seconds=0):
    return bool(select.select([receiver], [], [], seconds)[0])


def test_the_descriptor_is_readable_while_recv_would_not_wait(store):
    rx = store.receiver("c")
    assert not is_readable(rx, 0.05)
    with store.sender("c") as tx:
        assert not is_readable(rx, 0.05)
        for _ in range(20):
            tx.send(b"1")
            tx.send(b"2")
            assert is_readable(rx, 30) and bytes(rx.recv(0).tensor) == b"1"
            assert is_readable(rx) and bytes(rx.recv(0).tensor) == b"2"
            assert not is_readable(rx)
    assert is_readable(rx, 30)
    with pytest.raises(tensorshm.Closed):
        rx.recv(0)
    with store.sender("c"):
        assert eventually(lambda: not is_readable(rx))


def test_arecv_lets_the_loop_run_and_survives_cancelling_and_company(store):
    async def main(tx, rx):
        with pytest.raises(tensorshm.Timeout):
            await rx.arecv(0.02)
        with pytest.raises(tensorshm.InvalidArgument):
            await rx.arecv(-1)
        waits = [asyncio.create_task(rx.arecv()) for _ in range(3)]
        await asyncio.sleep(0.02)
        waits.pop(1).cancel()
        for _ in range(4):
            tx.send(b"x")
        first = await asyncio.wait_for(asyncio.gather(*waits), 30)
        asyncio.get_running_loop().call_later(0.02, tx.close)
        return sorted(m.sequence for m in first) + [m.sequence async for m in rx]

    assert asyncio.run(main(store.sender("c"), store.receiver("c"))) == [0, 1, 2, 3]


def test_a_backlog_does_not_keep_the_event_loop_to_itself(store):
    async def main():
        turns = []
        asyncio.get_running_loop().call_soon(turns.append, "other")
        async for message in store.receiver("c"):
            turns.append(message.sequence)
        return turns

    store.sender("c").send({})
    assert asyncio.run(main()) == ["other", 0]


def test_locked_pages_hide_no_later_broadcast(store):
    rx, libc = store.receiver("c", framework="torch"), ctypes.CDLL(None)
    with store.sender("c", mode="broadcast", depth=1) as tx:
        for value in range(4):
            tx.send(bytes([value]))
            with rx.recv(30) as message:
                assert int(message.tensor) == value
                libc.mlock(ctypes.c_void_p(message.tensor.data_ptr()), ctypes.c_size_t(1))


def test_closing_an_end_ends_the_waits_on_it(store):
    tx, rx = store.sender("full", depth=1), store.receiver("empty")
    tx.send({})
    waits = [(tx, lambda: tx.send({})), (rx, rx.recv)]
    other = store.receiver("empty")
    for end, wait in [*waits, (other, lambda: asyncio.run(other.arecv()))]:
        threading.Timer(0.05, end.close).start()
        with pytest.raises(tensorshm.Closed, match="is closed"):
            wait()


def test_an_idle_receiver_sleeps_and_answers_ctrl_c(spawn):
    def idler(store, rig):
        rx, _tx = store.receiver("c"), store.sender("c")
        yield
        try:
            rx.recv()
        except KeyboardInterrupt:
            yield "interrupted"

    peer = spawn(idler)
    peer.step()
    peer.resume()

    def wake_ups():
        status = Path(f"/proc/{peer.pid}/status").read_text()
        return int(status.split("\nvoluntary_ctxt_switches:")[1].split()[0])

    time.sleep(1)
    before = wake_ups()
    time.sleep(1)
    assert wake_ups() - before <= 3
    os.kill(peer.pid, signal.SIGINT)
    assert peer.step() == "interrupted"


def test_ends_that_are_dropped_leave_no_descriptor_or_thread(store):
    def use():
        rx, tx = store.receiver("c"), store.sender("c")
        rx.fileno()
        tx.send(b"x")
        rx.recv(30)

    def held():
        return len(descriptors(os.getpid())), len(os.listdir("/proc/self/task"))

    use()
    before = held()
    for _ in range(20):
        use()
    assert eventually(lambda: all(np.less_equal(held(), before))) and "c" not in store


def test_ls_shows_depth_rate_drops_and_who_holds_what(store):
    store.put("entry", b"x")
    name = 'c "é"'
    lossy, lossless = store.receiver(name, keep_last=1), store.receiver(name)
    tx = store.sender(name, mode="broadcast", depth=8)
    for _ in range(5):
        tx.send(bytes(100))
    _held = [lossy.recv(), lossless.recv(), lossless.recv()]
    row = channels.listed(store, name)
    wanted = {"mode": "broadcast", "depth": 8, "waiting": 3, "sent": 5, "dropped": 4, "lost": 0}
    assert {key: row[key] for key in wanted} == wanted and row["devices"] == ["cpu"]
    receivers = [(r["lossy"], r["held"], r["held_bytes"], r["waiting"]) for r in row["receivers"]]
    assert receivers == [(True, 1, 100, 0), (False, 2, 200, 3)]
    table = cli(store.directory, "ls").stdout
    assert "entry" in table and "3 of 8" in table and "holds 2" in table
    assert "channel" in cli(store.directory, "ls", "--json", "c").stdout
    assert "channel" not in cli(store.directory, "ls", "--json", "e").stdout

    def keep_sending():
        with contextlib.suppress(tensorshm.Closed):
            while True:
                tx.send(bytes(100))
                time.sleep(0.001)

    lossless.close()
    threading.Thread(target=keep_sending).start()
    row = channels.listed(store, name)
    assert row["bytes_per_second"] == pytest.approx(100 * row["messages_per_second"], rel=0.2)
    assert row["messages_per_second"] > 0
    store.remove("entry")
    assert "1 channel" in cli(store.directory, "stop", status=1).stderr
    cli(store.directory, "rm", name)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda s: s.sender(""), "empty"),
        (lambda s: s.receiver(None), "must be a str"),
        (lambda s: s.sender("c", mode="fanout"), "'queue' or 'broadcast'"),
        (lambda s: s.sender("c", depth=0), "from 1 to 4096"),
        (lambda s: s.sender("c", depth=2**40), "number of messages"),
        (lambda s: s.sender("c", capacity=0), "capacity"),
        (lambda s: s.sender("c", capacity="much"), "'much'"),
        (lambda s: s.receiver("c", keep_last=0), "1 or more"),
        (lambda s: s.receiver("c", senders=-1), "count"),
        (lambda s: s.receiver("c", framework="mxnet"), "unknown framework"),
        (lambda s: s.receiver("c").recv(-1), "time-out"),
        (lambda s: s.sender("c").send({}, timeout=float("nan")), "time-out"),
        (lambda s: s.sender("c").send({"a": object()}), "'a'"),
        (lambda s: s.sender("c").send({}, metadata={"n": 1}), "must be a str"),
        (lambda s: s.sender("c").reserve([1]), "mapping"),
        (lambda s: s.sender("c").reserve({"a": (-1, "uint8")}), "negative"),
        (lambda s: pickle.dumps(s.sender("c")), "one process"),
        (lambda s: pickle.dumps(s.receiver("c")), "one process"),
    ],
)
def test_bad_arguments_are_refused_with_the_cause(store, call, words):
    with pytest.raises(tensorshm.InvalidArgument, match=words):
        call(store)


def test_a_capacity_that_the_host_lacks_is_refused_before_joining(store):
    with pytest.raises(tensorshm.OutOfMemory):
        store.sender("c", device="cpu", capacity=1 << 46)
    assert "c" not in store
