"""Hashes what a rank's blocks depend on. Weights count by their bytes, however they got there."""

import collections
import functools
import hashlib
import os
import re
import weakref
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch

from .._fingerprint import WEIGHT_FILES, as_json, digest, file_stats, settings_of

_IDENTITY_BYTES = 16
_ROW_WORDS = 1 << 16
#: They take twice their size of the GPU's memory meanwhile.
_ROWS_AT_ONCE = 64
_SAMPLE_ELEMENTS = 2048
#: With any other, the longest sequence that an engine takes may change every position's rotation.
_PLAIN_ROPES = {"default", "linear", "llama3"}


@functools.cache
def _multipliers() -> torch.Tensor:
    stream = hashlib.shake_128(b"tensorshm").digest(8 * _ROW_WORDS)
    return torch.frombuffer(bytearray(stream), dtype=torch.int64)


def _plain(value: Any) -> Iterator[torch.Tensor]:
    """Quantised weights may keep their bytes in inner tensors."""
    if hasattr(value, "__tensor_flatten__"):
        for name in value.__tensor_flatten__()[0]:
            yield from _plain(getattr(value, name))
    elif isinstance(value, torch.Tensor):
        for part in getattr(value, "partitions", {}).values():
            yield from _plain(part)
        if not value.is_meta and value.numel() != 0:
            yield value


def _hash_tensors(tensors: Iterable[torch.Tensor]) -> str:
    """Each device sums rows of words with random factors, which is far quicker than SHA-256."""
    sums, factors = collections.defaultdict(list), functools.cache(_multipliers().to)
    hashed = hashlib.sha256()
    for tensor in tensors:
        hashed.update(repr((tensor.dtype, tensor.shape, tensor.stride())).encode())
        order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
        data = tensor.data.permute(order).contiguous().view(-1).view(torch.uint8)
        if data.storage_offset() % 4 != 0 or len(data) % 4 != 0:
            data = torch.cat([data, data.new_zeros(-len(data) % 4)])
        words = data.view(torch.int32)
        whole = len(words) - len(words) % _ROW_WORDS
        for rows in *words[:whole].view(-1, _ROW_WORDS).split(_ROWS_AT_ONCE), words[None, whole:]:
            sums[rows.device].append((rows * factors(rows.device)[: rows.shape[1]]).sum(1))
    for parts in sums.values():
        hashed.update(torch.cat(parts).cpu().numpy().tobytes())
    return hashed.hexdigest()


def _middle_of(weight: Any) -> tuple[Any, ...] | None:
    """The arguments of `as_strided` for a little of a plain and dense weight."""
    if not any(it is weight for it in _plain(weight)):
        return None
    if not (weight.is_contiguous() or (weight.dim() > 1 and weight.mT.is_contiguous())):
        return None
    count = min(_SAMPLE_ELEMENTS, weight.numel())
    return (count,), (1,), weight.storage_offset() + (weight.numel() - count) // 2


def _hash_adapter(adapter: Any) -> str:
    fields = [
        item
        for layers in (adapter.loras, adapter.modules_to_save)
        for name in sorted(layers)
        for value in (name, *vars(layers[name]).values())
        for item in (value if isinstance(value, (list, tuple)) else [value])
    ]
    others = [it for it in fields if not isinstance(it, torch.Tensor)]
    return digest([as_json(others), _hash_tensors(it for one in fields for it in _plain(one))])


def _settings(config: Any, device: torch.device) -> list[Any]:
    model = config.model_config
    ropes = set(re.findall(r"'rope_type': '(\w+)'", repr(model.hf_config.to_dict())))
    # A model may keep weights outside its parameters, and images depend on the processor's files.
    folder = Path(model.model)
    nearby = [it for it in folder.glob("*") if it.name.endswith((*WEIGHT_FILES, ".json"))]
    files = file_stats(folder, nearby) or model.model
    draft = config.speculative_config
    return [
        settings_of(config),
        [files, repr(getattr(model.revision, "resolved", model.revision))],
        model.max_model_len if ropes - _PLAIN_ROPES else None,
        as_json(model.multimodal_config and model.multimodal_config.mm_processor_kwargs),
        as_json(config.lora_config),
        draft and [draft.method, draft.model, config.num_hash_lookahead_tokens],
        torch.cuda.get_device_name(device) if device.type == "cuda" else device.type,
    ]


def _hooks_of(module: torch.nn.Module) -> list[Any]:
    """Without those by which transformers collects outputs, which it adds on first use."""
    hooks = *module._forward_pre_hooks.values(), *module._forward_hooks.values()
    foreign = [
        it for it in hooks if not f"{getattr(it, '__module__', '')}".startswith("transformers.")
    ]
    return [type(module), vars(module).get("forward"), *foreign]


def _hash_others(modules: list[torch.nn.Module]) -> str:
    """Of what a checkpoint lacks: tables such as the rotary one, and numbers such as scales."""
    tables = [
        it._buffers.get(name) for it in modules for name in sorted(it._non_persistent_buffers_set)
    ]
    numbers = [
        value
        for module in modules
        for owner in (module, getattr(module, "impl", None))
        for _, value in sorted(getattr(owner, "__dict__", {}).items())
        if type(value) is float
    ]
    floats = (it for table in tables for it in _plain(table) if it.is_floating_point())
    return digest([numbers, _hash_tensors(floats)])


class RankIdentity:
    def __init__(self, worker: Any, layout: Any, device: torch.device) -> None:
        """`layout` describes this rank's blocks."""
        self._worker = worker
        self._fixed = digest([layout, worker.rank, _settings(worker.vllm_config, device)])
        self._adapters: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._hashed = ""

    def start(self) -> None:
        """Call it once vLLM has warmed the model up. It does nothing the second time."""
        if self._hashed:
            return
        # These may differ between engines that compute the same, so only a change to them counts.
        self._first_others = _hash_others(self._modules())
        self._first_hooks = list(map(_hooks_of, self._modules()))
        self.read_weights()

    def _modules(self) -> list[torch.nn.Module]:
        models = self._worker.get_model(), self._worker.get_draft_model()
        return [module for it in models if it is not None for module in it.modules()]

    def _sample(self) -> list[Any] | None:
        """None if a weight has been replaced by one that is unlike it."""
        try:
            with torch.inference_mode():
                groups = [
                    torch.cat([table[name].as_strided(*view) for table, name, view in group])
                    for group in self._samples.values()
                ]
        except (KeyError, AttributeError, RuntimeError):
            return None
        pieces = [it.view(torch.uint8).cpu().numpy().tobytes() for it in groups]
        return [*pieces, sum(map(len, self._hooks))]

    def read_weights(self) -> None:
        """It keeps where the weights are, and not their memory, which their owner may free."""
        modules = self._modules()
        places: list[tuple[Any, str]] = [
            (table, name)
            for module in modules
            for table in (module._parameters, module._buffers)
            for name in table
            if name not in module._non_persistent_buffers_set
        ]
        self._hashed = _hash_tensors(it for table, name in places for it in _plain(table[name]))
        if (others := _hash_others(modules)) != self._first_others:
            self._hashed += others
        if list(map(_hooks_of, modules)) != self._first_hooks:
            self._hashed += os.urandom(16).hex()  # Nobody can tell what code does.
        self._hooks = [
            hooks for it in modules for hooks in (it._forward_pre_hooks, it._forward_hooks)
        ]
        self._samples = collections.defaultdict(list)
        for table, name in places:
            if view := _middle_of(weight := table[name]):
                self._samples[weight.device, weight.dtype].append((table, name, view))
        self._sampled = self._sample()

    def sample_weights(self) -> bool:
        """Reads them all if a sample differs, and says whether they have changed."""
        before = self._hashed
        if self._sample() != self._sampled:
            self.read_weights()
        return self._hashed != before

    def of(self, lora: Any, *, may_load: bool) -> bytes:
        """Empty for an adapter that is not loaded."""
        parts = [self._fixed, self._hashed]
        if lora is not None:
            adapters = self._worker.get_model().lora_manager.list_adapters
            if may_load and lora.lora_int_id not in adapters():
                try:
                    self._worker.add_lora(lora)
                except Exception:  # vLLM meets it again when the request runs, and says so.
                    return b""
            if (adapter := adapters().get(lora.lora_int_id)) is None:
                return b""
            if adapter not in self._adapters:
                self._adapters[adapter] = _hash_adapter(adapter)
            parts.append(self._adapters[adapter])
        return hashlib.sha256(repr(parts).encode()).digest()[:_IDENTITY_BYTES]
