"""Replication between stores on loopback, and where its time goes."""

import contextlib
import os
import tempfile
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist

import tensorshm
from bench_frames import wait_for
from bench_groups import DEVICE, join_ranks
from harness import Row, new_store, processes, timed
from tensorshm.distributed._link import Link
from tensorshm.distributed._replicate import _Part

ENTRY_BYTES = 1 << 30
ROUNDS = 5
#: The methods that make up each phase. None of them calls another.
PHASES = {
    "agreeing and waiting for others": [(Link, "_gather"), (Link, "announce")],
    "preparing": [(_Part, "greet"), (_Part, "prepare")],
    "the transfer": [(_Part, "carry_out")],
    "publishing": [(_Part, "publish"), (_Part, "close")],
}


class Result(NamedTuple):
    """In seconds. The phases are the last rank's, which receives."""

    ours: float
    bare: float
    phases: dict[str, float]


@contextlib.contextmanager
def phase_clocks() -> Iterator[dict[str, float]]:
    """Gives the seconds that this rank has spent in each phase."""
    spent = dict.fromkeys(PHASES, 0.0)

    def clocked(phase: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any) -> Any:
            seconds, result = timed(lambda: method(*arguments))
            spent[phase] += seconds
            return result

        return call

    with contextlib.ExitStack() as patches:
        for phase, methods in PHASES.items():
            for owner, name in methods:
                method = clocked(phase, getattr(owner, name))
                patches.enter_context(mock.patch.object(owner, name, method))
        yield spent


def time_replication(store: tensorshm.Store, group: Any, device: str) -> Result:
    """The bare broadcast is taken at the better of two ways to cut it."""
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

    def replicate() -> float:
        seconds = together(lambda: tensorshm.distributed.replicate(store, "model", group=group))
        with store.get("model", framework="torch") as entry:
            assert all(torch.equal(entry[key], part) for key, part in parts.items())
        if dist.get_rank() != 0:
            store.remove("model")
        return seconds

    ours, whole, chunked = [], [], []
    for _ in range(ROUNDS):
        whole.append(together(lambda: bare(1)))
        chunked.append(together(lambda: bare(32)))
        ours.append(replicate())
    with phase_clocks() as spent:
        replicate()
    last = [spent]
    dist.broadcast_object_list(last, dist.get_world_size() - 1)
    return Result(median(ours), min(median(whole), median(chunked)), last[0])


def one_rank(rank: int, size: int, folder: str) -> dict[str, Result]:
    # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
    os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    join_ranks(rank, size, folder)
    ways = {"host memory over gloo": (None, "cpu")}
    if DEVICE != "cpu":
        ways["the GPU over gloo"] = None, DEVICE
        ways["the GPU over NCCL"] = dist.new_group(backend="nccl"), DEVICE
    try:
        with new_store() as store:
            return {what: time_replication(store, *way) for what, way in ways.items()}
    finally:
        dist.destroy_process_group()


def run(_: tensorshm.Store) -> Iterator[Row]:
    for size in 2, 4:
        with tempfile.TemporaryDirectory() as folder:
            results = processes(size, one_rank, size, folder)
        for what, (ours, bare, phases) in results.items():
            rates = [f"{ENTRY_BYTES / 1e9 / seconds:.2f} GB/s" for seconds in (ours, bare)]
            floor = f"a bare broadcast {rates[1]}: {bare / ours:.0%}"
            yield Row(
                f"`replicate`, {what}, {size} ranks", rates[0], "", floor, "90%", bare / ours >= 0.9
            )
            shares = ", ".join(f"{phase} {1e3 * spent:.1f}" for phase, spent in phases.items())
            yield Row("a receiver's time in one more round, in ms", shares, "", f"{1e3 * bare:.1f}")
