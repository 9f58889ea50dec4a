"""The connector's options, the engines that it refuses, and the cache that it opens."""

import contextlib
import os
from typing import Any

import torch
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, HiddenStateCacheSpec

from ... import Cache, Conflict, InvalidArgument, NotFound, OutOfMemory, Store, Unsupported, connect

_OPTIONS = {"capacity": (int, str), "directory": (str,), "name": (str,)}
_GIB = 1 << 30


def _refuse_any(config: Any, obstacles: dict[str, Any]) -> None:
    model = config.model_config
    for reason, holds in obstacles.items():
        if holds:
            raise Unsupported(
                f"TensorshmConnector cannot cache {model.model!r}, a {model.architecture}: "
                f"{reason}; start it without --kv-transfer-config"
            )


def _check_options(config: Any) -> None:
    for name, value in config.kv_transfer_config.kv_connector_extra_config.items():
        if name not in _OPTIONS:
            raise InvalidArgument(
                f"TensorshmConnector has no option {name!r}; it has {', '.join(_OPTIONS)}"
            )
        if type(value) not in _OPTIONS[name]:
            kinds = " or ".join(it.__name__ for it in _OPTIONS[name])
            raise InvalidArgument(f"TensorshmConnector's {name} must be {kinds}, not {value!r}")


def check_engine(config: Any) -> None:
    model, parallel = config.model_config, config.parallel_config
    is_split = (
        max(parallel.decode_context_parallel_size, parallel.prefill_context_parallel_size) > 1
    )
    is_launched = parallel.distributed_executor_backend == "external_launcher"
    is_nested = config.kv_transfer_config.kv_connector == "MultiConnector"
    _refuse_any(
        config,
        {
            "it cannot vouch for the blocks that others in a MultiConnector load": is_nested,
            "it has recurrent layers, as Mamba does": model.is_hybrid or model.is_attention_free,
            "it is a diffusion model": model.is_diffusion,
            "its attention or pooling bars prefix caching": not model.is_prefix_caching_supported,
            "HiSparse keeps its cache": config.attention_config.hisparse_config is not None,
            "context parallelism splits its blocks": is_split,
            "its ranks each have a scheduler": is_launched and parallel.world_size > 1,
            "its ranks are on several hosts": parallel.nnodes > parallel.data_parallel_size,
        },
    )
    _check_options(config)


def check_blocks(config: Any, kv_cache: Any) -> None:
    groups = kv_cache.kv_cache_groups
    _refuse_any(config, {f"its layers have {len(groups)} kinds of cache": len(groups) != 1})
    manager, layout = groups[0].manager_cls, config.cache_config.get_resolved_kv_cache_layout()
    odd = [
        type(it).__name__
        for it in groups[0].kv_cache_specs.values()
        if not isinstance(it, AttentionSpec) or isinstance(it, HiddenStateCacheSpec)
    ]
    _refuse_any(
        config,
        {
            f"its blocks are under vLLM's {manager.__name__}, which does not keep whole prefixes": (
                manager is not FullAttentionManager
            ),
            f"a layer's cache is a {''.join(odd[:1])}": odd,
            f"the layout {layout.name} scatters each block, and LBHNC would not": (
                not layout.is_block_compact
            ),
        },
    )


def preferred_layout(config: Any) -> str | None:
    """With a block's layers side by side, the copy engine saves it, at no cost to the model.

    Kernels may split the blocks of MLA and large ones, which vLLM refuses in that layout.
    """
    if torch.version.hip:  # Its own attention prefers a layout that scatters each block.
        return "LBHNC"
    may_be_split = config.model_config.use_mla or config.cache_config.block_size > 64
    return None if may_be_split or config.device_config.device_type != "cuda" else "BLHNC"


def _default_capacity(store: Store) -> int:
    """An eighth of the host's memory, and at most half of what the daemon's limit allows."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limit = store.usage()["cpu"].limit_bytes
    return min(memory // 8, 128 * _GIB, memory if limit is None else limit // 2)


def open_cache(config: Any, block_bytes: int) -> Cache:
    """Engines and ranks whose blocks have the same size share one, and so share its capacity."""
    options = config.kv_transfer_config.kv_connector_extra_config
    name = f"{options.get('name', 'vllm/kv')}/{block_bytes}"
    with connect(options.get("directory")) as store:
        if "capacity" in options:
            try:
                return store.cache(name, block_bytes=block_bytes, capacity=options["capacity"])
            except Conflict as error:
                advice = "leave TensorshmConnector's capacity out to share it, or set its name"
                raise Conflict(f"{error}; or {advice}") from None
        capacity = _default_capacity(store)
        while True:
            with contextlib.suppress(NotFound):
                return store.cache(name, block_bytes=block_bytes, capacity=None)
            try:
                return store.cache(name, block_bytes=block_bytes, capacity=capacity)
            except Conflict:  # Another engine has just made it.
                return store.cache(name, block_bytes=block_bytes, capacity=None)
            except OutOfMemory:  # A container may have far less than its host.
                if (capacity := capacity // 2) < _GIB // 4:
                    raise
