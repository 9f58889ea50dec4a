"""Runs vLLM's reloading of a model so that a failure leaves a model that can run."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from vllm.model_executor.model_loader.reload import finish_reload, layerwise
from vllm.model_executor.model_loader.weight_utils import finalize_model_weights
from vllm.model_executor.utils import weights_already_processed

from .. import Error, Store
from ._log import logger
from ._ranks import Ranks
from ._room import evict_for, has_room
from ._tensors import SparingWrites, Storage, bytes_of, has_storage, is_loadable

_REGISTRIES = "_parameters", "_buffers", "_non_persistent_buffers_set"


class Structure:
    """A model's Python side. Reloading takes that apart, and only its end puts it together."""

    def __init__(self, model: torch.nn.Module) -> None:
        self._modules = list(model.modules())
        self._parts: list[tuple[Any, Any]] = []
        self._tensors: list[tuple[Any, torch.Tensor]] = []
        for module in self._modules:
            own = vars(module)
            parts = [own, *(own[name] for name in _REGISTRIES)]
            if method := own.get("quant_method") or module._modules.get("quant_method"):
                parts.append(vars(method))
            for tensor in module._parameters.values():
                if tensor is not None and has_storage(tensor):
                    self._tensors.append((tensor, tensor.data))
                    parts.append(vars(tensor))
            self._parts += [(part, part.copy()) for part in parts]

    def restore(self) -> None:
        for part, content in self._parts:
            part.clear()
            part.update(content)
        for tensor, data in self._tensors:
            tensor.data = data
        for module in self._modules:
            layerwise.get_layerwise_info(module).reset()
        finish_reload(torch.nn.Module(), None, None)  # vLLM notes for the process that one runs.


def working_bytes(model: torch.nn.Module) -> int:
    """What reloading takes besides the weights: a layer as it comes, and as it is processed."""
    return 2 * int(layerwise.max_layer_reload_bytes(model))


def rebuild_derived(model: torch.nn.Module, read_only: Iterable[Storage] = ()) -> None:
    """What vLLM does after it has been given weights that are processed already."""
    with torch.no_grad(), weights_already_processed(), SparingWrites(read_only):
        finalize_model_weights(model)


@contextlib.contextmanager
def explained(outcome: Callable[[], str]) -> Iterator[None]:
    """Has a failure say what became of the weights."""
    try:
        yield
    except Exception as error:
        # receive_weights cannot know that the old weights were kept.
        cause = str(error).partition("until another update has come: ")[2]
        kind = type(error) if isinstance(error, Error) else Error
        message = f"{outcome()}: {cause or f'{type(error).__name__}: {error}'}"
        logger.error("%s", message)
        raise kind(message) from error


KEPT = "the update failed, and the engine keeps its old weights"
INCOMPLETE = "the engine's weights are incomplete, and must not be used until an update succeeds"


class OwnWeights:
    """The weights of a model that was loaded in the ordinary way."""

    def __init__(self, store: Store, model: torch.nn.Module, device: torch.device) -> None:
        self._store, self._model, self._device = store, model, device
        self.is_incomplete = False

    def update(self, load: Callable[[], object]) -> None:
        """Keeps a copy meanwhile if there is room for one."""
        ranks = Ranks.of_engine()
        storages = {
            tensor.untyped_storage()._cdata: tensor.untyped_storage()
            for module in self._model.modules()
            for name, tensor in (module._parameters | module._buffers).items()
            if tensor is not None and has_storage(tensor) and is_loadable(module, name)
        }
        weights = list(map(bytes_of, storages.values()))
        backup = self._copy_of(weights)
        structure = Structure(self._model)  # While the GPU copies.
        is_backed_up = ranks.all(backup is not None)
        with explained(lambda: INCOMPLETE if self.is_incomplete else KEPT):
            try:
                ranks.together(load)
                self.is_incomplete = False
            except BaseException:
                structure.restore()
                self.is_incomplete |= not is_backed_up
                if backup is not None:
                    torch._foreach_copy_(weights, backup)
                    rebuild_derived(self._model)
                raise
            finally:
                del backup
                torch.accelerator.empty_cache()

    def _copy_of(self, weights: list[torch.Tensor]) -> list[torch.Tensor] | None:
        sizes = [-(-len(it) // 256) * 256 for it in weights]  # Aligned copies are faster.
        needed = sum(sizes) + working_bytes(self._model)
        if not has_room(self._store, self._device, needed):
            return None
        evict_for(self._store, self._device, needed)
        try:
            parts = torch.empty(sum(sizes), dtype=torch.uint8, device=self._device).split(sizes)
        except torch.OutOfMemoryError:
            return None
        return [part[: len(it)].copy_(it) for part, it in zip(parts, weights, strict=True)]
