"""Shared memory for tensors: publish them under a name, and open them from any process."""

import importlib
from types import ModuleType

from . import ipc
from ._cache import Cache, CacheStats, CacheTransfer
from ._core import Tensor, __version__
from ._entry import Draft, Entry
from ._errors import (
    Closed,
    Conflict,
    DeviceError,
    Error,
    FormatError,
    InvalidArgument,
    NotFound,
    OutOfMemory,
    PeerLost,
    PermissionDenied,
    Timeout,
    Unsupported,
)
from ._follower import Follower
from ._group import Group
from ._listing import EntryInfo, Holder, Usage
from ._message import Message, Reservation
from ._pool import Pool, PoolStats, default_pool
from ._receiver import Receiver
from ._sender import Sender
from ._store import Store, connect

__all__ = [
    "Cache",
    "CacheStats",
    "CacheTransfer",
    "Closed",
    "Conflict",
    "DeviceError",
    "Draft",
    "Entry",
    "EntryInfo",
    "Error",
    "Follower",
    "FormatError",
    "Group",
    "Holder",
    "InvalidArgument",
    "Message",
    "NotFound",
    "OutOfMemory",
    "PeerLost",
    "PermissionDenied",
    "Pool",
    "PoolStats",
    "Receiver",
    "Reservation",
    "Sender",
    "Store",
    "Tensor",
    "Timeout",
    "Unsupported",
    "Usage",
    "__version__",
    "connect",
    "default_pool",
    "ipc",
]


def __getattr__(name: str) -> ModuleType:
    # On first use, so that importing tensorshm imports no framework.
    if name in ("torch", "distributed", "vllm", "ray"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
