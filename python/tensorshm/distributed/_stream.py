"""An entry's tensors as one run of bytes, and its broadcast in chunks."""

import bisect
import collections
import concurrent.futures
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .. import _core
from .._frameworks import framework_named
from ._link import Link

CHUNK_BYTES = 32 << 20
IN_FLIGHT = 3
_ALIGNMENT = 256


def offsets_of(sizes: Sequence[int]) -> list[int]:
    """Where each tensor starts, and where the last ends. A copied entry has the same layout."""
    offsets, end = [], 0
    for size in sizes:
        offsets.append(end + -end % _ALIGNMENT)
        end = offsets[-1] + size
    return [*offsets, end]


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    step = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size != 1 and stride != step:
            return False
        step *= size
    return True


def _bytes(tensor: _core.Tensor, nbytes: int) -> torch.Tensor:
    return framework_named("torch").take(_core.bytes_from(tensor, nbytes))


class Run:
    """One rank's side of a run of bytes: tensors that are not empty, in the order of their keys."""

    def __init__(self, tensors: Sequence[_core.Tensor], offsets: Sequence[int]) -> None:
        self._tensors, self._offsets = tensors, offsets
        self._last: tuple[int, torch.Tensor] | None = None
        first = tensors[0]
        in_line = all(
            (it.device, it.data_ptr) == (first.device, first.data_ptr + offset)
            and is_dense(it.shape, it.strides)
            for it, offset in zip(tensors, offsets, strict=False)
        )
        #: All of it, if it lies in memory as it travels.
        self.whole = _bytes(first, offsets[-1]) if in_line else None

    def parts(self, start: int, end: int) -> Iterator[tuple[int, torch.Tensor]]:
        """The bytes from `start` to `end`, in parts, each with its offset from `start`."""
        if self.whole is not None:
            yield 0, self.whole[start:end]
            return
        for i in range(bisect.bisect_right(self._offsets, start) - 1, len(self._tensors)):
            if (offset := self._offsets[i]) >= end:
                break
            yield max(offset - start, 0), self._flat(i)[max(start - offset, 0) : end - offset]

    def _flat(self, i: int) -> torch.Tensor:
        """It copies only a tensor with gaps, which an entry has only if it was not copied in."""
        it = self._tensors[i]
        if is_dense(it.shape, it.strides):
            return _bytes(it, it.nbytes)
        if self._last is None or self._last[0] != i:
            item = it.nbytes // torch.Size(it.shape).numel()
            reach = 1 + sum((n - 1) * step for n, step in zip(it.shape, it.strides, strict=True))
            strides = [*(step * item for step in it.strides), 1]
            self._last = (
                i,
                _bytes(it, reach * item).as_strided((*it.shape, item), strides).flatten(),
            )
        return self._last[1]


def broadcast(link: Link, run: Run | None, nbytes: int, wire: torch.device) -> None:
    """A rank with no run only takes part. It returns once the bytes are in place."""
    sends = link.rank == link.src
    whole = None if run is None else run.whole
    direct = whole if whole is not None and whole.device == wire else None
    pin = wire.type == "cpu" and torch.cuda.is_initialized()
    flying: collections.deque[tuple[Any, int, torch.Tensor]] = collections.deque()

    def land() -> torch.Tensor:
        work, start, chunk = flying.popleft()
        work.wait()
        if run is not None and direct is None and not sends:
            for at, part in run.parts(start, start + len(chunk)):
                part.copy_(chunk[at : at + len(part)])
        return chunk

    for start in _populated(whole, nbytes, for_writing=not sends):
        size = min(CHUNK_BYTES, nbytes - start)
        spare = land() if len(flying) == IN_FLIGHT else None
        if direct is not None:
            chunk = direct[start : start + size]
        elif spare is not None:
            chunk = spare[:size]
        else:
            chunk = torch.zeros(size, dtype=torch.uint8, device=wire, pin_memory=pin)
        if run is not None and direct is None and sends:
            for at, part in run.parts(start, start + size):
                chunk[at : at + len(part)].copy_(part)
        flying.append((link.start_broadcast(chunk), start, chunk))
    while flying:
        land()
    if wire.type != "cpu":
        torch.cuda.current_stream(wire).synchronize()


def _populated(whole: torch.Tensor | None, nbytes: int, for_writing: bool) -> Iterator[int]:
    """The start of each chunk, once it has its pages. Faults would slow the transport's thread."""
    starts = range(0, nbytes, CHUNK_BYTES)
    if whole is None or whole.device.type != "cpu" or len(starts) == 1:
        yield from starts
        return

    def populate(start: int) -> int:
        _core.populate(whole.data_ptr() + start, min(CHUNK_BYTES, nbytes - start), for_writing)
        return start

    with concurrent.futures.ThreadPoolExecutor(min(4, len(os.sched_getaffinity(0)))) as threads:
        yield from threads.map(populate, starts)
