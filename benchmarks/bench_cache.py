"""A block cache's scattered copies, what they cost a running model, and opening a large one."""

import functools
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

import bare_driver
import tensorshm
from harness import Row, other_process, start_context, timed

KIB, GIB = 1 << 10, 1 << 30
#: A round is so many calls of 1 GiB each, queued one after the other.
LAYERS, CALLS, ROUNDS = 32, 4, 5
TOTAL_BYTES = CALLS * GIB
BARE_KERNEL = """
extern "C" __global__ void pieces(uint4** to, const uint4** from, int count, int words) {
  for (int piece = blockIdx.x; piece < count; piece += gridDim.x)
    for (int word = threadIdx.x; word < words; word += blockDim.x)
      to[piece][word] = from[piece][word];
}
"""


def rate(work: Callable[[], Any], before: Callable[[], Any] = lambda: None) -> float:
    """In GB/s, from the call until the GPU has finished."""
    times = []
    for _ in range(ROUNDS + 1):
        before()
        torch.cuda.synchronize()
        times.append(timed(lambda: (work(), torch.cuda.synchronize()))[0])
    return TOTAL_BYTES / statistics.median(times[1:]) / 1e9


class Workload:
    """Half of the rows of each layer, in a random order."""

    def __init__(self, store: tensorshm.Store, piece: int, layers: int, device: str) -> None:
        self.piece, count = piece, TOTAL_BYTES // (layers * piece)
        shape = 2 * count, piece // 8
        self.layers = [torch.randint(1 << 60, shape, device="cuda") for _ in range(layers)]
        self.rows = torch.randperm(2 * count)[:count].tolist()
        size = count // CALLS
        self.calls = [
            ([os.urandom(32) for _ in range(size)], self.layers, self.rows[first : first + size])
            for first in range(0, count, size)
        ]
        options = {"block_bytes": layers * piece, "capacity": TOTAL_BYTES, "device": device}
        self.cache = store.cache(f"{piece}/{layers}/{device}", **options)
        self._store = store

    def remove(self) -> None:
        self.cache.close()
        self._store.remove(self.cache.name)

    def put(self) -> None:
        assert sum(self.cache.put(*it).count for it in self.calls) == len(self.rows)

    def get(self) -> None:
        assert sum(self.cache.get(*it).count for it in self.calls) == len(self.rows)

    def one_call(self) -> list[float]:
        put, get = (
            functools.partial(it, *self.calls[0]) for it in (self.cache.put, self.cache.get)
        )
        return [rate(put, self.empty) / CALLS, rate(get) / CALLS]

    def empty(self) -> None:
        self.cache.put([], self.layers, []).wait()
        self.cache.clear()

    def ours(self) -> list[float]:
        wanted = [it[self.rows] for it in self.layers]
        out = rate(self.put, self.empty)
        for layer in self.layers:
            layer.zero_()
        back = rate(self.get)
        assert all(it[self.rows].equal(one) for it, one in zip(self.layers, wanted, strict=True))
        return [out, back]

    def others(self, arena: torch.Tensor, blocks: int) -> tuple[list[float], list[float]]:
        """A bare kernel and the driver's batched copies, with their tables made beforehand."""
        import cupy

        starts = np.array([it.data_ptr() for it in self.layers])
        pieces = (np.array(self.rows)[:, None] * self.piece + starts).ravel().astype(np.uint64)
        slots = (arena.data_ptr() + self.piece * np.arange(len(pieces))).astype(np.uint64)
        sizes, stream = np.full(len(pieces), self.piece, np.uint64), torch.cuda.Stream().cuda_stream
        kernel, bare, batched = cupy.RawKernel(BARE_KERNEL, "pieces"), [], []
        for ends in (slots, pieces), (pieces, slots):
            arguments = *map(cupy.asarray, ends), np.int32(len(pieces)), np.int32(self.piece // 16)
            bare.append(rate(lambda it=arguments: kernel((blocks,), (512,), it)))
            part = [it[: len(it) // 16] for it in (*ends, sizes)]  # It is slow.
            batched.append(rate(lambda it=part: bare_driver.copy_batch(*it, stream)) / 16)
        return bare, batched


def both_ways(rates: list[float]) -> str:
    return " and ".join(f"{it:,.1f}" if it < 100 else f"{it:,.0f}" for it in rates) + " GB/s"


def scattered(store: tensorshm.Store) -> Iterator[Row]:
    pinned = torch.empty(TOTAL_BYTES, dtype=torch.uint8, pin_memory=True)
    on_gpu = torch.empty_like(pinned, device="cuda")
    link = [rate(lambda: pinned.copy_(on_gpu, True)), rate(lambda: on_gpu.copy_(pinned, True))]
    yield Row("the link, from the GPU and to it", "", floor=both_ways(link))
    for device, arena, blocks in ("cpu", pinned, 16), ("cuda", on_gpu, 528):
        for piece in 8 * KIB, 32 * KIB, 64 * KIB:
            workload = Workload(store, piece, LAYERS, device)
            ours, (bare, batched) = workload.ours(), workload.others(arena, blocks)
            alone = workload.one_call()
            workload.remove()
            wanted = [0.85 * it for it in link] if device == "cpu" else [1200, 1200]
            yield Row(
                f"`put` and `get` of {piece // KIB} KiB pieces, arena on {device}",
                f"{both_ways(ours)}; one call, {both_ways(alone)}",
                f"batched copies, {both_ways(batched)}",
                f"a bare kernel, {both_ways(bare)}",
                "85% of the link" if device == "cpu" else "1,200 GB/s",
                all(mine >= it for mine, it in zip(ours, wanted, strict=True)),
            )


def beside_a_model(store: tensorshm.Store) -> Iterator[Row]:
    """The model is a chain of an 8B-parameter model's largest products, for 2,048 tokens."""
    tokens, weight = (torch.randn(it, 4096, device="cuda").bfloat16() for it in (2048, 24576))
    stream = torch.cuda.Stream()

    def model_seconds(beside: Callable[[], Any]) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda.synchronize()
        start.record()
        for _ in range(80):
            tokens @ weight.T
        end.record()
        beside()
        torch.cuda.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    for how, piece, layers in ("the kernel", 64 * KIB, LAYERS), ("the copy engine", 2 << 20, 1):
        workload, costs = Workload(store, piece, layers, "cpu"), []
        put = functools.partial(workload.cache.put, *workload.calls[0], stream=stream)
        for _ in range(3 * ROUNDS):
            workload.empty()
            alone = model_seconds(lambda: None)
            costs.append(model_seconds(put) - alone)
        yield Row(
            f"what a `put` of 1 GiB by {how} costs a running model",
            f"{1e3 * statistics.median(costs):.1f} ms, at {both_ways(workload.ours())} alone",
        )
        workload.remove()


def open_and_read(directory: str, block_bytes: int) -> float:
    rows = torch.zeros(1, block_bytes, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    start = time.perf_counter()
    cache = tensorshm.connect(directory).cache("large", block_bytes=block_bytes, capacity=24 * GIB)
    cache.get([b"key"], [rows], [0]).wait()
    took = time.perf_counter() - start
    assert rows.eq(7).all()
    return took


def opening(store: tensorshm.Store) -> Iterator[Row]:
    size = 2 << 20
    making, cache = timed(lambda: store.cache("large", block_bytes=size, capacity=24 * GIB))
    with cache:
        cache.put([b"key"], [np.full((1, size), 7, np.uint8)], [0])
    times = []
    for _ in range(3):
        with other_process() as call:
            call(start_context)
            times.append(call(open_and_read, store.directory, size))
    store.remove("large")
    yield Row("make a cache of 24 GiB", f"{making:.2f} s")
    took = statistics.median(times)
    yield Row("open it and read a block to the GPU", f"{took:.2f} s", target="1 s", met=took <= 1)


def run(store: tensorshm.Store) -> Iterator[Row]:
    yield from scattered(store)
    yield from beside_a_model(store)
    yield from opening(store)
