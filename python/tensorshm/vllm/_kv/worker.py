"""The connector's half in each worker: the copies, on two streams beside the model's."""

import socket
from typing import Any, NamedTuple

import torch

from ... import CacheTransfer, Closed
from .._fingerprint import as_json
from .._log import logger
from .identity import RankIdentity
from .messages import Check, Greeting, Job, Report, Step, keys_of
from .options import open_cache


def _pages(kv_cache: Any, layers: dict[str, torch.Tensor]) -> list[torch.Tensor]:
    """Each layer's bytes, with a row for each block."""
    specs, pages = kv_cache.kv_cache_groups[0].kv_cache_specs, {}
    for placed in kv_cache.kv_cache_tensors:
        for name in placed.layers:
            layer = layers[name]
            pages[layer.data_ptr()] = layer.new_empty(0, dtype=torch.uint8).set_(
                layer.untyped_storage(),
                layer.storage_offset() * layer.itemsize,
                (kv_cache.num_blocks, specs[name].page_size_bytes),
                (placed.block_stride, 1),
            )
    return list(pages.values())


class _Save(NamedTuple):
    transfer: CacheTransfer
    block_ids: set[int]
    done: torch.cuda.Event


class WorkerHalf:
    def __init__(self, worker: Any, kv_cache: Any, layers: dict[str, torch.Tensor]) -> None:
        config, specs = worker.vllm_config, kv_cache.kv_cache_groups[0].kv_cache_specs
        self._pages = _pages(kv_cache, layers)
        block_bytes, device = sum(it.shape[1] for it in self._pages), self._pages[0].device
        layout = {name: [it.dtype, it.shape[1:], it.stride()[1:]] for name, it in layers.items()}
        self._identity = RankIdentity(worker, as_json([layout, specs]), device)
        self._rank, self._block_bytes = worker.rank, block_bytes
        # The link takes both ways at once.
        self._load_stream, self._save_stream = (
            torch.cuda.Stream(device) if device.type == "cuda" else None for _ in range(2)
        )
        self._output_stream = getattr(worker.model_runner, "output_copy_stream", None)
        self._cache = open_cache(config, block_bytes)
        self._cache.get([], self._pages, [], stream=self._load_stream).wait()  # It registers.
        logger.info(
            "tensorshm: the KV cache goes on in %s, which has room for %d tokens",
            self._cache.name,
            self._cache.stats().capacity_blocks * kv_cache.kv_cache_groups[0].block_size,
        )
        self._saves: list[_Save] = []
        #: By request. None once nothing is left to wait for.
        self._loads: dict[str, CacheTransfer | None] = {}
        self._failed_block_ids: set[int] = set()
        self._report = Report()

    def greet(self) -> Greeting:
        self._identity.start()
        identity = self._identity.of(None, may_load=False)
        return Greeting(self._rank, socket.gethostname(), self._block_bytes, identity)

    def begin_step(self, step: Step) -> None:
        """Before anything of the step is queued."""
        if step.check == Check.ALL:
            self._identity.read_weights()
        for number, lora in step.questions:
            self._report.answers.append(
                (number, self._rank, self._identity.of(lora, may_load=True))
            )
        self._saves = [it for it in self._saves if not it.transfer.ready()]
        self.save(step.last_saves)
        for job in step.loads:
            self._load(job)
        # After the loads have started, so that it takes none of their time.
        if step.check == Check.SAMPLE and self._identity.sample_weights():
            self._report.is_outdated = True
            self._failed_block_ids.update(it for job in step.loads for it in job.block_ids)
        if self._load_stream is None:
            return
        self._wait_for_saves(torch.cuda.current_stream(), step.new_block_ids)
        if step.is_idle:  # The next step is then prepared during the copy.
            torch.cuda.current_stream().wait_stream(self._load_stream)
            self._loads[step.loads[0].request_id] = None

    def _keys(self, job: Job, *, may_load: bool) -> list[bytes]:
        """None of them if the scheduler had another identity."""
        identity = self._identity.of(job.lora, may_load=may_load)
        if identity == job.identities[self._rank]:
            return keys_of(identity, job.hashes)
        self._report.is_outdated = True
        return []

    def _start(self, call: Any, keys: list[bytes], block_ids: list[int], stream: Any) -> Any:
        try:
            return call(keys, self._pages, block_ids, stream=stream) if keys else None
        except Closed as error:
            logger.warning_once("tensorshm: %s, so this engine goes on without it", str(error))
            return None

    def _wait_for_saves(self, stream: torch.cuda.Stream, block_ids: list[int]) -> None:
        """vLLM frees a block while its save is on its way, so whatever reuses it comes after."""
        for save in reversed(self._saves):
            if not save.block_ids.isdisjoint(block_ids):
                return stream.wait_event(save.done)

    def _load(self, job: Job) -> None:
        if self._load_stream is not None:
            self._wait_for_saves(self._load_stream, job.block_ids)
        keys = self._keys(job, may_load=True)
        transfer = self._start(self._cache.get, keys, job.block_ids, self._load_stream)
        self._loads[job.request_id] = transfer
        self._failed_block_ids.update(job.block_ids[transfer.count if transfer else 0 :])

    def save(self, jobs: list[Job]) -> None:
        """After the model's work that is queued by now."""
        keys, block_ids, stream = [], [], self._save_stream
        for job in jobs:
            own = self._keys(job, may_load=False)
            keys += own
            block_ids += job.block_ids[: len(own)]
        if keys and stream is not None:
            # The step's tokens leave by the same copy engine, and must not queue behind the blocks.
            for earlier in filter(None, (torch.cuda.current_stream(), self._output_stream)):
                stream.wait_stream(earlier)
        transfer = self._start(self._cache.put, keys, block_ids, stream)
        if transfer and transfer.count and stream is not None:
            self._saves.append(_Save(transfer, set(block_ids), stream.record_event()))

    def take_finished_loads(self) -> set[str]:
        finished = {name for name, it in self._loads.items() if it is None or it.ready()}
        for name in finished:
            del self._loads[name]
        return finished

    def take_failed_block_ids(self) -> set[int]:
        failed, self._failed_block_ids = self._failed_block_ids, set()
        return failed

    def take_report(self) -> Report | None:
        report, self._report = self._report, Report()
        return report if report.answers or report.is_outdated else None

    def close(self) -> None:
        self._cache.close()
