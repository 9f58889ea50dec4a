"""Compares a model as it is built with the same model once it is loaded."""

import bisect
import re
from typing import Any, NamedTuple

import torch
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from .. import Unsupported
from ._record import Record, Slot, Tags, is_plain, kind_of, outline, path_of
from ._tensors import Layout, Storage, attributes, has_storage, is_loadable, storage_id

#: Layers write to counters, scales and locks, which are small, and of which no list is complete.
_SMALL_BYTES = 64 << 10


class Recording(NamedTuple):
    record: Record
    storages: dict[str, Storage]
    #: Every tensor of the model.
    tensors: list[torch.Tensor]


def _slot_kind(module: torch.nn.Module, name: str) -> Any:
    if name in module._buffers:
        return "buffer" if is_loadable(module, name) else "transient buffer"
    return "parameter" if name in module._parameters else "attribute"


def _members(model: torch.nn.Module) -> dict[tuple[str, str], tuple[torch.nn.Module, Any]]:
    return {
        (prefix, name): (module, value)
        for prefix, module in model.named_modules()
        for name, value in attributes(module).items()
    }


def _loadable_keys(members: dict[tuple[str, str], Any]) -> dict[int, str]:
    """The storages that a checkpoint can fill, each by the first path to it."""
    keys: dict[int, str] = {}
    for at, (module, value) in members.items():
        if is_loadable(module, at[1]) and has_storage(value):
            keys.setdefault(storage_id(value), path_of(*at))
    return keys


def _text(value: Any) -> str:
    return repr(value) if is_plain(value) else kind_of(value)


class Recorder:
    def __init__(self) -> None:
        self._failure: Exception | None = None

    def start(self, model: torch.nn.Module) -> None:
        """It is called in the middle of a load, so it leaves raising to `finish`."""
        try:
            self._note(model)
        except Exception as error:
            self._failure = error

    def _note(self, model: torch.nn.Module) -> None:
        """It keeps no tensor, since loading may free them."""
        members = _members(model)
        tags = Tags(model, dict.fromkeys(_loadable_keys(members), "loadable"))
        self._outline = outline(model)
        self._texts = {at: _text(value) for at, (_, value) in members.items()}
        self._tags = {at: set(map(tags.of, tags.inside(it))) for at, (_, it) in members.items()}
        self._weights = {name for name, it in model.named_parameters() if it.dim() and it.numel()}

    def finish(self, model: torch.nn.Module, checkpoint: str, device: torch.device) -> Recording:
        """Raises Unsupported if another engine could not make the same model."""
        if self._failure is not None:
            raise self._failure
        for source in getattr(model, "secondary_weights", ()):
            if source.model_or_path != checkpoint:
                raise Unsupported(f"some come from a second checkpoint, {source.model_or_path!r}")
        self._check_layers(model, device)
        members = _members(model)
        keys = _loadable_keys(members)
        record, tags = Record(self._outline), Tags(model, keys)
        for at, (_, value) in members.items():
            if has_storage(value) and tags.of(value) not in self._tags.get(at, ()):
                keys.setdefault(storage_id(value), path_of(*at))  # Loading has changed it.
        found: dict[int, torch.Tensor] = {}
        changed: list[torch.Tensor] = []
        storages: dict[str, Storage] = {}
        firsts: dict[int, int] = {}
        for at, (module, value) in members.items():
            inside = tags.inside(value)
            found |= {id(it): it for it in inside}
            if has_storage(value) and (key := keys.get(storage_id(value))):
                first = firsts.setdefault(id(value), len(record.slots))
                kind = _slot_kind(module, at[1])
                record.slots.append(Slot(*at, kind, key, Layout.of(value), value.is_cpu, first))
                storages[key] = value.untyped_storage()
            elif is_plain(value):
                if repr(value) != self._texts.get(at):
                    record.values.setdefault(at[0], {})[at[1]] = repr(value)
            else:
                new = [it for it in inside if tags.of(it) not in self._tags.get(at, ())]
                changed += [it for it in new if storage_id(it) not in keys]
                if new or kind_of(value) != self._texts.get(at):
                    record.objects.append((*at, kind_of(value), sorted(map(tags.of, new))))
        record.removed = [at for at in self._texts if at not in members]
        record.is_complete = not any(it.is_floating_point() for it in changed)
        shared = self._shared_keys(record, storages, device)
        record.private = storages.keys() - shared
        tensors = list(found.values())
        _check_references({key: storages[key] for key in shared}, tensors)
        changed += [it for it in tensors if keys.get(storage_id(it)) in record.private]
        _check_addresses(record, changed, tensors)
        return Recording(record, storages, tensors)

    def _check_layers(self, model: torch.nn.Module, device: torch.device) -> None:
        for name, module in model.named_modules():
            method = getattr(module, "quant_method", None)
            if isinstance(method, QuantizeMethodBase) and not method.supports_pre_processed_weights:
                raise Unsupported(f"vLLM cannot give {kind_of(method)} processed weights ({name})")
        for name, parameter in model.named_parameters():
            if not has_storage(parameter) and not parameter.is_meta:
                raise Unsupported(f"{name} is a {type(parameter).__name__}, not plain memory")
            if device.type == "cpu" and name in self._weights and parameter.numel() == 0:
                raise Unsupported(f"vLLM's CPU kernel keeps a packed copy of {name} in its place")

    def _shared_keys(
        self, record: Record, storages: dict[str, Storage], device: torch.device
    ) -> set[str]:
        shared = set()
        for slot in record.slots:
            path, nbytes = path_of(slot.module, slot.name), storages[slot.key].nbytes()
            is_large = nbytes > _SMALL_BYTES
            if slot.is_on_host and device.type != "cpu":
                if is_large:
                    raise Unsupported(f"{path} is kept on the host")
            elif slot.kind == "parameter" and nbytes and (is_large or path in self._weights):
                shared.add(slot.key)
        return shared


def _check_references(shared: dict[str, Storage], tensors: list[torch.Tensor]) -> None:
    """A tensor that was not found would go on reading memory that is about to be freed."""
    unexplained = {it._cdata: torch._C._storage_Use_Count(it._cdata) - 1 for it in shared.values()}
    for tensor in tensors:
        if (storage := storage_id(tensor)) in unexplained:
            unexplained[storage] -= 1
    for key, it in shared.items():
        if unexplained[it._cdata] > 0:
            raise Unsupported(f"something outside the model refers to the memory of {key}")


def _check_addresses(record: Record, changed: list[torch.Tensor], all_: list[torch.Tensor]) -> None:
    """Addresses that loading has noted down would be wrong in every engine, this one too."""
    numbers = set(map(int, re.findall(r"\d{9,}", repr(record.values))))
    for tensor in changed:
        if tensor.dtype in (torch.int64, torch.uint64) and tensor.nbytes <= _SMALL_BYTES:
            numbers.update(tensor.flatten().tolist())
    ordered = sorted(numbers)
    for storage in (it.untyped_storage() for it in all_):
        start, end = storage.data_ptr(), storage.data_ptr() + storage.nbytes()
        if bisect.bisect_left(ordered, start) != bisect.bisect_left(ordered, end):
            raise Unsupported("loading keeps a table of the addresses of tensors")
