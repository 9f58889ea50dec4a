"""A worker's end: it puts each batch into buffers, and gives PyTorch's queue a small parcel."""

import array
import ctypes
import errno
import os
import pickle
import socket
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data._utils.collate import collate_tensor_fn

from ... import _core
from ._buffers import LARGE_BYTES, Buffer, BufferPool
from ._inbox import MOST_BUFFERS, SMALL_SLOT, Parcel, storage_over
from ._packing import ALIGNMENT_BYTES, Span, pack

#: A batch's other two buffers are shared: one by its small tensors, and one by any more large ones.
_MOST_OWN_BUFFERS = MOST_BUFFERS - 2
_OVERFLOW_SLOT = SMALL_SLOT + 1


class Outbox:
    """The training process makes it, and each worker uses its own copy."""

    def __init__(self, inbox: int, sending_end: socket.socket, prefetch_factor: int) -> None:
        self._inbox = inbox
        self._socket = sending_end
        self._prefetch_factor = prefetch_factor

    def start(self, worker_init_fn: Callable[[int], None] | None, worker: int) -> None:
        info: Any = torch.utils.data.get_worker_info()
        self._pool = BufferPool(worker, info.num_workers, self._prefetch_factor)
        self._lock = threading.RLock()  # A dataset's own threads may collate too.
        #: The buffers under storages that have not been sent, by address.
        self._unsent: dict[int, Buffer] = {}
        self._socket.setblocking(True)
        self._supply_shared_storages()
        if worker_init_fn is not None:
            worker_init_fn(worker)

    def _supply_shared_storages(self) -> None:
        """Has default_collate, and the functions modelled on it, stack straight into a buffer."""
        usual: Callable[..., Any] = torch.UntypedStorage._new_shared
        pid = os.getpid()

        def new_shared(nbytes: int, *, device: Any = "cpu") -> Any:
            if torch.device(device).type != "cpu" or os.getpid() != pid:
                return usual(nbytes, device=device)
            storage = self._new_storage(nbytes)
            # PyTorch's would be zeros, and only its own caller is known to overwrite them all.
            caller = sys._getframe(1).f_back
            if caller is None or caller.f_code is not collate_tensor_fn.__code__:
                ctypes.memset(storage.data_ptr(), 0, nbytes)
            return storage

        torch.UntypedStorage._new_shared = staticmethod(new_shared)  # type: ignore[method-assign]

    def _new_storage(self, nbytes: int) -> torch.UntypedStorage:
        if nbytes < LARGE_BYTES:
            return torch.UntypedStorage(nbytes)
        with self._lock:
            self._unsent = {at: it for at, it in self._unsent.items() if not it.native.is_free()}
            if len(self._unsent) >= _MOST_OWN_BUFFERS:
                return torch.UntypedStorage(nbytes)
            buffer, memory = self._pool.take(nbytes)
            self._unsent[memory.data_ptr] = buffer
            return storage_over(memory, 0, nbytes)

    def collate(self, collate_fn: Callable[[Any], Any], samples: Any) -> Parcel:
        pickled, parts, spans = pack(collate_fn(samples))
        with self._lock:
            load = _Load(self._pool)
            places = [load.add(span, self._take_unsent(span)) for span in spans]
            table_at, pickle_at = load.finish(pickle.dumps((places, parts)), pickled)
            self._announce([it for it, _ in load.buffers.values() if it.native.fileno() >= 0])
            for buffer, _ in load.buffers.values():
                buffer.native.mark_sent()
            sent = {slot: (it.number, nbytes) for slot, (it, nbytes) in load.buffers.items()}
            return Parcel(self._inbox, sent, table_at, pickle_at, self._pool.end_batch())

    def _take_unsent(self, span: Span) -> Buffer | None:
        """The buffer that the span lies at the start of, unless the worker goes on using it."""
        if span.nbytes < LARGE_BYTES or span.start != 0:
            return None
        buffer = self._unsent.pop(span.storage.data_ptr(), None)
        if buffer is None or torch._C._storage_Use_Count(span.storage._cdata) > 1:
            return None
        return buffer if self._pool.renew(buffer) else None

    def _announce(self, fresh: list[Buffer]) -> None:
        """In one message, so that each message that waits is followed by a parcel."""
        if not fresh:
            return
        numbers = array.array("q", [it.number for it in fresh])
        descriptors = array.array("i", [it.native.fileno() for it in fresh])
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, descriptors)]
        while True:
            try:
                self._socket.sendmsg([numbers], rights, socket.MSG_NOSIGNAL)
                break
            except OSError as error:
                if error.errno != errno.ETOOMANYREFS:
                    raise
                time.sleep(0.01)  # The training process has yet to take other workers'.
        for buffer in fresh:
            buffer.native.close_memfd()


class _Load:
    """The buffers of one batch, each in a slot and with the number of bytes that are used."""

    def __init__(self, pool: BufferPool) -> None:
        self.buffers: dict[int, tuple[Buffer, int]] = {}
        self._pool = pool
        self._memory: list[_core.Tensor] = []  # So that the pool does not give a buffer out twice.
        self._shared: dict[int, list[tuple[int, Span]]] = {SMALL_SLOT: [], _OVERFLOW_SLOT: []}
        self._ends = dict.fromkeys(self._shared, 0)

    def add(self, span: Span, buffer: Buffer | None) -> tuple[int, int, int]:
        """Returns its slot, its offset there, and its size. It may lie in `buffer` already."""
        if span.nbytes >= LARGE_BYTES and len(self.buffers) < _MOST_OWN_BUFFERS:
            slot = len(self._shared) + len(self.buffers)
            if buffer is None:
                self._fill(slot, span.nbytes, [(0, span)])
            else:
                self.buffers[slot] = buffer, span.nbytes
            return slot, 0, span.nbytes
        slot = SMALL_SLOT if span.nbytes < LARGE_BYTES else _OVERFLOW_SLOT
        offset = self._ends[slot]
        self._shared[slot].append((offset, span))
        self._ends[slot] += span.nbytes + -span.nbytes % ALIGNMENT_BYTES
        return slot, offset, span.nbytes

    def finish(self, table: bytes, pickled: memoryview) -> tuple[int, int]:
        """Puts these two after the small tensors, and returns where each starts."""
        if overflow := self._shared[_OVERFLOW_SLOT]:
            self._fill(_OVERFLOW_SLOT, self._ends[_OVERFLOW_SLOT], overflow)
        table_at = self._ends[SMALL_SLOT]
        pickle_at = table_at + len(table)
        memory = self._fill(SMALL_SLOT, pickle_at + len(pickled), self._shared[SMALL_SLOT])
        with memoryview(memory) as view:
            view[table_at:pickle_at], view[pickle_at:] = table, pickled
        return table_at, pickle_at

    def _fill(self, slot: int, nbytes: int, spans: list[tuple[int, Span]]) -> _core.Tensor:
        buffer, memory = self._pool.take(nbytes)
        self.buffers[slot] = buffer, nbytes
        self._memory.append(memory)
        for offset, (storage, start, size) in spans:
            ctypes.memmove(memory.data_ptr + offset, storage.data_ptr() + start, size)
        return memory
