"""The connector's half in the scheduler: which blocks to load, and which to save."""

import collections
import functools
import socket
import time
from dataclasses import dataclass
from typing import Any

from ... import Cache, Closed, Unsupported
from .hashes import BlockHashes
from .known import KnownIdentities
from .messages import Check, Greeting, Identities, Job, Report, Step, adapter_of, keys_of
from .options import open_cache

#: A request that waits for room is looked up at every step, which need not count each time.
_LOOKUP_SECONDS = 0.5


@dataclass
class _Progress:
    request: Any
    hashes: BlockHashes
    #: What all its blocks were computed with. None if that is unknown or mixed.
    identities: Identities | None = None
    saved: int = 0
    #: Whether its last save left out the start, which is then older than its end in the cache.
    is_in_pieces: bool = False
    #: The number of blocks that the engine had, and up to which the cache went on.
    found: tuple[int, int] = (0, 0)
    found_until: float = 0


class SchedulerHalf:
    def __init__(self, config: Any, manager: Any, greetings: list[Greeting]) -> None:
        if elsewhere := {it.host for it in greetings} - {socket.gethostname()}:
            raise Unsupported(
                f"TensorshmConnector needs all ranks on one host, and one is on {min(elsewhere)}"
            )
        greetings = sorted(greetings, key=lambda it: it.rank)
        opened = functools.cache(functools.partial(open_cache, config))
        self._caches: list[Cache] = [opened(it.block_bytes) for it in greetings]
        self._weights = tuple(it.identity for it in greetings)
        self._known = KnownIdentities(self._weights)
        self._config, self._manager = config, manager
        self._block_size = manager.kv_cache_config.kv_cache_groups[0].block_size
        self._requests: dict[str, _Progress] = {}
        self._next = Step()
        #: How often the connector was reset while it had these weights. That is in every key.
        self._resets: collections.Counter[Identities] = collections.Counter()

    def _can_be_cached(self, request: Any) -> bool:
        lora, media = request.lora_request, self._config.model_config.multimodal_config
        # With neither of its caches, vLLM numbers images in the place of hashing them.
        has_numbers = bool(request.mm_features) and not (
            media.mm_processor_cache_gb or self._config.cache_config.enable_prefix_caching
        )
        return not (request.resumable or has_numbers or (lora is not None and lora.load_inplace))

    def _hashes(self, progress: _Progress, first: int, end: int) -> list[bytes]:
        hashes, resets = progress.hashes.between(first, end), self._resets[self._weights]
        return [b"%b%d" % (it, resets) for it in hashes] if resets else hashes

    def _job(self, progress: _Progress, first: int, end: int) -> Job:
        request = progress.request
        blocks = self._manager.get_blocks(request.request_id).blocks[0][first:end]
        return Job(
            request.request_id,
            request.lora_request,
            progress.identities or (),
            self._hashes(progress, first, first + len(blocks)),
            [it.block_id for it in blocks],
        )

    def add(self, request: Any, *, has_direct_access: bool) -> None:
        """With `has_direct_access`, the program may have written to an idle engine's weights."""
        if has_direct_access and not self._requests:
            self._known.doubt(Check.SAMPLE)
        hashes = BlockHashes(request, self._block_size, self._config.num_hash_lookahead_tokens)
        self._requests[request.request_id] = _Progress(request, hashes)

    def look_up(self, request: Any, computed_tokens: int) -> int | None:
        """How many more tokens the cache has, or None until that can be told."""
        progress = self._requests[request.request_id]
        before, progress.identities, progress.saved = progress.identities, None, 0
        known, lora = self._known, request.lora_request
        weights, identities = known.get(None), known.get(lora)
        if weights is None or identities is None:
            return None
        # What is computed from an older version's blocks or embeddings belongs to neither version.
        is_sound = [known.prefix_cache.note_use(lora, identities) or computed_tokens == 0]
        if request.mm_features:
            is_sound += map(known.encoder_cache.note_use, (None, lora), (weights, identities))
        if not (all(is_sound) and all(identities) and self._can_be_cached(request)):
            return 0
        progress.identities, first = identities, computed_tokens // self._block_size
        if request.skip_reading_external_kv or not self._config.kv_transfer_config.is_kv_consumer:
            return 0
        is_recent = progress.found[0] == first and time.monotonic() < progress.found_until
        if not is_recent or identities != before:
            count = self._match(identities, self._hashes(progress, first, len(progress.hashes)))
            progress.found = first, first + count
            progress.found_until = time.monotonic() + _LOOKUP_SECONDS
        return int((progress.found[1] - first) * self._block_size)

    def _match(self, identities: Identities, hashes: list[bytes]) -> int:
        try:
            for cache, identity in zip(self._caches, identities, strict=True):
                hashes = hashes[: cache.match(keys_of(identity, hashes))]
        except Closed:  # The workers say so.
            return 0
        return len(hashes)

    def admit(self, request: Any, external_tokens: int) -> None:
        progress = self._requests[request.request_id]
        progress.found_until, first = 0, progress.found[0]
        if external_tokens != 0:
            end = first - (-external_tokens // self._block_size)
            self._next.loads.append(self._job(progress, first, end))

    def plan(self, output: Any) -> Step:
        step, self._next = self._next, Step()
        for request_id, tokens in output.num_scheduled_tokens.items():
            if job := self._save(self._requests[request_id], tokens):
                step.saves.append(job)
        for new in output.scheduled_new_reqs:
            step.new_block_ids += new.block_ids[0][new.num_computed_tokens // self._block_size :]
        for more in output.scheduled_cached_reqs.new_block_ids:
            step.new_block_ids += more[0] if more else []
        step.new_block_ids += output.new_block_ids_to_zero or []
        step.is_idle = len(self._requests) == len(step.loads) == 1
        self._known.fill(step, is_awake=bool(step.loads or output.num_scheduled_tokens))
        return step

    def _save(self, progress: _Progress, tokens: int) -> Job | None:
        request = progress.request
        identities = self._known.get(request.lora_request)
        end = min((request.num_computed_tokens + tokens) // self._block_size, len(progress.hashes))
        if end <= progress.saved or identities is None or identities != progress.identities:
            return None
        if not self._config.kv_transfer_config.is_kv_producer:
            return None
        # Keys that are present cost no copy, and keep the prefix ahead of its end.
        first = 0 if request.num_computed_tokens < request.num_prompt_tokens else progress.saved
        progress.saved, progress.is_in_pieces = end, first != 0
        return self._job(progress, first, end)

    def finish(self, request: Any) -> None:
        progress = self._requests.pop(request.request_id, None)
        if progress and progress.is_in_pieces and progress.identities and progress.saved:
            self._next.last_saves.append(self._job(progress, 0, progress.saved))

    def hear(self, report: Report) -> None:
        for part in report.answers:
            if (answer := self._known.hear(*part)) is None:
                continue
            adapter, identities = answer
            if adapter is None:
                self._weights = identities
            for it in self._requests.values():
                if adapter_of(it.request.lora_request) == adapter and it.identities != identities:
                    it.identities = None
        if report.is_outdated:
            self._known.doubt(Check.NOTHING)

    def note_call(self) -> None:
        """Something has run on the workers, and may have changed their weights."""
        self._known.doubt(Check.ALL)
        self._next.last_saves.clear()

    def note_prefix_reset(self, has_succeeded: bool) -> None:
        """vLLM's own prefix cache is reset after weights have changed, and before a sleep."""
        self._known.doubt(Check.SAMPLE)
        self._next.last_saves.clear()
        if has_succeeded:
            self._known.prefix_cache.reset()

    def note_encoder_reset(self) -> None:
        self._known.encoder_cache.reset()

    def reset(self) -> None:
        """This engine stops seeing the blocks so far. They are still right for other engines."""
        self._resets[self._weights] += 1
        for progress in self._requests.values():
            progress.identities = None

    def close(self) -> None:
        for cache in self._caches:
            cache.close()
