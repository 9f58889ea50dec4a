"""The DataLoader against PyTorch's, with a dataset that costs next to nothing."""

import os
import time
import warnings
from collections.abc import Iterator
from statistics import median
from typing import Any

import torch
from torch.utils import data

import tensorshm
from harness import Row, link_rates, other_process, timed

ROUNDS = 5
IMAGE = 3, 224, 224
KINDS = 61  # Of samples. Their number is prime, so that neighbouring batches differ.


class Cheap(data.Dataset[Any]):
    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype, length: int) -> None:
        self._samples = [torch.full(shape, kind, dtype=dtype) for kind in range(KINDS)]
        self._length = length

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self._samples[index % KINDS], index % KINDS


def epoch(loader: Any, device: str, length: int) -> float:
    """Batches a second. Each sample's first and last value is checked."""
    start, errors, count = time.perf_counter(), [], 0
    for x, y in loader:
        x, y = x.to(device, non_blocking=True).flatten(1), y.to(device, non_blocking=True)
        errors.append(x[:, :: x.shape[1] - 1] != y.unsqueeze(1))
        count += len(y)
    assert not torch.cat(errors).any() and count == length
    return len(errors) / (time.perf_counter() - start)


def race(
    shape: tuple[int, ...], dtype: torch.dtype, size: int, batches: int, workers: int, device: str
) -> dict[str, list[float]]:
    """The loaders take turns, after an epoch each to start their workers."""
    warnings.filterwarnings("ignore", "This DataLoader will create")
    torch.set_num_threads(1)
    dataset = Cheap(shape, dtype, size * batches)
    options = {
        "num_workers": workers,
        "persistent_workers": True,
        "multiprocessing_context": "fork",
    }
    pins = device == "cuda"
    loaders = {
        "ours": tensorshm.torch.DataLoader(dataset, size, device=device, **options),
        "PyTorch": data.DataLoader(dataset, size, pin_memory=pins, **options),
        "PyTorch, prefetch_factor=4": data.DataLoader(
            dataset, size, pin_memory=pins, prefetch_factor=4, **options
        ),
    }
    rates: dict[str, list[float]] = {name: [] for name in loaders}
    for _ in range(1 + ROUNDS):
        for name, loader in loaders.items():
            rates[name].append(epoch(loader, device, len(dataset)))
    return {name: it[1:] for name, it in rates.items()}


def stacking_rate(shape: tuple[int, ...], dtype: torch.dtype, size: int) -> float:
    """Batches a second that one thread can stack into memory that it has already."""
    torch.set_num_threads(1)
    dataset = Cheap(shape, dtype, size)
    samples, out = [dataset[it][0] for it in range(size)], torch.zeros(size, *shape, dtype=dtype)
    return 1 / min(timed(lambda: torch.stack(samples, out=out))[0] for _ in range(5))


def compare(work: str, *workload: Any) -> tuple[Row, float, float]:
    """With our rate, and the best peer's."""
    with other_process() as call:
        rates = call(race, *workload)
    ours, peers = rates.pop("ours"), {name: median(it) for name, it in rates.items()}
    best = max(peers.values())
    said = f"{median(ours):,.0f} a second ({min(ours):,.0f} to {max(ours):,.0f})"
    others = "; ".join(f"{name}, {rate:,.0f}" for name, rate in peers.items())
    return Row(work, f"{said}: {median(ours) / best:.1f}x", others), median(ours), best


def run(store: tensorshm.Store) -> Iterator[Row]:
    workers = min(8, len(os.sched_getaffinity(0)))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for dtype in torch.uint8, torch.float32:
        work = f"batches of 256 {dtype} images to {device}, {workers} workers"
        row, ours, best = compare(work, IMAGE, dtype, 256, 12 * workers, workers, device)
        with other_process() as call:
            row.floor = f"each worker can stack {call(stacking_rate, IMAGE, dtype, 256):,.0f}"
            if device == "cuda":
                gigabytes = 256 * torch.Size(IMAGE).numel() * dtype.itemsize / 1e9
                link = call(link_rates)[0] / gigabytes
                row.floor += f"; the link carries {link:,.0f}"
                row.target, row.met = "2x, or 85% of the link", ours >= min(2 * best, 0.85 * link)
        yield row
    work = f"batches of 8x512 int64 on the host, {workers} workers"
    row, ours, best = compare(work, (512,), torch.int64, 8, 2000, workers, "cpu")
    row.target, row.met = "not behind", ours >= best
    yield row
