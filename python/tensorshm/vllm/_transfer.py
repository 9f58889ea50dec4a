"""The engine's side of weight transfer. An update is one call, so no request sees half of it."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from vllm.distributed.weight_transfer import base
from vllm.model_executor.model_loader.reload import direct, finish_reload, start_reload

from .. import Conflict, Error, InvalidArgument, NotFound, Receiver, Store, Unsupported
from ..torch import receive_weights
from ._entries import connect_for
from ._fingerprint import digest
from ._reloading import INCOMPLETE, OwnWeights
from ._shared_weights import SharedWeights, borrowed_by


@dataclass
class InitInfo(base.WeightTransferInitInfo):
    channel: str
    #: An entry that the trainer keeps meanwhile, to show that both have the same store.
    greeting: str
    #: For each wait for the trainer, in seconds.
    timeout: float | None


@dataclass
class UpdateInfo(base.WeightTransferUpdateInfo):
    #: Each update has one of its own.
    channel: str
    #: A digest of the tensors' names.
    names: str


def digest_of(names: Iterable[str]) -> str:
    return digest(sorted(set(names)))


class TransferEngine(base.WeightTransferEngine):
    init_info_cls = InitInfo
    update_info_cls = UpdateInfo

    def __init__(self, config: Any, vllm_config: Any, device: torch.device, model: Any) -> None:
        super().__init__(config, vllm_config, device, model)
        self._trainer: InitInfo | None = None
        self._rx: Receiver | None = None
        self._own: dict[torch.nn.Module, OwnWeights] = {}

    @functools.cached_property
    def _store(self) -> Store:
        return connect_for(self.vllm_config.load_config)

    def _weights(self) -> SharedWeights | OwnWeights:
        own = OwnWeights(self._store, self.model, self.device)
        return SharedWeights.of(self.model) or self._own.setdefault(self.model, own)

    def init_transfer_engine(self, init_info: InitInfo) -> None:
        if init_info.greeting not in self._store:
            raise NotFound(
                f"the trainer is not connected to this engine's store, {self._store.directory!r}; "
                "run both on one host, with the same TENSORSHM_DIR"
            )
        self._trainer = init_info

    def start_weight_update(self) -> None:
        if self._trainer is None:
            raise InvalidArgument("no trainer has connected; call trainer_init first")
        if SharedWeights.of(self.model) is None and (borrowed := borrowed_by(self.model)):
            raise Unsupported(
                f"the draft model's {min(borrowed)} is its target's shared weight, so it cannot "
                "be updated with --load-format tensorshm"
            )
        self._leave()
        self._rx = self._store.receiver(self._trainer.channel, framework="torch")

    def receive_weights(self, update_info: UpdateInfo) -> None:
        rx, trainer, weights = self._rx, self._trainer, self._weights()
        if rx is None or trainer is None or rx.name != update_info.channel:
            self._leave()
            raise InvalidArgument("this update is not the one that was started; use one trainer")

        names: list[str] = []

        def noting_names(weights: Iterator[tuple[str, torch.Tensor]]) -> Iterator[Any]:
            for name, tensor in weights:
                names.append(name)
                yield name, tensor

        def load_weights(weights: Iterator[tuple[str, torch.Tensor]]) -> None:
            try:
                self.model.load_weights(noting_names(weights))
            except Error:
                raise
            except Exception as error:  # vLLM's checks of a shape have no message.
                raise InvalidArgument(f"vLLM refused {''.join(names[-1:])!r}: {error!r}") from error

        def load() -> str:
            start_reload(self.model)
            # The other way of reloading keeps a layer's tensors until it has them all.
            borrow = direct.reloads_directly(self.model)
            receive_weights(rx, load_weights, timeout=trainer.timeout, borrow=borrow)
            finish_reload(self.model, self.model_config, self.device)
            return digest_of(names)

        try:
            if isinstance(weights, SharedWeights):
                weights.update(update_info.channel, update_info.names, load, self._leave)
            else:
                weights.update(load)
        finally:
            self._leave()

    def finish_weight_update(self) -> None:
        self._leave()
        if self._weights().is_incomplete:
            raise Conflict(INCOMPLETE)

    def _leave(self) -> None:
        """The trainer waits for every receiver that is connected."""
        rx, self._rx = self._rx, None
        if rx is not None:
            rx.close()

    def shutdown(self) -> None:
        self._leave()
        self._trainer = None
