"""The sending end of a channel."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Literal, NoReturn

from . import _core
from ._arguments import Spec, device_name, gpu_index, spec_fields, whole_number
from ._errors import InvalidArgument
from ._frameworks import Framework, FrameworkName, framework_named, streams_in_use
from ._message import Reservation
from ._sources import BARE_KEY, Borrowed, must_keep
from ._worker_exit import close_at_worker_exit

Mode = Literal["queue", "broadcast"]
_StreamFinder = Callable[["Sender"], tuple[int, Any]]

_HOST = -1
_MOST_PLANS = 256


class Sender(_core.Sender):
    """One sender of a channel. Thread-safe. Dropping it closes it, as a normal exit does."""

    def __init__(
        self,
        store: _core.Store,
        name: str,
        device: Any,
        capacity: int,
        depth: int,
        mode: Mode,
        transient: bool,
    ) -> None:
        if mode not in ("queue", "broadcast"):
            raise InvalidArgument(f"the mode must be 'queue' or 'broadcast', not {mode!r}")
        super().__init__(
            store,
            name,
            device_name(device),
            whole_number(capacity, "the capacity must be a number of bytes"),
            whole_number(depth, "the depth must be a number of messages", below=2**32),
            mode == "broadcast",
            bool(transient),
            Reservation,
        )
        self._name = name
        self._capacity, self._depth = int(capacity), int(depth)
        #: The index of the sender's GPU, or _HOST; None until a tensor decides it.
        self._gpu = None if device is None else self._decide_gpu(None)
        self._plans: dict[object, _core.Plan] = {}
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
        """Queues a copy of a mapping of tensors, or of one, and returns the message's sequence.

        The message arrives after all earlier work on `stream`, so an empty one is a fence.
        """
        named = dict(tensors.items()) if isinstance(tensors, Mapping) else {BARE_KEY: tensors}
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
        self.close()

    def __enter__(self) -> Sender:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise InvalidArgument("a sender belongs to one process; pass the store and the name")

    def __repr__(self) -> str:
        return f"<tensorshm.Sender of {self._name!r}>"
