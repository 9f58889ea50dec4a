"""Collectives between the processes of one host."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any, Literal, NoReturn, TypeVar

from . import _core
from ._arguments import (
    device_name,
    gpu_index,
    seconds,
    shape_and_dtype,
    stream_handle,
    whole_number,
)
from ._errors import InvalidArgument
from ._frameworks import FrameworkName, framework_named, framework_of, streams_in_use
from ._pool import default_pool
from ._sources import Borrowed, is_read_only, must_keep
from ._worker_exit import close_at_worker_exit, is_failure

Reduction = Literal["sum", "min", "max"]
_T = TypeVar("_T")
_REDUCTIONS = ("sum", "min", "max")
_ROLES = ("tensor", "out")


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
        self._gpu = gpu_index(self._device)
        close_at_worker_exit(self)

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
        if stream is None:
            stream = streams_in_use(self._gpu)[0] if self._gpu >= 0 else 0
        self._native.barrier(stream_handle(stream))

    def all_reduce(self, tensor: _T, op: Reduction = "sum", *, stream: Any = None) -> _T:
        """Reduces in place, to the same bits on every rank, and returns `tensor`."""
        if op not in _REDUCTIONS:
            raise InvalidArgument(f"op must be 'sum', 'min' or 'max', not {op!r}")
        self._run(self._native.all_reduce, stream, [tensor], True, _REDUCTIONS.index(op))
        return tensor

    def all_gather(self, tensor: Any, *, out: Any = None, stream: Any = None) -> Any:
        """Every rank's tensor, stacked along a new first dimension, in `out` or in a new tensor."""
        if out is not None:
            self._run(self._native.all_gather, stream, [tensor, out], True)
            return out
        framework, made = framework_of(tensor), []
        own = framework.current_stream(self._gpu) if stream is None and self._gpu >= 0 else stream

        def gather(handle: int, source: _core.Source) -> None:
            shape = self._size, *source.shape
            made.append(default_pool(self._device).empty(shape, source.dtype, stream=own))
            self._native.all_gather(
                handle, source, _core.borrow_capsule(made[0].__dlpack__(stream=-1))
            )

        self._run(gather, stream, [tensor], False)
        return framework.take(made[0])

    def broadcast(self, tensor: _T, root: int = 0, *, stream: Any = None) -> _T:
        """Overwrites `tensor` with that of rank `root`, and returns it."""
        root = whole_number(root, "the root must be a rank", below=2**31)
        self._run(self._native.broadcast, stream, [tensor], root != self._rank, root)
        return tensor

    def check(self) -> None:
        """Waits for this rank's queued collectives, and raises if the group has failed."""
        self._native.check()

    def close(self) -> None:
        """Waits for this rank's collectives, and leaves. It raises a failure that may have spoiled
        one, unless that was raised before. Symmetric buffers stay valid."""
        self._native.close()

    def _run(
        self, call: Callable[..., None], stream: Any, tensors: list[Any], writes: bool, *more: int
    ) -> None:
        """With `writes`, the last tensor is written to."""
        if any(isinstance(it, Mapping) or type(it) in (int, float) for it in tensors):
            raise InvalidArgument("a collective takes one tensor, not a number or a mapping")
        keep = must_keep(tensors, stream)
        if keep and stream is None and self._gpu >= 0:
            stream = framework_of(tensors[-1]).current_stream(self._gpu)
        borrowed = Borrowed(dict(zip(_ROLES, tensors, strict=False)), stream, in_place=writes)
        if writes and is_read_only(tensors[-1], borrowed.sources[-1]):
            raise InvalidArgument(
                "the result is written in place, and the tensor is read-only; pass a writable copy"
            )
        call(borrowed.stream, *borrowed.sources, *more)
        if keep and self._gpu >= 0:
            self._native.keep(borrowed.stream, borrowed.sources)

    def __enter__(self) -> Group:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        self._close_at_exit(is_failure(error))

    def _close_at_exit(self, failed: bool) -> None:
        if failed:
            self._native.abandon()
        else:
            self.close()

    def __del__(self, system: Any = sys) -> None:
        # A program that an exception has ended must not wait for the others.
        if system.is_finalizing() and hasattr(system, "last_value") and hasattr(self, "_native"):
            self._native.abandon()

    def __deepcopy__(self, memo: object) -> Group:
        return self  # So that a model that has it can be copied.

    def __reduce__(self) -> NoReturn:
        raise InvalidArgument(
            "a group belongs to one process; pass the store and the name, or save a state_dict()"
        )

    def __repr__(self) -> str:
        return f"<tensorshm.Group {self._name!r}, rank {self._rank} of {self._size}>"
