"""Reads the checkpoints that only PyTorch or NumPy can."""

import importlib
import json
import os
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any

from . import _core
from ._errors import FormatError, InvalidArgument, Unsupported
from ._flatten import MOST_LEVELS, flatten
from ._sources import BARE_KEY


def _package(name: str, file: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise Unsupported(f"{file!r} takes the package {name} to read: {error}") from None


def _read(file: str) -> Any:
    is_numpy = file.endswith(".npz")
    package = _package("numpy" if is_numpy else "torch", file)
    if not is_numpy and package.__version__ < "2.6":
        raise Unsupported(
            f"{file!r} is a pickle, which can run code in PyTorch before 2.6; upgrade PyTorch"
        )
    try:
        if is_numpy:
            with package.load(file, allow_pickle=False) as archive:
                return dict(archive)
        # With an open file it would not map, and a mapping spares a second copy in memory.
        return package.load(file, "cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except MemoryError:
        raise
    except Exception as error:
        # PyTorch's message goes on to advise a way that runs the file's code.
        cause = str(error).partition("WeightsUnpickler error:")[2].strip().partition(". ")[0]
        if cause:
            cause = f"it is a pickle of more than tensors, which could run code ({cause!r})"
        raise FormatError(f"cannot load {file!r}: {cause or repr(str(error))}") from error


def _leaves(value: Any, file: str, path: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Its tensors, and the largest parts that have none."""
    if len(path) > MOST_LEVELS:
        raise FormatError(f"cannot load {file!r}: it nests more than {MOST_LEVELS} deep")
    if isinstance(value, (Mapping, list, tuple)):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        leaves = [it for key, item in items for it in _leaves(item, file, (*path, str(key)))]
        if not path or any(_is_tensor(leaf) for _, leaf in leaves):
            yield from leaves
            return
    yield "/".join(path) if path else BARE_KEY, value


def _is_tensor(value: Any) -> bool:
    is_text = getattr(getattr(value, "dtype", None), "kind", None) in ("U", "S")
    return hasattr(value, "__dlpack__") and not is_text


def _as_text(value: Any) -> str:
    value = value.tolist() if hasattr(value, "tolist") else value
    try:
        return value if isinstance(value, str) else json.dumps(value, default=str)
    except TypeError:  # JSON has no such keys.
        return repr(value)


def _structure_of(content: Any, tensors: dict[str, Any], metadata: dict[str, str]) -> str | None:
    """None if the file has more than `put` takes. It is loaded all the same, as a flat entry."""
    try:
        leaves, structure = flatten(content)
    except InvalidArgument:
        return None
    texts = _core.TREE_KEY, structure or "", *metadata, *metadata.values()
    fits = sum(len(it.encode(errors="replace")) for it in texts) <= _core.MAX_METADATA_BYTES
    return structure if fits and leaves.keys() == tensors.keys() else None


def read_foreign(
    origin: dict[str, str], files: list[tuple[bytes, list[str]]]
) -> tuple[dict[str, Any], dict[str, str]]:
    """The tensors, and as metadata whatever else the files have."""
    tensors: dict[str, Any] = {}
    metadata: dict[str, str] = {}
    for encoded, wanted in files:
        file = os.fsdecode(encoded)
        content = _read(file)
        leaves = list(_leaves(content, file))
        if len(values := dict(leaves)) != len(leaves):
            raise FormatError(f"cannot load {file!r}: two of its values have the same path")
        for key in wanted or values:
            if key not in values:
                raise FormatError(
                    f"cannot load {file!r}: it lacks {key!r}, which the index puts there"
                )
            if _is_tensor(values[key]):
                tensors[key] = values[key]
            else:
                metadata[key] = _as_text(values[key])
    if not tensors:
        raise FormatError(f"cannot load {origin[_core.SOURCE_KEY]!r}: it has no tensor")
    metadata |= origin
    if len(files) == 1 and (structure := _structure_of(content, tensors, metadata)):
        metadata[_core.TREE_KEY] = structure
    return tensors, metadata
