"""Copies entries to other hosts and GPUs, over torch.distributed."""

from ._replicate import replicate

__all__ = ["replicate"]
