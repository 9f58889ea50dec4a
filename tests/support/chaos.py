"""Senders and receivers of one channel that are killed at random. Run it in a fresh process."""

import collections
import contextlib
import os
import random
import signal
import struct
import tempfile
import time
import traceback

import tensorshm

from .peers import eventually

DEPTH = 4
#: Receiver, sender, sequence, and whether every byte was right. Its size divides a page's, since a
#: kill can cut a write short where it crosses from one page to the next.
RECORD = struct.Struct("iiq?15x")


def _fill_of(sender, sequence):
    return 1 + (sender * 31 + sequence) % 255


def _send(store, rig, mode, number, log):
    choose = random.Random(number)
    stream = rig.late_stream(0) if rig.is_gpu else None
    tx = store.sender("c", device=rig.device, mode=mode, depth=DEPTH, capacity=1 << 17)
    for sequence in range(1 << 60):
        specs = {"x": (choose.randrange(1, 1 << 16), "uint8")}
        with tx.reserve(specs, metadata={"from": str(number)}, stream=stream) as out:
            if rig.is_gpu and choose.random() < 0.2:
                with rig.on() as driver:
                    driver.stall(stream, 0.002)
            rig.fill(out["x"], _fill_of(number, sequence), stream, wait=False)


def _receive(store, rig, mode, number, log):
    stream = rig.late_stream(0) if rig.is_gpu else None
    rx = store.receiver("c", keep_last=1 if number % 5 == 4 else None, senders=1 << 30)
    while True:
        with contextlib.suppress(tensorshm.PeerLost), rx.recv(stream=stream) as message:
            sender = int(message.metadata["from"])
            wanted = bytes([_fill_of(sender, message.sequence)]) * message.nbytes
            is_right = rig.read_bytes(message.tensor) == wanted
            os.write(log, RECORD.pack(number, sender, message.sequence, is_right))
            if mode == "queue":
                rig.fill(message.tensor, 0, stream, wait=False)


def start_forked(role, *arguments):
    if pid := os.fork():
        return pid
    try:
        role(*arguments)
    except tensorshm.Closed:
        os._exit(0)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _check(records, mode):
    last, deliveries = {}, collections.Counter()
    for receiver, sender, sequence, is_right in records:
        assert is_right, f"message {sequence} of sender {sender} is torn"
        before = last.get((receiver, sender))
        assert before is None or sequence > before, "it is out of order"
        if mode == "broadcast" and receiver % 5 != 4:
            assert before is None or sequence == before + 1, "a message is missing"
        last[receiver, sender] = sequence
        deliveries[sender, sequence] += 1
    assert mode == "broadcast" or max(deliveries.values()) == 1, "a message came twice"


def run(store, rig, mode, kills):
    """Returns the number of messages that were received."""
    choose = random.Random(kills)
    roles = [_send, _send, _receive, _receive, _receive]
    with tempfile.TemporaryFile("a+b") as log:

        def start(role, number):
            return start_forked(role, store, rig, mode, number, log.fileno())

        def goes_on():
            # More than every ring can have had in it, so senders have got their space back.
            wanted = os.fstat(log.fileno()).st_size + 8 * DEPTH * RECORD.size
            return eventually(lambda: os.fstat(log.fileno()).st_size >= wanted, 60)

        pids = [start(role, number) for number, role in enumerate(roles)]
        try:
            for number in range(len(roles), len(roles) + kills):
                # On the host, many are killed while they join.
                time.sleep(choose.random() * (0.3 if rig.is_gpu else 0.005))
                victim = choose.randrange(len(roles))
                os.kill(pids[victim], signal.SIGKILL)
                status = os.waitpid(pids.pop(victim), 0)[1]
                assert os.waitstatus_to_exitcode(status) == -signal.SIGKILL
                if number % 2 == 0:
                    assert goes_on(), f"the survivors of kill {number} hang"
                pids.insert(victim, start(roles[victim], number))
            assert goes_on()
        finally:
            for pid in pids:
                os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
        log.seek(0)
        records = list(RECORD.iter_unpack(log.read()))
    _check(records, mode)
    return len(records)
