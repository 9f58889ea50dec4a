"""Finds the entry that holds a model's weights, or publishes one."""

import contextlib
import os
from pathlib import Path

from ... import Conflict, EntryInfo, Store, _core
from ..._arguments import dtype_name, put_options
from .. import _pickling
from .._object_graph import ObjectGraph, walk
from .._shared_object import Opened, SharedObject, make_room_for_successor, open_entry, publish
from .._swap import check_device
from ._loader import Loaded, run_loader
from ._proof import Proof, prove
from ._read_ahead import ReadAhead, likely_as_stored
from ._request import Request
from ._weights import Weights


class Sharing:
    def __init__(self, store: Store, request: Request, name: str | None, evictable: bool) -> None:
        self._store, self._request, self._name = store, request, name
        self._evictable = evictable
        self._stamp = request.stamp()
        self._made_by = {_core.REQUEST_KEY: request.key}
        self._proof: Proof | None = None
        self._ahead: ReadAhead | None = None
        options, where = request.options, (request.file, request.folders or request.path)
        dtype = str(options.get("dtype") or options.get("torch_dtype") or "auto")
        kind = "converted" if "{" in dtype else dtype.removeprefix("torch.")[:32]
        usual = where, request.model_class, options.get("variant")
        # Calls that differ in the config mostly have the same weights, and so try one name first.
        self._converted_names = (
            [name]
            if name is not None
            else [request.entry_name(kind, *usual), request.entry_name(kind, *usual, request.key)]
        )
        self._lock = request.entry_name("loading", where) if name is None else name

    def run(self) -> Loaded:
        if loaded := self._unpickle():
            return loaded
        # Where this very call has been made before, nobody needs to wait for the loader.
        listed = self._store.list(self._name or "")
        loaded = None
        if any(it.metadata.get(_core.REQUEST_KEY) == self._request.key for it in listed):
            loaded = self._run_loader()
            if self._reuse():
                return loaded
        with self._store.claim(self._lock):
            if unpickled := loaded is None and self._unpickle():
                return unpickled
            try:
                if loaded is None:
                    self._read_ahead()
                    loaded = self._run_loader()
                if not self._reuse():
                    self._publish(loaded)
            finally:
                self._drop_read_ahead()
            return loaded

    def _read_ahead(self) -> None:
        if any(map(self._may_be_these_files, self._store.list(self._name or ""))):
            return
        if likely := likely_as_stored(self._request):
            checkpoint, first_file, dtype = likely
            options = put_options(
                self._request.store_device, self._made_by, evictable=self._evictable
            )
            self._ahead = ReadAhead(
                self._store, self._name_for(first_file, dtype), checkpoint, options
            )

    def _drop_read_ahead(self) -> None:
        if self._ahead is not None:
            self._ahead.drop()
            self._ahead = None

    def _run_loader(self) -> Loaded:
        loaded = run_loader(self._request)
        if not os.path.exists(self._request.path) or len(self._request.folders) > 1:
            self._stamp = self._request.stamp()  # It may have downloaded files.
        self._weights = weights = Weights(loaded, self._request)
        proof = None if weights.is_quantised else prove(weights.tensors, loaded.checkpoints)
        self._proof = proof if proof and weights.needed <= proof.keys.keys() else None
        return loaded

    def _open_converted(self, name: str) -> Opened | None:
        opened = open_entry(self._store, name)
        metadata = opened.entry.metadata if opened else {}
        is_current = metadata.get(_core.STAMP_KEY) == self._stamp and _core.SHARE_KEY in metadata
        return opened if is_current else None

    def _unpickle(self) -> Loaded | None:
        """The model that this user's earlier call converted, if that was the same call."""
        if not self._request.is_comparable or self._request.options.get("force_download"):
            return None
        for opened in filter(None, map(self._open_converted, self._converted_names)):
            found = SharedObject(opened)
            if (
                found.is_trusted
                and found.is_current(self._request.key)
                and not found.header.obstacle
            ):
                with contextlib.suppress(Exception):  # Then the loader builds it.
                    model, info = _pickling.loads(found.read_pickle(), found.tensors())
                    check_device(
                        dict(model.named_parameters()), self._request.device, found.entry.name
                    )
                    return Loaded(model, info, [])
        return None

    def _reuse(self) -> bool:
        """Swaps in the tensors of an entry that holds the same weights, if there is one."""
        weights = self._weights
        for info in self._store.list(self._name or ""):
            if self._may_be_these_files(info) and (opened := open_entry(self._store, info.name)):
                keys = self._keys_in_loaded(opened)
                if keys and weights.needed <= keys.keys():
                    weights.take(opened.entry, keys)
                    return True
        for opened in filter(None, map(self._open_converted, self._converted_names)):
            is_same_call = opened.entry.metadata.get(_core.REQUEST_KEY) == self._request.key
            keys = weights.compare(opened.entry, gives_up=not is_same_call)
            if is_same_call or (keys and weights.needed <= keys.keys()):
                weights.take(opened.entry, keys)
                return True
        return False

    def _may_be_these_files(self, info: EntryInfo) -> bool:
        if (source := info.metadata.get(_core.SOURCE_KEY)) is None:
            return False
        if self._name is not None:
            return info.name == self._name
        is_here = ([info.evicted_from] if info.evicted_from else info.devices) == [
            self._request.store_device
        ]
        is_near = not {Path(source), Path(source).parent}.isdisjoint(self._request.folders)
        return (is_here and is_near) or info.name == self._name_as_stored()

    def _keys_in_loaded(self, opened: Opened) -> dict[str, str]:
        # Anybody can copy the metadata to other tensors, but `load` alone gives the mark.
        if self._proof and opened.mark == self._proof.mark:
            return self._proof.keys
        return self._weights.compare(opened.entry, gives_up=True)

    def _name_for(self, first_file: bytes, dtype: str) -> str:
        if self._name is not None:
            return self._name
        return self._request.entry_name(
            dtype, first_file, "", folder=Path(os.fsdecode(first_file)).parent
        )

    def _name_as_stored(self) -> str | None:
        if self._proof is None:
            return None
        dtypes = (it.dtype for it in self._weights.tensors.values() if it.is_floating_point())
        return self._name_for(self._proof.first_file, dtype_name(next(dtypes, "stored")))

    def _publish(self, loaded: Loaded) -> None:
        if self._name is not None and (opened := open_entry(self._store, self._name)):
            metadata = opened.entry.metadata
            if _core.SOURCE_KEY in metadata and _core.REQUEST_KEY not in metadata:
                raise Conflict(
                    f"{self._name!r} was loaded from {metadata[_core.SOURCE_KEY]!r}, and holds "
                    "other weights than transformers gives for this call, which may convert or "
                    "merge them; remove it, or pass another name"
                )
            del opened
        if (proof := self._proof) and (name := self._name_as_stored()):
            with self._kept_in_store(name):
                self._load_as_stored(name, proof)
        else:
            self._publish_converted(loaded)

    def _kept_in_store(self, name: str) -> contextlib.AbstractContextManager[None]:
        """A claim keeps an evictable entry in the store from its publication until it is opened."""
        needs_claim = self._evictable and name != self._lock
        return self._store.claim(name) if needs_claim else contextlib.nullcontext()

    def _load_as_stored(self, name: str, proof: Proof) -> None:
        if self._ahead is not None and self._ahead.has(name, proof.checkpoint):
            self._ahead.publish()
        else:
            self._drop_read_ahead()
            make_room_for_successor(self._store, name)
            device = self._request.store_device
            self._store.load(
                name,
                proof.checkpoint,
                device=device,
                metadata=self._made_by,
                evictable=self._evictable,
            )
        opened = open_entry(self._store, name)
        keys = self._keys_in_loaded(opened) if opened else {}
        if not (opened and self._weights.needed <= keys.keys()):
            raise Conflict(f"{name!r} or its files changed while it was being loaded; try again")
        self._weights.take(opened.entry, keys)

    def _publish_converted(self, loaded: Loaded) -> None:
        request, weights = self._request, self._weights
        self._drop_read_ahead()
        first, last = self._converted_names[0], self._converted_names[-1]
        name = last if self._open_converted(first) else first
        make_room_for_successor(self._store, name)
        # With an adapter, transformers does not say what the base model's checkpoint lacked.
        is_repeatable = not (loaded.missing_keys or weights.has_adapter)
        value = loaded.model, loaded.info
        graph = (
            walk(loaded.model)
            if is_repeatable
            else ObjectGraph(weights.tensors, modules=weights.modules)
        )
        # As in `to`, which leaves plain attributes where they are.
        moved = set(map(id, weights.tensors.values()))
        with self._kept_in_store(name):
            publish(
                self._store,
                name,
                value,
                graph,
                key=request.key,
                device_for=lambda tensor: (
                    request.device if id(tensor) in moved else str(tensor.device)
                ),
                metadata={**self._made_by, _core.STAMP_KEY: self._stamp},
                obstacle=None if is_repeatable else "each caller initialises weights of its own",
                evictable=self._evictable,
            )
        weights.move_the_rest()
