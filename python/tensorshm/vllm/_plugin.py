"""Registers with vLLM. A version that lacks a hook is told so when it asks for us, not before."""

import contextlib
import functools
import importlib
import pkgutil
from typing import Any

from .. import Unsupported

NAME = "tensorshm"
_LOADERS = "vllm.model_executor.model_loader"
_TRANSFER = "vllm.distributed.weight_transfer"
_CONNECTORS = "vllm.distributed.kv_transfer.kv_connector"
_RELOADING = [
    f"{_LOADERS}.reload:start_reload",
    f"{_LOADERS}.reload:finish_reload",
    f"{_LOADERS}.reload.direct:reloads_directly",
    f"{_LOADERS}.reload.layerwise:max_layer_reload_bytes",
    f"{_LOADERS}.reload.types:WeightReloadValidator",
    f"{_LOADERS}.weight_utils:finalize_model_weights",
    "vllm.model_executor.utils:weights_already_processed",
]
_HOOKS = {
    "loader": [
        f"{_LOADERS}:BaseModelLoader.get_external_weight_memory",
        f"{_LOADERS}:BaseModelLoader.create_model",
        f"{_LOADERS}:BaseModelLoader.on_sleep",
        f"{_LOADERS}:BaseModelLoader.on_wake_up",
        f"{_LOADERS}:BaseModelLoader.reload_model",
        f"{_LOADERS}:bind_model_loader",
        f"{_LOADERS}.reload.direct:record_checkpoint_layout",
        "vllm.device_allocator.sleep_mode_backend:CuMemBackend",
        *_RELOADING,
    ],
    "weight transfer": [
        f"{_TRANSFER}.base:WeightTransferEngine.start_weight_update",
        f"{_TRANSFER}.base:WeightSource.iter_full",
        f"{_TRANSFER}.factory:WeightTransferTrainerFactory",
        *_RELOADING,
    ],
    "KV connector": [
        f"{_CONNECTORS}.v1.base:KVConnectorBase_V1.bind_kv_cache_manager",
        f"{_CONNECTORS}.v1.base:KVConnectorBase_V1.set_xfer_handshake_metadata_pp_aware",
        f"{_CONNECTORS}.v1.base:KVConnectorWorkerMetadata",
        f"{_LOADERS}.reload.direct:direct_reload_enabled",
        "vllm.v1.core.kv_cache_utils:generate_block_hash_extra_keys",
        "vllm.v1.engine.core:EngineCore.collective_rpc",
        "vllm.v1.engine.core:EngineCore.reset_encoder_cache",
        "vllm.v1.engine.core:EngineCore.reset_prefix_cache",
        "vllm.v1.kv_cache_layout:KVCacheLayout.is_block_compact",
        "vllm.v1.metrics.cache_hit_source:CacheHitSource",
    ],
}


def require(feature: str) -> None:
    for hook in _HOOKS[feature]:
        try:
            pkgutil.resolve_name(hook)
        except (ImportError, AttributeError) as error:
            version = importlib.import_module("vllm").__version__
            raise Unsupported(
                f"vLLM {version} lacks {hook.replace(':', '.')}, which tensorshm's {feature} "
                "needs; it is tested with vLLM 0.36"
            ) from error


def _class_or_refusal(feature: str, module: str, name: str, base: type = object) -> Any:
    try:
        require(feature)
    except Unsupported:
        return type(name, (base,), {"__new__": lambda *_, **__: require(feature)})
    return getattr(importlib.import_module(module, __package__), name)


@functools.cache
def register() -> None:
    """The entry point, which vLLM calls in each of its processes."""
    from vllm.model_executor import model_loader

    loader = _class_or_refusal("loader", "._loader", "Loader", model_loader.BaseModelLoader)
    model_loader.register_model_loader(NAME)(loader)
    with contextlib.suppress(ImportError, AttributeError):  # Then vLLM has no such option.
        factories = importlib.import_module(f"{_TRANSFER}.factory")
        engine = _class_or_refusal("weight transfer", "._transfer", "TransferEngine")
        factories.WeightTransferEngineFactory.register_engine(NAME, engine)
        factories.WeightTransferTrainerFactory.register_engine(
            NAME, f"{__package__}._trainer", "Trainer"
        )
    with contextlib.suppress(ImportError, AttributeError):
        connectors = importlib.import_module(f"{_CONNECTORS}.factory").KVConnectorFactory
        connectors.register_connector("TensorshmConnector", __package__, "TensorshmConnector")
