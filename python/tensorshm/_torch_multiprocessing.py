"""Passes PyTorch tensors over our memory through `multiprocessing`.

PyTorch's own way moves a host tensor's storage into new shared memory, which detaches it from the
store, and fails on a GPU. Here a tensor of a published version travels as a reference, and any
other of ours as a copy.
"""

import contextlib
import functools
import multiprocessing
import os
import warnings
import weakref
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from multiprocessing.resource_sharer import DupFd
from typing import Any

import torch
from torch.multiprocessing import reductions

from . import _core
from ._errors import Conflict, Error, NotFound, PermissionDenied

_Reduced = tuple[Callable[..., Any], tuple[Any, ...]]
#: A directory, a name, the id of a version, and whether it is open for writing.
_Reference = tuple[bytes, str, bytes, bool]


@functools.cache
def _store_in(directory: bytes) -> _core.Store:
    return _core.Store(directory, False)


def _close_all(descriptors: list[int]) -> None:
    for descriptor in descriptors:
        os.close(descriptor)


def _open_version(reference: _Reference, offered: list[Any]) -> _core.Entry:
    """From the daemon, or if that no longer has it, from the sender's descriptors."""
    directory, name, identity, writable = reference
    descriptors: list[int] = []
    try:
        # They are always taken, so that the sender lets go of them. It may have ended, though.
        with contextlib.suppress(OSError, EOFError, multiprocessing.ProcessError):
            descriptors.extend(it.detach() for it in offered)
        with contextlib.suppress(NotFound, Conflict, PermissionDenied):
            entry = _core.open_held(_store_in(directory), name, identity, writable, True)
            if entry is not None:
                return entry
        if len(descriptors) == len(offered):
            return _core.open_descriptors(*reference, descriptors)
    finally:
        _close_all(descriptors)
    raise Conflict(
        f"a tensor of {name!r} was sent by reference, and both its sender and that version are "
        "gone; keep one of them until it has arrived"
    )


class _Version:
    """One mapping of a version. A pickle has it once, so the receiver opens it once."""

    def __init__(self, reference: _Reference) -> None:
        directory, name, identity, _ = self._reference = reference
        self._descriptors: list[int] = []
        with contextlib.suppress(Error):
            self._descriptors = _core.copy_descriptors(_store_in(directory), name, identity)
        weakref.finalize(self, _close_all, self._descriptors)
        self.is_current = bool(self._descriptors)

    @functools.cached_property
    def entry(self) -> _core.Entry:
        """As the receiver will see it."""
        return _core.open_descriptors(*self._reference, self._descriptors)

    def __reduce__(self) -> _Reduced:
        return _open_version, (self._reference, list(map(DupFd, self._descriptors)))


# Each lives while a pickler remembers it.
_versions: weakref.WeakValueDictionary[tuple[Any, ...], _Version] = weakref.WeakValueDictionary()


def _bytes_at(entry: _core.Entry, region: int, offset: int, nbytes: int) -> torch.Tensor:
    capsule = _core.bytes_at(entry, region, offset, nbytes).__dlpack__(stream=-1)
    return torch.utils.dlpack.from_dlpack(capsule)


def _rebuild_storage(*place: Any) -> torch.UntypedStorage:
    register_reducers()  # The receiver may pass it on.
    return _bytes_at(*place).untyped_storage()


def _rebuild_tensor(
    kind: type, storage: torch.UntypedStorage, dtype: torch.dtype, view: Any, requires_grad: bool
) -> torch.Tensor:
    tensor = torch.empty(0, dtype=dtype, device=storage.device).set_(storage, *view)
    if kind is torch.nn.Parameter:
        return torch.nn.Parameter(tensor, requires_grad)
    return tensor.requires_grad_(requires_grad)


def _is_ours(storage: torch.UntypedStorage) -> bool:
    return not storage.resizable() and _core.is_in_a_mapping(storage.data_ptr())


def _place_of(storage: torch.UntypedStorage) -> tuple[_Version, int, int, int] | None:
    """None if the receiver could not open it, or would find other bytes there."""
    address, nbytes = storage.data_ptr(), storage.nbytes()
    if (found := _core.find_reference(address, nbytes)) is None:
        return None
    directory, name, identity, writable, region, offset, may_differ = found
    if writable and storage.device.type != "cpu":
        torch.cuda.current_stream(storage.device).synchronize()  # The receiver sees those writes.
    reference = directory, name, identity, writable
    mapping = (address - offset, *reference)
    if (version := _versions.get(mapping)) is None:
        version = _versions[mapping] = _Version(reference)
    if not version.is_current:
        return None
    if may_differ:
        here = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        if not torch.equal(here, _bytes_at(version.entry, region, offset, nbytes)):
            return None
    return version, region, offset, nbytes


class _StorageAt:
    def __init__(self, place: tuple[Any, ...]) -> None:
        self._place = place

    def __reduce__(self) -> _Reduced:
        return _rebuild_storage, self._place


def _reduce_storage(storage: torch.UntypedStorage) -> Any:
    if not _is_ours(storage):
        return reductions.reduce_storage(storage)
    if place := _place_of(storage):
        return _rebuild_storage, place
    return reductions.reduce_storage(storage.clone())


def _reduce_tensor(tensor: torch.Tensor) -> Any:
    is_plain = tensor.layout is torch.strided and not (tensor.is_nested or tensor.is_meta)
    is_refused = tensor.requires_grad and not tensor.is_leaf
    if is_refused or not is_plain or not _is_ours(tensor.untyped_storage()):
        return reductions.reduce_tensor(tensor)
    place = None if tensor.is_conj() or tensor.is_neg() else _place_of(tensor.untyped_storage())
    if place is None:
        copy = torch.Tensor._make_subclass(
            type(tensor), tensor.detach().clone(), tensor.requires_grad
        )
        return reductions.reduce_tensor(copy)
    view = tensor.storage_offset(), tuple(tensor.shape), tensor.stride()
    return _rebuild_tensor, (
        type(tensor),
        _StorageAt(place),
        tensor.dtype,
        view,
        tensor.requires_grad,
    )


@functools.cache
def register_reducers() -> None:
    """Other tensors go on to PyTorch's own functions."""
    ForkingPickler.register(torch.Tensor, _reduce_tensor)
    ForkingPickler.register(torch.nn.Parameter, _reduce_tensor)
    ForkingPickler.register(torch.UntypedStorage, _reduce_storage)
    move_to_shared_memory = torch.UntypedStorage.share_memory_

    @functools.wraps(move_to_shared_memory)
    def share_memory_(storage: torch.UntypedStorage, *arguments: Any, **options: Any) -> Any:
        if not _is_ours(storage):
            return move_to_shared_memory(storage, *arguments, **options)
        found = _core.find_reference(storage.data_ptr(), 1)
        if storage.device.type == "cpu" and not (found and found[3]):
            warnings.warn(
                "share_memory() leaves a tensor of tensorshm where it is, and other processes will "
                "not see writes to it; for that, clone it first or open a writable entry",
                stacklevel=4,
            )
        return storage

    torch.UntypedStorage.share_memory_ = share_memory_  # type: ignore[method-assign]
