"""A worker's buffers. It makes them as batches need them, and lets go of those that fall idle."""

import itertools
from dataclasses import dataclass

from ... import _core

#: From this size on, a tensor has a buffer of its own, and the training process does not copy it.
#: Smaller ones are copied, so that keeping a batch's labels does not keep its images.
LARGE_BYTES = 256 << 10


@dataclass
class Buffer:
    number: int
    native: _core.BatchBuffer
    last_batch: int = 0


def _capacity_for(nbytes: int) -> int:
    """At most an eighth more, so that batches of about one size can use each other's buffers."""
    step = 1 << max(nbytes.bit_length() - 4, 0)
    return max(nbytes + -nbytes % step, LARGE_BYTES)


class BufferPool:
    """It never waits: when the training process holds every buffer, it makes another."""

    def __init__(self, worker: int, workers: int, prefetch_factor: int) -> None:
        self._numbers = itertools.count(worker, workers)
        self._buffers: dict[int, Buffer] = {}  # The one that was used last comes last.
        self._batch = 0
        self._most_idle_batches = 16 + 2 * prefetch_factor

    def take(self, nbytes: int) -> tuple[Buffer, _core.Tensor]:
        """The buffer is not given out again while the tensor lives, or the reader has it."""
        capacity = _capacity_for(nbytes)
        for buffer in reversed(self._buffers.values()):
            if nbytes <= buffer.native.capacity_bytes <= 2 * capacity and buffer.native.is_free():
                break
        else:
            buffer = Buffer(next(self._numbers), _core.BatchBuffer.create(capacity, nbytes))
            self._buffers[buffer.number] = buffer
        self.renew(buffer)
        return buffer, buffer.native.write(nbytes)

    def renew(self, buffer: Buffer) -> bool:
        """Notes that this batch uses it. False if the pool has let go of it already."""
        if self._buffers.pop(buffer.number, None) is None:
            return False
        buffer.last_batch = self._batch
        self._buffers[buffer.number] = buffer
        return True

    def end_batch(self) -> list[int]:
        """The numbers of those that it has let go of. A batch that the user keeps stays valid."""
        self._batch += 1
        oldest = self._batch - self._most_idle_batches
        idle = itertools.takewhile(lambda it: it.last_batch < oldest, self._buffers.values())
        numbers = [it.number for it in idle]
        for number in numbers:
            del self._buffers[number]
        return numbers
