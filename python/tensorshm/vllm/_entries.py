"""The engines' entries in the store: where each one lies, and when it goes.

A checkpoint's entry outlives its engines. Weights that an engine got later are under names below
it, and go with their last engine. A sleeping engine holds no memory, so it leaves a transient
marker below the name that it will need again.
"""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping
from typing import Any

from .. import Conflict, EntryInfo, Error, Follower, NotFound, Store, connect
from ._plugin import NAME

PREFIX = "vllm/"
_MARKER = "/asleep-"
#: How long the engines of one update may take to let go, one after the other.
_LETTING_GO_SECONDS = 5


def connect_for(load_config: Any) -> Store:
    is_ours = load_config.load_format == NAME
    return connect(load_config.model_loader_extra_config.get("directory") if is_ours else None)


def _unneeded(store: Store, holders: int = 0) -> list[EntryInfo]:
    listed = store.list(PREFIX)
    marked = {it.name.rpartition(_MARKER)[0] for it in listed}
    unheld = [it for it in listed if len(it.holders) <= holders and "checkpoint" in it.metadata]
    return [it for it in unheld if it.name not in marked]


def _remove(store: Store, info: EntryInfo) -> None:
    with contextlib.suppress(NotFound, Conflict):
        store.remove(info.name, if_version=info.version)


def remove_superseded(store: Store, current: Mapping[str, str]) -> None:
    """Those that no engine uses, and that none will ask for again. `current` is metadata."""
    for info in _unneeded(store):
        theirs = info.metadata
        is_older = (
            theirs.get("model") == current["model"]
            and info.name != current["checkpoint"]
            and (
                theirs.get("files") != current["files"]
                or theirs.get("variant") == current["variant"]
            )
        )
        if is_older or info.name != theirs["checkpoint"]:
            _remove(store, info)


@contextlib.contextmanager
def _brought_to(store: Store, name: str, device: Any) -> Iterator[None]:
    """Under the claim, so that a GPU never gets two copies."""
    with store.claim(name):
        if str(device) != "cpu" and store.info(name).devices == ["cpu"]:
            store.move(name, device, keep=True)
        yield


class Tenancy:
    """One engine's use of an entry, at addresses that never change."""

    def __init__(self, store: Store, name: str, device: Any, framework: Any = "torch") -> None:
        """Raises NotFound."""
        with _brought_to(store, name, device):
            self.follower: Follower = store.follow(name, framework=framework)
        self.store, self._device = store, device
        #: The name of the entry that it started with.
        self.checkpoint = name
        self._blank = f"{name}/blank"
        self._marker: str | None = None
        self._is_discarded = False

    @property
    def is_blank(self) -> bool:
        """Whether the weights were discarded, and none have come since."""
        return self._is_discarded or self.follower.name == self._blank

    @property
    def is_parked(self) -> bool:
        """Whether waking has to copy."""
        return not self._is_discarded and self.store.info(self.follower.name).devices == ["cpu"]

    def let_go(self, *, discard: bool = False) -> None:
        """Stops holding the memory, and marks the entry as needed unless it may `discard` it."""
        name = self.follower.name
        self._is_discarded = discard or self.is_blank
        if not self._is_discarded and not self.follower.asleep:
            self._marker = f"{name}{_MARKER}{os.urandom(4).hex()}"
            self.store.put(self._marker, {}, transient=True)
            if name not in self.store:  # Somebody removed it, so this is the only copy.
                metadata = self.follower.metadata
                self.store.put(name, self.follower, device="cpu", metadata=metadata, evictable=True)
        self.follower.sleep()

    def sleep(self, *, discard: bool = False) -> None:
        """The last engine to sleep frees the GPU's memory. If this raises, it is awake."""
        try:
            self.let_go(discard=discard)
            self._tidy(self.follower.name)
        except Error:
            self.wake()
            raise

    def wake(self) -> None:
        """Raises NotFound if the entry has gone meanwhile."""
        if not self._is_discarded:
            return self.switch(self.follower.name)
        with self.store.claim(self._blank):
            if self._blank in self.store:
                self.follower.switch(self._blank)
            else:
                with self.follower.edit(self._blank, copy=False, evictable=True):
                    pass
        self._settle(self._blank)

    def switch(self, name: str) -> None:
        left = self.follower.name
        with _brought_to(self.store, name, self._device):
            self.follower.switch(name)
        self._settle(left)

    @contextlib.contextmanager
    def edit(self, name: str, *, has_room: bool, stream: Any = None) -> Iterator[dict[str, str]]:
        """As Follower.edit. With no room for both, the old version waits on the host."""
        left = self.follower.name
        if self.is_blank or (not has_room and str(self._device) != "cpu"):
            self.let_go()
            deadline = time.monotonic() + (0 if has_room else _LETTING_GO_SECONDS)
            while not self._tidy(left) and time.monotonic() < deadline:
                time.sleep(0.01)
        copy = not self.is_blank
        with self.follower.edit(name, copy=copy, evictable=True, stream=stream) as metadata:
            yield metadata
        self._settle(left)

    def _settle(self, left: str) -> None:
        self._is_discarded = False
        marker, self._marker = self._marker, None
        with contextlib.suppress(Error):  # What stays can be evicted, and must not fail the engine.
            if marker is not None and marker in self.store:
                self.store.remove(marker)
            if left != self.follower.name:
                self._tidy(left)

    def _tidy(self, left: str) -> bool:
        """Takes an entry that this engine has left off the GPU. False if another has it."""
        with self.store.claim(left), contextlib.suppress(NotFound):
            if self.store.info(left).holders:
                return False
            if left != self.checkpoint and self._remove_if_unneeded(left, holders=0):
                return True
            self.store.move(left, "cpu")
        return True

    def _remove_if_unneeded(self, name: str, holders: int) -> bool:
        found = [it for it in _unneeded(self.store, holders) if it.name == name]
        for info in found:
            _remove(self.store, info)
        return bool(found)

    def end(self) -> None:
        """For an engine that is ending. Its tensors stay valid."""
        with contextlib.suppress(Error):
            holders = 0 if self.follower.asleep else 1
            self._settle(self.follower.name)
            if self.follower.name != self.checkpoint:
                self._remove_if_unneeded(self.follower.name, holders)
