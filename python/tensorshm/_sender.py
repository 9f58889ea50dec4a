"""The sending end of a channel."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Mapping
from typing import Any, Literal, NoReturn

from . import _core
from ._arguments import (
    Spec,
    byte_count,
    device_name,
    gpu_index,
    metadata_dict,
    seconds,
    spec_fields,
    whole_number,
)
from ._errors import InvalidArgument, Timeout
from ._flatten import flatten
from ._frameworks import Framework, FrameworkName, framework_named, streams_in_use
from ._message import Reservation
from ._sources import Borrowed, must_keep
from ._waiting import Turns, in_thread
from ._worker_exit import close_at_worker_exit, is_failure

Mode = Literal["queue", "broadcast"]
_StreamFinder = Callable[["Sender"], tuple[int, Any]]

_HOST = -1
_MOST_PLANS = 256


def _with_structure(metadata: Mapping[str, str] | None, structure: str | None) -> dict[str, str]:
    return metadata_dict(metadata) | ({} if structure is None else {_core.TREE_KEY: structure})


class Sender(_core.Sender):
    """One sender of a channel. Thread-safe. Dropping it closes it, as a normal exit does."""

    def __init__(
        self,
        store: _core.Store,
        name: str,
        device: Any,
        capacity: int | str,
        depth: int,
        mode: Mode,
        transient: bool,
    ) -> None:
        if mode not in ("queue", "broadcast"):
            raise InvalidArgument(f"the mode must be 'queue' or 'broadcast', not {mode!r}")
        capacity = byte_count(capacity, "the capacity")
        super().__init__(
            store,
            name,
            device_name(device),
            capacity,
            whole_number(depth, "the depth must be a number of messages", below=2**32),
            mode == "broadcast",
            bool(transient),
            Reservation,
        )
        self._name = name
        self._capacity, self._depth = capacity, int(depth)
        #: The index of the sender's GPU, or _HOST; None until a tensor decides it.
        self._gpu = None if device is None else self._decide_gpu(None)
        self._plans: dict[object, _core.Plan] = {}
        self._turns = Turns()
        close_at_worker_exit(self)

    @property
    def name(self) -> str:
        return self._name

    def send(
        self,
        tensors: Any,
        *,
        metadata: Mapping[str, str] | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> int:
        """Queues a copy of a tensor or a nested value, and returns the message's sequence.

        The message arrives after all earlier work on `stream`, so an empty one is a fence.
        """
        named, structure = flatten(tensors)
        if structure is not None:
            metadata = _with_structure(metadata, structure)
        return self._send_named(named, metadata, timeout, stream, None)

    async def asend(
        self,
        tensors: Any,
        *,
        metadata: Mapping[str, str] | None = None,
        timeout: float | None = None,
        stream: Any = None,
    ) -> int:
        """`send` for asyncio. Calls keep their order, and a cancelled one sends nothing."""
        limit, start = seconds(timeout), time.monotonic()
        named, structure = flatten(tensors)
        named, metadata = dict(named), _with_structure(metadata, structure)
        borrowed = Borrowed(named, stream)
        wanted = borrowed.keys, borrowed.sources, metadata
        async with self._turns.take(limit) as has_turn:
            if not has_turn:
                raise Timeout(
                    f"channel {self._name!r} had no space within {limit} s: an earlier asend is "
                    "still waiting for some, and goes first"
                )
            left = max(round(start + limit - time.monotonic(), 3), 0) if limit > 0 else limit
            room = self._room_for(*wanted, left, False) or await in_thread(
                lambda: self._room_for(*wanted, left, True), self._wake_waits
            )
            assert room is not None
            with contextlib.closing(room):  # A traceback must not keep the space.
                # The copy comes after this thread's streams as they are now.
                return self._send_named(named, metadata, left, stream, room)

    def wait_for_receivers(self, count: int, timeout: float | None = None) -> None:
        """Waits until `count` receivers are connected, so that none misses a broadcast's start."""
        count = whole_number(count, "count must be a number of receivers", below=2**32)
        self._wait_for_receivers(count, seconds(timeout))

    def _send_named(
        self,
        named: dict[str, Any],
        metadata: Mapping[str, str] | None,
        timeout: float | None,
        stream: Any,
        room: _core.Room | None,
    ) -> int:
        borrowed = Borrowed(named, stream)
        fence = (
            self._fence_stream() if borrowed.stream == 0 and _core.gpu_is_in_use() else (0, None)
        )
        keep = bool(named) and must_keep(named.values(), stream)
        sequence = self._send(
            borrowed.keys,
            borrowed.sources,
            metadata,
            timeout,
            borrowed.stream,
            keep,
            fence[0] or None,
            room,
        )
        if named:
            self._decide(None)
        return sequence

    def _decide(self, device: str | None) -> None:
        """Makes `device` the sender's, unless it has one."""
        if self._gpu is None:
            self._gpu = self._decide_gpu(device)

    def _fence_stream(self) -> tuple[int, Any]:
        """With no GPU tensor to go by: the current stream of a framework that uses a GPU here."""
        gpu = self._gpu
        if gpu is None or gpu == _HOST:
            gpu = gpu_index(_core.resolve_device(None)[0])
        return streams_in_use(gpu)

    def _prepare(
        self, given: tuple[Mapping[str, Spec], FrameworkName]
    ) -> tuple[object, _core.Plan, Framework | None, _StreamFinder, bool]:
        """For `reserve`, which calls it when the specs or the framework differ from the last."""
        specs, name = given
        framework = framework_named(name)
        snapshot, plan = self._plan(specs)
        if specs:
            self._decide("cpu" if name == "numpy" else None)
        gpu = _HOST if self._gpu is None else self._gpu

        def find_stream(sender: Sender) -> tuple[int, Any]:
            return framework.stream_in_use(gpu) if name and gpu != _HOST else sender._fence_stream()

        return snapshot, plan, framework if name else None, find_stream, gpu != _HOST

    def _plan(self, specs: Mapping[str, Spec]) -> tuple[object, _core.Plan]:
        """A copy by which to tell that the specs are unchanged, or None; and their plan."""
        try:
            key = (*specs.items(),)
            plan = self._plans.get(key)
        except (TypeError, AttributeError):  # It has a list, which could change; or it is wrong.
            return None, _core.Plan(spec_fields(specs))
        if plan is None:
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            plan = self._plans[key] = _core.Plan(spec_fields(specs))
        return dict(key), plan

    def _close_at_exit(self, failed: bool) -> None:
        if failed:
            self._note_failure()
        self.close()

    def __enter__(self) -> Sender:
        return self

    def __exit__(self, *exception: object) -> None:
        self._close_at_exit(is_failure(exception[1]))

    def __reduce__(self) -> NoReturn:
        raise InvalidArgument("a sender belongs to one process; pass the store and the name")

    def __repr__(self) -> str:
        return f"<tensorshm.Sender of {self._name!r}>"
