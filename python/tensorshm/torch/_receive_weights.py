"""Takes one update of a model's tensors from a channel."""

import collections
import contextlib
import inspect
import math
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator, Iterator
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from .. import Error, InvalidArgument, Message, PeerLost, Receiver
from .._frameworks import framework_named
from ._buckets import KEY, Label, Notes, Piece, decode
from ._overwrite import overwrite

_Runs = Iterator[tuple[Piece, torch.Tensor]]
_NOT_LATER = "`into` must load the weights when it is called, and not later"


class _Update:
    def __init__(self, rx: Receiver, timeout: float | None) -> None:
        self._rx, self._timeout = rx, timeout
        self._whole_tensors = 0
        #: Complete before the first piece.
        self.notes = Notes()
        #: Kept, since the loader that it passes through may catch it.
        self.failure: Error | None = None
        # What is left of an update that failed, or began before this receiver came, is passed over.
        metadata, rx._next_weights = rx._next_weights, None
        while metadata is None or decode(metadata).kind != "start":
            with rx.recv(timeout) as message:
                metadata = message.metadata
        self._last = decode(metadata)
        self.metadata = {key: value for key, value in metadata.items() if key != KEY}

    def _next(self) -> tuple[Message, Label]:
        message = self._rx._receive(self._timeout, None)
        if message is True:
            raise PeerLost("the sender closed before it had sent them all")
        if isinstance(message, bool):
            self._rx._raise_for(False, self._timeout)
        label = decode(message.metadata)
        if (label.update, label.part) == (
            self._last.update,
            self._last.part + 1,
        ) and label.kind != "abort":
            self._last = label
            return message, label
        with message:
            if label.kind == "start":
                self._rx._next_weights = message.metadata
        if label.kind in ("start", "abort"):
            raise PeerLost("the sender failed before it had sent them all")
        raise PeerLost(
            "a message is missing or is another sender's; use one sender at a time, no keep_last, "
            "and mode='broadcast' for several receivers"
        )

    def runs(self) -> _Runs:
        """Each piece with its elements, which are valid until the next is asked for."""
        try:
            while self._last.kind != "end":
                message, label = self._next()
                with message:
                    yield from self._unpack(message, label)
        except Error as error:
            self.failure = self.incomplete(error)
            raise self.failure from None

    def _unpack(self, message: Message, label: Label) -> _Runs:
        if not label.pieces:
            self.notes.add(message.metadata)
            return
        framework, recorded = framework_named("torch"), None
        bucket = framework.take(message._open().tensor("bucket"))
        gpu = bucket.get_device()
        for piece in label.pieces:
            dtype = getattr(torch, piece.dtype)
            end = piece.offset + (piece.stop - piece.start) * dtype.itemsize
            # A loader may change streams between two tensors.
            if gpu >= 0 and (stream := framework.stream_in_use(gpu)) != recorded:
                message._use_on(*(recorded := stream))
            run = bucket[piece.offset : end].view(dtype).detach()
            yield piece, run
            run.set_()  # So that a name that lingers in the caller does not hold the message.
            self._whole_tensors += piece.stop == math.prod(piece.shape)

    def incomplete(self, error: Error) -> Error:
        return type(error)(
            f"the weights are incomplete, and must not be used until another update has come: "
            f"after {self._whole_tensors} tensors, {error}"
        )


class _Lender:
    """Gives views of messages, and copies for as long as the loader holds two of them."""

    def __init__(self) -> None:
        self._lent: list[StorageWeakRef] = []

    def __call__(self, view: torch.Tensor) -> torch.Tensor:
        storage = view.untyped_storage()
        if not self._lent or self._lent[-1].cdata != storage._cdata:
            self._lent = [it for it in self._lent if not it.expired()]
            if len(self._lent) > 1:  # A loop still has the last tensor of the message before.
                return view.clone()
            self._lent.append(StorageWeakRef(storage))
        return view


def _whole_tensors(runs: _Runs, borrow: bool) -> Iterator[tuple[str, torch.Tensor]]:
    """A loader that kept views of many messages would leave the sender no space."""
    hand_over = _Lender() if borrow else torch.Tensor.clone
    for piece, run in runs:
        if piece.start == 0 and piece.stop == math.prod(piece.shape):
            yield piece.name, hand_over(run.view(piece.shape))
            continue
        if piece.start == 0:
            whole = torch.empty(piece.shape, dtype=run.dtype, device=run.device)
        whole.view(-1)[piece.start : piece.stop].copy_(run)
        if piece.stop == whole.numel():
            yield piece.name, whole
            del whole


def receive_weights(
    rx: Receiver,
    into: torch.nn.Module | Callable[[Iterator[tuple[str, torch.Tensor]]], Any],
    *,
    timeout: float | None = None,
    borrow: bool = False,
) -> dict[str, str]:
    """Takes one update from `send_weights`, and returns its metadata.

    `into` is a module, whose tensors are overwritten in place on the current stream, or a function
    that takes an iterator of whole `(name, tensor)` pairs. `timeout` is for each wait. An error in
    the middle, such as PeerLost, says that the weights are incomplete. With `borrow`, the function
    gets views of the channel where it can, and must not write to them.
    """
    if not callable(into):
        raise InvalidArgument(
            "`into` must be a module, or a function that takes (name, tensor) pairs"
        )
    if inspect.isgeneratorfunction(into) or inspect.iscoroutinefunction(into):
        raise InvalidArgument(_NOT_LATER)
    update = _Update(rx, timeout)
    runs = update.runs()
    try:
        with torch.no_grad():
            if isinstance(into, torch.nn.Module):
                try:
                    overwrite(into, runs, update.notes)
                except InvalidArgument as error:
                    raise update.incomplete(error) from None
            elif isinstance(
                into(_whole_tensors(runs, borrow)), (Generator, AsyncGenerator, Coroutine)
            ):
                raise update.incomplete(InvalidArgument(_NOT_LATER))
    except Exception:
        if update.failure is None:
            # The sender must not wait for ever for a receiver that has stopped reading.
            with contextlib.suppress(Error):
                collections.deque(runs, maxlen=0)
        raise
    collections.deque(runs, maxlen=0)  # What a loader did not want.
    if update.failure is not None:
        raise update.failure
    return update.metadata
