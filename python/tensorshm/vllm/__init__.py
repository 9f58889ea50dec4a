"""vLLM's load format, weight transfer back end and KV connector. vLLM finds them by itself."""

import importlib
from typing import TYPE_CHECKING, Any

from ._plugin import register, require

if TYPE_CHECKING:
    from ._kv.connector import TensorshmConnector
    from ._trainer import TensorshmTrainerInitInfo

__all__ = ["TensorshmConnector", "TensorshmTrainerInitInfo", "register"]

_FEATURES_AND_MODULES = {
    "TensorshmConnector": ("KV connector", "._kv.connector"),
    "TensorshmTrainerInitInfo": ("weight transfer", "._trainer"),
}


def __getattr__(name: str) -> Any:
    # On first use, since every vLLM process imports this package, whatever its version.
    if name not in _FEATURES_AND_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    feature, module = _FEATURES_AND_MODULES[name]
    require(feature)
    register()
    return getattr(importlib.import_module(module, __name__), name)
