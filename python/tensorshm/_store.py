"""The store: the names in one directory."""

from __future__ import annotations

import builtins
import contextlib
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from . import _core
from ._arguments import (
    PathLike,
    Spec,
    byte_count,
    device_name,
    encode_path,
    put_options,
    seconds,
    spec_fields,
    version_number,
)
from ._cache import Cache
from ._entry import Draft, Entry
from ._errors import Conflict, FormatError, InvalidArgument, NotFound
from ._flatten import flatten
from ._follower import Follower
from ._foreign_files import read_foreign
from ._frameworks import FrameworkName, framework_named
from ._group import Group
from ._listing import EntryInfo, Usage, entry_info
from ._receiver import Receiver
from ._sender import Mode, Sender
from ._sources import Borrowed, borrow_batch, storage_of
from ._waiting import in_thread

_claims: set[tuple[int, int, str, str]] = set()


class Store:
    """What `connect` gives. Thread-safe, picklable, and usable in a forked child."""

    def __init__(self, directory: PathLike | None, autostart: bool) -> None:
        self._autostart = bool(autostart)
        self._native = _core.Store(encode_path(directory or ""), self._autostart)

    @property
    def directory(self) -> str:
        return os.fsdecode(self._native.directory())

    def put(
        self,
        name: str,
        tensors: Any,
        *,
        device: Any = None,
        metadata: Mapping[str, str] | None = None,
        copy: bool = True,
        writable: bool = False,
        transient: bool = False,
        if_version: int | None = None,
        stream: Any = None,
        keep_views: bool = False,
        evictable: bool = False,
    ) -> int:
        """Publishes one tensor, or a nested value such as a dict of them, and returns the version.

        The copy comes after the work queued on `stream`, and is done when this returns.
        With `copy=False`, the tensors' own memory is published once that work is done.
        With `keep_views`, views of one storage stay views, with their offsets and strides.
        An `evictable` entry gives way, while nobody holds it, when the store needs room.
        """
        options = put_options(
            device,
            metadata,
            writable=writable,
            transient=transient,
            if_version=if_version,
            keep_views=keep_views,
            evictable=evictable,
        )
        return self._put(name, tensors, options, stream, copy, keep_views)

    def _put(
        self,
        name: str,
        value: Any,
        options: _core.PutOptions,
        stream: Any = None,
        copy: bool = True,
        keep_views: bool = False,
    ) -> int:
        # A lazy mapping queues its work first, and only then is a stream waited for.
        named, structure = flatten(value)
        if structure is not None:
            options = options.with_tree(structure)
        if copy and not keep_views and (batch := borrow_batch(named, stream)):
            return self._native.put_batch(name, batch[0], options, batch[1])
        borrowed = Borrowed(named, stream, in_place=not copy)
        given = name, borrowed.keys, borrowed.sources, options, borrowed.stream
        if not copy:
            return self._native.share(*given)
        return self._native.put(*given, list(map(storage_of, named.values())) if keep_views else ())

    def create(
        self,
        name: str,
        specs: Mapping[str, Spec],
        *,
        device: Any = None,
        framework: FrameworkName = None,
        metadata: Mapping[str, str] | None = None,
        writable: bool = False,
        transient: bool = False,
        if_version: int | None = None,
        stream: Any = None,
        evictable: bool = False,
    ) -> Draft:
        """Allocates zeroed tensors from `{"key": (shape, dtype)}`, to write in place.

        With `stream`, committing waits for that stream and not for the whole device.
        """
        chosen = framework_named(framework)
        options = put_options(
            device,
            metadata,
            writable=writable,
            transient=transient,
            if_version=if_version,
            evictable=evictable,
        )
        return Draft(self._native.create(name, spec_fields(specs), options), chosen, stream)

    def load(
        self,
        name: str,
        path: PathLike,
        *,
        device: Any = None,
        metadata: Mapping[str, str] | None = None,
        transient: bool = False,
        if_version: int | None = None,
        evictable: bool = False,
    ) -> int:
        """Publishes a safetensors, PyTorch or NumPy file, an index, a folder or a cached hub id."""
        options = put_options(
            device, metadata, transient=transient, if_version=if_version, evictable=evictable
        )
        return self._load(name, encode_path(path), options)

    def _load(self, name: str, path: bytes, options: _core.PutOptions) -> int:
        try:
            return self._native.load(name, path, options)
        except FormatError:
            if (foreign := _core.inspect_foreign(path)) is None:
                raise
        tensors, metadata = read_foreign(*foreign)
        try:
            borrowed = Borrowed(tensors, None)
        except InvalidArgument as error:
            raise FormatError(f"cannot load {os.fsdecode(path)!r}: {error}") from None
        return self._native.put(
            name, borrowed.keys, borrowed.sources, options.for_file(metadata), 0
        )

    def save(self, name: str, path: PathLike) -> None:
        """Writes the current version as a safetensors file, whole or not at all."""
        self._native.save(name, encode_path(path))

    def get(
        self,
        name: str,
        *,
        framework: FrameworkName = None,
        timeout: float | None = 0,
        writable: bool = False,
    ) -> Entry:
        """Maps the current version. Raises NotFound, or Timeout after waiting for it.

        It brings an evicted entry back first, and `timeout` is also how long it waits for room.
        """
        chosen = framework_named(framework)
        native = self._native.get(name, seconds(timeout), bool(writable), chosen.may_write)
        return Entry(native, chosen, self, bool(writable))

    async def aget(
        self,
        name: str,
        *,
        framework: FrameworkName = None,
        timeout: float | None = 0,
        writable: bool = False,
    ) -> Entry:
        """`get` for asyncio. Cancelling it ends the wait."""
        chosen = framework_named(framework)
        given = name, seconds(timeout), bool(writable), chosen.may_write
        native = await in_thread(lambda: self._native.get(*given))
        return Entry(native, chosen, self, bool(writable))

    def get_or_create(
        self,
        name: str,
        make: Callable[[], Any],
        *,
        framework: FrameworkName = None,
        device: Any = None,
        metadata: Mapping[str, str] | None = None,
        replace: bool = False,
        transient: bool = False,
        timeout: float | None = None,
        evictable: bool = False,
    ) -> Entry:
        """Opens `name`. If it is missing, one caller runs `make` and the others wait for it.

        `make` returns what `put` takes, or a path (str or PathLike) to load. An entry that
        disagrees with `metadata` raises Conflict, or with `replace` is made anew.
        """
        if not callable(make):
            raise InvalidArgument("`make` must be a function that returns tensors or a path")

        def publish(options: _core.PutOptions) -> None:
            made = make()
            if isinstance(made, (str, os.PathLike)):
                self._load(name, encode_path(made), options)
            else:
                self._put(name, made, options)

        chosen = framework_named(framework)
        native = self._native.get_or_create(
            name,
            publish,
            put_options(device, metadata, transient=transient, evictable=evictable),
            bool(replace),
            seconds(timeout),
            chosen.may_write,
        )
        return Entry(native, chosen, self)

    @contextlib.contextmanager
    def claim(self, name: str, *, timeout: float | None = None) -> Iterator[None]:
        """Holds `get_or_create`'s lock on a name until the block or the process ends.

        It holds off other claims, and no other call.
        """
        this_claim = os.getpid(), threading.get_ident(), self.directory, repr(name)
        if timeout is None and this_claim in _claims:
            raise Conflict(f"this thread has claimed {name!r} already, and would wait for ever")
        claim = self._native.claim(name, seconds(timeout))
        _claims.add(this_claim)
        try:
            yield
        finally:
            _claims.discard(this_claim)
            claim.release()

    def follow(
        self, name: str, *, framework: FrameworkName = None, timeout: float | None = 0
    ) -> Follower:
        """Maps the current version at addresses of its own, where `refresh` maps later ones."""
        chosen = framework_named(framework)
        return Follower(self._native.follow(name, seconds(timeout)), chosen)

    def move(self, name: str, device: Any, *, keep: bool = False) -> None:
        """Moves the current version, with its number and metadata. Holders keep the old copy.

        With `keep`, the host's copy stays as a spare, so that moving back copies nothing.
        """
        self._native.move(name, _given_device(device, "move"), bool(keep))

    def make_room(self, device: Any, nbytes: int | str) -> bool:
        """Evicts until the device has `nbytes` free, also under its limit.

        If it cannot reach that, it evicts nothing and returns False.
        """
        wanted = byte_count(nbytes, "nbytes", 2**64)
        return self._native.make_room(_given_device(device, "make_room"), wanted)

    def sender(
        self,
        name: str,
        *,
        device: Any = None,
        capacity: int | str = 256 << 20,
        depth: int = 32,
        mode: Mode = "queue",
        transient: bool = False,
    ) -> Sender:
        """Joins a channel as a sender, with room for `capacity` bytes and `depth` messages.

        In "queue" mode each message goes to one receiver; in "broadcast" mode, to all of them.
        """
        return Sender(self._native, name, device, capacity, depth, mode, transient)

    def receiver(
        self,
        name: str,
        *,
        framework: FrameworkName = None,
        keep_last: int | None = None,
        senders: int = 1,
        strict: bool = False,
    ) -> Receiver:
        """Joins a channel as a receiver. It ends once `senders` have joined and all have closed.

        With `keep_last`, it sees only each sender's newest messages, and holds none of them up.
        A `strict` one raises PeerLost when any sender dies, or leaves its `with` by an exception.
        """
        return Receiver(self._native, name, framework, keep_last, senders, strict)

    def group(
        self, name: str, *, rank: int, size: int, device: Any = None, timeout: float | None = 60
    ) -> Group:
        """Joins a group, and waits for its other ranks. `timeout` holds for each collective too."""
        return Group(self._native, name, rank, size, device, timeout)

    def cache(
        self, name: str, *, block_bytes: int | str, capacity: int | str | None, device: Any = "cpu"
    ) -> Cache:
        """Opens a cache of blocks, with room for `capacity` bytes. The first caller makes it.

        With a `capacity` of None, it takes the cache as it is, or raises NotFound.
        """
        return Cache(self._native, name, block_bytes, capacity, _given_device(device, "cache"))

    def list(self, prefix: str = "") -> builtins.list[EntryInfo]:
        """The entries whose names start with `prefix`, sorted by name."""
        return list(map(entry_info, self._native.list(prefix)))

    def info(self, name: str) -> EntryInfo:
        """What `list` tells of one entry. Raises NotFound."""
        return entry_info(self._native.info(name))

    def usage(self) -> dict[str, Usage]:
        """The store's memory on the host and on each GPU."""
        return {device: Usage(*row) for device, row in self._native.usage().items()}

    def remove(
        self,
        name: str,
        *,
        if_version: int | None = None,
        wait: float | None = 0,
        missing_ok: bool = False,
    ) -> None:
        """Removes the name; holders keep their tensors. Waits `wait` seconds for them to let go."""
        try:
            self._native.remove(name, version_number(if_version), seconds(wait))
        except (NotFound, Conflict) as error:  # With `if_version`, a missing name is a Conflict.
            if not missing_ok or (isinstance(error, Conflict) and name in self):
                raise

    def __contains__(self, name: object) -> bool:
        try:
            return isinstance(name, str) and self._native.contains(name)
        except InvalidArgument:
            return False

    def close(self) -> None:
        """Ends the connections. Entries and tensors stay valid."""
        self._native.close()

    def __enter__(self) -> Store:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[type[Store], tuple[str, bool]]:
        return Store, (self.directory, self._autostart)

    def __repr__(self) -> str:
        return f"<tensorshm.Store {self.directory!r}>"


def _given_device(device: Any, call: str) -> str:
    if (name := device_name(device)) is None:
        raise InvalidArgument(f"{call} needs a device, such as 'cpu' or 'cuda'")
    return name


def connect(directory: PathLike | None = None, *, autostart: bool = True) -> Store:
    """Connects to the store in `directory`, else $TENSORSHM_DIR, else /tmp/tensorshm-<uid>."""
    return Store(directory, autostart)
