"""What loading did to a model, written down so that another engine can do it without loading.

A later engine builds the model as usual, so it has whatever loading leaves alone. The record has
the rest: the tensors, which the entry holds by storage; plain values; and a description of each
other object, which vLLM's hooks must build again, and which the engine then checks.
"""

import enum
import hashlib
import json
import math
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch

from ._fingerprint import digest
from ._tensors import Layout, Storage, bytes_of, has_storage, storage_id, tensors_inside

#: The entry's tensor that holds the record, as JSON.
RECORD_KEY = "(record)"


class Slot(NamedTuple):
    """An attribute of a module that is a tensor."""

    module: str
    name: str
    kind: Literal["parameter", "buffer", "transient buffer", "attribute"]
    #: Its storage's, in the entry.
    key: str
    layout: Layout
    is_on_host: bool
    #: The position of the first slot that has the same object.
    first: int


@dataclass
class Record:
    #: Of the model as it is built.
    outline: str
    slots: list[Slot] = field(default_factory=list)
    #: The storages of which each engine has a copy, since it may write to them.
    private: set[str] = field(default_factory=set)
    #: For each module's name, the text of the plain attributes that loading has set.
    values: dict[str, dict[str, str]] = field(default_factory=dict)
    #: A module, an attribute, what kind of object it is, and the tags of some tensors in it.
    objects: list[tuple[str, str, str, list[str]]] = field(default_factory=list)
    removed: list[tuple[str, str]] = field(default_factory=list)
    #: Whether the entry has all that follows from the weights, so that one engine can load an
    #: update for the others.
    is_complete: bool = True

    def encode(self) -> bytes:
        return json.dumps(vars(self), separators=(",", ":"), default=sorted).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Record":
        record = cls(**json.loads(data))
        record.slots = [Slot._make([*it[:4], Layout(*it[4]), *it[5:]]) for it in record.slots]
        record.private = set(record.private)
        return record


def path_of(module: str, name: str) -> str:
    return f"{module}.{name}".lstrip(".")


def is_plain(value: Any) -> bool:
    """Whether `ast.literal_eval` gives it back from its text."""
    kind = type(value)
    if kind in (list, tuple, set):
        return all(map(is_plain, value))
    if kind is dict:
        return all(map(is_plain, value.items()))
    return math.isfinite(value) if kind is float else kind in (bool, int, str, type(None))


def kind_of(value: Any) -> str:
    if isinstance(value, (enum.Enum, torch.dtype, torch.Size, float)):
        return repr(value)
    return "Tensor" if isinstance(value, torch.Tensor) else type(value).__qualname__


def outline(model: torch.nn.Module) -> str:
    """A second check on the fingerprint: the layers, their parameters, and their kernels."""
    rows: list[Any] = []
    for name, module in model.named_modules():
        rows += name, kind_of(module)
        rows += [(key, it.data.shape) for key, it in module._parameters.items() if has_storage(it)]
        if (method := getattr(module, "quant_method", None)) is not None:
            rows += kind_of(method), *map(kind_of, vars(method).values())
    return digest(rows)


class Tags:
    """Tells tensors apart across processes: by their place in the entry, or else by their bytes."""

    def __init__(self, model: torch.nn.Module, keys: dict[int, str]) -> None:
        self._module_ids = set(map(id, model.modules()))
        self._keys = keys
        self._digests: dict[int, str] = {}

    def inside(self, value: Any) -> list[torch.Tensor]:
        return list(filter(has_storage, tensors_inside(value, self._module_ids)))

    def of(self, tensor: torch.Tensor) -> str:
        content = self._keys.get(storage_id(tensor)) or self._digest(tensor.untyped_storage())
        return f"{content} {tuple(Layout.of(tensor))}"

    def _digest(self, storage: Storage) -> str:
        if storage._cdata not in self._digests:
            data = bytes_of(storage).cpu().numpy()
            self._digests[storage._cdata] = hashlib.sha256(data.data).hexdigest()[:32]
        return self._digests[storage._cdata]
