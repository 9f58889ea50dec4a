"""PyTorch models whose weights live in the store, and a DataLoader."""

from ._allocator import shared_allocations
from ._attach import AttachReport, attach_module
from ._batch_norm import GroupBatchNorm
from ._data_loader import DataLoader
from ._pretrained import from_pretrained
from ._put_module import put_module
from ._receive_weights import receive_weights
from ._send_weights import send_weights
from ._share import share

__all__ = [
    "AttachReport",
    "DataLoader",
    "GroupBatchNorm",
    "attach_module",
    "from_pretrained",
    "put_module",
    "receive_weights",
    "send_weights",
    "share",
    "shared_allocations",
]
