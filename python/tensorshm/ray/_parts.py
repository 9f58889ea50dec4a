"""Publishes an object's tensors, and opens them in any process of the cluster."""

import collections
import contextlib
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from .. import DeviceError, Entry, NotFound, Timeout, _core
from .._frameworks import FrameworkName
from .._replica import Row, empty_draft, offsets_of, with_bytes
from ._origin import Origin, Part, copy_to_host, missing, read_bytes, store_at
from ._patience import STEP_SECONDS, Patience
from ._sweeper import sweeper

CHUNK_BYTES = 16 << 20
_IN_FLIGHT = 4


def publish(origin: Origin, tensors: Mapping[str, Any], gpu: int | None) -> Part:
    """Ray's ids repeat from one cluster to the next, so they cannot be the names."""
    part = Part(f"ray/{uuid.uuid4().hex}", gpu)
    store_at().put(part.name, tensors, transient=True)
    try:
        for name in part.name, part.host_name:
            sweeper.own(name)
        if gpu is not None and origin.actor is None:  # The task that answers for it has no GPU.
            copy_to_host(store_at(), part)
    except BaseException:
        withdraw(part)
        raise
    return part


def withdraw(part: Part) -> None:
    for name in dict.fromkeys([part.name, part.host_name]):
        sweeper.remove(name)


class Reader:
    """Maps a part, or else a copy of it that all readers of this store share."""

    def __init__(self, origin: Origin, framework: FrameworkName, patience: Patience) -> None:
        self._origin, self._framework, self._patience = origin, framework, patience
        self._store = store_at()

    def open(self, part: Part, find_gpu: Callable[[int], str | None]) -> Entry:
        """`find_gpu` gives the GPU for a copy of what the producer has on its own, or None."""
        with contextlib.suppress(NotFound, DeviceError):  # It is on another node, or another GPU.
            return self._store.get(part.name, framework=self._framework)
        if part.gpu is None or (gpu := find_gpu(part.gpu)) is None:
            return self._on_host(part)

        def upload(name: str) -> None:
            with self._on_host(part) as source:
                self._store.put(name, source, device=gpu, transient=True)
            sweeper.own(name, (self._origin, part.name))

        return self._once(f"{part.name}/{_core.resolve_device(gpu)[1]}", upload)

    def _on_host(self, part: Part) -> Entry:
        def fetch(name: str) -> None:
            rows = self._ask(copy_to_host, part)
            if name not in self._store:  # Unless this is the producer's store.
                self._download(name, rows)
                sweeper.own(name, (self._origin, part.name))

        return self._once(part.host_name, fetch)

    def _once(self, name: str, make: Callable[[str], None]) -> Entry:
        while True:
            with contextlib.suppress(NotFound):
                return self._store.get(name, framework=self._framework)
            self._patience.check()
            with contextlib.suppress(Timeout), self._store.claim(name, timeout=STEP_SECONDS):
                if name not in self._store:
                    if originals := sweeper.originals_at(self._origin):  # They may be in the way.
                        sweeper.remove_copies(self._ask(missing, originals))
                    make(name)

    def _ask(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._patience.result_of(self._origin.call(function, *arguments))

    def _download(self, name: str, rows: list[Row]) -> None:
        with empty_draft(
            self._store, name, rows, ["cpu"] * len(rows), metadata=None, transient=True
        ) as draft:
            if filled := with_bytes(rows):
                key, size = filled[0].key, offsets_of(filled)[-1]
                with memoryview(_core.bytes_from(draft[key], size)) as memory:
                    self._fill(memory, draft[key].data_ptr, name, key)

    def _fill(self, memory: memoryview, address: int, name: str, first_key: str) -> None:
        flying: collections.deque[tuple[int, int, Any]] = collections.deque()

        def land() -> None:
            start, end, call = flying.popleft()
            _core.map_pages(address + start, end - start, True)
            memory[start:end] = memoryview(self._patience.result_of(call)).cast("B")

        for start in range(0, len(memory), CHUNK_BYTES):
            end = min(start + CHUNK_BYTES, len(memory))
            flying.append((start, end, self._origin.call(read_bytes, name, first_key, start, end)))
            if len(flying) == _IN_FLIGHT:
                land()
        while flying:
            land()
