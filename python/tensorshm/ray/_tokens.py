"""Tells a producer when an object has gone with the process that owned its reference.

Ray frees a transport's object only when that owner asks it to, so it keeps those of a killed owner
for ever. But it does count the references that an object contains, through any death. So each of
ours contains one, its token, to an empty object of the producer's.
"""

from collections.abc import Callable
from typing import Any

import ray
from ray._private.serialization import SerializationContext
from ray._private.worker import global_worker


class _Tensors(list[Any]):
    """What Ray hands from its serializer to the transport."""

    token: Any = None


def add_to_objects_of(transport: str) -> None:
    serialize = SerializationContext.serialize_rdt_objects

    def serialize_with_token(context: Any, value: Any, tensor_transport: str) -> tuple[Any, Any]:
        serialized, tensors = serialize(context, value, tensor_transport)
        if tensor_transport == transport:
            tensors = _Tensors(tensors)
            tensors.token = ray.put(None)
            serialized.contained_object_refs.append(tensors.token)
        return serialized, tensors

    SerializationContext.serialize_rdt_objects = serialize_with_token


def when_gone(tensors: list[Any], callback: Callable[[], None]) -> None:
    """`callback` must not block."""
    if isinstance(tensors, _Tensors) and tensors.token is not None:
        token, tensors.token = tensors.token, None
        global_worker.core_worker.add_object_out_of_scope_callback(token, lambda _: callback())
