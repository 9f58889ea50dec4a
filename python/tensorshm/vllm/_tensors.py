"""Finds a model's tensors, and puts other memory under them."""

import gc
import logging
import types
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

Storage = torch.UntypedStorage

#: These lead to the whole process, and not to parts of a model.
_NOT_ENTERED = type, types.ModuleType, logging.Logger, types.FrameType
_NOT_ENTERED_PACKAGES = "vllm.config", "vllm.distributed"
_MODULES_OWN = frozenset(vars(torch.nn.Module()))


class Layout(NamedTuple):
    """Where a tensor lies in its storage."""

    dtype: str
    shape: list[int]
    strides: list[int]
    offset: int

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Layout":
        data = tensor.data  # vLLM's parameter classes make each call slow.
        dtype = str(data.dtype).removeprefix("torch.")
        return cls(dtype, list(data.shape), list(data.stride()), int(data.storage_offset()))

    def describes(self, tensor: torch.Tensor, storage: Storage) -> bool:
        """Whether the tensor is this view of that storage."""
        data = tensor.data
        return (
            data.untyped_storage()._cdata == storage._cdata
            and (data.storage_offset(), list(data.stride())) == (self.offset, self.strides)
            and (list(data.shape), data.dtype) == (self.shape, getattr(torch, self.dtype))
        )

    def view(self, storage: Storage) -> torch.Tensor:
        view = torch.empty(0, dtype=getattr(torch, self.dtype), device=storage.device)
        return view.set_(storage, self.offset, self.shape, self.strides)


def has_storage(value: Any) -> bool:
    return (
        isinstance(value, torch.Tensor)
        and not hasattr(type(value), "__tensor_flatten__")  # Such a one wraps others.
        and not torch.nn.parameter.is_lazy(value)
        and value.layout is torch.strided
        and not value.is_meta
    )


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)


def bytes_of(storage: Storage) -> torch.Tensor:
    return Layout("uint8", [storage.nbytes()], [1], 0).view(storage)


def attributes(module: torch.nn.Module) -> dict[str, Any]:
    """Its parameters, buffers and children too."""
    plain = {name: it for name, it in vars(module).items() if name not in _MODULES_OWN}
    return plain | module._modules | module._buffers | module._parameters


def is_loadable(module: torch.nn.Module, name: str) -> bool:
    """Whether a checkpoint can have it."""
    is_persistent = name in module._buffers and name not in module._non_persistent_buffers_set
    return name in module._parameters or is_persistent


def tensors_inside(value: Any, module_ids: Collection[int]) -> Iterator[torch.Tensor]:
    """All that it refers to, through any object but those modules. A view's base counts."""
    seen, waiting = {}, [value]
    while waiting:
        value = waiting.pop()
        kind = type(value)
        is_tensor = issubclass(kind, torch.Tensor)
        if id(value) in seen or id(value) in module_ids or issubclass(kind, _NOT_ENTERED):
            continue
        seen[id(value)] = value  # Kept, so that no id is used again.
        if is_tensor:
            yield value
            waiting += value._base, vars(value)
        elif kind is types.FunctionType:
            waiting += value.__closure__, value.__defaults__, value.__kwdefaults__
        elif not str(kind.__module__).startswith(_NOT_ENTERED_PACKAGES):
            waiting += gc.get_referents(value)


def rehome(tensors: Iterable[torch.Tensor], homes: Mapping[int, Storage]) -> None:
    """Each tensor whose storage has a new home gets it, so that all who refer to it do."""
    for tensor in tensors:
        if has_storage(tensor) and (home := homes.get(storage_id(tensor))) is not None:
            tensor.data = Layout.of(tensor).view(home)


class SparingWrites(TorchDispatchMode):
    """Has operators that would write to these storages write to copies, which are dropped.

    vLLM's hooks may write to weights that they have written to before, in the first engine.
    """

    def __init__(self, storages: Iterable[Storage]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._ids = {storage._cdata for storage in storages}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not func._schema.is_mutable or torch.Tag.inplace_view in func.tags:
            return func(*args, **kwargs or {})
        given: dict[Any, Any] = dict(enumerate(args)) | (kwargs or {})
        originals: dict[int, torch.Tensor] = {}

        def spared(value: Any) -> Any:
            if isinstance(value, (list, tuple)):
                return list(map(spared, value))
            if not has_storage(value) or storage_id(value) not in self._ids:
                return value
            originals[id(copy := value.clone())] = value
            return copy

        for position, argument in enumerate(func._schema.arguments):
            key = position if position in given else argument.name
            if key in given and argument.alias_info and argument.alias_info.is_write:
                given[key] = spared(given[key])
        result = func(*[given.pop(position) for position in range(len(args))], **given)
        return originals.get(id(result), result)
