"""Puts a nested value together again, from its tensors and the structure that `_flatten` wrote."""

import collections
import dataclasses
import enum
import importlib
import json
from collections.abc import Mapping
from typing import Any, NoReturn

from . import _core
from ._errors import Error, FormatError, InvalidArgument, Unsupported
from ._sources import BARE_KEY

FORMAT_VERSION = 1

NUMPY_NUMBERS = frozenset(
    ["bool", "float16", "float32", "float64", "complex64", "complex128"]
    + [f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)]
)

_NESTED = frozenset([dict, list])


def describe_path(path: list[str]) -> str:
    text = "/".join(path)
    return "the value" if not path else repr(text if len(text) <= 600 else f"{text[:600]}...")


def unflatten(tensors: dict[str, Any], structure: str | None, like: Any) -> Any:
    """It takes the tensors out of `tensors`."""
    if structure is None and list(tensors) == [BARE_KEY] and _kind_of(like) is None:
        return tensors[BARE_KEY]
    if structure is None and like is None:
        return tensors
    try:
        if structure is None:
            root = {"keys": list(tensors), "values": [{}] * len(tensors)}
        elif (fields := json.loads(structure))["version"] == FORMAT_VERSION:
            root = fields["value"]
        else:
            raise Unsupported("a later release of tensorshm wrote this nested value; upgrade")
        value = _Builder(tensors).build(root, like)
    except Error:
        raise
    except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
        raise FormatError(f"the metadata under {_core.TREE_KEY!r} is damaged: {error!r}") from None
    if tensors:
        raise FormatError(
            f"the metadata under {_core.TREE_KEY!r} has no place for tensor {next(iter(tensors))!r}"
        )
    return value


def _kind_of(like: Any) -> str | None:
    """None for a leaf."""
    if isinstance(like, (list, tuple)):
        return "sequence"
    is_keyed = isinstance(like, Mapping) or dataclasses.is_dataclass(type(like))
    return "mapping" if is_keyed and not hasattr(like, "__dlpack__") else None


def _numpy_number(dtype: str, value: Any) -> Any:
    try:
        numpy = importlib.import_module("numpy")
    except ImportError:
        return value
    return numpy.dtype(dtype).type(value)


def _make_sequence(like: Any, values: list[Any]) -> Any:
    return like._make(values) if hasattr(like, "_make") else type(like)(values)


def _make_mapping(like: Any, items: dict[Any, Any]) -> Any:
    if isinstance(like, collections.defaultdict):
        return type(like)(like.default_factory, items)
    if isinstance(like, Mapping):
        return type(like)(items)  # type: ignore[call-arg]
    made = dataclasses.replace(
        like, **{it.name: items[it.name] for it in dataclasses.fields(like) if it.init}
    )
    for name, value in items.items():  # __post_init__ has been applied to these once already.
        object.__setattr__(made, name, value)
    return made


class _Builder:
    """In `like`, None stands for any part, which then gets the built-in classes."""

    def __init__(self, tensors: dict[str, Any]) -> None:
        self._tensors = tensors
        self._path: list[str] = []

    def _refuse(self, stored: str, given: str) -> NoReturn:
        raise InvalidArgument(f"{describe_path(self._path)} {stored}, but in `like` it {given}")

    def _expect(self, kind: str | None, like: Any) -> None:
        if like is not None and _kind_of(like) != kind:
            self._refuse(f"is a {kind or 'leaf'}", f"is of type {type(like).__name__}")

    def _make(self, make: Any, like: Any, parts: Any) -> Any:
        try:
            return make(like, parts)
        except Exception as error:
            raise InvalidArgument(
                f"{describe_path(self._path)} cannot be made a {type(like).__name__}: {error!r}"
            ) from error

    def build(self, node: Any, like: Any) -> Any:
        if type(node) is list:
            return self._sequence(node, None, like)
        if type(node) is dict and "tuple" in node:
            built = self._sequence(node["tuple"], node.get("fields"), like)
            return tuple(built) if like is None else built
        if type(node) is dict and "keys" in node:
            return self._mapping(node, like)
        self._expect(None, like)
        leaf = self._leaf(node) if type(node) is dict else node
        if isinstance(like, enum.Enum):
            return self._make(lambda like, value: type(like)(value), like, leaf)
        return leaf

    def _leaf(self, node: dict[str, Any]) -> Any:
        if "float" in node:
            return float(node["float"])
        if "int" in node:
            return int(node["int"], 16)
        if "complex" in node:
            return complex(*(self.build(it, None) for it in node["complex"]))
        key = "/".join(self._path)
        if (node and node.get("numpy") not in NUMPY_NUMBERS) or key not in self._tensors:
            raise FormatError(f"the metadata under {_core.TREE_KEY!r} lacks its tensor {key!r}")
        tensor = self._tensors.pop(key)
        return _numpy_number(node["numpy"], self.build(node["value"], None)) if node else tensor

    def _child(self, step: Any, node: Any, like: Any) -> Any:
        self._path.append(str(step))
        value = self.build(node, like)
        self._path.pop()
        return value

    def _sequence(self, nodes: list[Any], fields: list[str] | None, like: Any) -> Any:
        if like is None:
            if _NESTED.isdisjoint(map(type, nodes)):
                return nodes
            return [self._child(at, node, None) for at, node in enumerate(nodes)]
        self._expect("sequence", like)
        if fields is not None and fields != list(getattr(like, "_fields", fields)):
            self._refuse(f"has the fields {fields}", f"has {list(like._fields)}")
        if len(like) != len(nodes):
            self._refuse(f"has {len(nodes)} items", f"has {len(like)}")
        values = [self._child(at, node, like[at]) for at, node in enumerate(nodes)]
        return self._make(_make_sequence, like, values)

    def _mapping(self, node: dict[str, Any], like: Any) -> Any:
        nodes = dict(zip(node["keys"], node["values"], strict=True))
        parts = {} if like is None else self._parts_of(like, nodes)
        made: Any = {key: self._child(key, it, parts.get(key)) for key, it in nodes.items()}
        if like is not None:
            made = self._make(_make_mapping, like, made)
        if "_metadata" in node:
            extra = self._child("_metadata", node["_metadata"], None)
            if like is None:
                made = collections.OrderedDict(made)
            if isinstance(made, collections.OrderedDict):
                made._metadata = extra  # type: ignore[attr-defined]
        return made

    def _parts_of(self, like: Any, nodes: dict[Any, Any]) -> dict[Any, Any]:
        self._expect("mapping", like)
        if isinstance(like, Mapping):
            parts = dict(like.items())
        else:
            parts = {it.name: getattr(like, it.name, None) for it in dataclasses.fields(like)}
        for key in nodes.keys() ^ parts.keys():
            if key in nodes:
                self._refuse(f"has the key {key!r}", "has no such key")
            self._refuse(f"has no key {key!r}", "has one")
        return parts
