"""An entry that holds an object: its tensors, its pickle, and a header in the metadata."""

from __future__ import annotations

import contextlib
import ctypes
import gc
import hashlib
import json
import uuid
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch

from .. import Conflict, Entry, FormatError, NotFound, OutOfMemory, PermissionDenied, Store, _core
from .._arguments import put_options
from .._frameworks import framework_named
from .._sources import Borrowed, storage_of
from . import _pickling
from ._object_graph import ObjectGraph
from ._swap import private_keys, swap, with_clones
from ._versions import Version, are_current, versions_of
from ._views import identity, span, view_in
from ._writers import keep_rnns_in_place

_FORMAT = 1


class Header(NamedTuple):
    format: int
    key: str
    versions: list[Version]
    #: Why there is no pickle, if there is none.
    obstacle: str | None
    private: list[str]
    #: The keys of each set of views that had one storage.
    storages: list[list[str]]


class Opened(NamedTuple):
    """An entry, with what the kernel says of its manifest."""

    entry: Entry
    mark: str
    is_this_users: bool


def open_entry(store: Store, name: str) -> Opened | None:
    try:
        native, mark, is_this_users = store._native.get_with_provenance(name)
    except NotFound:
        return None
    return Opened(
        Entry(native, framework_named("torch"), store), mark.decode("latin-1"), is_this_users
    )


def _mark_for(data: bytes) -> str:
    """Others can publish our manifest over memory of their own, so it vouches for the bytes."""
    return f"share:{hashlib.sha256(data).hexdigest()}"


class SharedObject:
    def __init__(self, opened: Opened) -> None:
        self.entry, self._mark = opened.entry, opened.mark
        self.is_trusted = opened.is_this_users and opened.mark.startswith("share:")
        try:
            fields = json.loads(self.entry.metadata[_core.SHARE_KEY])
            self.header = Header(*map(fields.get, Header._fields))
        except (ValueError, AttributeError, RecursionError):
            self.check_trusted()
            raise FormatError(f"the header of {self.entry.name!r} is damaged; remove it") from None

    def check_trusted(self) -> None:
        if not self.is_trusted:
            raise PermissionDenied(
                f"{self.entry.name!r} was not written by this user's `share`: it is another "
                "user's, or came from a file, another host or a copy. Its pickle could run any "
                "code, and is not read; remove the entry, or use another name"
            )

    def is_current(self, key: str) -> bool:
        """Whether `make` would give this object. It imports what the header names."""
        if (self.header.format, self.header.key) != (_FORMAT, key):
            return False
        self.check_trusted()
        return are_current(self.header.versions)

    def tensors(self, private: Collection[str] = ()) -> dict[str, torch.Tensor]:
        tensors = dict(self.entry.items())
        tensors.pop(_core.PICKLE_KEY, None)
        for keys in self.header.storages:
            tensors |= self._in_one_storage({key: tensors[key] for key in keys})
        return with_clones(tensors, {*self.header.private, *private})

    def _in_one_storage(self, views: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """DLPack gives each a storage of its own. cuDNN, for one, needs them to have the same."""
        start, nbytes = span(views.values())
        if any((it.data_ptr() - start) % it.itemsize for it in views.values()):
            return views
        first = next(key for key, it in views.items() if it.data_ptr() == start)
        whole = framework_named("torch").take(
            _core.bytes_from(self.entry._open().tensor(first), nbytes)
        )
        return {key: view_in(whole.untyped_storage(), start, it) for key, it in views.items()}

    def read_pickle(self) -> bytes:
        """A copy is checked and then used, since the entry's own memory could change."""
        self.check_trusted()
        on_host = self.entry[_core.PICKLE_KEY].cpu()
        data = ctypes.string_at(on_host.data_ptr(), on_host.nbytes)
        if _mark_for(data) != self._mark:
            self.is_trusted = False
            self.check_trusted()
        return data


def make_room_for_successor(store: Store, name: str) -> None:
    """A GPU may have no room for an outdated model beside the new one. Its holders keep it."""
    for info in store.list(name):
        if info.name == name and info.devices != ["cpu"]:
            with contextlib.suppress(NotFound, Conflict):
                store.remove(name, if_version=info.version)


def publish(
    store: Store,
    name: str,
    value: Any,
    graph: ObjectGraph,
    *,
    key: str,
    device_for: Callable[[torch.Tensor], str],
    private: Callable[[str], bool] = lambda key: False,
    metadata: Mapping[str, str] | None = None,
    obstacle: str | None = None,
    evictable: bool = False,
) -> str | None:
    """Publishes the object, and swaps the shared tensors into it. Gives why it has no pickle."""
    if any(device_for(tensor) != "cpu" for tensor in graph.tensors.values()):
        keep_rnns_in_place(graph.modules)
    pickled = _pickling.Pickled(b"", dict(graph.tensors), {it.__module__ for it in graph.classes})
    try:
        pickled = pickled if obstacle else _pickling.dumps(value, graph)
    except Exception as error:
        obstacle = f"{type(error).__name__}: {error}"
    own = pickled.tensors
    devices = {key: device_for(tensor) for key, tensor in own.items()}
    storages = _storages(own, devices)
    header = Header(
        _FORMAT,
        key,
        versions_of(pickled.imports),
        obstacle,
        private_keys(own, graph.modules),
        storages,
    )
    metadata = {**(metadata or {}), _core.SHARE_KEY: json.dumps(header._asdict())}
    tensors: dict[str, Any] = dict(own)
    if pickled.data:
        # With the largest tensor, so that an entry that could be on one device is.
        largest = max(own, key=lambda it: own[it].nbytes, default="")
        tensors[_core.PICKLE_KEY], devices[_core.PICKLE_KEY] = (
            pickled.data,
            devices.get(largest, "cpu"),
        )

    def put() -> int:
        mark = _mark_for(pickled.data)
        return _put(store, name, tensors, devices, storages, metadata, mark, evictable)

    is_on_gpu = any(tensor.is_cuda for tensor in own.values())
    if is_on_gpu:
        torch.cuda.empty_cache()
    try:
        version = put()
    except OutOfMemory:
        if not is_on_gpu:
            raise
        version = None  # Outside this block, whose traceback holds the tensors.
    if version is None:
        park_on_host(store, own, storages)
        version = put()
    opened = open_entry(store, name)
    if opened is None or opened.entry.version != version:
        raise Conflict(f"{name!r} was replaced or removed while it was being shared; try again")
    swap(own, SharedObject(opened).tensors(list(filter(private, own))), graph.modules)
    return obstacle


def _storages(tensors: Mapping[str, torch.Tensor], devices: Mapping[str, str]) -> list[list[str]]:
    """Not a mapped file's, whose tensors are unaligned, nor one that changes devices."""
    found: dict[int, list[str]] = {}
    for key, tensor in tensors.items():
        stays = devices[key] == str(tensor.device)
        if stays and tensor.numel() and tensor.untyped_storage().resizable():
            found.setdefault(storage_of(tensor), []).append(key)
    found.pop(0, None)
    return [keys for keys in found.values() if len({identity(tensors[it]) for it in keys}) > 1]


def _put(
    store: Store,
    name: str,
    tensors: Mapping[str, Any],
    devices: Mapping[str, str],
    storages: list[list[str]],
    metadata: Mapping[str, str] | None = None,
    mark: str = "",
    evictable: bool = False,
) -> int:
    """With no mark, the entry is transient."""
    for gpu in {it.device for it in tensors.values() if getattr(it, "is_cuda", False)}:
        torch.cuda.synchronize(gpu)  # A loader may have used any stream.
    numbers = {key: number for number, keys in enumerate(storages, 1) for key in keys}
    borrowed = Borrowed(tensors, None)
    return store._native.put(
        name,
        borrowed.keys,
        borrowed.sources,
        put_options(None, metadata, transient=not mark, keep_views=True, evictable=evictable),
        borrowed.stream,
        [numbers.get(key, 0) for key in tensors],
        [devices[key] for key in tensors],
        mark,
    )


def park_on_host(
    store: Store, tensors: Mapping[str, torch.Tensor], storages: list[list[str]]
) -> None:
    """Moves the tensors to the host, views and all, so that their GPU memory is free."""
    name = f"parked/{uuid.uuid4().hex}"
    _put(store, name, tensors, dict.fromkeys(tensors, "cpu"), storages)
    try:
        parked = dict(store.get(name, framework="torch").items())
    finally:
        store.remove(name)
    gc.collect()  # What the loader has left in cycles.
    swap(tensors, parked, [])
