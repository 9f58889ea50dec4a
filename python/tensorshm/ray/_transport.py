"""Ray's interface for transports, for PyTorch's tensors.

Importing this module registers the transport. So a process is set up as it unpickles one of its
objects, or the class of an actor that names it. Ray itself sees to that only for some actors, while
their first calls are running already, and not when they restart.
"""

import collections
import contextlib
import copy
import functools
import traceback
import warnings
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import ray
import torch
from ray.experimental.rdt import util
from ray.experimental.rdt.rdt_store import __ray_free__ as free_object
from ray.experimental.rdt.tensor_transport_manager import (
    CommunicatorMetadata,
    FetchRequest,
    TensorTransportManager,
    TensorTransportMetadata,
)

from .. import DeviceError, Entry, Error, InvalidArgument, Unsupported
from . import _tokens
from ._origin import Origin, Part
from ._parts import Reader, publish, withdraw
from ._patience import Patience
from ._sweeper import sweeper

NAME = "TENSORSHM"
_TESTED_RAY = "2.60."


class _Extras(NamedTuple):
    """What pickling keeps of a tensor, besides its values."""

    requires_grad: bool
    attributes: bytes


@dataclass
class Metadata(TensorTransportMetadata):
    """In each part, a tensor's key is its position in the object."""

    origin: Origin | None = None
    parts: list[Part] = field(default_factory=list)
    extras: dict[int, _Extras] = field(default_factory=dict)
    #: Readers raise it. If the producer did, Ray would never free its tensors.
    failure: Error | None = None


@dataclass
class _Fetch(FetchRequest):
    """It keeps the target buffers, if any, as its tensors."""

    metadata: Metadata


class Transport(TensorTransportManager):
    def __init__(self) -> None:
        self._published: dict[str, Metadata] = {}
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

    def extract_tensor_transport_metadata(self, obj_id: str, rdt_object: list[Any]) -> Metadata:
        if obj_id not in self._published:  # A task that is tried again keeps its first result.
            metadata = self._published[obj_id] = _publish(rdt_object)
            free = functools.partial(free_object, None, obj_id, NAME, metadata)
            _tokens.when_gone(rdt_object, lambda: sweeper.later(free))
        return self._published[obj_id]

    def garbage_collect(self, obj_id: str, tensor_transport_meta: Metadata, tensors: Any) -> None:
        self._published.pop(obj_id, None)
        for part in tensor_transport_meta.parts:
            withdraw(part)

    def recv_multiple_tensors(
        self, obj_id: str, metadata: Metadata, communicator: Any, target_buffers: Any = None
    ) -> list[torch.Tensor]:
        patience = self._receiving[obj_id] = Patience()
        try:
            return _receive(metadata, target_buffers, patience)
        finally:
            self._receiving.pop(obj_id, None)

    def fetch_multiple_tensors(
        self, obj_id: str, metadata: Metadata, communicator: Any, target_buffers: Any = None
    ) -> _Fetch:
        """Only the wait is told of `ray.get`'s time-out, so it does the work."""
        return _Fetch(obj_id, target_buffers, metadata)

    def wait_fetch_complete(self, fetch_request: _Fetch, timeout: float = -1) -> list[torch.Tensor]:
        return _receive(fetch_request.metadata, fetch_request.tensors, Patience(timeout))

    def abort_transport(self, obj_id: str, communicator_metadata: Any) -> None:
        if (patience := self._receiving.get(obj_id)) is not None:
            patience.abort()

    def send_multiple_tensors(self, *arguments: Any) -> None:
        raise Unsupported("this transport is one-sided: its readers fetch the tensors")


def _publish(tensors: list[torch.Tensor]) -> Metadata:
    metadata = Metadata([], "cuda" if any(it.is_cuda for it in tensors) else "cpu")
    by_device: dict[torch.device, dict[str, torch.Tensor]] = {}
    try:
        metadata.origin = origin = Origin.here()
        for at, it in enumerate(tensors):
            by_device.setdefault(it.device, {})[str(at)] = it
            if it.requires_grad or vars(it):
                metadata.extras[at] = _Extras(it.requires_grad, ray.cloudpickle.dumps(vars(it)))
        for device, named in by_device.items():
            gpu = device.index if device.type == "cuda" else None
            metadata.parts.append(publish(origin, named, gpu))
        metadata.tensor_meta = [(it.shape, it.dtype) for it in tensors]
    except Exception as error:
        kind = type(error) if isinstance(error, Error) else InvalidArgument
        metadata.failure = kind(f"the producer could not publish this object: {error}")
    return metadata


def _receive(
    metadata: Metadata, targets: list[torch.Tensor] | None, patience: Patience
) -> list[torch.Tensor]:
    if metadata.failure is not None:
        raise copy.copy(metadata.failure)  # A traceback would keep its frames in the metadata.
    try:
        return _read(metadata, targets, patience)
    except BaseException as error:
        traceback.clear_frames(error.__traceback__)  # Ray keeps the error, and they hold memory.
        raise


def _read(
    metadata: Metadata, targets: list[torch.Tensor] | None, patience: Patience
) -> list[torch.Tensor]:
    assert metadata.origin is not None
    reader = Reader(metadata.origin, "torch", patience)
    found: dict[str, torch.Tensor] = {}
    for part in metadata.parts:
        with reader.open(part, _gpu_like if targets is None else lambda gpu: None) as entry:
            found |= _apart(entry) if targets is None else dict(entry.items())
    tensors = [found[str(at)] for at in range(len(found))]
    if targets is not None:
        return _fill(targets, tensors)
    for at, extras in metadata.extras.items():
        tensors[at].requires_grad_(extras.requires_grad)
        vars(tensors[at]).update(ray.cloudpickle.loads(extras.attributes))
    return tensors


def _gpu_like(producers: int) -> str:
    """Ray's object store also keeps a GPU's number."""
    if not torch.cuda.is_available():
        raise DeviceError(
            "the object has tensors on a GPU, and this process has none; give it one with "
            "num_gpus, or call ray.experimental.set_target_device_for_ref(ref, 'cpu') before "
            "ray.get"
        )
    is_there = producers < torch.cuda.device_count()
    return f"cuda:{producers if is_there else torch.cuda.current_device()}"


def _apart(entry: Entry) -> dict[str, torch.Tensor]:
    """As from the object store, a write to a host tensor does not reach one that was tied to it.

    Each open of an entry has a copy-on-write mapping of its own.
    """
    tensors, uses = dict(entry.items()), collections.Counter[int]()
    with contextlib.ExitStack() as stack:
        opens = [entry]
        for key, it in tensors.items():
            if it.is_cpu and it.numel():
                if (earlier := uses[it.data_ptr()]) == len(opens):
                    opens.append(stack.enter_context(copy.copy(entry)))
                uses[it.data_ptr()] += 1
                tensors[key] = opens[earlier][key] if earlier else it
    return tensors


def _fill(targets: list[torch.Tensor], tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    with torch.no_grad():
        for target, it in zip(targets, tensors, strict=True):
            target.copy_(it)
    for device in {it.device for it in targets if it.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    return targets


class _Name(str):
    """Ray keeps it with each method that names the transport. Unpickling it imports this module."""


def _normalize(name: str, rays: Any = util.normalize_and_validate_tensor_transport) -> Any:
    return _Name(NAME) if (found := rays(name)) == NAME else found


if not ray.__version__.startswith(_TESTED_RAY):
    warnings.warn(
        f"tensorshm.ray is made for Ray {_TESTED_RAY}x, and this is {ray.__version__}; Ray's "
        "interface for transports may have changed",
        stacklevel=1,
    )
util.register_tensor_transport(NAME, ["cpu", "cuda"], Transport, torch.Tensor)
util.normalize_and_validate_tensor_transport = _normalize
_tokens.add_to_objects_of(NAME)
