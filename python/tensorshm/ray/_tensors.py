"""Publishes an object's PyTorch tensors, and gives them back as Ray's object store would."""

import collections
import contextlib
import copy
import hashlib
import pickle
import traceback
from dataclasses import dataclass, field
from typing import NamedTuple

import ray
import torch
from ray.experimental.rdt.tensor_transport_manager import TensorTransportMetadata

from .. import Conflict, DeviceError, Entry, Error, InvalidArgument, Unsupported
from ._origin import Origin, Part
from ._parts import Reader, publish
from ._patience import Patience


class _Extras(NamedTuple):
    """What pickling keeps of a tensor, besides its values and layout."""

    requires_grad: bool
    attributes: bytes


@dataclass
class Metadata(TensorTransportMetadata):
    """In each part, a tensor's key is its position in the object."""

    origin: Origin | None = None
    parts: list[Part] = field(default_factory=list)
    strides: list[tuple[int, ...]] = field(default_factory=list)
    extras: dict[int, _Extras] = field(default_factory=dict)
    #: A tensor that an entry cannot hold, such as a sparse one, is there as a pickle of this hash.
    pickles: dict[int, bytes] = field(default_factory=dict)
    #: Readers raise it. If the producer did, Ray would never free its object.
    failure: Error | None = None


def publish_tensors(tensors: list[torch.Tensor]) -> Metadata:
    metadata = Metadata([], "cuda" if any(it.is_cuda for it in tensors) else "cpu")
    by_device: dict[torch.device, dict[str, torch.Tensor]] = {}
    try:
        metadata.origin = origin = Origin.here()
        for at, it in enumerate(tensors):
            stored = _describe(it, at, metadata)
            by_device.setdefault(stored.device, {})[str(at)] = stored
        for device, named in by_device.items():
            gpu = device.index if device.type == "cuda" else None
            metadata.parts.append(publish(origin, named, gpu))
    except Exception as error:
        kind = type(error) if isinstance(error, Error) else InvalidArgument
        metadata.failure = kind(f"the producer could not publish this object: {error}")
    return metadata


def _describe(tensor: torch.Tensor, at: int, metadata: Metadata) -> torch.Tensor:
    """Adds it to the metadata, and gives what to store for it."""
    is_dense = tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested)
    if not (is_dense and (tensor.is_cpu or tensor.is_cuda)):
        data = bytearray(pickle.dumps(tensor))
        metadata.pickles[at] = hashlib.sha256(data).digest()
        tensor = torch.frombuffer(data, dtype=torch.uint8)
    if tensor.requires_grad or vars(tensor):
        metadata.extras[at] = _Extras(tensor.requires_grad, ray.cloudpickle.dumps(vars(tensor)))
    metadata.tensor_meta.append((tensor.shape, tensor.dtype))
    metadata.strides.append(strides := tensor.stride())
    if 0 in strides:  # What `expand` repeats is stored once.
        return tensor.detach()[tuple(slice(None if it else 1) for it in strides)]
    return tensor


def read_tensors(
    metadata: Metadata, targets: list[torch.Tensor] | None, patience: Patience
) -> list[torch.Tensor]:
    if metadata.failure is not None:
        raise copy.copy(metadata.failure)  # A traceback would keep its frames in the metadata.
    if targets is not None and metadata.pickles:
        raise Unsupported(
            "the object has a sparse, quantized, nested or meta tensor, so it takes no target"
        )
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
    layouts = enumerate(zip(metadata.tensor_meta, metadata.strides, strict=True))
    tensors = [_laid_out(found[str(at)], shape, strides) for at, ((shape, _), strides) in layouts]
    if targets is not None:
        return _fill(targets, tensors)
    for at, extras in metadata.extras.items():
        tensors[at].requires_grad_(extras.requires_grad)
        vars(tensors[at]).update(ray.cloudpickle.loads(extras.attributes))
    for at, digest in metadata.pickles.items():
        data = tensors[at].numpy().tobytes()
        if hashlib.sha256(data).digest() != digest:
            raise Conflict("the object's entry was replaced, so its pickles are not trusted")
        tensors[at] = pickle.loads(data)
    return tensors


def _laid_out(stored: torch.Tensor, shape: torch.Size, strides: tuple[int, ...]) -> torch.Tensor:
    """It gets the producer's strides, unless those had gaps or overlaps."""
    if stored.stride() == strides and stored.shape == shape:
        return stored
    steps = zip(stored.shape, stored.stride(), strides, strict=True)
    is_same = all(size == 1 or ours == theirs for size, ours, theirs in steps)
    return (stored.as_strided(shape, strides) if is_same else stored.expand(shape)).detach()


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
