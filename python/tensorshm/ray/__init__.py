"""A tensor transport for Ray: actors on one node map the same tensors."""

import importlib

from .. import Unsupported

__all__ = ["register"]


def register() -> None:
    """Adds the transport "tensorshm" to Ray. Call it before you define the actors that name it.

    Calling it again does nothing.
    """
    try:
        importlib.import_module(f"{__name__}._transport")
    except ImportError as error:
        raise Unsupported(f"tensorshm.ray needs Ray 2.60 and PyTorch: {error}") from error
