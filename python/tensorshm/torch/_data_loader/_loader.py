"""The loader and its iterators. Workers, order, seeds and errors all remain PyTorch's."""

from __future__ import annotations

import contextlib
import functools
from typing import Any, TypeVar

from torch.utils.data import dataloader

from ._device import Mover, device_named
from ._inbox import Arrival, Inbox
from ._outbox import Outbox

_Sample_co = TypeVar("_Sample_co", covariant=True)


class DataLoader(dataloader.DataLoader[_Sample_co]):
    """Takes the arguments of torch.utils.data.DataLoader, and gives the same batches.

    They need no /dev/shm and no descriptor each. With `device`, they arrive on that device.
    """

    def __init__(self, dataset: Any, *args: Any, device: Any = None, **kwargs: Any) -> None:
        super().__init__(dataset, *args, **kwargs)
        self.device = device_named(device)

    def _get_iterator(self) -> dataloader._BaseDataLoaderIter:
        device = device_named(self.device)
        # With pin_memory, batches for the host are still pinned as PyTorch pins them.
        mover = None if device is None or device.type == "cpu" else Mover(device, self.pin_memory)
        if self.num_workers == 0:
            return super()._get_iterator() if mover is None else _InProcessIterator(self, mover)
        self.check_worker_number_rationality()
        return _WorkerIterator(self, mover)


class _Amended:
    """The loader as its iterator is to see it. The loader's own attributes stay the user's."""

    def __init__(self, loader: DataLoader[Any], **changes: Any) -> None:
        vars(self).update(changes, _loader=loader)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)


class _InProcessIterator(dataloader._SingleProcessDataLoaderIter):
    """It fetches nothing early, which would change the order of the random numbers."""

    def __init__(self, loader: DataLoader[Any], mover: Mover) -> None:
        super().__init__(_Amended(loader, pin_memory=False))
        self._mover = mover

    def _next_data(self) -> Any:
        batch = super()._next_data()  # type: ignore[no-untyped-call]
        return Arrival(batch, {}, self._mover).deliver()


class _WorkerIterator(dataloader._MultiProcessingDataLoaderIter):
    _inbox: Inbox | None = None
    _shutdown = True  # For __del__, if __init__ fails before PyTorch's has set it.

    def __init__(self, loader: DataLoader[Any], mover: Mover | None) -> None:
        self._inbox = Inbox(mover)
        with self._inbox.sending_end as sending_end:
            outbox = Outbox(self._inbox.number, sending_end, loader.prefetch_factor or 0)
            changes: dict[str, Any] = {
                "collate_fn": functools.partial(outbox.collate, loader.collate_fn),
                "worker_init_fn": functools.partial(outbox.start, loader.worker_init_fn),
            }
            if mover is not None:
                changes["pin_memory"] = mover.can_copy_ahead  # See Arrival.pin_memory.
            with contextlib.nullcontext() if mover is None else mover.as_current_device():
                super().__init__(_Amended(loader, **changes))

    def _next_data(self) -> Any:
        batch = super()._next_data()  # type: ignore[no-untyped-call]
        return batch.deliver() if type(batch) is Arrival else batch

    def _shutdown_workers(self) -> None:
        try:
            super()._shutdown_workers()
        finally:
            if self._inbox is not None:
                self._inbox.close()
