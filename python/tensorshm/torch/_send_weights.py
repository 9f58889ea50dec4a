"""Streams a model's tensors into a channel."""

import contextlib
import inspect
import itertools
import json
import os
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from .. import Error, InvalidArgument, Reservation, Sender
from .._arguments import dtype_name, metadata_dict
from .._frameworks import framework_named
from .._sources import check_torch
from ._buckets import ALIGNMENT_BYTES, KEY, LABEL_BYTES, Label, Notes, Piece

_BUCKETS_IN_FLIGHT = 4
_LABEL_ROOM = {KEY: " " * (LABEL_BYTES + 256)}


class _Packer:
    """Fills one bucket after another."""

    def __init__(self, tx: Sender, timeout: float | None) -> None:
        self._tx, self._timeout = tx, timeout
        self._update = os.urandom(8).hex()
        self._parts = itertools.count()
        share = tx._capacity // min(_BUCKETS_IN_FLIGHT, max(tx._depth - 1, 1))
        self._specs = {"bucket": (max(share - share % 16, 16), "uint8")}
        self._open: Reservation | None = None
        self._last: Reservation | None = None
        self._started = False
        self._stream: tuple[int, Any] | None = None
        self._bytes = torch.empty(0, dtype=torch.uint8)
        self._pieces: list[Piece] = []
        self._used = self._label_bytes = 0

    def _label(self, kind: Any, pieces: list[Piece]) -> dict[str, str]:
        return Label(self._update, next(self._parts), kind, pieces).encode()

    def start(self, metadata: Mapping[str, str], notes: Notes) -> None:
        # Taken first, so that there is room to tell of a failure even when the channel is full.
        if self._tx._depth > 1:
            self._last = self._tx.reserve({}, metadata=_LABEL_ROOM, timeout=self._timeout)
        self._tx.send({}, metadata={**metadata, **self._label("start", [])}, timeout=self._timeout)
        self._started = True
        for part in notes.encode():
            self._tx.send({}, metadata=part | self._label("bucket", []), timeout=self._timeout)

    def _end(self, kind: Any, timeout: float | None) -> None:
        with self._last or self._tx.reserve({}, metadata=_LABEL_ROOM, timeout=timeout) as last:
            last._relabel(self._label(kind, []))

    def finish(self) -> None:
        self._flush()
        self._end("end", self._timeout)

    def abort(self) -> None:
        if self._open is not None:
            self._open.close()
        if self._started:
            with contextlib.suppress(Error):
                self._end("abort", 0)
        elif self._last is not None:
            self._last.close()

    def add(self, name: str, tensor: torch.Tensor, dtype: torch.dtype) -> None:
        """Copies all of it before returning, as an iterator may use its memory again."""
        size, count, start = dtype.itemsize, tensor.numel(), 0
        label_bytes = len(json.dumps(name)) + 20 * tensor.dim() + 100
        if label_bytes > LABEL_BYTES:
            raise InvalidArgument(f"the name {name[:40]!r}... is too long")
        flat = None
        while True:
            room = (len(self._bytes) - self._used) // size
            if (
                self._open is None
                or room < min(count - start, 1)
                or self._label_bytes + label_bytes > LABEL_BYTES
                or room < count <= len(self._bytes) // size // 2  # So that it can be borrowed.
            ):
                self._next_bucket()
                continue
            # The iterator may change streams between two tensors.
            gpu = self._bytes.get_device()
            if gpu >= 0 and (stream := framework_named("torch").stream_in_use(gpu)) != self._stream:
                self._open._use_on(*stream)
                self._stream = stream
            stop = min(count, start + room)
            place = self._bytes[self._used : self._used + (stop - start) * size].view(dtype)
            if stop - start == count:
                place.view(tensor.shape).copy_(tensor)
            else:
                flat = tensor.reshape(-1) if flat is None else flat
                place.copy_(flat[start:stop])
            shape = list(tensor.shape)
            self._pieces.append(Piece(name, dtype_name(dtype), shape, start, stop, self._used))
            end = self._used + place.nbytes
            self._used = min(end + -end % ALIGNMENT_BYTES, len(self._bytes))
            self._label_bytes += label_bytes
            if (start := stop) == count:
                return

    def _next_bucket(self) -> None:
        self._flush()
        self._open = self._tx.reserve(
            self._specs, framework="torch", metadata=_LABEL_ROOM, timeout=self._timeout
        )
        self._bytes = self._open["bucket"]
        self._pieces, self._used, self._label_bytes, self._stream = [], 0, 0, None

    def _flush(self) -> None:
        if self._open is not None:
            self._open._relabel(self._label("bucket", self._pieces))
            self._open.commit()
            self._open = None


def _checked(item: Any) -> tuple[str, torch.Tensor]:
    if not (isinstance(item, (tuple, list)) and len(item) == 2 and isinstance(item[0], str)):
        raise InvalidArgument(
            "send_weights takes (name, tensor) pairs, as named_parameters() gives"
        )
    name, tensor = item
    try:
        if not isinstance(tensor, torch.Tensor):
            raise InvalidArgument(f"a {type(tensor).__name__} is not a PyTorch tensor")
        check_torch(torch, tensor)
    except InvalidArgument as error:
        raise InvalidArgument(f"tensor {name!r}: {error}") from None
    return name, tensor.detach()


def _dropped_ties(named_tensors: Any) -> dict[str, str]:
    """`named_parameters()` gives a tied weight under its first name alone."""
    if getattr(named_tensors, "gi_code", None) is not torch.nn.Module.named_parameters.__code__:
        return {}
    call = inspect.getgeneratorlocals(named_tensors)
    if not call.get("remove_duplicate"):
        return {}
    firsts: dict[int, str] = {}
    every = torch.nn.Module.named_parameters(call["self"], call["prefix"], call["recurse"], False)
    return {name: first for name, it in every if (first := firsts.setdefault(id(it), name)) != name}


def send_weights(
    tx: Sender,
    named_tensors: Iterable[tuple[str, torch.Tensor]] | Mapping[str, torch.Tensor],
    *,
    dtype: torch.dtype | str | None = None,
    metadata: Mapping[str, str] | None = None,
    timeout: float | None = None,
) -> None:
    """Sends one update to `receive_weights`, within the sender's capacity whatever its size.

    It takes one tensor at a time from `named_tensors`, and converts floating-point ones to `dtype`.
    `timeout` is for each wait for space.
    """
    wanted = None
    with contextlib.suppress(TypeError):  # The check below has the message.
        wanted = getattr(torch, dtype_name(dtype), None)
    if dtype is not None and not (isinstance(wanted, torch.dtype) and wanted.is_floating_point):
        raise InvalidArgument(f"dtype must be a floating-point type, not {dtype!r}")
    if KEY in (metadata := metadata_dict(metadata)):
        raise InvalidArgument(f"the metadata key {KEY!r} is taken")
    if isinstance(named_tensors, torch.nn.Module) or not isinstance(named_tensors, Iterable):
        raise InvalidArgument("pass (name, tensor) pairs, such as a module's named_parameters()")
    notes = Notes(_dropped_ties(named_tensors), wanted is not None and wanted.itemsize == 1)
    pairs = map(
        _checked, named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors
    )
    pair = next(pairs, None)
    if pair is not None:
        tx._decide(str(pair[1].device))
    packer = _Packer(tx, timeout)
    try:
        packer.start(metadata, notes)
        while pair is not None:
            name, tensor = pair
            packer.add(
                name, tensor, wanted if wanted and tensor.is_floating_point() else tensor.dtype
            )
            del pair, tensor  # Before the iterator makes the next.
            pair = next(pairs, None)
        packer.finish()
    except BaseException:
        packer.abort()
        raise
