"""A name's tensors at addresses that stay the same from version to version."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from . import _core
from ._arguments import seconds, stream_handle
from ._errors import InvalidArgument
from ._frameworks import Framework, framework_named
from ._mapping import TensorMapping


class Follower(TensorMapping[_core.Follower]):
    """Its tensors, and graphs captured on them, read whichever version is mapped.

    Launch nothing on them during a call that changes what is mapped, or while it sleeps.
    """

    def __init__(self, native: _core.Follower, framework: Framework) -> None:
        super().__init__(native, framework)
        self._name = native.name()
        #: Each PyTorch tensor that is handed out shares its version counter with one of these.
        self._counted: dict[str, Any] = {}
        self._after_refresh: list[Callable[[], None]] = []

    def __getitem__(self, key: str) -> Any:
        return self._as_torch(key) if self._framework.name == "torch" else super().__getitem__(key)

    def _convert_all(self) -> Iterator[Any]:
        return map(self.__getitem__, self)

    def _as_torch(self, key: str) -> Any:
        tensor = self._open().tensor(key)
        if key not in self._counted:
            framework = framework_named("torch")
            with sys.modules["torch"].inference_mode(False):  # Or it would have no counter.
                self._counted[key] = framework.take(tensor, f"tensor {key!r}")
        return self._counted[key].detach()

    def refresh(self, timeout: float | None = 0) -> bool:
        """Waits for queued work and maps the current version, if that is not what is mapped.

        It waits up to `timeout` for there to be one, and returns whether it mapped anything. A
        version with other specs or on another device raises Conflict, and what was mapped stays.
        An evicted entry is brought back first, as in `Store.get`.
        """
        if not self._open().refresh(seconds(timeout)):
            return False
        self._note_new_values()
        return True

    def switch(self, name: str, *, timeout: float | None = 0) -> None:
        """Follows `name` from now on, and maps it as `refresh` does, or changes nothing."""
        self._open().switch(name, seconds(timeout))
        self._name = name
        self._note_new_values()

    @contextlib.contextmanager
    def edit(
        self, name: str, *, copy: bool = True, evictable: bool = False, stream: Any = None
    ) -> Iterator[dict[str, str]]:
        """Puts a copy that may be written to under the tensors, or with `copy=False` zeros.

        A clean exit publishes it as `name`, and follows that. An exception puts back what was
        mapped. It gives the metadata to publish, which starts as the followed version's.
        With `stream`, the copy may only be queued there.
        """
        native = self._open()
        metadata = native.metadata()
        native.edit(
            name, bool(copy), bool(evictable), None if stream is None else stream_handle(stream)
        )
        try:
            self._note_new_values()
            yield metadata
            native.commit(metadata)
            self._name = name
        finally:
            native.discard()
            self._note_new_values(is_mapped=not native.asleep())

    def _note_new_values(self, is_mapped: bool = True) -> None:
        if self._counted:
            torch = sys.modules["torch"]
            torch.autograd.graph.increment_version(list(self._counted.values()))
            torch.clear_autocast_cache()
        for update in self._after_refresh if is_mapped else ():
            update()

    def sleep(self) -> None:
        """Lets go of the memory and keeps the addresses. The next `refresh` maps it again."""
        self._open().sleep()

    @property
    def asleep(self) -> bool:
        return self._open().asleep()

    @property
    def name(self) -> str:
        return self._name

    @property
    def version(self) -> int:
        """The one that was mapped last."""
        return self._open().version()

    @property
    def stale(self) -> bool:
        """Whether the name has since been replaced, moved or removed."""
        return self._open().stale()

    def close(self) -> None:
        """Lets go of the memory. Tensors that were taken keep it alive by themselves."""
        self._counted, self._after_refresh = {}, []
        if (native := self._native) is not None:
            native.end_waits()
        super().close()

    def _for_module(self) -> dict[str, Any]:
        if self.asleep:
            raise InvalidArgument(f"the follower of {self._name!r} is asleep; refresh it first")
        return {key: self._as_torch(key) for key in self}

    def __reduce__(self) -> NoReturn:
        raise InvalidArgument("a follower belongs to one process; pass the store and the name")

    def _title(self) -> str:
        if self._native is None:
            return f"tensorshm.Follower of {self._name!r}: closed"
        held = "asleep" if self.asleep else self._contents_in_words()
        return f"tensorshm.Follower of {self._name!r} at version {self.version}: {held}"
