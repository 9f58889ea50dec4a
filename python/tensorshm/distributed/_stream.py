"""An entry's tensors as one run of bytes, and its broadcast in chunks."""

import bisect
import collections
import concurrent.futures
import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from .. import _core
from .._frameworks import framework_named
from .._replica import is_dense
from ._link import Chain, Link

CHUNK_BYTES = 32 << 20
GPU_CHUNK_BYTES = 256 << 20
#: When no rank needs staging. NCCL's links drain between one broadcast and the next.
DIRECT_GPU_CHUNK_BYTES = 1 << 30
IN_FLIGHT = 3


def _bytes(tensor: _core.Tensor, nbytes: int) -> torch.Tensor:
    flat: torch.Tensor = framework_named("torch").take(_core.bytes_from(tensor, nbytes))
    return flat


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


class Broadcast:
    """One rank's part in sending a run. All that can fail on this rank alone is done up front."""

    def __init__(
        self, link: Link | Chain, run: Run | None, nbytes: int, wire: torch.device
    ) -> None:
        """A rank with no run only takes part."""
        self._link, self._run, self._nbytes, self._wire = link, run, nbytes, wire
        self._whole = None if run is None else run.whole
        self._direct = (
            self._whole if self._whole is not None and self._whole.device == wire else None
        )
        self._chunk_bytes = size = CHUNK_BYTES if wire.type == "cpu" else GPU_CHUNK_BYTES
        pin = wire.type == "cpu" and torch.cuda.is_initialized()
        self._staging = [
            torch.empty(min(size, nbytes), dtype=torch.uint8, device=wire, pin_memory=pin)
            for _ in range(0, nbytes if self.stages else 0, size)[:IN_FLIGHT]
        ]

    @property
    def stages(self) -> bool:
        return self._direct is None

    def carry_out(self, any_rank_stages: bool) -> None:
        """Returns once the bytes are in place."""
        if self._wire.type != "cpu" and not any_rank_stages:
            self._chunk_bytes = DIRECT_GPU_CHUNK_BYTES
        sends = self._link.rank == self._link.src
        flying: collections.deque[tuple[Any, int, torch.Tensor]] = collections.deque()

        pager = _Pager(self._whole if self._wire.type == "cpu" else None, for_writing=not sends)

        def land() -> None:
            work, start, chunk = flying.popleft()
            work.wait()
            self._link.pass_on(chunk)
            for staged, own in () if sends else self._pairs(start, chunk):
                own.copy_(staged)
            pager.leave(start)

        with contextlib.closing(pager):
            for start in range(0, self._nbytes, self._chunk_bytes):
                if len(flying) == IN_FLIGHT:
                    land()
                pager.reach(start)
                chunk = self._chunk(start)
                for staged, own in self._pairs(start, chunk) if sends else ():
                    staged.copy_(own)
                flying.append((self._link.start_broadcast(chunk), start, chunk))
            while flying:
                land()
        if self._wire.type != "cpu":
            torch.cuda.current_stream(self._wire).synchronize()

    def _chunk(self, start: int) -> torch.Tensor:
        if self._direct is not None:
            return self._direct[start : start + self._chunk_bytes]
        chunk = self._staging[start // self._chunk_bytes % IN_FLIGHT][: self._nbytes - start]
        # The gaps between tensors would carry whatever this memory held before.
        return chunk.zero_() if self._run is not None and self._whole is None else chunk

    def _pairs(
        self, start: int, chunk: torch.Tensor
    ) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each part of a staged chunk, with this rank's own memory for it."""
        if self._run is not None and self.stages:
            for at, part in self._run.parts(start, start + len(chunk)):
                yield chunk[at : at + len(part)], part


class _Pager:
    """Maps host memory's pages ahead of the transport, and unmaps them behind it, on other threads.

    Doing so a page at a time, and all at the end, would each take as long as the transport does.
    """

    def __init__(self, whole: torch.Tensor | None, for_writing: bool) -> None:
        self._threads = concurrent.futures.ThreadPoolExecutor(min(6, len(os.sched_getaffinity(0))))
        is_worth_it = whole is not None and whole.is_cpu and len(whole) > CHUNK_BYTES
        self._chunks = whole.split(CHUNK_BYTES) if whole is not None and is_worth_it else ()
        self._for_writing = for_writing
        self._ahead: list[concurrent.futures.Future[None]] = []

    def reach(self, start: int) -> None:
        index = start // CHUNK_BYTES
        for chunk in self._chunks[len(self._ahead) : index + 2 * IN_FLIGHT]:
            arguments = chunk.data_ptr(), len(chunk), self._for_writing
            self._ahead.append(self._threads.submit(_core.map_pages, *arguments))
        if self._chunks:
            self._ahead[index].result()

    def leave(self, start: int) -> None:
        if self._chunks:
            chunk = self._chunks[start // CHUNK_BYTES]
            self._threads.submit(_core.unmap_pages, chunk.data_ptr(), len(chunk))

    def close(self) -> None:
        self._threads.shutdown()
