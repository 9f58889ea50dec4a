"""`replicate(base=)` when 1% of a bf16 entry's values change, against sending the whole entry."""

import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import tensorshm
from bench_frames import wait_for
from bench_groups import DEVICE, join_ranks
from harness import Row, llama_shapes, milliseconds, new_store, other_process, processes, timed
from tensorshm._replica import draft_from
from tensorshm.distributed import _delta
from tensorshm.distributed._tiles import RECORD_BYTES, Tiles

HAS_GPU = DEVICE != "cpu"
#: The entry that is replicated has tensors of 16 MB.
SENT_SHAPES = {f"{it:03}": (2000, 4000) for it in range(250 if HAS_GPU else 32)}
CHANGED_SHARE = 0.01
ROUNDS = 5
Tensors = dict[str, torch.Tensor]


class Sample(NamedTuple):
    seconds: float
    wire_bytes: int


def weights(shapes: dict[str, Any]) -> Tensors:
    """The same on every rank, and so is each `step`."""
    torch.manual_seed(0)
    return {k: torch.randn(it, dtype=torch.bfloat16, device=DEVICE) for k, it in shapes.items()}


def step(tensors: Tensors) -> None:
    """Moves values at random places to the next bf16 number."""
    for it in tensors.values():
        it.view(torch.int16).add_(torch.rand(it.shape, device=DEVICE) < CHANGED_SHARE)


def are_equal(ours: Any, wanted: Any) -> bool:
    return all(torch.equal(ours[k].view(torch.int16), wanted[k].view(torch.int16)) for k in wanted)


def loopback_bytes() -> int:
    lines = map(str.split, Path("/proc/net/dev").read_text().splitlines())
    return next(int(it[1]) for it in lines if it[0] == "lo:")


def time_updates(store: tensorshm.Store, tensors: Tensors, group: Any) -> list[list[Sample]]:
    """Gives the differences' samples, and the whole entries'. They take turns."""

    def update(with_base: bool) -> Sample:
        step(tensors)
        base = None
        if dist.get_rank() == 0:
            base = store.get("model") if with_base else None
            store.put("model", tensors)

        def replicate() -> None:
            tensorshm.distributed.replicate(store, "model", group=group, base=base)
            dist.barrier()

        wait_for(DEVICE)
        dist.barrier()
        before = loopback_bytes()
        sample = Sample(timed(replicate)[0], loopback_bytes() - before)
        with store.get("model", framework="torch") as entry:
            assert are_equal(entry, tensors)
        return sample

    rounds = [(update(False), update(True)) for _ in range(1 + ROUNDS)][1:]
    return [[it[1] for it in rounds], [it[0] for it in rounds]]


def one_rank(rank: int, folder: str) -> dict[str, list[list[Sample]]]:
    # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
    os.environ.update(NCCL_HOSTID=f"host{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    join_ranks(rank, 2, folder)
    groups = {"gloo": None} | ({"NCCL": dist.new_group(backend="nccl")} if HAS_GPU else {})
    try:
        with new_store() as store:
            tensors = weights(SENT_SHAPES)
            return {name: time_updates(store, tensors, it) for name, it in groups.items()}
    finally:
        dist.destroy_process_group()


def time_finding(store: tensorshm.Store) -> tuple[list[float], list[float], int]:
    """Gives the times of all the sender's work on its device, those of the floor, and the size."""
    tensors = weights(llama_shapes() if HAS_GPU else SENT_SHAPES)
    store.put("older", tensors)
    step(tensors)
    store.put("newer", tensors)
    del tensors
    if HAS_GPU:
        torch.cuda.empty_cache()
    older, newer = (store.get(it, framework="torch") for it in ("older", "newer"))
    buffer = torch.empty(_delta.CHUNK_BYTES // RECORD_BYTES, dtype=torch.int32, device=DEVICE)

    def find(receiver: Tiles | None = None) -> None:
        tiles = Tiles(newer._open().tensors(), older._open().tensors())
        starts = torch.nn.functional.pad(tiles.survey(1).sizes.cumsum(0), (1, 0))
        for first, end in _delta._chunks(starts, len(buffer)):
            records = buffer[: starts[end] - starts[first]]
            tiles.encode(starts, first, end, records)
            if receiver is not None:
                receiver.apply(starts, first, end, records)
        wait_for(DEVICE)

    with draft_from(store, "rebuilt", older, [DEVICE] * len(older), metadata=None) as draft:
        find(Tiles(draft._open().tensors()))
    with store.get("rebuilt", framework="torch") as rebuilt:
        assert are_equal(rebuilt, newer) and not are_equal(rebuilt, older)
    store.remove("rebuilt")
    flat = torch.ones(newer.nbytes // 4, device=DEVICE)

    def read_both() -> None:
        assert (flat.sum() + flat.sum()).item() > 0

    rounds = [(timed(find)[0], timed(read_both)[0]) for _ in range(1 + ROUNDS)][1:]
    for it in older, newer:
        store.remove(it.name)
    return [it[0] for it in rounds], [it[1] for it in rounds], newer.nbytes


def run(store: tensorshm.Store) -> Iterator[Row]:
    nbytes = sum(2 * rows * columns for rows, columns in SENT_SHAPES.values())
    place = "on the GPU" if HAS_GPU else "on the host"
    with tempfile.TemporaryDirectory() as folder:
        results = processes(2, one_rank, folder)
    for name, samples in results.items():
        work = f"1% of {nbytes / 1e9:.1f} GB {place} changes, over {name}"
        ours, whole = (median(one.wire_bytes for one in it) for it in samples)
        peer = f"whole, {whole / 1e6:,.0f} MB: {whole / ours:.1f}x"
        yield Row(f"{work}: bytes", f"{ours / 1e6:.1f} MB", peer, "", "30x", 30 * ours <= nbytes)
        ours, whole = ([one.seconds for one in it] for it in samples)
        gain = median(whole) / median(ours)
        row = Row(f"{work}: time", milliseconds(ours), f"whole, {milliseconds(whole)}: {gain:.1f}x")
        if HAS_GPU:
            row.target, row.met = "10x", gain >= 10
        yield row
    with other_process() as call:
        ours, floor, nbytes = call(time_finding, store)
    work = f"find and encode that difference in {nbytes / 1e9:.1f} GB {place}"
    row = Row(work, milliseconds(ours), "", f"reading as many bytes, {milliseconds(floor)}")
    if HAS_GPU:
        row.target, row.met = "50 ms", median(ours) <= 0.05
    yield row
