"""Collectives between the processes of one host."""

from __future__ import annotations

import sys
from typing import Any, Literal, NoReturn, TypeVar

from . import _core
from ._arguments import device_name, seconds, shape_and_dtype, stream_handle, whole_number
from ._errors import InvalidArgument
from ._frameworks import FrameworkName, framework_named, framework_of, streams_in_use
from ._pool import default_pool
from ._sources import Borrowed

Reduction = Literal["sum", "min", "max"]
_T = TypeVar("_T")
_REDUCTIONS = ("sum", "min", "max")


class Group:
    """One rank of a group. Every rank makes the same calls in the same order. Thread-safe.

    On a GPU, collectives are queued on a stream, and their results count once `check` has passed.
    """

    def __init__(
        self,
        store: _core.Store,
        name: str,
        rank: int,
        size: int,
        device: Any,
        timeout: float | None,
    ) -> None:
        self._name = name
        self._size = whole_number(size, "a group's size must be a number of ranks", below=2**31)
        self._rank = whole_number(rank, "a rank must be a number from 0", below=2**31)
        self._native = _core.Group(
            store, name, self._rank, self._size, device_name(device), seconds(timeout)
        )
        self._device = self._native.device()

    @property
    def name(self) -> str:
        return self._name

    @property
    def rank(self) -> int:
        return self._rank

    @property
    def size(self) -> int:
        return self._size

    @property
    def device(self) -> str:
        return self._device

    def symmetric(self, shape: Any, dtype: Any, *, framework: FrameworkName = None) -> list[Any]:
        """Every rank's zeroed buffer, by rank, all writable from this rank's device."""
        chosen = framework_named(framework)
        return [chosen.take(it) for it in self._native.symmetric(*shape_and_dtype(shape, dtype))]

    def barrier(self, *, stream: Any = None) -> None:
        """Later work on `stream` sees what every rank's stream did before its barrier."""
        self._native.barrier(self._current_stream() if stream is None else stream_handle(stream))

    def all_reduce(self, tensor: _T, op: Reduction = "sum", *, stream: Any = None) -> _T:
        """Reduces in place, to the same bits on every rank, and returns `tensor`."""
        if op not in _REDUCTIONS:
            raise InvalidArgument(f"op must be 'sum', 'min' or 'max', not {op!r}")
        borrowed = _borrow(stream, tensor, writes=True)
        self._native.all_reduce(borrowed.stream, borrowed.sources[0], _REDUCTIONS.index(op))
        return tensor

    def all_gather(self, tensor: Any, *, out: Any = None, stream: Any = None) -> Any:
        """Every rank's tensor, stacked along a new first dimension, in `out` or in a new tensor."""
        if out is not None:
            borrowed = _borrow(stream, tensor, out, writes=True)
            self._native.all_gather(borrowed.stream, *borrowed.sources)
            return out
        borrowed = _borrow(stream, tensor, writes=False)
        source, framework = borrowed.sources[0], framework_of(tensor)
        if stream is None and self._device != "cpu":
            stream = framework.current_stream(int(self._device.partition(":")[2]))
        shape = self._size, *source.shape
        out = default_pool(self._device).empty(shape, source.dtype, stream=stream)
        target = _core.borrow_capsule(out.__dlpack__(stream=-1))
        self._native.all_gather(borrowed.stream, source, target)
        return framework.take(out)

    def broadcast(self, tensor: _T, root: int = 0, *, stream: Any = None) -> _T:
        """Overwrites `tensor` with that of rank `root`, and returns it."""
        root = whole_number(root, "the root must be a rank", below=2**31)
        borrowed = _borrow(stream, tensor, writes=root != self._rank)
        self._native.broadcast(borrowed.stream, borrowed.sources[0], root)
        return tensor

    def check(self) -> None:
        """Waits for this rank's queued collectives, and raises if the group has failed."""
        self._native.check()

    def close(self) -> None:
        """Waits for this rank's collectives, and leaves. Symmetric buffers stay valid."""
        self._native.close()

    def _current_stream(self) -> int:
        if self._device == "cpu":
            return 0
        return streams_in_use(int(self._device.partition(":")[2]))[0]

    def __enter__(self) -> Group:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __deepcopy__(self, memo: object) -> Group:
        return self  # So that a model that has it can be copied.

    def __reduce__(self) -> NoReturn:
        raise InvalidArgument(
            "a group belongs to one process; pass the store and the name, or save a state_dict()"
        )

    def __repr__(self) -> str:
        return f"<tensorshm.Group {self._name!r}, rank {self._rank} of {self._size}>"


def _borrow(stream: Any, *tensors: Any, writes: bool) -> Borrowed:
    """With `writes`, the last tensor is written to."""
    borrowed = Borrowed(
        dict(zip(("tensor", "out"), tensors, strict=False)), stream, in_place=writes
    )
    jax = sys.modules.get("jax")
    if writes and (borrowed.sources[-1].read_only or (jax and isinstance(tensors[-1], jax.Array))):
        raise InvalidArgument(
            "the result is written in place, and the tensor is read-only; pass a writable copy"
        )
    return borrowed
