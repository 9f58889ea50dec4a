"""Runs the kernels of src/backend/delta.hpp over tensors, each on its own device."""

import concurrent.futures
import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from .. import _core
from .._arguments import torch_device_name

RECORD_BYTES = 4
_TILE_BYTES = _core.DELTA_TILE_BYTES
_TILES_FOR_THREAD = 64
_THREADS = min(16, len(os.sched_getaffinity(0)))
_Action = _core.DeltaAction


class Survey(NamedTuple):
    """The checksums of both versions, and how many records each tile takes."""

    newer: str
    older: str
    sizes: torch.Tensor


class Tiles:
    """Dense tensors that are not empty. Each of `older` is on the device of its newer one.

    Beside the records, the work takes under 1/4,000 of the tensors' size.
    """

    def __init__(self, newer: Sequence[_core.Tensor], older: Sequence[_core.Tensor] = ()) -> None:
        self._compares, self._tensors = bool(older), (newer, older)
        self._bytes = [it.nbytes for it in newer]
        self._firsts = [0, *itertools.accumulate(-(-it // _TILE_BYTES) for it in self._bytes)]
        self.count = self._firsts[-1]
        rows: dict[str, list[int]] = {}
        #: The tiles from one number to another are on that device.
        self._runs: list[tuple[str, int, int]] = []
        for i, (new, old) in enumerate(zip(newer, older or newer, strict=True)):
            device, first = new.device, self._firsts[i]
            rows.setdefault(device, []).extend((old.data_ptr, new.data_ptr, new.nbytes, first))
            if self._runs and self._runs[-1][0] == device:
                first = self._runs.pop()[1]
            self._runs.append((device, first, self._firsts[i + 1]))
        self._tables = {it: torch.tensor(rows[it], device=torch_device_name(it)) for it in rows}

    def survey(self, seed: int) -> Survey:
        sums = self._zeros((_core.DELTA_SUM_SLOTS, 4), torch.int64)
        counts = self._zeros((self.count,), torch.int32)
        action = _Action.compare if self._compares else _Action.checksum
        for device, first, end in self._runs:
            self._run(action, device, first, end, seed, sums=sums[device], counts=counts[device])
        totals = [f"{it % 2**64:016x}" for it in _gathered(sums).sum(0).tolist()]
        sizes = torch.minimum(_gathered(counts), self._raw_sizes())
        return Survey("".join(totals[:2]), "".join(totals[2:]), sizes)

    def encode(self, starts: torch.Tensor, first: int, end: int, out: torch.Tensor) -> None:
        """Writes those tiles' records. `starts` says how many come before each tile."""
        counts = self._zeros((self.count,), torch.int32)
        for device, low, high, part in self._parts(starts, first, end, out):
            place = counts[device].device
            records = part if part.device == place else torch.zeros_like(part, device=place)
            arrays = {"counts": counts[device], "starts": starts.to(place), "records": records}
            self._run(_Action.encode, device, low, high, 0, **arrays)
            part.copy_(records)

    def apply(self, starts: torch.Tensor, first: int, end: int, given: torch.Tensor) -> None:
        for device, low, high, part in self._parts(starts, first, end, given):
            place = self._tables[device].device
            arrays = {"starts": starts.to(place), "records": part.to(place)}
            self._run(_Action.apply, device, low, high, 0, **arrays)

    def _raw_sizes(self) -> torch.Tensor:
        """The records that each tile's bytes would fill."""
        sizes = torch.full(
            (self.count,), _TILE_BYTES // RECORD_BYTES, dtype=torch.int32, device="cpu"
        )
        last_bytes = (torch.tensor(self._bytes, device="cpu") - 1) % _TILE_BYTES + 1
        sizes[torch.tensor(self._firsts[1:], device="cpu") - 1] = -(
            -last_bytes.int() // RECORD_BYTES
        )
        return sizes

    def _zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> dict[str, torch.Tensor]:
        return {device: it.new_zeros(shape, dtype=dtype) for device, it in self._tables.items()}

    def _parts(
        self, starts: torch.Tensor, first: int, end: int, records: torch.Tensor
    ) -> Iterator[tuple[str, int, int, torch.Tensor]]:
        for device, low, high in self._runs:
            if (low := max(low, first)) < (high := min(high, end)):
                part = records[starts[low] - starts[first] : starts[high] - starts[first]]
                if len(part):
                    yield device, low, high, part

    def _run(
        self, action: _Action, device: str, first: int, end: int, seed: int, **arrays: torch.Tensor
    ) -> None:
        """On a GPU it only queues the work, on PyTorch's current stream."""
        table = self._tables[device]
        stream = torch.cuda.current_stream(table.device).cuda_stream if table.is_cuda else 0
        tensors = table.data_ptr(), len(table) // 4

        def run(low: int, step: int) -> None:
            addresses = {name: it.data_ptr() for name, it in arrays.items()}
            if low != first and "records" in arrays:
                skipped = arrays["starts"][low] - arrays["starts"][first]
                addresses["records"] += int(skipped) * RECORD_BYTES
            tiles = low, min(low + step, end)
            _core.run_delta(device, stream, action, tensors, tiles, seed, **addresses)

        step = max(_TILES_FOR_THREAD, (end - first) // (4 * _THREADS))
        if table.is_cuda or end - first <= step:
            return run(first, end - first)
        with concurrent.futures.ThreadPoolExecutor(_THREADS) as threads:
            list(threads.map(functools.partial(run, step=step), range(first, end, step)))


def _gathered(parts: dict[str, torch.Tensor]) -> torch.Tensor:
    return functools.reduce(torch.add, (it.cpu() for it in parts.values()))
