"""Entries and drafts: mappings of keys to shared tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, ItemsView, Iterator, Mapping, ValuesView
from typing import TYPE_CHECKING, Any, Generic, NoReturn, TypeVar

from . import _core
from ._arguments import stream_handle
from ._errors import Closed, Conflict, Error, InvalidArgument
from ._frameworks import Framework, FrameworkName, framework_named

if TYPE_CHECKING:
    from ._store import Store

_Native = TypeVar("_Native", bound=_core.TensorMap)
_Self = TypeVar("_Self")


def only_tensor(tensors: Mapping[str, Any]) -> Any:
    keys = list(iter(tensors))
    if len(keys) != 1:
        raise InvalidArgument(f"there are {len(keys)} tensors, not one; take them by key")
    return tensors[keys[0]]


class _Values(ValuesView[Any]):
    _mapping: _Tensors[Any]

    def __iter__(self) -> Iterator[Any]:
        return self._mapping._convert_all()


class _Items(ItemsView[str, Any]):
    _mapping: _Tensors[Any]

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        return zip(self._mapping, self._mapping._convert_all(), strict=True)


class _Tensors(Mapping[str, Any], Generic[_Native]):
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
        return only_tensor(self)

    @property
    def metadata(self) -> dict[str, str]:
        return self._open().metadata()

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


class Entry(_Tensors[_core.Entry]):
    """One version of a name, mapped into this process. Later versions do not disturb it."""

    def __init__(
        self, native: _core.Entry, framework: Framework, store: Store, writable: bool = False
    ) -> None:
        super().__init__(native, framework)
        self._store = store
        self._writable = writable
        self._name = native.name()
        self._version = native.version()

    @property
    def name(self) -> str:
        return self._name

    @property
    def version(self) -> int:
        return self._version

    @property
    def stale(self) -> bool:
        """Whether the name has since been replaced, moved or removed."""
        return self._open().stale()

    def __reduce__(self) -> tuple[Callable[..., Entry], tuple[Any, ...]]:
        reference = self.name, self.version, self._open().identity()
        return _reopen, (self._store, *reference, self._framework.name, self._writable)

    def _for_torch(self) -> Entry:
        """The same version, where a write on the host does not crash if that can be had."""
        if not (self._framework.may_write or self._writable):
            with contextlib.suppress(Error):
                return _reopen(
                    self._store, self.name, self.version, self._open().identity(), "torch", False
                )
        return Entry(self._open(), framework_named("torch"), self._store)

    def __repr__(self) -> str:
        held = "closed" if self._native is None else f"{len(self)} tensors, {self.nbytes} bytes"
        return f"<tensorshm.Entry {self.name!r} version {self.version}: {held}>"


def _reopen(
    store: Store, name: str, version: int, identity: bytes, framework: FrameworkName, writable: bool
) -> Entry:
    entry = store.get(name, framework=framework, writable=writable)
    if entry._open().identity() != identity:
        entry.close()
        raise Conflict(
            f"{name!r} was pickled at version {version} and has since been replaced or moved; "
            "pass the name, to open whichever is current"
        )
    return entry


class Draft(_Tensors[_core.Draft]):
    """Zeroed tensors to write in place. `with` publishes them on a clean exit, and only then."""

    def __init__(self, native: _core.Draft, framework: Framework, stream: Any = None) -> None:
        super().__init__(native, framework)
        self._stream = stream
        self._version: int | None = None
        self._tried = False

    @property
    def version(self) -> int | None:
        """None until the draft is committed."""
        return self._version

    def __setitem__(self, key: str, value: Any) -> NoReturn:
        raise TypeError(f"a draft is written in place, as in draft[{key!r}][...] = value")

    def commit(self, *, stream: Any = None) -> int:
        """Waits for the whole device, or for `stream` alone, publishes, and returns the version."""
        stream = self._stream if stream is None else stream
        handle = None if stream is None else stream_handle(stream)
        self._tried = True
        self._version = self._open().commit(handle)
        return self._version

    def __exit__(self, *exception: object) -> None:
        try:
            if exception[0] is None and self._native is not None and not self._tried:
                self.commit()
        finally:
            self.close()
