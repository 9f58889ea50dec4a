"""Parking, waking and switching a model of 16 GB, against the link and torch_memory_saver."""

import contextlib
import importlib.util
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import torch

import memory_saver
import tensorshm
from bare_driver import Segment
from harness import (
    SCRUB_SECONDS,
    Row,
    await_unmapping,
    checksums,
    link_rates,
    llama_shapes,
    milliseconds,
    new_store,
    other_process,
    random_tensors,
    start_context,
    timed,
)

ROUNDS = 5
GIGABYTES = sum(2 * torch.Size(it).numel() for it in llama_shapes().values()) / 1e9
HAS_PEER = importlib.util.find_spec("torch_memory_saver") is not None
_followers: list[tensorshm.Follower] = []


def rate(samples: list[float]) -> float:
    return GIGABYTES / median(samples)


def rates(samples: list[float]) -> str:
    low, high = GIGABYTES / max(samples), GIGABYTES / min(samples)
    return f"{rate(samples):.1f} GB/s ({low:.1f} to {high:.1f})"


class Peer:
    def __init__(self) -> None:
        self._times = {}
        for retains in (True, False) if HAS_PEER else ():
            with other_process() as call:
                rounds = ROUNDS if retains else 1
                self._times[retains] = call(memory_saver.time_all, llama_shapes(), retains, rounds)

    def best(self, work: str) -> float | None:
        return min((median(it[work]) for it in self._times.values()), default=None)

    def describe(self, work: str) -> str:
        if not HAS_PEER:
            return "skipped: torch_memory_saver is not installed"
        plain, retained = (median(self._times[it][work]) for it in (False, True))
        return f"torch_memory_saver {plain:.2f} s; with `retain_cpu_backup` {retained:.2f} s"


def bench_first_copies(store: tensorshm.Store, peer: Peer) -> Iterator[Row]:
    tensors = random_tensors(llama_shapes())
    expected, puts, parks, moves = checksums(tensors), [], [], []
    for _ in range(ROUNDS):
        puts.append(timed(lambda: store.put("model", tensors, device="cpu"))[0])
        moves.append(timed(lambda: store.move("model", "cuda"))[0])
        while store.usage()["cpu"].used_bytes:  # The host's copy is being unregistered.
            time.sleep(0.01)
        parks.append(timed(lambda: store.move("model", "cpu"))[0])
        store.move("model", "cuda")
        assert checksums(store.get("model", framework="torch")) == expected
        store.remove("model", wait=60)
    up, down = link_rates()
    floor = f"the link {down:.1f}"
    yield Row("`put` from the GPU to the host", rates(puts), "", floor, "25", rate(puts) >= 25)
    peers = peer.describe("first park")
    yield Row("the first park", rates(parks), peers, floor, "25", rate(parks) >= 25)
    yield Row("`move` to the GPU", rates(moves), "", f"the link {up:.1f}", "37", rate(moves) >= 37)


def wake_in_new_process(directory: str, expected: dict[str, int]) -> tuple[float, float]:
    store, processor_before = tensorshm.connect(directory), time.process_time()
    seconds, entry = timed(lambda: store.get("a", framework="torch"))
    processor_seconds = time.process_time() - processor_before
    assert checksums(entry) == expected
    return seconds, processor_seconds


def bench_new_process(store: tensorshm.Store, expected: dict[str, int]) -> Row:
    samples = []
    for _ in range(3):
        assert store.make_room("cuda", int(GIGABYTES * 1e9)) and store.info("a").evicted_from
        with other_process() as call:
            call(start_context)
            samples.append(call(wake_in_new_process, store.directory, expected))
        await_unmapping(store, "a")
    seconds, processor = [it[0] for it in samples], median(it[1] for it in samples)
    up = link_rates()[0]
    share = rate(seconds) / up
    return Row(
        "wake in a new process",
        f"{rates(seconds)}, with {processor:.2f} processor seconds",
        "they cannot",
        f"the link {up:.1f}: {share:.0%}",
        "80%, and 1 s",
        share >= 0.8 and processor <= 1,
    )


def time_until_free(work: Callable[[], Any]) -> float:
    wanted = torch.cuda.mem_get_info()[0] + GIGABYTES * 1e9

    def work_and_wait() -> None:
        work()
        while torch.cuda.mem_get_info()[0] < wanted:
            pass

    return timed(work_and_wait)[0]


def time_bare_frees() -> list[float]:
    samples = []
    for _ in range(ROUNDS):
        segment = Segment(int(GIGABYTES * 1e9))
        time.sleep(SCRUB_SECONDS)
        samples.append(time_until_free(lambda: (segment.unmap(), os.close(segment.fd))))  # noqa: B023
    return samples


def bench_followers(
    store: tensorshm.Store, expected: dict[str, dict[str, int]], peer: Peer
) -> Iterator[Row]:
    followers = {}
    for name in "ab":
        followers[name] = store.follow(name, framework="torch")
        followers[name].sleep()
    followers["b"].refresh()
    switches, wakes, parks = [], [], []
    for leaving, coming in ["ba", "ab"] * ROUNDS:
        switches.append(timed(followers[leaving].sleep)[0] + timed(followers[coming].refresh)[0])
        assert checksums(followers[coming]) == expected[coming]
    follower, up = followers["b"], link_rates()[0]
    for _ in range(ROUNDS):
        parks.append(time_until_free(lambda: (follower.sleep(), store.move("b", "cpu"))))
        time.sleep(SCRUB_SECONDS)
        wakes.append(timed(lambda: (store.move("b", "cuda", keep=True), follower.refresh()))[0])
        assert checksums(follower) == expected["b"]
    work = "each later park, until the GPU's memory is free"
    floor = f"the driver's unmap and free {milliseconds(time_bare_frees())}"
    yield Row(
        work, milliseconds(parks), peer.describe("park"), floor, "10 ms", median(parks) <= 0.01
    )
    share, work = rate(wakes) / up, "wake of a follower that has woken before"
    ours, floor = f"{rates(wakes)}, {median(wakes):.2f} s", f"the link {up:.1f}: {share:.0%}"
    yield Row(work, ours, peer.describe("wake"), floor, "95%", share >= 0.95)
    ratio = (best := peer.best("switch")) and best / median(switches)
    yield Row(
        "switch from one model to another",
        milliseconds(switches),
        peer.describe("switch") + (f": {ratio:.2f}x" if ratio else ""),
        f"the link {1e3 * GIGABYTES / up:.0f} ms",
        "1.7x",
        ratio >= 1.7 if ratio else None,
    )


def available_bytes() -> int:
    time.sleep(1)  # The kernel's figure lags.
    return 1024 * int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0])


def wake_and_park(directory: str) -> None:
    store = tensorshm.connect(directory)
    store.move("small", "cuda", keep=True)
    _followers.append(store.follow("small"))
    _followers[0].sleep()
    store.move("small", "cpu")


def bench_host_memory(store: tensorshm.Store) -> Row:
    shapes = llama_shapes(4)
    nbytes = sum(2 * torch.Size(it).numel() for it in shapes.values())
    with contextlib.ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        calls = [stack.enter_context(other_process()) for _ in range(4)]
        list(pool.map(lambda call: call(start_context), calls))
        store.put("small", random_tensors(shapes))
        before = available_bytes()
        store.move("small", "cpu")
        for call in calls:
            call(wake_and_park, store.directory)
        ours, peers = (before - available_bytes()) / nbytes, ""
        if HAS_PEER:
            list(pool.map(lambda call: call(memory_saver.load, "small", shapes, True), calls))
            before = available_bytes()
            list(pool.map(lambda call: call(memory_saver.pause, "small"), calls))
            peers = f"torch_memory_saver {(before - available_bytes()) / nbytes:.2f}"
    store.remove("small")
    work = f"host memory for four processes that serve one model of {nbytes / 1e9:.1f} GB"
    return Row(work, f"{ours:.2f} copies", peers, "", "one copy", ours < 1.2)


def run(store: tensorshm.Store) -> Iterator[Row]:
    torch.cuda.empty_cache()
    peer = Peer()
    yield from bench_first_copies(store, peer)
    with new_store(f"cuda={1.5 * GIGABYTES}GB") as limited:
        expected = {}
        for name in "ab":
            tensors = random_tensors(llama_shapes())
            expected[name] = checksums(tensors)
            limited.put(name, tensors, evictable=True)
            del tensors
        torch.cuda.empty_cache()
        yield bench_new_process(limited, expected["a"])
        yield from bench_followers(limited, expected, peer)
        for name in "ab":
            limited.remove(name)
    yield bench_host_memory(store)
