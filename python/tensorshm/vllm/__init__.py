"""vLLM's load format and weight transfer back end "tensorshm". vLLM finds them by itself."""

from typing import TYPE_CHECKING, Any

from ._plugin import register, require

if TYPE_CHECKING:
    from ._trainer import TensorshmTrainerInitInfo

__all__ = ["TensorshmTrainerInitInfo", "register"]


def __getattr__(name: str) -> Any:
    # On first use, since every vLLM process imports this package, whatever its version.
    if name != "TensorshmTrainerInitInfo":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require("weight transfer")
    register()
    from ._trainer import TensorshmTrainerInitInfo

    return TensorshmTrainerInitInfo
