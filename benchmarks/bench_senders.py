"""What a message costs its receiver with one sender and with a thousand. This needs no GPU."""

import contextlib
import itertools
import resource
import threading
import time
from collections.abc import Callable, Iterator
from statistics import median

import tensorshm
from harness import Row, processes

CROWD = 1000
Senders = list[tensorshm.Sender]


def post(sender: tensorshm.Sender, number: int) -> None:
    sender.send(number.to_bytes(4, "little"))


def take(receiver: tensorshm.Receiver) -> int:
    return int.from_bytes(bytes(receiver.recv(30).tensor), "little")


def cost_of_taking(receiver: tensorshm.Receiver, count: int) -> tuple[float, list[int]]:
    start = time.thread_time()
    numbers = [take(receiver) for _ in range(count)]
    return (time.thread_time() - start) / count, numbers


def one_is_busy(senders: Senders, receiver: tensorshm.Receiver) -> float:
    samples = []
    for number in range(20_000):
        post(senders[len(senders) // 2], number)
        start = time.perf_counter()
        found = take(receiver)
        samples.append(time.perf_counter() - start)
        assert found == number
    return median(samples)


def all_in_turn(senders: Senders, receiver: tensorshm.Receiver) -> float:
    samples = []
    for _ in range(21):
        for number, sender in zip(range(CROWD), itertools.cycle(senders)):
            post(sender, number)
        cost, numbers = cost_of_taking(receiver, CROWD)
        assert numbers == list(range(CROWD))
        samples.append(cost)
    return median(samples)


def all_are_full(senders: Senders, receiver: tensorshm.Receiver) -> float:
    """Each sleeps on a thread of its own until its one message has been dropped."""

    def keep_full(sender: tensorshm.Sender, number: int) -> None:
        with contextlib.suppress(tensorshm.Closed):
            while True:
                post(sender, number)

    threads = [threading.Thread(target=keep_full, args=it[::-1]) for it in enumerate(senders)]
    for thread in threads:
        thread.start()
    time.sleep(2)
    samples, heard = [], set()
    for _ in range(2 * CROWD):
        time.sleep(0.001)
        cost, numbers = cost_of_taking(receiver, 1)
        samples.append(cost)
        heard.update(numbers)
    assert heard == set(range(len(senders)))
    for sender in senders:
        sender.close()
    return median(samples)


def with_senders(
    _: int, directory: str, count: int, way: Callable[[Senders, tensorshm.Receiver], float]
) -> float:
    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    store, name = tensorshm.connect(directory), f"{way.__name__}-{count}"
    depth = CROWD // count if way is all_in_turn else 1
    senders = [
        store.sender(name, device="cpu", capacity=4 * depth, depth=depth, transient=True)
        for _ in range(count)
    ]
    with store.receiver(name) as receiver:
        return way(senders, receiver)


def run(store: tensorshm.Store) -> Iterator[Row]:
    ways = {
        "one is busy": one_is_busy,
        "all send in turn": all_in_turn,
        "all wait for space": all_are_full,
    }
    for what, way in ways.items():
        one, crowd = (processes(1, with_senders, store.directory, n, way) for n in (1, CROWD))
        yield Row(
            f"receiving a message from {CROWD:,} senders, of which {what}",
            f"{1e6 * crowd:.2f} µs",
            floor=f"one sender {1e6 * one:.2f} µs",
            target="3 times one sender's",
            met=crowd <= 3 * one,
        )
