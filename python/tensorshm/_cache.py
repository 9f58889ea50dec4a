"""A cache of blocks that the processes of one host read and write directly."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

from . import _core
from ._arguments import byte_count, gpu_index, seconds
from ._errors import InvalidArgument
from ._sources import Borrowed, is_read_only, must_keep
from ._worker_exit import close_at_worker_exit


@dataclass(frozen=True)
class CacheStats:
    """For all processes together, since the cache was made."""

    blocks: int
    capacity_blocks: int
    hits: int
    misses: int
    evictions: int


class CacheTransfer:
    """A `put` or a `get` that has been queued. It goes on if this object is dropped."""

    def __init__(self, native: _core.CacheTransfer) -> None:
        self._native = native

    @property
    def count(self) -> int:
        """How many blocks it stores or fills. That is known at once."""
        return self._native.count

    def ready(self) -> bool:
        return self._native.ready()

    def wait(self, timeout: float | None = None) -> None:
        """Raises Timeout."""
        self._native.wait(seconds(timeout))

    def __repr__(self) -> str:
        return f"<tensorshm.CacheTransfer of {self.count} blocks>"


class Cache:
    """Blocks of one size under keys of 1 to 64 bytes. Thread-safe.

    The block of `keys[i]` is row `indices[i]` of every tensor, end to end.
    """

    def __init__(
        self,
        store: _core.Store,
        name: str,
        block_bytes: int | str,
        capacity: int | str | None,
        device: str,
    ) -> None:
        self._name = name
        self._native = _core.Cache(
            store,
            name,
            byte_count(block_bytes, "block_bytes"),
            None if capacity is None else byte_count(capacity, "capacity"),
            device,
        )
        self._device = self._native.device()
        close_at_worker_exit(self)

    @property
    def name(self) -> str:
        return self._name

    @property
    def device(self) -> str:
        return self._device

    def match(self, keys: Sequence[bytes]) -> int:
        """How many of the leading keys are present."""
        return self._native.match(keys if type(keys) is list else _in_order(keys, "keys"))

    def put(
        self, keys: Sequence[bytes], tensors: Sequence[Any], indices: Any, *, stream: Any = None
    ) -> CacheTransfer:
        """Stores the blocks that are not present. Each is visible to all once it is whole."""
        return self._start(True, keys, tensors, indices, stream)

    def get(
        self, keys: Sequence[bytes], tensors: Sequence[Any], indices: Any, *, stream: Any = None
    ) -> CacheTransfer:
        """Fills the rows of the leading keys that are present."""
        return self._start(False, keys, tensors, indices, stream)

    def stats(self) -> CacheStats:
        return CacheStats(*self._native.stats())

    def clear(self) -> None:
        """Drops every block, those that are still being written too."""
        self._native.clear()

    def close(self) -> None:
        """Waits for this object's transfers, and lets go of the memory. The blocks stay."""
        self._native.close()

    def _start(
        self, is_put: bool, keys: Any, tensors: Any, indices: Any, stream: Any
    ) -> CacheTransfer:
        if not isinstance(tensors, (list, tuple)):
            raise InvalidArgument(
                f"tensors must be a list, as in [tensor], not {type(tensors).__name__}"
            )
        keys = _in_order(keys, "keys")
        indices = _in_order(indices.tolist() if hasattr(indices, "tolist") else indices, "indices")
        borrowed = Borrowed(dict(enumerate(tensors)), stream, in_place=True)
        if not is_put:
            for number, source in enumerate(borrowed.sources):
                if is_read_only(tensors[number], source):
                    raise InvalidArgument(
                        f"tensor {number}: it is read-only, and get fills it in place; pass a "
                        "writable tensor"
                    )
        # Nothing orders the reuse of the host's memory after a copy on the cache's GPU.
        keeps = must_keep(tensors, stream) or (
            gpu_index(self._device) >= 0 and any(it.device == "cpu" for it in borrowed.sources)
        )
        return CacheTransfer(
            self._native.start(is_put, borrowed.stream, keys, borrowed.sources, indices, keeps)
        )

    def __enter__(self) -> Cache:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _close_at_exit(self, failed: bool) -> None:
        if not failed:
            self.close()

    def __reduce__(self) -> NoReturn:
        raise InvalidArgument("a cache is open in one process; pass the store and the name")

    def __repr__(self) -> str:
        return f"<tensorshm.Cache {self._name!r} on {self._device}>"


def _in_order(values: Any, what: str) -> tuple[Any, ...]:
    if type(values) is not list and (
        isinstance(values, (Mapping, set, frozenset, bytes, str)) or not hasattr(values, "__iter__")
    ):
        raise InvalidArgument(f"the {what} must come in a list, not {type(values).__name__}")
    return tuple(values)
