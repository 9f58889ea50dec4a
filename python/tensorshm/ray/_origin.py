"""The producer's store, and the calls by which Ray brings its bytes to other nodes."""

import functools
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from .. import Store, _core, connect
from .._replica import Row, rows_of


@functools.cache
def store_at(directory: str | None = None) -> Store:
    return connect(directory)


@dataclass(frozen=True)
class Part:
    """The entry with those of an object's tensors that are on one device."""

    name: str
    #: The GPU's number, as the producer counts them.
    gpu: int | None

    @property
    def host_name(self) -> str:
        """That of its copy in host memory, in any store."""
        return self.name if self.gpu is None else f"{self.name}/cpu"


@dataclass(frozen=True)
class Origin:
    directory: str
    node_id: str
    #: The producer's pickled handle, if it can answer calls. Readers unpickle it only to call it.
    actor: bytes | None

    @staticmethod
    def here() -> "Origin":
        context = ray.get_runtime_context()
        return Origin(store_at().directory, context.get_node_id(), _own_handle(context))

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Starts `function(store, *arguments)` on the producer's node, and gives its ObjectRef."""
        given = function, self.directory, *arguments
        if self.actor is None:
            there = NodeAffinitySchedulingStrategy(self.node_id, soft=False)
            return _task.options(scheduling_strategy=there).remote(None, *given)
        # The actor's other thread for transports receives, and may be waiting for this process.
        method = _handle_of(self.actor).__ray_call__
        return method.options(concurrency_group="_ray_system_error").remote(_serve, *given)


def _own_handle(context: Any) -> bytes | None:
    is_actor = context.worker.mode == ray.WORKER_MODE and context.get_actor_id() is not None
    return _pickled_actor() if is_actor else None


@functools.cache
def _pickled_actor() -> bytes | None:
    actor = ray.get_runtime_context().current_actor  # It does not keep the actor alive.
    return bytes(ray.cloudpickle.dumps(actor)) if actor._ray_enable_tensor_transport else None


_handle_of = functools.lru_cache(64)(pickle.loads)


def _serve(_: Any, function: Callable[..., Any], directory: str, *arguments: Any) -> Any:
    return function(store_at(directory), *arguments)


_task = ray.remote(num_cpus=0, max_retries=0)(_serve)


def copy_to_host(store: Store, part: Part) -> list[Row]:
    """Gives the layout of the part's copy in host memory, which it makes if there is none."""
    if part.gpu is not None and part.host_name not in store:
        with store.get(part.name) as original:
            store.put(part.host_name, original, device="cpu", transient=True)
            if original.stale:  # Whoever removed it meanwhile did not see this copy.
                store.remove(part.host_name, missing_ok=True)
    with store.get(part.host_name) as entry:
        return rows_of(entry)


def read_bytes(store: Store, name: str, first_key: str, start: int, end: int) -> Any:
    """Ray copies the result straight from the entry into its object store."""
    with store.get(name) as entry:
        return pickle.PickleBuffer(memoryview(_core.bytes_from(entry[first_key], end))[start:])


def missing(store: Store, names: list[str]) -> list[str]:
    return [it for it in names if it not in store]
