"""What the connector needs of vLLM beyond its interface: the model, and word of weight changes."""

import functools
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from vllm.v1.engine.core import EngineCore
from vllm.v1.worker.worker_base import WorkerBase

from ... import Unsupported
from .scheduler import SchedulerHalf

#: By vLLM's manager of the KV cache, of which each engine has one.
_listeners: "weakref.WeakKeyDictionary[Any, weakref.ref[SchedulerHalf]]" = (
    weakref.WeakKeyDictionary()
)


def calling_worker() -> Any:
    """The worker that is setting the connector up. vLLM hands it only the KV cache."""
    frame = inspect.currentframe()
    while frame is not None:
        if isinstance(caller := frame.f_locals.get("self"), WorkerBase):
            return weakref.proxy(caller)
        frame = frame.f_back
    raise Unsupported("TensorshmConnector was not made by a worker of vLLM's, so it has no model")


def _listener_of(engine: Any) -> SchedulerHalf | None:
    manager = getattr(getattr(engine, "scheduler", None), "kv_cache_manager", None)
    return _listeners[manager]() if manager is not None and manager in _listeners else None


def _watch(method: str, tell: Callable[[SchedulerHalf, Any], None]) -> None:
    """`tell` gets the result, or None if the method raises."""
    original = getattr(EngineCore, method)

    @functools.wraps(original)
    def watched(engine: Any, *arguments: Any, **options: Any) -> Any:
        result = None
        try:
            result = original(engine, *arguments, **options)
        finally:
            if listener := _listener_of(engine):
                tell(listener, result)
        return result

    setattr(EngineCore, method, watched)


@functools.cache
def _watch_engines() -> None:
    # Every update and reload goes through the first, as does any function of a trainer's own.
    _watch("collective_rpc", lambda it, _: it.note_call())
    _watch("reset_prefix_cache", SchedulerHalf.note_prefix_reset)
    _watch("reset_encoder_cache", lambda it, _: it.note_encoder_reset())


def listen(manager: Any, listener: SchedulerHalf) -> None:
    _watch_engines()
    _listeners[manager] = weakref.ref(listener)
