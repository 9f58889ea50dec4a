"""The one mapping of keys to tensors, under entries, drafts, followers and messages."""

from __future__ import annotations

from collections.abc import ItemsView, Iterator, Mapping, ValuesView
from typing import Any, Generic, TypeVar

from . import _core
from ._display import as_html, as_text
from ._errors import Closed, InvalidArgument
from ._frameworks import Framework
from ._unflatten import unflatten

_Native = TypeVar("_Native", bound=_core.TensorMap)
_Self = TypeVar("_Self")


#: Under it `put_module` tells `attach_module` what the tensors were to the module.
MODULE_KEY = "tensorshm.module"


def users_metadata(metadata: dict[str, str]) -> dict[str, str]:
    metadata.pop(MODULE_KEY, None)
    metadata.pop(_core.TREE_KEY, None)
    return metadata


class _Values(ValuesView[Any]):
    _mapping: TensorMapping[Any]

    def __iter__(self) -> Iterator[Any]:
        return self._mapping._convert_all()


class _Items(ItemsView[str, Any]):
    _mapping: TensorMapping[Any]

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return zip(self._mapping, self._mapping._convert_all(), strict=True)


class TensorMapping(Mapping[str, Any], Generic[_Native]):
    def __init__(self, native: _Native, framework: Framework) -> None:
        self._native: _Native | None = native
        self._framework = framework
        self._nbytes = native.nbytes()
        # For other GPUs and streams, a release waits for the whole GPU.
        gpu = native.gpu_of_first_tensor()
        if gpu is not None and (stream := framework.lasting_stream(gpu)) is not None:
            native.record_stream(stream)

    def _open(self) -> _Native:
        if self._native is None:
            raise Closed(f"the {type(self).__name__.lower()} is closed; its tensors stay valid")
        return self._native

    def __getitem__(self, key: str) -> Any:
        native, framework = self._open(), self._framework
        if framework.takes_capsules:
            capsule = native.capsule(key)
            try:
                return framework.convert(capsule)
            except Exception:
                pass  # The slower way below says why.
        return framework.take(native.tensor(key), f"tensor {key!r}")

    def _convert_all(self) -> Iterator[Any]:
        native, framework = self._open(), self._framework
        sources = native.capsules() if framework.takes_capsules else native.tensors()
        try:
            return iter(list(map(framework.convert, sources)))
        except Exception:
            return map(self.__getitem__, self)  # One by one, so that the error names its key.

    def __iter__(self) -> Iterator[str]:
        return iter(self._open().keys())

    def __len__(self) -> int:
        return len(self._open())

    def __contains__(self, key: object) -> bool:
        return isinstance(key, str) and self._open().has(key)

    def values(self) -> ValuesView[Any]:
        return _Values(self)

    def items(self) -> ItemsView[str, Any]:
        return _Items(self)

    # A Mapping would compare the tensors, which have no single truth value.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @property
    def tensor(self) -> Any:
        """The only tensor."""
        keys = list(iter(self))
        if len(keys) != 1:
            raise InvalidArgument(f"there are {len(keys)} tensors, not one; take them by key")
        return self[keys[0]]

    def tree(self, like: Any = None) -> Any:
        """The nested value that was given, with named tuples as tuples and dataclasses as dicts.

        `like` is a value of the same structure, whose classes are used instead.
        """
        return unflatten(dict(self.items()), self._structure(), like)

    def _structure(self) -> str | None:
        return self._open().metadata().get(_core.TREE_KEY)

    @property
    def metadata(self) -> dict[str, str]:
        return users_metadata(self._open().metadata())

    @property
    def nbytes(self) -> int:
        """The size of the tensors, with tied ones counted once."""
        return self._nbytes

    def close(self) -> None:
        """Lets go of the memory. Tensors that were taken keep it alive by themselves."""
        self._native = None

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _contents_in_words(self) -> str:
        try:
            return f"{len(self)} tensor{'s' * (len(self) != 1)}, {self.nbytes} bytes"
        except Closed:
            return "closed"

    def _title(self) -> str:
        return f"tensorshm.{type(self).__name__}: {self._contents_in_words()}"

    def __repr__(self) -> str:
        return as_text(self._title(), self._open)

    def _repr_html_(self) -> str:
        return as_html(self._title(), self._open)


def as_tensor_mapping(native: type) -> type:
    """A subclass of an extension type, which can have no second base, with TensorMapping's methods.

    The type brings `_open`, and its own quicker `[key]`, `nbytes`, `close` and `with`.
    """
    shared = (
        *("__iter__", "__len__", "__contains__", "keys", "get", "tensor", "metadata"),
        *("tree", "_structure", "__repr__", "_repr_html_", "_title", "_contents_in_words"),
    )
    members = {name: getattr(TensorMapping, name) for name in shared}
    members |= {"values": Mapping.values, "items": Mapping.items, "__slots__": ()}
    return TensorMapping.register(type(native)("TensorMapping", (native,), members))
