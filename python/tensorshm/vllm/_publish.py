"""Puts a loaded model's weights in the store, and the model on top of them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from .. import Conflict, Store
from ._entries import Tenancy
from ._fingerprint import Fingerprint
from ._record import RECORD_KEY
from ._recorder import Recording
from ._room import free_bytes
from ._tensors import Storage, bytes_of, rehome

#: What is left to other processes while a GPU has both copies.
_MARGIN_BYTES = 1 << 30


@contextlib.contextmanager
def returning_memory(config: Any, device: torch.device) -> Iterator[None]:
    """What is freed in the block is the device's again after it.

    In sleep mode, weights come from a pool of vLLM's, which gives memory back only when it is left.
    """
    with contextlib.ExitStack() as pool:
        if device.type != "cpu" and config.model_config.enable_cumem_allocator:
            from vllm.device_allocator import get_mem_allocator_instance

            pool.enter_context(get_mem_allocator_instance().use_memory_pool(tag="weights"))
        yield
    torch.accelerator.empty_cache()


def put(store: Store, fingerprint: Fingerprint, recording: Recording, device: torch.device) -> None:
    """On the host if the GPU has no room for a second copy."""
    if fingerprint.checkpoint.state() != fingerprint.metadata["files"]:
        raise Conflict("the checkpoint's files changed while they were being read")
    tensors: dict[str, Any] = {key: bytes_of(it) for key, it in recording.storages.items()}
    nbytes = sum(it.nbytes for it in tensors.values())
    tensors[RECORD_KEY] = recording.record.encode()
    fits = free_bytes(device) >= nbytes + _MARGIN_BYTES
    if device.type != "cpu":
        torch.cuda.synchronize(device)  # A loader may have used any stream.
    store.put(
        fingerprint.name,
        tensors,
        device=device if fits else "cpu",
        metadata=fingerprint.metadata,
        evictable=True,
    )


def free_own(recording: Recording) -> None:
    """Until `move_onto`, the model's weights have no memory."""
    for key, storage in recording.storages.items():
        if key not in recording.record.private and storage.resizable():
            storage.resize_(0)


def move_onto(tenancy: Tenancy, recording: Recording) -> dict[str, Storage]:
    """Gives the storages that the model then has."""
    shared = recording.storages.keys() - recording.record.private
    homes = {key: tenancy.follower[key].untyped_storage() for key in shared}
    rehome(recording.tensors, {recording.storages[key]._cdata: homes[key] for key in shared})
    return recording.storages | homes
