"""The load format: the first engine loads as usual and publishes, and later ones attach."""

import contextlib
import dataclasses
import functools
import gc
import os
from pathlib import Path
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.model_executor.model_loader import DefaultModelLoader, bind_model_loader

from .. import Error, InvalidArgument, NotFound, Unsupported
from . import _publish
from ._attach import Attachment, forgotten_on_failure, load_rotary_kernels
from ._entries import Tenancy, connect_for, remove_superseded
from ._fingerprint import Checkpoint, Fingerprint, fingerprint
from ._log import logger
from ._plugin import NAME
from ._ranks import Ranks
from ._recorder import Recorder
from ._room import evict_for
from ._shared_weights import SharedWeights, borrowed_by
from ._sleep import Sleeper

#: What `get_external_weight_memory` found, for the loader that vLLM makes next. By the
#: configuration's id. It holds the entry, which has been counted and so must stay on the GPU.
_found: dict[int, tuple[Fingerprint, Tenancy | None]] = {}


def _device_of(config: Any) -> torch.device:
    device = torch.device(config.load_config.device or config.device_config.device)
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def _check_configuration(config: Any, model_config: Any) -> None:
    parallel, offload = config.parallel_config, config.offload_config
    transfer = config.weight_transfer_config
    # A draft model comes after its target, and some come with a configuration of their own.
    is_second = (
        config.compilation_config.static_forward_context or model_config is not config.model_config
    )
    obstacles = {
        "it is a draft model": config.speculative_config and is_second,
        "expert load balancing writes to them": parallel.enable_eplb or parallel.enable_elastic_ep,
        "they are offloaded": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
        "another weight transfer back end writes to them": transfer and transfer.backend != NAME,
        "vLLM's model sharing exports them": config.model_share_config is not None,
        "another sleep back end saves them": model_config.sleep_mode_backend not in ("cumem", NAME)
        or model_config.checkpoint_prepare_on_startup,
        "the device is no GPU or CPU": _device_of(config).type not in ("cuda", "cpu"),
    }
    for reason, holds in obstacles.items():
        if holds:
            raise Unsupported(reason)


def _say_why(model_config: Any, error: Exception) -> None:
    cause = error if isinstance(error, Error) else f"{type(error).__name__}: {error}"
    line = " ".join(str(cause).split())
    logger.warning("tensorshm: the weights of %r are not shared: %s", model_config.model, line)


class Loader(DefaultModelLoader):
    def __init__(self, load_config: Any) -> None:
        options = load_config.model_loader_extra_config
        if not isinstance(options, dict) or not isinstance(options.get("directory", ""), str):
            raise InvalidArgument(
                "--model-loader-extra-config must be an object, and its directory a string"
            )
        others = {key: value for key, value in options.items() if key != "directory"}
        ordinary = dataclasses.replace(
            load_config, load_format="auto", model_loader_extra_config=others
        )
        super().__init__(ordinary)
        self._connect = functools.cache(functools.partial(connect_for, load_config))
        self._recorder: Recorder | None = None
        self._sleeper: Sleeper | None = None

    def _checkpoint(self, model_config: Any) -> Checkpoint:
        """It downloads what an ordinary load would, so a branch that has moved on is seen."""
        model, revision = model_config.model, model_config.revision
        folder, files, *_ = self._prepare_weights(model, None, revision, True, None)
        source = os.path.realpath(model) if os.path.isdir(model) else model
        is_pinned = revision not in (None, "main") and not os.path.isdir(model)
        return Checkpoint(f"{source}@{revision}" if is_pinned else source, Path(folder), files)

    def _fingerprint(self, config: Any) -> Fingerprint:
        with set_current_vllm_config(config):
            found = fingerprint(config, self._checkpoint(config.model_config), _device_of(config))
        remove_superseded(self._connect(), found.metadata)
        return found

    def _open(self, name: str, device: torch.device) -> Tenancy | None:
        try:
            return Tenancy(self._connect(), name, device)
        except NotFound:
            return None

    def get_external_weight_memory(self, vllm_config: Any) -> int:
        """vLLM measures the free memory next, so idle entries give way to its budget here."""
        device, nbytes = _device_of(vllm_config), 0
        with contextlib.suppress(Exception):  # Loading meets it again, and says so.
            _check_configuration(vllm_config, vllm_config.model_config)
            load_rotary_kernels(device)
            found = self._fingerprint(vllm_config)
            tenancy = self._open(found.name, device)
            _found[id(vllm_config)] = found, tenancy
            nbytes = tenancy.follower.nbytes if tenancy else 0
        with contextlib.suppress(Error):
            share = vllm_config.cache_config.resolved_gpu_memory_utilization
            budget = int(share * torch.cuda.mem_get_info(device)[1])
            evict_for(self._connect(), device, budget - nbytes)
        return nbytes

    def create_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        model = super().create_model(vllm_config, model_config, prefix)
        if self._recorder is not None:
            self._recorder.start(model)
        return model

    def load_model(self, vllm_config: Any, model_config: Any, prefix: str = "") -> Any:
        ordinary = functools.partial(super().load_model, vllm_config, model_config, prefix)
        found, tenancy = _found.pop(id(vllm_config), (None, None))
        device, ranks = _device_of(vllm_config), Ranks.at_start()
        with contextlib.ExitStack() as turn:
            try:
                _check_configuration(vllm_config, model_config)
                found = ranks.together(lambda: found or self._fingerprint(vllm_config))
                name = found.name
                say = functools.partial(
                    logger.info, "tensorshm: waiting for the loader of %s", name
                )
                turn.enter_context(ranks.turn(self._connect(), name, say))
                tenancy = ranks.together(lambda: tenancy or self._open(name, device))
                if ranks.all(tenancy is not None) and tenancy is not None:
                    turn.close()
                    return self._attach(vllm_config, prefix, found, tenancy)
            except Exception as error:
                _say_why(model_config, error)
                found = None
            if tenancy is not None:
                tenancy.follower.sleep()
                gc.collect()
            return self._load_first(vllm_config, ordinary, found) if found else ordinary()

    def _attach(self, config: Any, prefix: str, found: Fingerprint, tenancy: Tenancy) -> Any:
        device = _device_of(config)
        create = functools.partial(self.create_model, config, config.model_config, prefix)

        def attach() -> tuple[Attachment, torch.nn.Module]:
            attachment = Attachment(tenancy.follower)
            return attachment, attachment.build(create, config.model_config, device)

        with forgotten_on_failure(config):
            attachment, model = Ranks.at_start().together(attach)
        torch.accelerator.empty_cache()
        weights = SharedWeights(model, tenancy, attachment.record, attachment.storages, device)
        logger.info("tensorshm: attached to %s", found.name)
        return self._bind(config, model, weights)

    def _load_first(self, config: Any, ordinary: Any, found: Fingerprint) -> Any:
        device, ranks, store = _device_of(config), Ranks.at_start(), self._connect()
        path = config.model_config.model
        with contextlib.ExitStack() as held:
            with _publish.returning_memory(config, device):
                self._recorder = recorder = Recorder()
                model = ordinary()
                self._recorder = None
                try:
                    recording = ranks.together(lambda: recorder.finish(model, path, device))
                    ranks.together(lambda: _publish.put(store, found, recording, device))
                    ranks.together(lambda: held.enter_context(store.get(found.name)))
                except Exception as error:
                    _say_why(config.model_config, error)
                    return model
                _publish.free_own(recording)
            tenancy = Tenancy(store, found.name, device)
        storages = _publish.move_onto(tenancy, recording)
        logger.info("tensorshm: published the weights as %s", found.name)
        return self._bind(
            config, model, SharedWeights(model, tenancy, recording.record, storages, device)
        )

    def _bind(self, config: Any, model: torch.nn.Module, weights: SharedWeights) -> torch.nn.Module:
        def files_now() -> str:
            return self._checkpoint(config.model_config).state()

        def reload() -> None:
            with set_current_vllm_config(config):
                self.reload_model(config, config.model_config, model)

        self._sleeper = Sleeper(weights, config.model_config, files_now, reload)
        bind_model_loader(model, self)
        return model

    def on_sleep(self, level: int) -> None:
        if self._sleeper is not None:
            self._sleeper.sleep(level)

    def on_wake_up(self, tags: list[str] | None) -> None:
        if self._sleeper is not None:
            self._sleeper.finish_waking(tags)

    def reload_model(self, vllm_config: Any, model_config: Any, model: Any, **options: Any) -> None:
        # A new one, since a loader keeps what it has learnt about a load.
        loader = DefaultModelLoader(self.load_config)
        load = functools.partial(loader.reload_model, vllm_config, model_config, model, **options)
        if (weights := SharedWeights.of(model)) is not None:
            return weights.reload(self._checkpoint(model_config).state(), load)
        # vLLM reloads the target next, whose values win for what a draft model borrows.
        borrowed = [(it, it.data) for it in borrowed_by(model).values()]
        try:
            for parameter, data in borrowed:
                parameter.data = data.clone()
            load()
        finally:
            for parameter, data in borrowed:
                parameter.data = data
