"""Ray's interface for transports, for PyTorch's tensors.

Importing this module registers the transport. So a process is set up as it unpickles one of its
objects, or the class of an actor that names it. Ray itself sees to that only for some actors, while
their first calls are running already, and not when they restart.
"""

import functools
import warnings
from dataclasses import dataclass
from typing import Any

import ray
import torch
from ray._private.worker import global_worker
from ray.experimental.rdt.rdt_store import __ray_free__ as free_object
from ray.experimental.rdt.tensor_transport_manager import (
    CommunicatorMetadata,
    FetchRequest,
    TensorTransportManager,
)
from ray.experimental.rdt.util import register_tensor_transport

from .. import Unsupported
from . import _hooks
from ._parts import withdraw
from ._patience import Patience
from ._sweeper import sweeper
from ._tensors import Metadata, publish_tensors, read_tensors

NAME = "TENSORSHM"
_TESTED_RAY = "2.60."


@dataclass
class _Fetch(FetchRequest):
    """It keeps the target buffers, if any, as its tensors."""

    metadata: Metadata


class Transport(TensorTransportManager):
    def __init__(self) -> None:
        self._receiving: dict[str, Patience] = {}

    def tensor_transport_backend(self) -> str:
        return NAME

    @staticmethod
    def is_one_sided() -> bool:
        return True

    @staticmethod
    def can_abort_transport() -> bool:
        return True

    def actor_has_tensor_transport(self, actor: Any) -> bool:
        return True

    def get_communicator_metadata(self, *actors: Any, **options: Any) -> Any:
        return CommunicatorMetadata()

    def extract_tensor_transport_metadata(self, obj_id: str, given: _hooks.Outgoing) -> Any:
        if given.metadata is None:  # A task that is tried again keeps its first result.
            given.metadata, given.tensors = publish_tensors(given.tensors), []
            free = functools.partial(free_object, None, obj_id, NAME, given.metadata)
            given.when_gone(lambda: sweeper.later(free))
        return given.metadata

    def garbage_collect(self, obj_id: str, tensor_transport_meta: Metadata, tensors: Any) -> None:
        for part in tensor_transport_meta.parts:
            withdraw(part)

    def recv_multiple_tensors(
        self, obj_id: str, metadata: Metadata, communicator: Any, target_buffers: Any = None
    ) -> list[torch.Tensor]:
        patience = self._receiving[obj_id] = Patience()
        try:
            return read_tensors(metadata, target_buffers, patience)
        finally:
            self._receiving.pop(obj_id, None)

    def fetch_multiple_tensors(
        self, obj_id: str, metadata: Metadata, communicator: Any, target_buffers: Any = None
    ) -> _Fetch:
        """Only the wait is told of `ray.get`'s time-out, so it does the work."""
        if not target_buffers and global_worker.rdt_manager.get_rdt_metadata(obj_id).target_buffers:
            warnings.warn(
                "this object's target buffers are not filled, because they were garbage-collected; "
                "keep their list in a variable until ray.get returns",
                stacklevel=1,
            )
        return _Fetch(obj_id, target_buffers, metadata)

    def wait_fetch_complete(self, fetch_request: _Fetch, timeout: float = -1) -> list[torch.Tensor]:
        return read_tensors(fetch_request.metadata, fetch_request.tensors, Patience(timeout))

    def abort_transport(self, obj_id: str, communicator_metadata: Any) -> None:
        if (patience := self._receiving.get(obj_id)) is not None:
            patience.abort()

    def send_multiple_tensors(self, *arguments: Any) -> None:
        raise Unsupported("this transport is one-sided: its readers fetch the tensors")


class _Name(str):
    """Unpickling it imports this module."""


if not ray.__version__.startswith(_TESTED_RAY):
    warnings.warn(
        f"tensorshm.ray is made for Ray {_TESTED_RAY}x, and this is {ray.__version__}; Ray's "
        "interface for transports may have changed",
        stacklevel=1,
    )
# Ray makes this on first use, with no lock. If the thread that receives an actor's first object and
# the one that waits for it each make their own, the object never arrives.
_ = global_worker.rdt_manager
register_tensor_transport(NAME, ["cpu", "cuda"], Transport, torch.Tensor)
_hooks.replace_name(_Name(NAME))
_hooks.add_tokens(NAME)
_hooks.serve_producers(lambda metadata: read_tensors(metadata, None, Patience()))
