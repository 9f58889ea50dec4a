"""Getting a trainer's weights into an engine, and parking a model in host memory."""

import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

import torch
import torch.multiprocessing

import tensorshm
from bench_frames import wait_for
from harness import (
    Row,
    Shapes,
    checksums,
    llama_shapes,
    milliseconds,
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


def run(store: tensorshm.Store) -> Iterator[Row]:
    torch.cuda.empty_cache()
    yield from bench_updates(store, "cuda", llama_shapes())
