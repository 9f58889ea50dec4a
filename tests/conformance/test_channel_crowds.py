"""Many senders on one channel, and many threads on one sender."""

import concurrent.futures
import contextlib
import platform
import random
import re
import subprocess
import threading
import time
from pathlib import Path

import pytest

import tensorshm
from support.channels import post, value_of
from support.peers import eventually
from support.system import PROGRAM


def crowd_of(store, rig, count, **options):
    return [store.sender("c", device=rig.device, capacity=4096, **options) for _ in range(count)]


@pytest.mark.parametrize("mode", ["queue", "broadcast"])
def test_the_oldest_message_of_a_crowd_comes_first_whoever_receives_it(store, rig, mode):
    receivers, choose = [store.receiver("c") for _ in range(2)], random.Random(1)
    senders = crowd_of(store, rig, 20, mode=mode)
    for _ in range(5):
        for value in range(30):
            post(choose.choice(senders), rig, value)
        senders.pop().close()
        if rig.is_gpu:
            time.sleep(0.2)  # A message that its stream has not finished is passed by.
        for value in range(30):
            for rx in receivers if mode == "broadcast" else [choose.choice(receivers)]:
                assert value_of(rig, rx.recv(30)) == value
        for rx in receivers:
            with pytest.raises(tensorshm.Timeout):
                rx.recv(0)
    senders.clear()
    assert [list(rx) for rx in receivers] == [[], []]


def test_an_idle_sender_in_a_crowd_is_heard_after_it_moves_to_new_memory(store, rig):
    rx, _idle, tx = store.receiver("c"), crowd_of(store, rig, 10), store.sender("c")
    tx.send({})
    assert rx.recv(30).sequence == 0
    with pytest.raises(tensorshm.Timeout):
        rx.recv(0)
    post(tx, rig, 1)
    assert rx.recv(30).sequence == 1


def test_space_that_returns_wakes_only_its_own_sender(store, rig):
    if tuple(map(int, re.findall(r"\d+", platform.release())[:2])) < (5, 16):
        pytest.skip("before Linux 5.16, all senders sleep at one bell")
    rx = store.receiver("c")
    stuck, busy = (store.sender("c", device="cpu", depth=1) for _ in range(2))
    stuck.send(b"s")
    held = rx.recv(30)
    thread = threading.Thread(target=stuck.send, args=[b"t"])
    thread.start()

    def wake_ups():
        status = Path(f"/proc/self/task/{thread.native_id}/status").read_text()
        return int(status.split("\nvoluntary_ctxt_switches:")[1].split()[0])

    before = wake_ups()
    for _ in range(300):
        busy.send(b"b")
        rx.recv(30)
        time.sleep(0.001)
    woken = wake_ups() - before
    held.close()
    thread.join()
    assert bytes(rx.recv(30).tensor) == b"t"
    assert woken < 100


@pytest.mark.parametrize("pause", [0.002, 0.08])
def test_a_large_message_is_not_starved_by_small_ones(store, rig, pause):
    tx, rx = store.sender("c", device=rig.device, capacity=4096), store.receiver("c")
    sizes = []

    def send_small():
        with contextlib.suppress(tensorshm.Closed):
            while True:
                with contextlib.suppress(tensorshm.Timeout):
                    post(tx, rig, 1, 512, timeout=0.02)

    def receive():
        for message in rx:
            sizes.append(message.nbytes)
            time.sleep(pause)

    with concurrent.futures.ThreadPoolExecutor(3) as threads, tx:
        work = [threads.submit(it) for it in (send_small, send_small, receive)]
        assert eventually(lambda: len(sizes) > 2)
        post(tx, rig, 2, 3000)
    assert [it.result() for it in work] == [None] * 3 and 3000 in sizes


def test_small_messages_that_the_receiver_needs_first_pass_a_large_one(store, rig):
    tx, rx = store.sender("c", device=rig.device, capacity=4096), store.receiver("c")
    post(tx, rig, 0, 2048)
    held = rx.recv(30)
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        large = threads.submit(post, tx, rig, 99, 4096, timeout=60)
        time.sleep(0.02)
        for value in range(40):
            post(tx, rig, value)
            assert value_of(rig, rx.recv(30)) == value
        held.close()
        large.result()
    assert value_of(rig, rx.recv(30)) == 99


def test_a_sender_that_is_refused_new_memory_goes_on_with_the_old(directory):
    command = [PROGRAM, "serve", "--dir", directory, "--limit=cpu=40MiB"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as daemon, contextlib.ExitStack() as end:
        end.callback(daemon.terminate)
        daemon.stdout.readline()
        store = tensorshm.connect(directory)
        tx, rx = store.sender("c", device="cpu", capacity=24 << 20), store.receiver("c")
        for _ in range(3):
            tx.send(bytes(8 << 20))
        _middle = sorted((rx.recv(30) for _ in range(3)), key=lambda m: m.tensor.data_ptr)[1]
        with pytest.raises(tensorshm.OutOfMemory):
            tx.send(bytes(16 << 20), timeout=30)
        assert tx.send(b"x", timeout=30) == 3
        assert bytes(rx.recv(30).tensor) == b"x"
