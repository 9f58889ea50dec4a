"""Pickles a batch as PyTorch does, except that the bytes of its host tensors stay outside."""

import io
import pickle
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch

from .._views import reach_bytes

#: The number of a span, and a tensor's dtype, offset, shape and strides in it. A storage that is
#: in the batch by itself has only the number.
Part = tuple[Any, ...]

ALIGNMENT_BYTES = 64
_HAS_NAMES = hasattr(torch.Tensor, "has_names")


class Span(NamedTuple):
    """Bytes that become one storage."""

    storage: torch.UntypedStorage
    start: int
    nbytes: int


def _part(number: int) -> Any:
    """A pickle names it where a part belongs, and `_Unpickler` puts the parts' list there."""
    raise pickle.UnpicklingError(f"part {number} of a batch was unpickled without its bytes")


def _is_worth_sending(nbytes: int, used_bytes: int) -> bool:
    """A sample may be a slice of the whole dataset, which must not be copied for each batch."""
    return nbytes <= 4 * used_bytes + (64 << 10)


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether its dtype, its place in its storage and its bytes are all that there is to it."""
    return type(tensor) is torch.Tensor and not (
        tensor.requires_grad
        or tensor.is_quantized
        or tensor.is_conj()
        or tensor.is_neg()
        or (_HAS_NAMES and tensor.has_names())
    )


class _Pickler(ForkingPickler):
    """PyTorch's own reducers take unusual tensors apart, down to storages that come here."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.parts: list[Any] = []
        self._left_to_pytorch: set[int] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            if not value.is_cpu or value.layout is not torch.strided or value.is_nested:
                return NotImplemented
            if not _is_plain(value):
                storage = value.untyped_storage()
                if not _is_worth_sending(storage.nbytes(), value.nbytes):
                    self._left_to_pytorch.add(storage._cdata)
                return NotImplemented
        elif (
            type(value) is not torch.UntypedStorage
            or value.device.type != "cpu"
            or value._cdata in self._left_to_pytorch
        ):
            return NotImplemented
        self.parts.append(value)
        return _part, (len(self.parts) - 1,)


class _Layout:
    """Decides which bytes travel. Views of one storage stay so, unless that is wasteful."""

    def __init__(self, parts: list[Any]) -> None:
        self.spans: list[Span] = []
        self.parts: list[Part] = [()] * len(parts)
        groups: dict[int, tuple[torch.UntypedStorage, dict[int, Any]]] = {}
        for number, it in enumerate(parts):
            storage = it if type(it) is torch.UntypedStorage else it.untyped_storage()
            groups.setdefault(storage._cdata, (storage, {}))[1][number] = it
        for storage, users in groups.values():
            self._place(storage, users)

    def _place(self, storage: torch.UntypedStorage, users: dict[int, Any]) -> None:
        tensors = [it for it in users.values() if type(it) is torch.Tensor]
        used_bytes = sum(it.nbytes for it in tensors)
        if len(tensors) < len(users) or _is_worth_sending(storage.nbytes(), used_bytes):
            return self._add(Span(storage, 0, storage.nbytes()), users)
        extents = [
            (first := int(it.storage_offset()) * it.itemsize, first + reach_bytes(it))
            for it in tensors
            if it.numel() != 0
        ] or [(0, 0)]
        start = min(extents)[0] // ALIGNMENT_BYTES * ALIGNMENT_BYTES
        end = max(end for _, end in extents)
        if end > storage.nbytes():
            raise RuntimeError("a tensor of the batch reaches past the end of its storage")
        if _is_worth_sending(end - start, used_bytes):
            return self._add(Span(storage, start, end - start), users)
        for number, tensor in users.items():
            dense = tensor if reach_bytes(tensor) <= tensor.nbytes else tensor.clone()
            self._place(dense.untyped_storage(), {number: dense})

    def _add(self, span: Span, users: dict[int, Any]) -> None:
        for number, it in users.items():
            view: Part = ()
            if type(it) is torch.Tensor:
                offset = max(it.storage_offset() - span.start // it.itemsize, 0)
                view = it.dtype, offset, tuple(it.shape), it.stride()
            self.parts[number] = len(self.spans), *view
        self.spans.append(span)


def pack(batch: Any) -> tuple[memoryview, list[Part], list[Span]]:
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(batch)
    layout = _Layout(pickler.parts)
    return file.getbuffer(), layout.parts, layout.spans


class _Unpickler(pickle.Unpickler):
    part: Callable[[int], Any]

    def find_class(self, module: str, name: str) -> Any:
        is_part = module == __name__ and name == _part.__name__
        return self.part if is_part else super().find_class(module, name)


def unpack(pickled: memoryview, parts: list[Part], storages: list[torch.UntypedStorage]) -> Any:
    def rebuild(span: int, dtype: torch.dtype | None = None, *view: Any) -> Any:
        if dtype is None:
            return storages[span]
        return torch.empty(0, dtype=dtype, device="cpu").set_(storages[span], *view)

    unpickler = _Unpickler(io.BytesIO(pickled))
    unpickler.part = [rebuild(*it) for it in parts].__getitem__
    return unpickler.load()
