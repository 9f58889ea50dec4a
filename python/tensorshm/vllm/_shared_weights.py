"""A model's weights in an entry, and how they move from one version to the next."""

import contextlib
import functools
import json
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

import torch
from vllm.model_executor.model_loader.reload.types import WeightReloadValidator

from .. import Conflict, PeerLost, Unsupported
from ._entries import Tenancy
from ._fingerprint import digest
from ._ranks import Ranks
from ._record import Record
from ._reloading import INCOMPLETE, KEPT, Structure, explained, rebuild_derived, working_bytes
from ._room import has_room
from ._tensors import Layout, Storage, bytes_of, has_storage, storage_id

#: In an entry's metadata: the numbers that updates have changed, as JSON.
_FLOATS_KEY = "floats"
#: It writes the weights, and may give metadata for them.
_Load = Callable[[], dict[str, str] | None]
_all: "weakref.WeakSet[SharedWeights]" = weakref.WeakSet()
_READ_ONLY = (
    "with --load-format tensorshm the weights are shared, and cannot be written to directly; use "
    'the weight transfer back end "tensorshm", or reload_weights with a path'
)


class _Guard(torch.nn.Module, WeightReloadValidator):
    """A child of the model, where vLLM asks it before any reload."""

    def __init__(self, weights: "SharedWeights") -> None:
        super().__init__()
        self.weights = weights

    def validate_weight_reload(self) -> None:
        # vLLM does not pass its arguments on, and writes to the weights right after this.
        if sys._getframe(1).f_locals.get("weights_iterator") is not None:
            raise Unsupported(_READ_ONLY)


class SharedWeights:
    def __init__(
        self,
        model: torch.nn.Module,
        tenancy: Tenancy,
        record: Record,
        storages: dict[str, Storage],
        device: torch.device,
    ) -> None:
        """`storages` are what the model's tensors have."""
        self.tenancy, self.device = tenancy, device
        self._model, self._record, self._storages = model, record, storages
        self._modules = dict(model.named_modules())  # By their names before LoRA wraps them.
        self._shared = {it._cdata: it for key, it in storages.items() if key not in record.private}
        self._first_floats = self._floats()
        #: The weights that the latest updates replaced, and which tensors each of those had.
        self._base, self._names = tenancy.checkpoint, ""
        #: The state of the checkpoint that has these weights. None after an update.
        self.files: str | None = tenancy.follower.metadata["files"]
        self._is_writable = False
        self._guard()
        _all.add(self)
        weakref.finalize(self, tenancy.end)

    @staticmethod
    def of(model: torch.nn.Module) -> "SharedWeights | None":
        guard = model._modules.get("tensorshm")
        return guard.weights if isinstance(guard, _Guard) else None

    @functools.cached_property
    def _working_bytes(self) -> int:
        return working_bytes(self._model)

    @functools.cached_property
    def _private_pairs(self) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """This engine's copy of each private storage, and the entry's."""
        follower = self.tenancy.follower
        return [(bytes_of(self._storages[key]), follower[key]) for key in self._record.private]

    def _guard(self) -> None:
        load_weights: Any = self._model.load_weights

        @functools.wraps(load_weights)
        def guarded(*arguments: Any, **options: Any) -> Any:
            if not self._is_writable:
                raise Unsupported(_READ_ONLY)
            return load_weights(*arguments, **options)

        vars(self._model)["load_weights"] = guarded
        self._model.add_module("tensorshm", _Guard(self))

    @property
    def is_incomplete(self) -> bool:
        return self.tenancy.is_blank

    def update(
        self, identity: str, names: str, load: Callable[[], str], decline: Callable[[], None]
    ) -> None:
        """Of the engines that would get the same result, one runs `load` and the others `decline`.

        `names` stands for the tensors that the trainer has announced, and `load` gives the same for
        those that came. An update hides every earlier one that had the same tensors, so an engine
        that has missed those can share the result.
        """
        follower = self.tenancy.follower
        before = "blank" if self.tenancy.is_blank else follower.name
        base = self._base if names == self._names and not self.tenancy.is_blank else before
        name = self._name_for("update", [base, identity])

        def load_for_all() -> dict[str, str]:
            return {"names": names if load() == names else "", "before": before}

        def check_result(metadata: dict[str, str]) -> None:
            if not metadata["names"] and metadata["before"] != before:
                raise Conflict(
                    "the source yielded other tensors than its metadata has, and the engine that "
                    "loaded them had other weights than this one; send them again"
                )

        self._advance(name, load_for_all, decline, check_result)
        self._base, self._names, self.files = base, follower.metadata["names"], None

    def reload(self, files: str, load: Callable[[], None]) -> None:
        """`files` is the state of the checkpoint that `load` reads."""
        is_first = files == self.tenancy.follower.metadata["files"] and self._record.is_complete
        first = self.tenancy.checkpoint
        is_there = Ranks.of_engine().all(is_first and first in self.tenancy.store)
        self._advance(first if is_there else self._name_for("reload", files), load)
        self._names, self.files = "", files

    def _name_for(self, kind: str, origin: Any) -> str:
        origin = origin if self._record.is_complete else os.urandom(8).hex()
        return f"{self.tenancy.checkpoint}/{kind}-{digest(origin)}"

    def _advance(
        self,
        name: str,
        load: _Load,
        decline: Callable[[], None] | None = None,
        check: Callable[[dict[str, str]], None] = lambda metadata: None,
    ) -> None:
        """With no `decline`, `load` can be run at any time. `check` judges another's result."""
        tenancy, ranks = self.tenancy, Ranks.of_engine()
        if tenancy.follower.asleep:
            raise Conflict("the engine is asleep; wake its weights first")

        def stand_aside() -> None:
            if decline is not None:
                decline()
            tenancy.let_go()  # The engine that loads may need the room.

        with explained(lambda: INCOMPLETE if self.is_incomplete else KEPT):
            try:
                with ranks.turn(tenancy.store, name, stand_aside) as has_waited:
                    if ranks.all(name in tenancy.store):
                        stand_aside()
                        ranks.together(lambda: check(tenancy.store.info(name).metadata))
                        ranks.together(lambda: tenancy.switch(name))
                        self.take_private_parts()
                    elif has_waited and decline is not None:
                        raise PeerLost("the engine that was loading it for this one has failed")
                    else:
                        self._rewrite(name, load, ranks)
            except BaseException:
                if tenancy.follower.asleep:
                    tenancy.wake()
                self.take_private_parts()
                raise

    def _rewrite(self, name: str, load: _Load, ranks: Ranks) -> None:
        tenancy, follower = self.tenancy, self.tenancy.follower
        fits = has_room(tenancy.store, self.device, follower.nbytes + self._working_bytes)
        stream = None if self.device.type == "cpu" else torch.cuda.current_stream(self.device)
        with contextlib.ExitStack() as stack:
            edit = tenancy.edit(name, has_room=fits, stream=stream)
            metadata = ranks.together(lambda: stack.enter_context(edit))
            structure = Structure(self._model)  # While the GPU copies.
            try:
                self._is_writable = True
                notes = ranks.together(load)
                metadata.update(notes or {})
                ranks.together(self._put_back_in_place)
                self._give_private_parts(metadata)
                stack.close()
            except BaseException:
                structure.restore()
                raise
            finally:
                self._is_writable = False

    def _put_back_in_place(self) -> None:
        """Reloading may have given a layer a new tensor, which neither graphs nor others see."""
        for slot in self._record.slots:
            tensor = getattr(self._modules[slot.module], slot.name, None)
            storage = self._storages[slot.key]
            if tensor is None or slot.layout.describes(tensor, storage):
                continue
            if Layout.of(tensor)[:2] != slot.layout[:2]:
                raise Unsupported(f"reloading gives {slot.key} another shape or dtype")
            tensor.data = slot.layout.view(storage).copy_(tensor.data.clone())

    def _floats(self) -> dict[str, float]:
        """Layers keep some scales as Python numbers."""
        return {
            f"{prefix}.{name}": value
            for prefix, module in self._modules.items()
            for name, value in vars(module).items()
            if type(value) is float
        }

    def _give_private_parts(self, metadata: dict[str, str]) -> None:
        for own, shared in self._private_pairs:
            shared.copy_(own)
        floats = self._floats().items()
        changed = {key: it for key, it in floats if it != self._first_floats.get(key)}
        metadata[_FLOATS_KEY] = json.dumps(changed)

    def take_private_parts(self) -> None:
        """Brings this engine's own part of the model into line with the entry."""
        if self.is_incomplete:
            return
        follower = self.tenancy.follower
        for own, shared in self._private_pairs:
            own.copy_(shared)
        changed = json.loads(follower.metadata.get(_FLOATS_KEY, "{}"))
        for key, value in (self._first_floats | changed).items():
            prefix, _, name = key.rpartition(".")
            vars(self._modules[prefix])[name] = value
        rebuild_derived(self._model, self._shared.values())


def borrowed_by(draft: torch.nn.Module) -> dict[str, torch.nn.Parameter]:
    """A draft model may use the shared embedding and head of its target."""
    shared = {storage for weights in _all for storage in weights._shared}
    parameters = {name: it for name, it in draft.named_parameters() if has_storage(it)}
    return {name: it for name, it in parameters.items() if storage_id(it) in shared}
