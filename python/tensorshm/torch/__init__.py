"""PyTorch modules and transformers models whose weights live in the store."""

from ._allocator import shared_allocations
from ._batch_norm import GroupBatchNorm
from ._modules import AttachReport, attach_module, put_module
from ._pretrained import from_pretrained
from ._receive_weights import receive_weights
from ._send_weights import send_weights

__all__ = [
    "AttachReport",
    "GroupBatchNorm",
    "attach_module",
    "from_pretrained",
    "put_module",
    "receive_weights",
    "send_weights",
    "shared_allocations",
]
