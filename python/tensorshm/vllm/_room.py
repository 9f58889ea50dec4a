"""How much memory a device has left for an engine."""

import contextlib

import psutil
import torch

from .. import Store, Unsupported

#: What others may take between a look and an allocation.
_SLACK_BYTES = 64 << 20


def free_bytes(device: torch.device) -> int:
    if device.type == "cpu":
        return int(psutil.virtual_memory().available)
    return torch.cuda.mem_get_info(device)[0]


def has_room(store: Store, device: torch.device, nbytes: int) -> bool:
    """With what can be evicted, and under the store's limit. Unlike `make_room` it never waits."""
    return _room(store, device) >= nbytes


def _room(store: Store, device: torch.device) -> int:
    free = free_bytes(device) - _SLACK_BYTES
    ending = "cpu" if device.type == "cpu" else f":{device.index}"
    with contextlib.suppress(Unsupported):  # Such a daemon evicts nothing.
        usage = next(it for name, it in store.usage().items() if name.endswith(ending))
        if usage.limit_bytes is not None:
            free = min(free, usage.limit_bytes - usage.used_bytes)
        free += usage.evictable_bytes
    return free


def evict_for(store: Store, device: torch.device, nbytes: int) -> None:
    """Evicts until that much is free, or as much as can be."""
    if (free := free_bytes(device)) < nbytes and (room := _room(store, device)) > free:
        store.make_room(device, min(nbytes, room))
