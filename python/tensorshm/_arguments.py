"""Turns the many spellings of a common argument into the one that the core takes.

The channels' bindings call `seconds`, `stream_and_owner` and `metadata_dict` by name.
"""

import functools
import math
import numbers
import operator
import os
import re
import sys
from collections.abc import Mapping
from typing import Any

from . import _core
from ._errors import InvalidArgument

PathLike = str | bytes | os.PathLike[str] | os.PathLike[bytes]
Spec = tuple[Any, Any] | tuple[Any, Any, Any]

#: DLPack's and CUDA's name for the default stream. For host memory, 0 would mean no stream at all.
LEGACY_STREAM = 1


def package_of(value: object) -> str:
    return type(value).__module__.partition(".")[0]


def encode_path(path: PathLike) -> bytes:
    try:
        return os.path.expanduser(os.fsencode(path))
    except (TypeError, UnicodeError):
        raise InvalidArgument(f"{path!r} is not a path") from None


def seconds(timeout: float | None) -> float:
    if timeout is None:
        return math.inf
    if isinstance(timeout, (int, float, numbers.Real)):
        return float(timeout)
    raise InvalidArgument(f"a time-out must be seconds or None, not {timeout!r}")


def whole_number(value: Any, meaning: str, below: int = 2**63) -> int:
    if isinstance(value, (int, numbers.Integral)) and 0 <= int(value) < below:
        return int(value)
    hint = "; write it as an int" if isinstance(value, float) else ""
    raise InvalidArgument(f"{meaning}, not {value!r}{hint}")


def byte_count(size: int | str, what: str, below: int = 2**63) -> int:
    """`size` may be text, as in "24GiB"."""
    if isinstance(size, str):
        return _core.parse_size(size)
    return whole_number(size, f"{what} must be a number of bytes", below)


def version_number(version: int | None) -> int | None:
    return None if version is None else whole_number(version, "if_version must be a version or 0")


def device_name(device: Any) -> str | None:
    if device is None or isinstance(device, str):
        return device
    package = package_of(device)
    if package == "torch":
        return str(device)
    if package == "cupy":
        return f"cuda:{device.id}"
    if package in ("jax", "jaxlib"):
        return "cpu" if device.platform == "cpu" else f"cuda:{device.local_hardware_id}"
    if package == "paddle" and (place := re.search(r"cpu|gpu:\d+", str(device))):
        return place[0].replace("gpu", "cuda")
    raise InvalidArgument(f"unknown device {device!r}; write 'cpu', 'cuda' or 'cuda:1'")


def gpu_index(device: str) -> int:
    """Of a name that the core gave; -1 for the host."""
    return int(device.partition(":")[2] or -1)


def torch_device_name(device: str) -> str:
    """PyTorch calls AMD's GPUs "cuda" too."""
    return device.replace("hip", "cuda")


def _generic_torch_stream(stream: Any) -> int:
    """The handle of a torch.Stream, which older releases give only through torch.cuda."""
    if stream.device.type == "cpu":
        return 0
    if stream.device.type != "cuda":
        raise InvalidArgument(f"the stream is on {stream.device}; pass a CUDA or ROCm stream")
    same = sys.modules["torch"].cuda.Stream(
        stream_id=stream.stream_id, device_index=stream.device_index, device_type=stream.device_type
    )
    return int(same.cuda_stream)


def stream_handle(stream: Any) -> int:
    handle = stream
    if hasattr(stream, "__cuda_stream__"):
        described = stream.__cuda_stream__
        handle = (described() if callable(described) else described)[1]
    elif hasattr(stream, "stream_id") and type(stream).__module__ == "torch":
        handle = _generic_torch_stream(stream)
    else:
        stream = getattr(stream, "stream_base", stream)  # Paddle wraps its streams.
        handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    return whole_number(handle, "a stream must be a framework's stream or its handle")


def stream_and_owner(stream: Any) -> tuple[int, Any]:
    """Its handle, and what keeps it in existence: True for PyTorch's, which are never destroyed."""
    owner = None if isinstance(stream, int) else package_of(stream) == "torch" or stream
    return stream_handle(stream) or LEGACY_STREAM, owner


_import_once = functools.cache(__import__)  # Every send asks.


def if_imported(package: str) -> Any:
    """The package, or None. It waits for another thread that is importing it, as Ray's do."""
    return sys.modules.get(package) and _import_once(package)


def dtype_name(dtype: Any) -> str:
    if isinstance(dtype, str):
        return dtype
    if package_of(dtype) in ("torch", "paddle"):
        return str(dtype).rpartition(".")[2]
    numpy = if_imported("numpy")  # CuPy's and JAX's dtypes are NumPy's.
    if numpy is None or dtype is None:
        raise TypeError(f"{dtype!r} is not a dtype")
    dtype = numpy.dtype(dtype)
    return str(dtype.name if dtype.isnative else dtype)


def is_byte_float(dtype: str) -> bool:
    """PyTorch's DLPack has these types only since 2.9."""
    return dtype.startswith(("float8", "float4"))


def _dims(values: Any) -> list[int]:
    given = [values] if isinstance(values, numbers.Integral) else values
    dims = [operator.index(value) for value in given]
    if any(abs(value) >= 2**63 for value in dims):
        raise ValueError(f"{values!r} is too large for any memory")
    return dims


def shape_and_dtype(shape: Any, dtype: Any) -> tuple[list[int], str]:
    try:
        return _dims(shape), dtype_name(dtype)
    except (TypeError, ValueError) as error:
        raise InvalidArgument(
            f"{shape!r} and {dtype!r} are not a shape and a dtype: {error}"
        ) from None


def check_count(count: int) -> None:
    if count > _core.MAX_TENSORS:
        raise InvalidArgument(
            f"{count} tensors are more than the limit of {_core.MAX_TENSORS} in an entry; "
            "stack them"
        )


def spec_fields(specs: Mapping[str, Spec]) -> list[tuple[str, list[int], str, list[int]]]:
    if not isinstance(specs, Mapping):
        raise InvalidArgument('specs must be a mapping, as in {"key": (shape, dtype)}')
    check_count(len(specs))
    fields = []
    for key, spec in specs.items():
        try:
            shape, dtype, strides = spec if len(spec) == 3 else (*spec, None)
            fields.append(
                (key, _dims(shape), dtype_name(dtype), _dims(() if strides is None else strides))
            )
        except (TypeError, ValueError) as error:
            raise InvalidArgument(
                f"tensor {key!r}: a spec is (shape, dtype) or (shape, dtype, strides): {error}"
            ) from None
    return fields


def metadata_dict(metadata: Mapping[str, str] | None) -> dict[str, str]:
    if metadata is not None and not isinstance(metadata, Mapping):
        raise InvalidArgument("metadata must be a mapping of strings to strings")
    return dict(metadata or {})


def put_options(
    device: Any,
    metadata: Mapping[str, str] | None,
    *,
    writable: bool = False,
    transient: bool = False,
    if_version: int | None = None,
    keep_views: bool = False,
    evictable: bool = False,
) -> _core.PutOptions:
    return _core.PutOptions(
        device_name(device),
        metadata_dict(metadata),
        bool(writable),
        bool(transient),
        version_number(if_version),
        bool(keep_views),
        bool(evictable),
    )
