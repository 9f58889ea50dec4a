"""Makes a loaded model from an entry and its record, with no checkpoint."""

import ast
import contextlib
import copy
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from vllm.compilation.wrapper import remove_bytecode_hooks
from vllm.model_executor.model_loader.reload import direct, layerwise
from vllm.model_executor.model_loader.utils import process_weights_after_loading
from vllm.model_executor.utils import weights_already_processed
from vllm.utils.torch_utils import set_default_torch_dtype

from .. import Conflict, Follower
from ._record import RECORD_KEY, Record, Slot, Tags, kind_of, outline, path_of
from ._tensors import Layout, SparingWrites, Storage, attributes, has_storage, rehome

_LARGE_BYTES = 1 << 20


@contextlib.contextmanager
def _weights_on_scratch() -> Iterator[None]:
    """While a model is built, its layers' weights all lie in the memory of the largest so far.

    Unlike on the meta device, everything else comes out as it does in an ordinary load.
    """
    largest: list[Storage] = []

    def overlay(module: torch.nn.Module, name: str, parameter: torch.Tensor) -> None:
        if not hasattr(module, "quant_method") or not has_storage(parameter):
            return
        own = parameter.untyped_storage()
        if not own.resizable() or own.nbytes() < _LARGE_BYTES:
            return
        if not largest or own.nbytes() > largest[0].nbytes() or own.device != largest[0].device:
            largest[:] = [own]
        parameter.data = Layout.of(parameter).view(largest[0][: own.nbytes()])

    with register_module_parameter_registration_hook(overlay):
        yield


@contextlib.contextmanager
def forgotten_on_failure(config: Any) -> Iterator[None]:
    """Layers enter themselves in the configuration, which refuses a second model's."""
    layers = config.compilation_config.static_forward_context
    experts = config.compilation_config.static_all_moe_layers
    known, count = dict(layers), len(experts)
    try:
        yield
    except Exception:
        layers.clear()
        layers.update(known)
        del experts[count:]
        raise


def load_rotary_kernels(device: torch.device) -> None:
    """A model computes its rotary table when it is built, with kernels that the driver loads on
    first use. That is a quarter of an attach, so a thread has it done while vLLM is importing."""

    def compute() -> None:
        steps = torch.arange(0, 8, 2, dtype=torch.float, device=device)
        angles = torch.outer(steps, 1.0 / 10.0 ** (steps / 8))
        torch.cat((angles.cos(), angles.sin()), dim=-1).bfloat16()

    threading.Thread(target=compute).start()


class Attachment:
    def __init__(self, follower: Follower) -> None:
        self.record = Record.decode(follower[RECORD_KEY].cpu().numpy().tobytes())
        #: What the model's tensors get: the entry's own storage, or a copy of a private one.
        self.storages = {key: it.untyped_storage() for key, it in follower.items()}
        on_host = {slot.key for slot in self.record.slots if slot.is_on_host}
        self._shared = [it for key, it in self.storages.items() if key not in self.record.private]
        for key in self.record.private:
            own = follower[key].to("cpu" if key in on_host else None, copy=True)
            self.storages[key] = own.untyped_storage()
        #: The storages that the model was built with, and what has taken their place.
        self._homes: dict[int, Storage] = {}
        self._replaced: list[Storage] = []  # Kept, so that no id is used again.

    def build(
        self, create: Callable[[], torch.nn.Module], model_config: Any, device: torch.device
    ) -> torch.nn.Module:
        """Raises Conflict if the result would differ from the first engine's."""
        with set_default_torch_dtype(model_config.dtype):
            with device, _weights_on_scratch():
                model = create()
            try:
                self._load(model, model_config, device)
            except Exception:
                remove_bytecode_hooks(model)
                raise
        return model.eval()

    def _load(self, model: torch.nn.Module, model_config: Any, device: torch.device) -> None:
        if outline(model) != self.record.outline:
            raise Conflict("the entry's model has other layers or kernels than this engine builds")
        modules = dict(model.named_modules())
        self._tie(modules)
        if direct.direct_reload_enabled():
            direct.track_loaded_params(model)
            direct.record_checkpoint_layout(model)
        for module in modules.values():
            if (info := layerwise.get_layerwise_info(module)).can_load():
                info.reset()  # Online quantisation is waiting for weights.
        self._install(modules, is_final=False)
        rehome(Tags(model, {}).inside(self._objects(modules)), self._homes)
        self._homes, self._replaced = {}, []
        tied = copy.copy(model_config)  # Or vLLM would compare the head with the embedding again.
        tied.word_embeddings_untied_by_checkpoint = False
        with weights_already_processed(), SparingWrites(self._shared):
            process_weights_after_loading(model, tied, device)
        self._finish(model)

    def _tie(self, modules: dict[str, torch.nn.Module]) -> None:
        for position, slot in enumerate(self.record.slots):
            first = self.record.slots[slot.first]
            if slot.first != position and {slot.module, first.module} <= modules.keys():
                tensor = modules[first.module]._parameters.get(first.name)
                if tensor is not None and slot.kind == "parameter":
                    modules[slot.module]._parameters[slot.name] = tensor

    def _install(self, modules: dict[str, torch.nn.Module], *, is_final: bool) -> None:
        placed: dict[int, torch.Tensor] = {}
        taken: set[int] = set()
        for slot in self.record.slots:
            if (module := modules.get(slot.module)) is None:
                continue
            tensor = getattr(module, slot.name, None)
            if slot.first not in placed:
                own = tensor if has_storage(tensor) and id(tensor) not in taken else None
                placed[slot.first] = self._filled(slot, own, is_final)
                taken.add(id(placed[slot.first]))
            if tensor is not placed[slot.first]:
                _put(module, slot, placed[slot.first])

    def _filled(self, slot: Slot, own: Any, is_final: bool) -> torch.Tensor:
        """The model's own object where it has one, since that has the weight's loader."""
        storage = self.storages[slot.key]
        if own is not None:
            if is_final and slot.layout.describes(own, storage):
                return own  # type: ignore[no-any-return]
            layout, built = Layout.of(own), own.untyped_storage()
            if is_final and layout[:2] != slot.layout[:2]:
                raise Conflict(f"vLLM processes {slot.key} again, into another shape or dtype")
            if layout == slot.layout and built.nbytes() == storage.nbytes():
                self._homes[built._cdata] = storage
                self._replaced.append(built)
        view = slot.layout.view(storage)
        is_parameter = slot.kind == "parameter"
        wanted = torch.nn.Parameter if is_parameter else torch.Tensor
        if not isinstance(own, wanted) or own.device != view.device:
            return torch.nn.Parameter(view, requires_grad=False) if is_parameter else view
        if not view.is_floating_point():
            own.requires_grad_(False)
        own.data = view
        return own

    def _objects(self, modules: dict[str, torch.nn.Module]) -> list[Any]:
        return [
            attributes(modules[module]).get(name)
            for module, name, _, tags in self.record.objects
            if tags and module in modules
        ]

    def _finish(self, model: torch.nn.Module) -> None:
        """Gives the model what the record has, and checks what the hooks had to build."""
        record, modules = self.record, dict(model.named_modules())
        needed = {it[0] for it in (*record.slots, *record.objects)} | record.values.keys()
        if missing := needed - modules.keys():
            raise Conflict(f"only loading the checkpoint makes the layer {min(missing)}")
        self._install(modules, is_final=True)
        for module, name in record.removed:
            if module in modules and name in attributes(modules[module]):
                delattr(modules[module], name)
        for module, texts in record.values.items():
            for name, text in texts.items():
                setattr(modules[module], name, ast.literal_eval(text))
        tags = Tags(model, {it._cdata: key for key, it in self.storages.items()})
        for module, name, kind, wanted in record.objects:
            value = attributes(modules[module]).get(name)
            inside = tags.inside(value) if wanted else []
            rehome(inside, self._homes)
            if kind_of(value) != kind or not set(wanted) <= set(map(tags.of, inside)):
                raise Conflict(f"only loading the checkpoint makes {path_of(module, name)} right")


def _put(module: torch.nn.Module, slot: Slot, tensor: torch.Tensor) -> None:
    for registry in vars(module), module._parameters, module._buffers:
        registry.pop(slot.name, None)
    if slot.kind == "parameter":
        module._parameters[slot.name] = tensor  # type: ignore[assignment]
    elif slot.kind == "attribute":
        vars(module)[slot.name] = tensor
    else:
        module.register_buffer(slot.name, tensor, persistent=slot.kind == "buffer")
