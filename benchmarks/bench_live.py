"""Getting a trainer's weights into an engine, and parking a model in host memory."""

import contextlib
import mmap
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median
from typing import Any

import torch
import torch.multiprocessing

import tensorshm
from bench_daemon import daemon_pids
from bench_frames import wait_for
from harness import (
    Row,
    Shapes,
    checksums,
    llama_shapes,
    milliseconds,
    random_tensors,
    timed,
    two_processes,
)

ROUNDS = 7
Tensors = dict[str, torch.Tensor]
#: What each side does for one update; and on the engine's side, its weights.
Way = tuple[Callable[[], Any], Tensors]


def as_module(weights: Tensors) -> torch.nn.Module:
    module = torch.nn.Module()
    for key, tensor in weights.items():
        module.register_buffer(key, tensor)
    return module


class Side:
    """The trainer or the engine. Each method sets up one way to update the engine."""

    def __init__(
        self, is_trainer: bool, directory: str, device: str, shapes: Shapes, pipe: Any
    ) -> None:
        self.is_trainer, self.device, self.pipe = is_trainer, device, pipe
        self.store = tensorshm.connect(directory)
        self.weights = {
            key.replace(".", "_"): torch.zeros(shape, dtype=torch.bfloat16, device=device)
            for key, shape in shapes.items()
        }
        largest = max(tensor.nbytes for tensor in self.weights.values())
        self.capacity = 1 << (largest - 1).bit_length()  # 1 GiB for the 16 GB model.

    def put_and_refresh(self) -> Way:
        if self.is_trainer:
            self.store.put("live", self.weights, transient=True)
            return lambda: self.pipe.send(self.store.put("live", self.weights, transient=True)), {}
        self.weights.clear()
        torch.cuda.empty_cache()
        live = self.store.follow("live", framework="torch", timeout=60)

        def update() -> float:
            self.pipe.recv()
            seconds, mapped = timed(live.refresh)
            assert mapped
            return seconds

        return update, dict(live.items())

    def fresh_handles(self) -> Way:
        def copy_in() -> None:
            for key, tensor in self.pipe.recv().items():
                self.weights[key].copy_(tensor)

        return (lambda: self.pipe.send(self.weights)) if self.is_trainer else copy_in, self.weights

    def streamed(self) -> Way:
        if self.is_trainer:
            tx = self.store.sender("weights", device=self.device, capacity=self.capacity)
            return lambda: tensorshm.torch.send_weights(tx, self.weights), {}
        rx, module = self.store.receiver("weights"), as_module(self.weights)
        return lambda: tensorshm.torch.receive_weights(rx, module), self.weights

    def buckets(self) -> Way:
        """At its best: one bucket that is shared once, with only its index sent each time."""
        if self.is_trainer:
            bucket = torch.empty(self.capacity // 2, dtype=torch.bfloat16, device=self.device)
            self.pipe.send(bucket.share_memory_())
        else:
            bucket = self.pipe.recv()

        def hand_over(index: list[tuple[str, int]]) -> None:
            wait_for(self.device)
            self.pipe.send(index)
            self.pipe.recv()

        def pack() -> None:
            index, used = [], 0
            for key, tensor in self.weights.items():
                if used + tensor.numel() > len(bucket):
                    hand_over(index)
                    index, used = [], 0
                bucket[used : used + tensor.numel()].copy_(tensor.view(-1))
                index.append((key, used))
                used += tensor.numel()
            hand_over(index)
            self.pipe.send(None)

        def unpack() -> None:
            for index in iter(self.pipe.recv, None):
                for key, start in index:
                    flat = self.weights[key].view(-1)
                    flat.copy_(bucket[start : start + len(flat)])
                wait_for(self.device)
                self.pipe.send(None)

        return pack if self.is_trainer else unpack, self.weights


def time_updates(
    is_trainer: bool, way: str, pipes: Any, *setting: Any
) -> tuple[list[float], list[Any]]:
    """From the trainer's call until the engine's GPU has the weights; and what the engine timed."""
    side = Side(is_trainer, *setting, pipes[is_trainer])
    update, weights = getattr(side, way)()
    pipe, samples, engines = side.pipe, [], []
    for _ in range(1 + ROUNDS):
        if is_trainer:
            for tensor in side.weights.values():
                tensor.uniform_()
            expected = checksums(side.weights)
            pipe.recv()
            start = time.perf_counter()
            update()
            engines.append(pipe.recv())
            samples.append(time.perf_counter() - start)
            assert pipe.recv() == expected
        else:
            pipe.send("ready")
            result = update()
            wait_for(side.device)
            pipe.send(result)
            pipe.send(checksums(weights))
    return samples[1:], engines[1:]


def bench_updates(store: tensorshm.Store, device: str, shapes: Shapes) -> Iterator[Row]:
    def run_way(way: str) -> tuple[list[float], list[Any]]:
        pipes = torch.multiprocessing.get_context("spawn").Pipe()
        return two_processes(time_updates, way, pipes, store.directory, device, shapes)

    ours, refreshes = run_way("put_and_refresh")
    yield Row(
        "`refresh`, 16 GB", milliseconds(refreshes), target="3 ms", met=median(refreshes) <= 3e-3
    )
    peer = run_way("fresh_handles")[0]
    ratio = median(peer) / median(ours)
    peers = f"fresh PyTorch IPC handles and a copy {milliseconds(peer)}: {ratio:.2f}x"
    yield Row("`put` and `refresh`", milliseconds(ours), peers, target="1.5x", met=ratio >= 1.5)

    ours, peer = run_way("streamed")[0], run_way("buckets")[0]
    ratio = median(peer) / median(ours)
    peers = f"a flattened bucket over PyTorch IPC {milliseconds(peer)}: {ratio:.2f}x"
    yield Row(
        "`send_weights`, 16 GB through 1 GiB", milliseconds(ours), peers, "", "ahead", ratio > 1
    )


def open_host_segments(store: tensorshm.Store) -> list[int]:
    fds = []
    for link in Path(f"/proc/{daemon_pids(store)[0]}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # A connection that has just closed.
            if "tensorshm-segment" in os.readlink(link):
                fds.append(os.open(link, os.O_RDONLY))
    return fds


def host_copy_rate(store: tensorshm.Store) -> float:
    """GB/s of reading the store's host memory as `move` does, with no GPU to send it to."""
    block_bytes, threads = 2 << 20, min(16, len(os.sched_getaffinity(0)))
    fds = open_host_segments(store)
    blocks = iter([(fd, at) for fd in fds for at in range(0, os.fstat(fd).st_size, block_bytes)])
    buffers = [mmap.mmap(-1, 2 * block_bytes, mmap.MAP_PRIVATE) for _ in range(threads)]
    for buffer in buffers:
        buffer.madvise(mmap.MADV_HUGEPAGE)
        buffer.write(bytes(len(buffer)))

    def read(buffer: mmap.mmap) -> int:
        halves = [[memoryview(buffer)[at : at + block_bytes]] for at in (0, block_bytes)]
        return sum(os.preadv(fd, halves[turn % 2], at) for turn, (fd, at) in enumerate(blocks))

    with ThreadPoolExecutor(threads) as pool:
        seconds, nbytes = timed(lambda: sum(pool.map(read, buffers)))
    for fd in fds:
        os.close(fd)
    return nbytes / seconds / 1e9


def bench_move(store: tensorshm.Store) -> Iterator[Row]:
    tensors = random_tensors(llama_shapes())
    expected, gigabytes = checksums(tensors), sum(t.nbytes for t in tensors.values()) / 1e9
    store.put("parked", tensors)
    out, back, peer = [], [], []
    for _ in range(3):
        peer.append(timed(lambda: [tensor.to("cpu") for tensor in tensors.values()])[0])
        out.append(timed(lambda: store.move("parked", "cpu"))[0])
        back.append(timed(lambda: store.move("parked", "cuda"))[0])
        assert checksums(store.get("parked", framework="torch")) == expected
    store.move("parked", "cpu")
    host = host_copy_rate(store)
    store.remove("parked", wait=60)
    pinned = torch.empty(1 << 30, dtype=torch.uint8, pin_memory=True)
    link = pinned.nbytes / 1e9 / min(timed(pinned.cuda)[0] for _ in range(3))
    out, back, peer = (gigabytes / median(samples) for samples in (out, back, peer))
    floors = f"the link {link:.1f}; the host's copy alone {host:.1f}"
    yield Row("`move` to the GPU", f"{back:.1f} GB/s", "", floors, "37", back >= 37)
    yield Row(
        "`move` to the host", f"{out:.1f} GB/s", f'`.to("cpu")` {peer:.1f}', "", "ahead", out > peer
    )


def run(store: tensorshm.Store) -> Iterator[Row]:
    torch.cuda.empty_cache()
    yield from bench_updates(store, "cuda", llama_shapes())
    yield from bench_move(store)
