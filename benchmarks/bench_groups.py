"""Collectives between ranks that share a GPU, and replication between stores on loopback."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

import torch
import torch.distributed as dist

import tensorshm
from bench_frames import wait_for
from harness import PROGRAM, Row, Timing, measure, milliseconds, processes, timed

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
#: Bytes, how many calls to time, and the target.
REDUCTIONS = [("4 KiB", 4 << 10, 300, 2), ("16 MiB", 16 << 20, 40, 15)]
ENTRY_BYTES = 1 << 30


def time_reduction(reduce: Callable[[Any], Any], nbytes: int, calls: int) -> Timing:
    """Each call is waited for. The values grow, so that a stale result would show."""
    size = dist.get_world_size()
    tensor = torch.ones(nbytes // 4, device=DEVICE)

    def step(number: int) -> None:
        if number % 20 == 0:
            tensor.fill_(1)
            step.wanted = 1
        reduce(tensor)
        wait_for(DEVICE)
        step.wanted *= size

    dist.barrier()
    timing = measure(calls // 2, 2, step)
    assert bool((tensor == step.wanted).all())
    return timing


def time_replication(store: tensorshm.Store, group: Any, device: str) -> list[float]:
    """Seconds for `replicate`, and for a bare broadcast at the better of two ways to cut it."""
    random = torch.Generator(DEVICE).manual_seed(1)
    wanted = torch.randint(0, 1 << 30, (ENTRY_BYTES // 4,), generator=random, device=DEVICE)
    wanted = wanted.to(device, torch.int32)
    parts = {f"{i:03}": part for i, part in enumerate(wanted.chunk(256))}
    if dist.get_rank() == 0:
        store.put("model", parts)
    buffer = wanted.clone()

    def bare(count: int) -> None:
        for work in [dist.broadcast(it, 0, group, async_op=True) for it in buffer.chunk(count)]:
            work.wait()

    def together(work: Callable[[], Any]) -> float:
        dist.barrier()
        return timed(lambda: (work(), wait_for(device), dist.barrier()))[0]

    ours, whole, chunked = [], [], []
    for _ in range(3):
        whole.append(together(lambda: bare(1)))
        chunked.append(together(lambda: bare(32)))
        ours.append(together(lambda: tensorshm.distributed.replicate(store, "model", group=group)))
        with store.get("model", framework="torch") as entry:
            assert all(torch.equal(entry[key], part) for key, part in parts.items())
        if dist.get_rank() != 0:
            store.remove("model")
    return [median(ours), min(median(whole), median(chunked))]


def one_rank(rank: int, size: int, shared: str, folder: str) -> tuple[list[Any], dict[str, Any]]:
    # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
    os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(NCCL_IB_DISABLE="1")
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // size))
    dist.init_process_group("gloo", f"file://{folder}/meeting", rank=rank, world_size=size)
    with tensorshm.connect(shared).group("bench", rank=rank, size=size, device=DEVICE) as group:
        reductions = [
            [
                time_reduction(reduce, nbytes, calls)
                for reduce in (group.all_reduce, dist.all_reduce)
            ]
            for _, nbytes, calls, _ in REDUCTIONS
        ]
        group.check()
    ways = {"host memory over gloo": (None, "cpu")}
    if DEVICE != "cpu":
        ways["the GPU over gloo"] = None, DEVICE
        ways["the GPU over NCCL"] = dist.new_group(backend="nccl"), DEVICE
    store = tensorshm.connect(f"{folder}/{rank}")
    try:
        return reductions, {what: time_replication(store, *way) for what, way in ways.items()}
    finally:
        subprocess.run([PROGRAM, "stop", "--force", "--dir", store.directory], check=True)
        dist.destroy_process_group()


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
            reductions, replications = processes(size, one_rank, size, store.directory, folder)
        for (label, *_, target), (ours, gloo) in zip(REDUCTIONS, reductions, strict=True):
            ratio = gloo.median / ours.median
            row = Row(
                f"`all_reduce` of {label} on {DEVICE}, {size} ranks",
                str(ours),
                f"gloo {gloo}: {ratio:.1f}x",
            )
            if DEVICE != "cpu":
                row.target, row.met = f"{target}x", ratio >= target
            yield row
        for what, (ours, bare) in replications.items():
            rates = [f"{ENTRY_BYTES / 1e9 / seconds:.2f} GB/s" for seconds in (ours, bare)]
            floor = f"a bare broadcast {rates[1]}: {bare / ours:.0%}"
            yield Row(
                f"`replicate`, {what}, {size} ranks", rates[0], "", floor, "90%", bare / ours >= 0.9
            )
    deaths = time_deaths(store, 5)
    yield Row(
        "from killing a rank to the other's error",
        milliseconds(deaths),
        target="1 s",
        met=max(deaths) < 1,
    )
