"""Channels in host memory, and recovery. This needs no GPU."""

import ctypes
import importlib.util
import os
import signal
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

import tensorshm
from harness import Row, Timing, measure, processes, run_program, two_processes

FRAME_BYTES = 1920 * 1080 * 3
FRAME = {"x": (FRAME_BYTES, "uint8")}
Ends = tuple[Callable[[int], None], Callable[[], int]]


def ping_pong(is_first: bool, send: Callable[[int], None], receive: Callable[[], int]) -> Timing:
    def trip(number: int) -> None:
        if is_first:
            send(number & 255)
        assert receive() == number & 255
        if not is_first:
            send(number & 255)

    return measure(10_000, 1, trip).scaled(0.5)


def through_tensorshm(is_first: bool, directory: str, nbytes: int) -> Ends:
    store, specs = tensorshm.connect(directory), {"x": (nbytes, "uint8")}
    rx = store.receiver("pong" if is_first else "ping")
    tx = store.sender("ping" if is_first else "pong", device="cpu")
    byte_at = ctypes.c_uint8.from_address

    def send(value: int) -> None:
        with tx.reserve(specs) as out:
            byte_at(out["x"].data_ptr).value = value

    def receive() -> int:
        message = rx.recv()
        return byte_at(message["x"].data_ptr).value

    return send, receive


def through_iceoryx2(is_first: bool, directory: str, nbytes: int) -> Ends:
    """Its quickest way: a slice on loan, its raw address, and a receiver that spins."""
    import iceoryx2 as iox

    iox.set_log_level(iox.LogLevel.Error)
    node = iox.NodeBuilder.new().create(iox.ServiceType.Ipc)
    out, back = (
        node.service_builder(iox.ServiceName.new(f"{directory}/{nbytes}/{name}"))
        .publish_subscribe(iox.Slice[ctypes.c_uint8])
        .max_publishers(1)
        .max_subscribers(1)
        .open_or_create()
        for name in (("ping", "pong") if is_first else ("pong", "ping"))
    )
    subscriber = back.subscriber_builder().create()
    publisher = out.publisher_builder().initial_max_slice_len(nbytes).create()
    byte_at = ctypes.c_uint8.from_address
    time.sleep(1)  # What is sent before the other side has subscribed is lost.

    def send(value: int) -> None:
        sample = publisher.loan_slice_uninit(nbytes)
        byte_at(sample.payload_ptr).value = value
        sample.assume_init().send()

    def receive() -> int:
        while (sample := subscriber.receive()) is None:
            pass
        return byte_at(sample.payload_ptr).value

    return send, receive


def take_turns(is_first: bool, directory: str, nbytes: int) -> list[Timing]:
    """Ours and the peer's, in alternating rounds: where the two processes run changes both."""
    ways = [through_tensorshm(is_first, directory, nbytes)]
    if importlib.util.find_spec("iceoryx2"):
        ways.append(through_iceoryx2(is_first, directory, nbytes))
    rounds = [[ping_pong(is_first, *ends) for ends in ways] for _ in range(21)]
    time.sleep(0.1)
    return [Timing(*map(median, zip(*way, strict=True))) for way in zip(*rounds, strict=True)]


def bench_latency(store: tensorshm.Store) -> Iterator[Row]:
    trips = run_program("bench_latency", store.directory)
    floor = trips.pop("floor").scaled(0.5)
    for name, trip in trips.items():
        one_way = trip.scaled(0.5)
        work = f"host, one way, C++, `reserve` of {int(name.partition('_')[2]):,} bytes"
        yield Row(work, str(one_way), "", f"one word {floor}", "under 1 µs", one_way.median < 1e-6)
    for nbytes in (64, FRAME_BYTES):
        ours, *peers = two_processes(take_turns, store.directory, nbytes)
        row = Row(
            f"host, one way, Python, {nbytes:,} bytes", str(ours), "iceoryx2 is not installed"
        )
        for peer in peers:
            row.peers, row.target = f"iceoryx2 {peer}", "not behind"
            row.met = ours.median <= peer.median
        yield row


def victims(count: int, take_part: Callable[[], Any]) -> Iterator[int]:
    """Forks them now, before this process has a GPU context. Gives each PID once it takes part."""

    def fork() -> tuple[int, int, int]:
        go, ready = os.pipe(), os.pipe()
        if (pid := os.fork()) == 0:
            os.read(go[0], 1)
            _kept = take_part()
            os.write(ready[1], b"x")
            signal.pause()
        return pid, go[1], ready[0]

    def in_turn(forked: list[tuple[int, int, int]]) -> Iterator[int]:
        for pid, go, ready in forked:
            os.write(go, b"x")
            os.read(ready, 1)
            yield pid
            os.waitpid(pid, 0)

    return in_turn([fork() for _ in range(count)])


def kill_receivers(_: int, directory: str, device: str, kills: int) -> list[float]:
    """Each holds all the space."""
    store, samples = tensorshm.connect(directory), []
    pids = victims(kills, lambda: store.receiver("recovery").recv())
    with store.sender("recovery", device=device, depth=1, transient=True) as tx:
        tx.reserve(FRAME).commit()
        for pid in pids:
            start = time.perf_counter()
            os.kill(pid, signal.SIGKILL)
            tx.reserve(FRAME, timeout=30).commit()
            samples.append(time.perf_counter() - start)
    return samples


def kill_senders(_: int, directory: str, device: str, kills: int) -> list[float]:
    """Each has sent one message, and is writing the next."""
    store, samples = tensorshm.connect(directory), []

    def send() -> Any:
        tx = store.sender("loss", device=device, transient=True)
        tx.reserve(FRAME).commit()
        return tx, tx.reserve(FRAME)

    pids = victims(kills, send)
    with store.receiver("loss") as rx:
        for pid in pids:
            assert rx.recv(30).nbytes == FRAME_BYTES
            start = time.perf_counter()
            os.kill(pid, signal.SIGKILL)
            try:
                rx.recv(30)
            except tensorshm.PeerLost:
                samples.append(time.perf_counter() - start)
    assert len(samples) == kills
    return samples


def recovery_rows(store: tensorshm.Store, device: str, kills: int) -> Iterator[Row]:
    deaths = {"receiver to the next message": kill_receivers, "sender to `PeerLost`": kill_senders}
    for what, measure_deaths in deaths.items():
        samples = processes(1, measure_deaths, store.directory, device, kills)
        yield Row(
            f"{device}: from killing a {what}, {kills} times",
            f"{1e3 * median(samples):.2f} ms (at most {1e3 * max(samples):.2f})",
            target="100 ms",
            met=max(samples) < 0.1,
        )


def idle_row(store: tensorshm.Store) -> Row:
    with store.receiver("idle") as rx, store.sender("idle"):
        before = time.thread_time()
        try:
            rx.recv(5)
        except tensorshm.Timeout:
            spent = time.thread_time() - before
    return Row("CPU time of a receiver that waits 5 s", f"{1e3 * spent:.2f} ms")


def run(store: tensorshm.Store) -> Iterator[Row]:
    yield from bench_latency(store)
    yield from recovery_rows(store, "cpu", 100)
    yield idle_row(store)
