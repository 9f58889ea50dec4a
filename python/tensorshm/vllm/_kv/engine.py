"""What the connector needs of vLLM beyond its interface: the model, and word of weight changes."""

import functools
import inspect
import weakref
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


@functools.cache
def _watch_engines() -> None:
    call, reset = EngineCore.collective_rpc, EngineCore.reset_prefix_cache

    # Every update and reload goes through this, as does any function of a trainer's own.
    @functools.wraps(call)
    def watched_call(engine: Any, *arguments: Any, **options: Any) -> Any:
        if listener := _listener_of(engine):
            listener.note_call()
        return call(engine, *arguments, **options)

    @functools.wraps(reset)
    def watched_reset(engine: Any, *arguments: Any, **options: Any) -> Any:
        has_succeeded = reset(engine, *arguments, **options)
        if listener := _listener_of(engine):
            listener.note_local_reset(has_succeeded)
        return has_succeeded

    EngineCore.collective_rpc, EngineCore.reset_prefix_cache = watched_call, watched_reset


def listen(manager: Any, listener: SchedulerHalf) -> None:
    _watch_engines()
    _listeners[manager] = weakref.ref(listener)
