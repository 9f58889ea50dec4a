"""PyTorch's DataLoader, with batches that travel in buffers which are used again."""

from ._loader import DataLoader

__all__ = ["DataLoader"]
