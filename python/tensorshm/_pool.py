"""The stream-ordered pool of shareable memory."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from . import _core
from ._arguments import (
    byte_count,
    device_name,
    gpu_index,
    shape_and_dtype,
    stream_and_owner,
    stream_handle,
)
from ._errors import Closed
from ._frameworks import FrameworkName, framework_named
from ._sources import borrow_one

#: Frameworks that cache blocks of a default pool add a function that gives them back.
before_trimming: list[Callable[[str], None]] = []


@dataclass(frozen=True)
class PoolStats:
    allocated_bytes: int
    """In blocks that are in use, here or, if they were published, in any process."""
    reserved_bytes: int
    """Taken from the device."""
    retired_bytes: int
    """Freed but never to be reused, since another process or a graph may still touch them."""
    peak_allocated_bytes: int
    peak_reserved_bytes: int
    segment_count: int


class Pool:
    """Allocates tensors that `put(copy=False)` can publish. Thread-safe."""

    def __init__(self, device: Any = None, *, max_bytes: int | str | None = None) -> None:
        if max_bytes is not None:
            max_bytes = byte_count(max_bytes, "max_bytes")
        native = _core.new_pool(device_name(device), max_bytes)
        self._native: _core.Pool | None = native
        self._device = native.device()

    def _open(self) -> _core.Pool:
        if self._native is None:
            raise Closed("the pool is closed; its tensors stay valid")
        return self._native

    @property
    def device(self) -> str:
        return self._device

    def empty(
        self, shape: Any, dtype: Any, *, stream: Any = None, framework: FrameworkName = None
    ) -> Any:
        """A tensor that is usable on `stream`, and is freed in its order when it is dropped."""
        chosen = framework_named(framework)
        if stream is None and self._device != "cpu":
            stream = chosen.current_stream(gpu_index(self._device))
        tensor = self._open().empty(*shape_and_dtype(shape, dtype), *_handle_and_owner(stream))
        return chosen.take(tensor)

    def record_stream(self, tensor: Any, stream: Any) -> None:
        """Says that work on `stream` uses the tensor too, so that its block waits for that work."""
        self._open().record_stream(borrow_one(tensor), *_handle_and_owner(stream))

    def stats(self) -> PoolStats:
        return PoolStats(*self._open().stats())

    def trim(self) -> int:
        """Gives back the segments that have no block in use, and returns their size."""
        return self._open().trim()

    def close(self) -> None:
        """Gives back what is free now, and the rest once its tensors are dropped."""
        with contextlib.suppress(Closed):  # As it is in a forked child.
            self.trim()
        self._native = None

    def __enter__(self) -> Pool:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<tensorshm.Pool on {self._device}>"


class _DefaultPool(Pool):
    def __init__(self, device: str) -> None:
        self._device = device

    # Asked for each time, since a forked child has a default pool of its own.
    def _open(self) -> _core.Pool:
        return _core.default_pool(self._device)

    def trim(self) -> int:
        reserved_bytes = self.stats().reserved_bytes
        for give_back in before_trimming:
            give_back(self._device)
        super().trim()
        return max(reserved_bytes - self.stats().reserved_bytes, 0)

    def close(self) -> None:
        self.trim()  # It is everybody's, so it stays open.


_default_pools: dict[str, Pool] = {}


def default_pool(device: Any = None) -> Pool:
    """The process's one pool for a device."""
    name, _ = _core.resolve_device(device_name(device))
    return _default_pools.setdefault(name, _DefaultPool(name))


def _handle_and_owner(stream: Any) -> tuple[int, Any]:
    """A stream must exist when its blocks are freed."""
    if stream is None:
        return 0, None
    _, owner = stream_and_owner(stream)
    return stream_handle(stream), None if owner is True else owner
