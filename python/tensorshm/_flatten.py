"""Takes a nested value apart, into tensors under their paths and a structure with all the rest.

docs/architecture.md gives the structure's format, and `_unflatten` reads it.
"""

import dataclasses
import json
import math
import numbers
import sys
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any, NoReturn

from . import _core
from ._errors import InvalidArgument
from ._mapping import TensorMapping
from ._sources import BARE_KEY
from ._unflatten import FORMAT_VERSION, NUMPY_NUMBERS, describe_path

MOST_LEVELS = 64

_ARRAY_PROTOCOLS = "__dlpack__", "__cuda_array_interface__", "__array_interface__"
_STR = frozenset([str])
_BUILT_IN = frozenset([type(None), bool, int, float, str, dict, list, tuple])
_encode = json.JSONEncoder(check_circular=False, separators=(",", ":")).encode
#: The classes that have been seen to be tensors, so that a flat value needs no walk.
_tensor_classes: set[type] = set()


def flatten(value: Any) -> tuple[dict[str, Any], str | None]:
    """The structure is None for one tensor, and for a mapping of strings to tensors.

    Whatever is neither a node nor a plain value counts as a tensor, for `Borrowed` to refuse.
    """
    kind = type(value)
    if kind in _tensor_classes:
        return {BARE_KEY: value}, None
    if kind is dict or isinstance(value, Mapping):
        named = value if kind is dict else dict(value.items())  # A lazy one is read once.
        if kind is not dict and isinstance(value, TensorMapping):
            return named, value._structure()
        if _is_flat(named):
            return named, None
    elif _is_tensor(value) or not _is_node(value):
        return {BARE_KEY: value}, None
    else:
        named = None
    walk = _Walk()
    structure = walk.node(value, named)
    text = _encode({"version": FORMAT_VERSION, "value": structure})
    if len(text) + len(_core.TREE_KEY) > _core.MAX_METADATA_BYTES:
        _refuse_size()
    return walk.tensors, text


def _is_flat(named: dict[Any, Any]) -> bool:
    if len(named) == 1 and BARE_KEY in named:
        return False  # With no structure, it would come back as its one tensor.
    values = named.values()
    return (_tensor_classes.issuperset(map(type, values)) or all(map(_is_tensor, values))) and (
        _STR.issuperset(map(type, named)) or all(isinstance(key, str) for key in named)
    )


def _is_tensor(value: Any) -> bool:
    kind = type(value)
    if kind in _tensor_classes:
        return True
    if kind in _BUILT_IN or isinstance(value, str):
        return False
    # That holds for NumPy's float64 too, although it is a float.
    if kind in (bytes, bytearray) or any(hasattr(kind, it) for it in _ARRAY_PROTOCOLS):
        if not issubclass(kind, Mapping):
            _tensor_classes.add(kind)
        return True
    if "__cuda_array_interface__" in getattr(value, "__dict__", ()):
        return True
    return not isinstance(value, (int, float, complex)) and not _is_node(value)


def _is_numpy_number(value: Any) -> bool:
    return isinstance(value, sys.modules["numpy"].generic) and value.dtype.name in NUMPY_NUMBERS


def _is_node(value: Any) -> bool:
    return isinstance(value, (list, tuple, Mapping)) or dataclasses.is_dataclass(type(value))


def _refuse_size() -> NoReturn:
    raise InvalidArgument(
        f"the value's keys, strings and numbers take more than the limit of "
        f"{_core.MAX_METADATA_BYTES >> 20} MiB; store long data as tensors"
    )


def _float(value: float) -> Any:
    return value if math.isfinite(value) else {"float": repr(value)}


class _Walk:
    def __init__(self) -> None:
        self.tensors: dict[str, Any] = {}
        self._path: list[str] = []
        self._ancestors: set[int] = set()
        # Parts that are shared can make a small value into an endless one.
        self._values_left = _core.MAX_TENSORS
        self._text_left = _core.MAX_METADATA_BYTES

    def _refuse(self, reason: str) -> NoReturn:
        raise InvalidArgument(f"{describe_path(self._path)} {reason}")

    def _count_values(self, count: int) -> None:
        self._values_left -= count
        if self._values_left < 0:
            self._refuse(
                f"takes the number of values past the limit of {_core.MAX_TENSORS}; stack tensors, "
                "and make an array of a long list"
            )

    def _count_text(self, length: int) -> None:
        self._text_left -= length
        if self._text_left < 0:
            _refuse_size()

    def _visit(self, value: Any) -> Any:
        if _is_tensor(value):
            key = "/".join(self._path)
            if key in self.tensors:
                self._refuse("is the path of two tensors; rename a key, such as one that has a '/'")
            self.tensors[key] = value
            # As a framework's tensor, a schedule's NumPy number would compute in another precision.
            if type(value).__module__ == "numpy" and _is_numpy_number(value):
                return {"numpy": value.dtype.name, "value": self._visit(value.item())}
            return {}
        if isinstance(value, str):
            self._count_text(len(value))
        elif isinstance(value, int):
            if value.bit_length() >= 64:
                self._count_text(value.bit_length() // 4)
                return {"int": hex(value)}
        elif isinstance(value, float):
            return _float(float(value))
        elif isinstance(value, complex):
            return {"complex": [_float(value.real), _float(value.imag)]}
        elif value is not None:
            return self.node(value)
        return value

    def node(self, value: Any, items: Mapping[Any, Any] | None = None) -> Any:
        """`items` are those of a mapping that has been read already."""
        if id(value) in self._ancestors:
            self._refuse("is a container that it lies in, so the value has a cycle")
        if len(self._ancestors) == MOST_LEVELS:
            self._refuse(f"is nested deeper than the limit of {MOST_LEVELS} levels")
        self._ancestors.add(id(value))
        if isinstance(value, list):
            node: Any = self._sequence(value)
        elif isinstance(value, tuple):
            node = {"tuple": self._sequence(value)}
            if hasattr(value, "_fields"):
                node["fields"] = list(value._fields)
        elif type(value) is not dict and isinstance(value, TensorMapping) and value._structure():
            node = self.node(value.tree())
        elif isinstance(value, Mapping):
            node = self._mapping(value if items is None else items)
            # load_state_dict takes each module's version from there.
            if isinstance(value, OrderedDict) and "_metadata" in vars(value):
                node["_metadata"] = self._children(["_metadata"], [vars(value)["_metadata"]])[0]
        else:
            node = self._mapping(self._fields(value))
        self._ancestors.remove(id(value))
        return node

    def _fields(self, value: Any) -> dict[str, Any]:
        try:
            return {it.name: getattr(value, it.name) for it in dataclasses.fields(value)}
        except AttributeError as error:
            self._refuse(f"has a field with no value: {error}")

    def _sequence(self, items: list[Any] | tuple[Any, ...]) -> list[Any]:
        self._count_values(len(items))
        if _STR.issuperset(map(type, items)):
            self._count_text(sum(map(len, items)))
            return list(items)
        return self._children(map(str, range(len(items))), items)

    def _mapping(self, items: Mapping[Any, Any]) -> dict[str, Any]:
        self._count_values(len(items))
        items = dict(items.items())
        keys = [key if isinstance(key, str) else self._number_key(key) for key in items]
        steps = [key if isinstance(key, str) else str(key) for key in keys]
        self._count_text(sum(map(len, steps)))
        return {"keys": keys, "values": self._children(steps, items.values())}

    def _number_key(self, key: Any) -> int:
        if isinstance(key, bool) or not isinstance(key, numbers.Integral):
            self._refuse(f"has a key of type {type(key).__name__}; a key must be a str or an int")
        if int(key).bit_length() > 1024:
            self._refuse("has an int of more than 1024 bits as a key")
        return int(key)

    def _children(self, steps: Any, values: Any) -> list[Any]:
        path, nodes = self._path, []
        for step, value in zip(steps, values, strict=True):
            path.append(step)
            nodes.append(self._visit(value))
            path.pop()
        return nodes
