"""Collectives between ranks that share a GPU."""

import itertools
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

import tensorshm
from bench_frames import wait_for
from harness import Row, Timing, measure, milliseconds, processes

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
#: Bytes, how many calls to time, and the target.
REDUCTIONS = [("4 KiB", 4 << 10, 400, 2), ("16 MiB", 16 << 20, 60, 15)]
QUEUED = 20


def time_reduction(reduce: Callable[[Any], Any], nbytes: int, calls: int, queued: int) -> Timing:
    """The host waits after every `queued` calls. Values grow, so that a stale one would show."""
    size = dist.get_world_size()
    tensor = torch.ones(nbytes // 4, device=DEVICE)

    def step(number: int) -> None:
        if number % QUEUED == 0:
            tensor.fill_(1)
            step.wanted = 1
        reduce(tensor)
        step.wanted *= size
        if number % queued == queued - 1:
            wait_for(DEVICE)

    dist.barrier()
    timing = measure(calls // queued, queued, step)
    assert bool((tensor == step.wanted).all())
    return timing


def join_ranks(rank: int, size: int, folder: str) -> None:
    os.environ.update(GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // size))
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=size)


def one_rank(rank: int, size: int, shared: str, folder: str) -> list[list[Timing]]:
    join_ranks(rank, size, folder)
    with tensorshm.connect(shared).group("bench", rank=rank, size=size, device=DEVICE) as group:
        reductions = [
            [
                time_reduction(reduce, nbytes, calls, queued)
                for reduce in (group.all_reduce, dist.all_reduce)
            ]
            for _, nbytes, calls, _ in REDUCTIONS
            for queued in (QUEUED, 1)
        ]
        group.check()
    dist.destroy_process_group()
    return reductions


def reduce_until_lost(group: tensorshm.Group) -> None:
    tensor = group.symmetric(1 << 20, "float32")[group.rank]
    while True:
        group.all_reduce(tensor)
        group.check()


def time_deaths(store: tensorshm.Store, count: int) -> list[float]:
    """From SIGKILL until the survivor's stream is free and it has the error."""
    code = "import sys, tensorshm; g = tensorshm.connect(sys.argv[1]).group('g', rank=1, size=2)\n"
    code += "t = g.symmetric(1 << 20, 'float32')[1]\nwhile True: g.all_reduce(t); g.check()"
    samples = []
    for _ in range(count):
        peer = subprocess.Popen([sys.executable, "-c", code, store.directory])
        killed_at = []

        def kill(peer: Any = peer, killed_at: list[float] = killed_at) -> None:
            killed_at.append(time.perf_counter())
            peer.send_signal(signal.SIGKILL)

        with store.group("g", rank=0, size=2) as group:
            threading.Timer(0.1, kill).start()
            try:
                reduce_until_lost(group)
            except tensorshm.PeerLost:
                samples.append(time.perf_counter() - killed_at[0])
        peer.wait()
    return samples


def run(store: tensorshm.Store) -> Iterator[Row]:
    for size in 2, 4:
        with tempfile.TemporaryDirectory() as folder:
            reductions = processes(size, one_rank, size, store.directory, folder)
        cases = itertools.product(REDUCTIONS, [f"{QUEUED} queued", "each awaited"])
        for ((label, *_, target), how), (ours, gloo) in zip(cases, reductions, strict=True):
            ratio = gloo.median / ours.median
            row = Row(
                f"`all_reduce` of {label} on {DEVICE}, {size} ranks, {how}",
                str(ours),
                f"gloo {gloo}: {ratio:.1f}x",
            )
            if DEVICE != "cpu":
                row.target, row.met = f"{target}x", ratio >= target
            yield row
    deaths = time_deaths(store, 5)
    yield Row(
        "from killing a rank to the other's error",
        milliseconds(deaths),
        target="1 s",
        met=max(deaths) < 1,
    )
