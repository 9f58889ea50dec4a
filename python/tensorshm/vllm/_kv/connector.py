"""vLLM's interface, over the two halves. An engine makes one for each worker and its scheduler."""

from typing import Any

import torch
import vllm.envs
from vllm.distributed.kv_transfer.kv_connector.v1 import base
from vllm.v1.metrics.cache_hit_source import CacheHitSource

from . import engine
from .messages import Greeting, Report, Step
from .options import check_blocks, check_engine, preferred_layout
from .scheduler import SchedulerHalf
from .worker import WorkerHalf


class TensorshmConnector(base.KVConnectorBase_V1):
    """Keeps an engine's KV blocks in a cache on the host, which other and later engines share."""

    _cache_hit_source = CacheHitSource.HOST
    supports_transfer_polling = True
    requires_kv_delivery = False
    _scheduler: SchedulerHalf
    _worker: WorkerHalf

    def __init__(self, vllm_config: Any, role: Any, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        check_engine(vllm_config)
        check_blocks(vllm_config, kv_cache_config)
        # By default, vLLM fails a request whose block has been evicted since its lookup.
        vllm_config.kv_transfer_config.kv_load_failure_policy = "recompute"

    @classmethod
    def get_required_kvcache_layout(cls, vllm_config: Any) -> str | None:
        check_engine(vllm_config)  # vLLM asks this before its own checks, which name no cause.
        return preferred_layout(vllm_config)

    @classmethod
    def only_restores_canonical_kv(cls, kv_transfer_config: Any) -> bool:
        return True

    def shutdown(self) -> None:
        for name in "_scheduler", "_worker":
            if half := getattr(self, name, None):
                half.close()

    # In a worker.

    def register_kv_caches(self, kv_caches: dict[str, torch.Tensor]) -> None:
        worker = engine.calling_worker()
        check_engine(worker.vllm_config)  # Under another connector, it has another configuration.
        self._worker = WorkerHalf(worker, self._kv_cache_config, kv_caches)

    def get_handshake_metadata(self) -> Greeting:
        return self._worker.greet()

    def handle_preemptions(self, kv_connector_metadata: Step) -> None:
        self._worker.begin_step(kv_connector_metadata)

    def start_load_kv(self, forward_context: Any, **kwargs: Any) -> None:
        """They have started with the step."""

    def wait_for_layer_load(self, layer_name: str) -> None:
        """A request runs only after its load."""

    def save_kv_layer(self, layer_name: str, kv_layer: Any, attn_metadata: Any, **_: Any) -> None:
        """All layers are saved at once."""

    def wait_for_save(self) -> None:
        self._worker.save(self._get_connector_metadata().saves)

    def get_finished(self, finished_req_ids: set[str]) -> tuple[None, set[str]]:
        return None, self._worker.take_finished_loads()

    def get_block_ids_with_load_errors(self) -> set[int]:
        return self._worker.take_failed_block_ids()

    def build_connector_worker_meta(self) -> Report | None:
        return self._worker.take_report()

    # In the scheduler.

    def set_xfer_handshake_metadata_pp_aware(self, metadata: dict[Any, Greeting]) -> None:
        if hasattr(self, "_scheduler"):  # It has woken, perhaps with its weights discarded.
            return self._scheduler.note_call()
        manager = self._kv_cache_manager
        self._scheduler = SchedulerHalf(self._vllm_config, manager, list(metadata.values()))
        engine.listen(manager, self._scheduler)

    def on_new_request(self, request: Any) -> None:
        self._scheduler.add(request, has_direct_access=not vllm.envs.VLLM_ENABLE_V1_MULTIPROCESSING)

    def get_num_new_matched_tokens(
        self, request: Any, num_computed_tokens: int
    ) -> tuple[int | None, bool]:
        tokens = self._scheduler.look_up(request, num_computed_tokens)
        return tokens, bool(tokens)

    def update_state_after_alloc(self, request: Any, blocks: Any, num_external_tokens: int) -> None:
        self._scheduler.admit(request, num_external_tokens)

    def build_connector_meta(self, scheduler_output: Any) -> Step:
        return self._scheduler.plan(scheduler_output)

    def update_connector_output(self, connector_output: Any) -> None:
        if report := connector_output.kv_connector_worker_meta:
            self._scheduler.hear(report)

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, None]:
        self._scheduler.finish(request)
        return False, None

    def reset_cache(self) -> bool:
        self._scheduler.reset()
        return True
