"""The training process's end: it maps the workers' buffers, and turns each parcel into a batch."""

from __future__ import annotations

import array
import ctypes
import errno
import itertools
import os
import pickle
import socket
import weakref
from dataclasses import dataclass
from typing import Any

import torch

from ... import _core
from ._device import Mover
from ._packing import unpack

#: In one batch.
MOST_BUFFERS = 18
#: The buffer with a batch's small tensors, its table and its pickle, all of which are copied out.
SMALL_SLOT = 0
#: Beyond this many kept tensors, all are copied out: a process can have only so many mappings.
_MOST_HELD = 8192

_inboxes: weakref.WeakValueDictionary[int, Inbox] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def storage_over(memory: _core.Tensor, offset: int, nbytes: int) -> torch.UntypedStorage:
    tensor = torch.frombuffer(memory, dtype=torch.uint8, count=nbytes, offset=offset)
    return tensor.untyped_storage()


@dataclass
class Parcel:
    """What goes through PyTorch's queue. It comes out of the queue as the batch itself."""

    inbox: int
    #: For each slot, the buffer's number and how many of its bytes are used.
    buffers: dict[int, tuple[int, int]]
    table_at: int
    pickle_at: int
    #: The buffers that the worker will not use again.
    dropped: list[int]

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, tuple(vars(self).values())


def _arrive(*fields: Any) -> Any:
    parcel = Parcel(*fields)
    return _inboxes[parcel.inbox].open(parcel)


class Arrival:
    """A batch on its way to a device."""

    def __init__(self, batch: Any, buffers: dict[int, _core.BatchBuffer], mover: Mover) -> None:
        """`buffers` are those that its storages lie in, by each storage's address."""
        self._batch, self._buffers, self._mover = batch, buffers, mover
        self._copies: list[torch.Tensor] | None = None

    def pin_memory(self) -> Arrival:
        """PyTorch's pinning thread calls this as soon as a batch has come, ahead of its turn."""
        self._batch, self._copies = self._mover.copy_ahead(self._batch, self._buffers)
        for buffer in self._buffers.values():
            buffer.end_copies()
        return self

    def deliver(self) -> Any:
        if self._copies is None and self._mover.can_copy_ahead:
            self.pin_memory()
        return self._mover.hand_over(self._batch, self._copies or [])


class Inbox:
    """One thread at a time opens parcels. Batches stay valid after `close`."""

    def __init__(self, mover: Mover | None) -> None:
        self._socket, self.sending_end = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._socket.setblocking(False)
        self._mover = mover
        self._buffers: dict[int, _core.BatchBuffer] = {}
        self.number = next(_numbers)
        _inboxes[self.number] = self

    def open(self, parcel: Parcel) -> Any:
        for number in parcel.dropped:
            self._buffers.pop(number, None)
        buffers = {slot: self._find(number) for slot, (number, _) in parcel.buffers.items()}
        memory = {slot: buffers[slot].read(nbytes) for slot, (_, nbytes) in parcel.buffers.items()}
        notes = memoryview(memory[SMALL_SLOT])
        places, parts = pickle.loads(notes[parcel.table_at : parcel.pickle_at])
        may_lend = _core.BatchBuffer.count_held() <= _MOST_HELD
        storages, lent = [], {}
        for slot, offset, nbytes in places:
            address = memory[slot].data_ptr + offset
            if slot != SMALL_SLOT and may_lend:
                storages.append(storage_over(memory[slot], offset, nbytes))
                lent[address] = buffers[slot]
            else:
                storages.append(torch.UntypedStorage(nbytes))
                ctypes.memmove(storages[-1].data_ptr(), address, nbytes)
        batch = unpack(notes[parcel.pickle_at :], parts, storages)
        return batch if self._mover is None else Arrival(batch, lent, self._mover)

    def _find(self, number: int) -> _core.BatchBuffer:
        # A worker sends a new buffer before the parcel that names it.
        while number not in self._buffers:
            numbers, rights, flags, _ = self._socket.recvmsg(
                8 * MOST_BUFFERS, socket.CMSG_SPACE(4 * MOST_BUFFERS), socket.MSG_CMSG_CLOEXEC
            )
            descriptors = array.array("i", b"".join(data for *_, data in rights))
            try:
                if flags & socket.MSG_CTRUNC or not numbers:
                    raise OSError(errno.EMFILE, "cannot receive a batch: too many open files")
                for each, descriptor in zip(array.array("q", numbers), descriptors, strict=True):
                    self._buffers[each] = _core.BatchBuffer.open(descriptor)
            finally:
                for descriptor in descriptors:
                    os.close(descriptor)
        return self._buffers[number]

    def close(self) -> None:
        self._socket.close()
        self._buffers = {}


def _close_inherited() -> None:
    """So that a child, such as another loader's worker, does not keep idle buffers alive."""
    for inbox in list(_inboxes.values()):
        inbox.close()


os.register_at_fork(after_in_child=_close_inherited)
