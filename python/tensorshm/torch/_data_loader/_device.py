"""Moves a batch's tensors to the loader's device."""

import collections
import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ... import DeviceError, InvalidArgument, _core
from ..._arguments import device_name, torch_device_name

_PLAIN = frozenset([type(None), bool, int, float, str, bytes])


def device_named(device: Any) -> torch.device | None:
    if device is None:
        return None
    try:
        if isinstance(device, int) and not isinstance(device, bool):
            return torch.device("cuda", device)
        return torch.device(torch_device_name(device_name(device) or ""))
    except RuntimeError:
        raise InvalidArgument(
            f"unknown device {device!r}; write 'cpu', 'cuda' or 'cuda:1'"
        ) from None


def _map_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """A container is copied, with its class, only if something in it has changed.

    An object with a `to` method is a leaf, since it knows best what has to stay on the host.
    """
    kind = type(value)
    if kind in _PLAIN:
        return value
    # The batches of transformers are of this class, and their own `to` does nothing more.
    if hasattr(kind, "to") and not isinstance(value, collections.UserDict):
        return change(value)
    if isinstance(value, Mapping):
        items = dict(value.items())
    elif isinstance(value, (list, tuple)):
        if _PLAIN.issuperset(map(type, value)):
            return value
        items = dict(enumerate(value))
    elif dataclasses.is_dataclass(kind):
        items = {it.name: getattr(value, it.name, None) for it in dataclasses.fields(value)}
    else:
        return change(value)
    changed = {key: new for key, it in items.items() if (new := _map_leaves(it, change)) is not it}
    return _with_items(value, items, changed) if changed else value


def _with_items(value: Any, items: dict[Any, Any], changed: dict[Any, Any]) -> Any:
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))((items | changed).values())
    is_indexed = isinstance(value, (dict, collections.UserDict, list))
    if isinstance(value, Mapping) and not is_indexed:
        return type(value)(items | changed)  # type: ignore[call-arg]
    clone = copy.copy(value)
    for key, new in changed.items():
        clone.__setitem__(key, new) if is_indexed else object.__setattr__(clone, key, new)
    return clone


def _can_record_streams(leaf: Any) -> bool:
    return (
        isinstance(leaf, torch.Tensor)
        and type(leaf).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and leaf.layout is torch.strided
        and not (leaf.is_nested or leaf.is_quantized or leaf.requires_grad)
    )


class Mover:
    """Dense tensors go to a GPU early, on a stream of their own. All else goes when it is due."""

    def __init__(self, device: torch.device, pins_others: bool) -> None:
        self.can_copy_ahead = device.type == "cuda"
        self._pins_others = pins_others and self.can_copy_ahead
        if self.can_copy_ahead:
            count = torch.cuda.device_count() if torch.cuda.is_available() else 0
            if (device.index or 0) >= count:
                raise DeviceError(f"batches cannot go to {device}: PyTorch sees {count} GPUs")
            if device.index is None:
                device = torch.device("cuda", torch.cuda.current_device())
            self._stream = _copy_stream(device.index)
        self._device = device

    def as_current_device(self) -> contextlib.AbstractContextManager[Any]:
        return torch.cuda.device(self._device) if self.can_copy_ahead else contextlib.nullcontext()

    def copy_ahead(
        self, batch: Any, buffers: dict[int, _core.BatchBuffer]
    ) -> tuple[Any, list[torch.Tensor]]:
        """Also returns the copies. They are done by then, so their sources can be used again."""
        copies: list[torch.Tensor] = []

        def start_copy(leaf: Any) -> Any:
            if not _can_record_streams(leaf):
                is_for_pinning = self._pins_others and not hasattr(type(leaf), "to")
                return leaf.pin_memory() if is_for_pinning and hasattr(leaf, "pin_memory") else leaf
            if not leaf.is_cpu:
                return leaf
            if (buffer := buffers.get(leaf.untyped_storage().data_ptr())) is not None:
                buffer.pin(str(self._device))
            copies.append(leaf.to(self._device, non_blocking=True))
            return copies[-1]

        with torch.cuda.stream(self._stream):
            try:
                return _map_leaves(batch, start_copy), copies
            finally:
                done = torch.cuda.Event(blocking=True)  # It sleeps, where a stream's wait spins.
                done.record(self._stream)
                done.synchronize()

    def hand_over(self, batch: Any, copies: list[torch.Tensor]) -> Any:
        """For use on the current stream."""
        if copies:
            current = torch.cuda.current_stream(self._device)
            for tensor in copies:
                tensor.record_stream(current)
        return _map_leaves(batch, self._move_now)

    def _move_now(self, leaf: Any) -> Any:
        if not hasattr(type(leaf), "to"):
            return leaf
        moved = leaf.to(self._device)
        return leaf if moved is None else moved


@functools.cache
def _copy_stream(gpu: int) -> torch.cuda.Stream:
    """One for all epochs, because PyTorch keeps freed memory apart for each stream."""
    return torch.cuda.Stream(gpu)
