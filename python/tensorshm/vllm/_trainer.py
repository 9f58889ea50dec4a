"""The trainer's side of weight transfer."""

import collections
import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass
from typing import Any, ClassVar

import torch
from vllm.distributed.weight_transfer import base

from .. import Closed, InvalidArgument, Sender, Store, connect
from ..torch import send_weights
from ._entries import PREFIX
from ._plugin import NAME
from ._transfer import InitInfo, UpdateInfo, digest_of


@dataclass
class TensorshmTrainerInitInfo(base.TrainerInitInfo):
    """For vLLM's `WeightTransferTrainerFactory.trainer_init`, whose client may be a list."""

    backend: ClassVar[str] = NAME
    #: All the memory that the trainer needs for an update, whatever the model's size.
    buffer_bytes: int = 1 << 30
    #: Where that buffer lies, which each engine must be able to see. None is with the weights.
    device: str | None = None
    #: The store's, as for `connect`.
    directory: str | None = None
    #: In seconds, for each wait of one side for the other.
    timeout: float | None = 300


class Trainer(base.TrainerWeightTransferEngine):
    init_info_cls = TensorshmTrainerInitInfo

    def __init__(self, info: TensorshmTrainerInitInfo, client: Any, source: Any) -> None:
        super().__init__(client=client, source=source, is_sender=info.is_sender, rank=info.rank)
        self._info = info
        self._clients = list(client) if isinstance(client, (list, tuple)) else [client]

    @classmethod
    def trainer_init(cls, init_info: Any, *, client: Any, source: Any = None) -> "Trainer":
        if source is None or not source.implements_iter_full():
            raise InvalidArgument("pass a source that has iter_full, such as ModuleSource(model)")
        if len(source.owned_names(0)) != len(source.metadata):
            raise InvalidArgument("the trainer's rank 0 sends, so it must own every parameter")
        trainer = cls(init_info, client, source)
        if not trainer._clients:
            raise InvalidArgument("the list of clients is empty")
        if trainer.is_sender:
            trainer._greet()
            trainer._each(_call_off)
        return trainer

    @functools.cached_property
    def _store(self) -> Store:
        return connect(self._info.directory)

    def _greet(self) -> str:
        """Gives a new channel's name. An engine may have restarted since the last time."""
        channel = f"{PREFIX}update-{os.urandom(8).hex()}"
        info = InitInfo(channel, f"{channel}/greeting", self._info.timeout)
        self._store.put(info.greeting, {}, transient=True)
        try:
            self._each(lambda client: client.init_weight_transfer_engine(asdict(info)))
        finally:
            self._store.remove(info.greeting)
        return channel

    def _each(self, call: Callable[[Any], None]) -> None:
        if len(self._clients) == 1:
            return call(self._clients[0])
        with ThreadPoolExecutor(len(self._clients)) as threads:
            list(threads.map(call, self._clients))

    def send_weights(self, weight_version: str | None = None) -> None:
        """Call it on every rank. It returns once every engine has the weights."""
        tensors = iter(self.source.iter_full())
        try:
            if self.is_sender:
                self._update(tensors, weight_version)
        finally:
            # The source may run collectives, which every rank must join.
            collections.deque(tensors, maxlen=0)

    def _update(self, tensors: Iterator[tuple[str, torch.Tensor]], version: str | None) -> None:
        info = UpdateInfo(self._greet(), digest_of(it.name for it in self.source.metadata))
        capacity = self._info.buffer_bytes
        try:
            with self._store.sender(
                info.channel, device=self._info.device, capacity=capacity, mode="broadcast"
            ) as tx:
                self._each(lambda client: client.start_weight_update())
                self._stream(tx, tensors, asdict(info))
        except Exception:
            self._each(_call_off)
            raise
        self._each(lambda client: client.finish_weight_update(version))

    def _stream(self, tx: Sender, tensors: Any, info: dict[str, Any]) -> None:
        """Each engine's call lasts while the weights flow. A failure ends the channel."""

        def end_on_failure(call: Future[Any]) -> None:
            if call.exception() is not None:
                failures.append(call)
                tx.close()

        failures: list[Future[Any]] = []
        with ThreadPoolExecutor(len(self._clients)) as threads:
            for client in self._clients:
                threads.submit(client.update_weights, info).add_done_callback(end_on_failure)
            with tx:
                try:
                    send_weights(tx, tensors, timeout=self._info.timeout)
                except Closed:
                    if not failures:
                        raise
        for call in failures:
            call.result()

    def shutdown(self) -> None:
        if self.is_sender:
            self._store.close()


def _call_off(client: Any) -> None:
    """Ends an update that was left open, so that an engine that kept its weights is ready again.

    vLLM has no call to ask with, and refuses to start an update twice.
    """
    for call in client.start_weight_update, client.finish_weight_update:
        with contextlib.suppress(Exception):
            call()
