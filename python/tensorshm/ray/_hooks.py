"""Wraps three of Ray's private functions, for what its interface for transports lacks."""

import concurrent.futures
from collections.abc import Callable
from typing import Any

import ray
from ray._private.serialization import SerializationContext
from ray._private.worker import global_worker
from ray.experimental.rdt import util
from ray.experimental.rdt.rdt_store import RDTStore

# The calls of an asynchronous actor share a thread, whose `ray.put` can give the same id twice.
_token_maker = concurrent.futures.ThreadPoolExecutor(1, "tensorshm")


class Outgoing(list[Any]):
    """What Ray hands from its serializer to the transport, and keeps while the object lives.

    As a list it is empty, so that Ray does not keep the producer's own tensors.
    """

    def __init__(self, tensors: list[Any], token: Any) -> None:
        self.tensors, self._token = tensors, token
        self.metadata: Any = None

    def __bool__(self) -> bool:
        """Or else `ray.put` would not tell the transport, and readers would wait in vain."""
        return True

    def when_gone(self, callback: Callable[[], None]) -> None:
        """`callback` must not block."""
        token, self._token = self._token, None
        global_worker.core_worker.add_object_out_of_scope_callback(token, lambda _: callback())


def add_tokens(transport: str) -> None:
    """Lets a producer learn that an object has gone with the process that owned its reference.

    Ray frees a transport's object only when that owner asks it to, so it keeps those of a killed
    owner for ever. But it does count the references that an object contains, through any death. So
    each of ours contains one, its token, to an empty object of the producer's.
    """
    rays = SerializationContext.serialize_rdt_objects

    def serialize(context: Any, value: Any, tensor_transport: str) -> tuple[Any, Any]:
        serialized, tensors = rays(context, value, tensor_transport)
        if tensor_transport != transport:
            return serialized, tensors
        token = _token_maker.submit(ray.put, None).result()
        serialized.contained_object_refs.append(token)
        return serialized, Outgoing(tensors, token)

    SerializationContext.serialize_rdt_objects = serialize


def serve_producers(read: Callable[[Any], list[Any]]) -> None:
    """A producer that reads its own object gets `read(metadata)`, and not what Ray has kept."""
    rays = RDTStore.wait_and_get_object

    def wait_and_get_object(store: Any, obj_id: str, timeout: float | None = None) -> Any:
        kept = rays(store, obj_id, timeout)
        if not isinstance(kept, Outgoing):
            return kept
        if timeout == 0 and global_worker.rdt_manager.is_managed_object(obj_id):
            raise TimeoutError  # `ray.get` then fetches it as others do, and so fills its targets.
        return read(kept.metadata)

    RDTStore.wait_and_get_object = wait_and_get_object


def replace_name(name: str) -> None:
    """Ray keeps this very object with each method that names the transport."""
    rays = util.normalize_and_validate_tensor_transport

    def normalize(given: str) -> Any:
        return name if (found := rays(given)) == name else found

    util.normalize_and_validate_tensor_transport = normalize
