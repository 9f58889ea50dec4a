"""Entries and drafts: mappings of keys to shared tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn, Protocol

from . import _core
from ._arguments import stream_handle
from ._errors import Conflict, Error, NotFound
from ._frameworks import Framework, FrameworkName, framework_named
from ._mapping import TensorMapping


class _Origin(Protocol):
    """What an entry needs of its store, to be opened again."""

    _native: _core.Store

    def __contains__(self, name: str) -> bool: ...


class Entry(TensorMapping[_core.Entry]):
    """One version of a name, mapped into this process. Later versions do not disturb it."""

    def __init__(
        self, native: _core.Entry, framework: Framework, store: _Origin, writable: bool = False
    ) -> None:
        super().__init__(native, framework)
        self._store = store
        self._writable = writable
        self._has_module = False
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

    def _for_module(self) -> dict[str, Any]:
        """PyTorch tensors whose writes on the host neither crash nor reach another module."""
        native, as_torch = self._open(), framework_named("torch")
        had_module, self._has_module = self._has_module, True
        tensors = dict(Entry(native, as_torch, self._store).items())
        if self._writable or (self._framework.may_write and not had_module):
            return tensors
        try:
            with _reopen(
                self._store, self.name, self.version, native.identity(), "torch", False
            ) as anew:
                return dict(anew.items())
        except Error:  # The daemon no longer has it, so only this mapping is left.
            clones = {_place(it): it for it in tensors.values() if it.is_cpu}
            clones = {place: it.clone() for place, it in clones.items()}
            return {key: clones.get(_place(it), it) for key, it in tensors.items()}

    def _title(self) -> str:
        return f"tensorshm.Entry {self.name!r} version {self.version}: {self._contents_in_words()}"


def _place(tensor: Any) -> tuple[Any, ...]:
    return tensor.data_ptr(), tensor.device, tensor.shape, tensor.stride(), tensor.dtype


def _reopen(
    store: _Origin,
    name: str,
    version: int,
    identity: bytes,
    framework: FrameworkName,
    writable: bool,
) -> Entry:
    chosen = framework_named(framework)
    if (
        native := _core.open_held(store._native, name, identity, writable, chosen.may_write)
    ) is None:
        kind, fate = (Conflict, "replaced or moved") if name in store else (NotFound, "removed")
        raise kind(
            f"{name!r} was pickled at version {version}, which has since been {fate}, and nobody "
            "holds it; keep the entry open until it is unpickled, or pass the name"
        )
    return Entry(native, chosen, store, writable)


class Draft(TensorMapping[_core.Draft]):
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
