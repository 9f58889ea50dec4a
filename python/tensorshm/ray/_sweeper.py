"""Removes the entries that this process has made, when Ray does not say that they can go."""

import collections
import concurrent.futures
import contextlib
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import ray
from ray._private import worker

from .. import Error
from ._origin import Origin, missing, store_at

_PERIOD_SECONDS = 1


class _Owned(NamedTuple):
    session: tuple[str, str] | None
    #: For a copy, where its original is and that one's name.
    original: tuple[Origin, str] | None


class Sweeper:
    """Its entries are transient, so they also go with the process."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._owned: dict[str, _Owned] = {}
        self._chores: collections.deque[Callable[[], None]] = collections.deque()
        self._questions: dict[Origin, tuple[list[str], concurrent.futures.Future[Any]]] = {}
        self._thread: threading.Thread | None = None

    def own(self, name: str, original: tuple[Origin, str] | None = None) -> None:
        """The entry goes when Ray is shut down, and a copy also when its original has gone."""
        with self._changed:
            self._owned[name] = _Owned(_session(), original)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="tensorshm", daemon=True)
                self._thread.start()
            self._changed.notify()

    def remove(self, name: str) -> None:
        store_at().remove(name, missing_ok=True)
        with self._changed:
            self._owned.pop(name, None)

    def later(self, chore: Callable[[], None]) -> None:
        """It does not block."""
        self._chores.append(chore)

    def originals_at(self, origin: Origin) -> list[str]:
        return self._originals().get(origin, [])

    def remove_copies(self, originals: list[str]) -> None:
        gone = set(originals)
        for name, it in self._owned.copy().items():
            if it.original is not None and it.original[1] in gone:
                self.remove(name)

    def _originals(self) -> dict[Origin, list[str]]:
        found: dict[Origin, list[str]] = {}
        for origin, name in {it.original for it in self._owned.copy().values() if it.original}:
            found.setdefault(origin, []).append(name)
        return found

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._owned or self._chores)
            chores = [self._chores.popleft() for _ in range(len(self._chores))]
            time.sleep(_PERIOD_SECONDS)
            for chore in *chores, self._ask:
                with contextlib.suppress(Error):  # The store is down, and has lost the entries.
                    chore()

    def _ask(self) -> None:
        # Ray crashes if it is called while it shuts down, and starts anew if it is called later.
        with worker._connect_or_shutdown_lock:
            session = _session()
            for name, it in self._owned.copy().items():
                if it.session != session:
                    self.remove(name)
            earlier, self._questions = self._questions, {}
            for origin, names in self._originals().items():
                self._questions[origin] = earlier.get(origin) or (
                    names,
                    origin.call(missing, names).future(),
                )
        concurrent.futures.wait([it for _, it in self._questions.values()], _PERIOD_SECONDS)
        for origin, (names, answer) in list(self._questions.items()):
            if answer.done():
                del self._questions[origin]
                # A copy that goes too early is only fetched again.
                self.remove_copies(names if answer.exception() else answer.result())


def _session() -> tuple[str, str] | None:
    if not ray.is_initialized():
        return None
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_worker_id()


sweeper = Sweeper()
