"""Hashes of a request's blocks. vLLM's own depend on a seed that differs between processes."""

import hashlib
from array import array
from typing import Any

from vllm.v1.core.kv_cache_utils import generate_block_hash_extra_keys

#: With an identity, that makes a key which the cache compares in one line of memory.
_HASH_BYTES = 24


class BlockHashes:
    """Each covers all that comes up to the end of its block."""

    def __init__(self, request: Any, block_size: int, lookahead: int) -> None:
        """A draft model's part of a block depends on the `lookahead` tokens after it."""
        self._request, self._block_size, self._lookahead = request, block_size, lookahead
        self._running = hashlib.sha256()
        self._hashes: list[bytes] = []

    def __len__(self) -> int:
        """How many blocks have all their tokens."""
        return max(0, int(self._request.num_tokens - self._lookahead) // self._block_size)

    def between(self, first: int, end: int) -> list[bytes]:
        if end > len(self._hashes):
            self._extend(end)
        return self._hashes[first:end]

    def _extend(self, end: int) -> None:
        request, size, first = self._request, self._block_size, len(self._hashes)
        tokens = array("q", request.all_token_ids[first * size : end * size + self._lookahead])
        has_media = bool(request.mm_features) or request.prompt_embeds is not None
        view, span = memoryview(tokens), size + self._lookahead
        for start in range(0, (end - first) * size, size):
            position, extra = first * size + start, None
            # The first block's has the adapter and the salt too.
            if has_media or position == 0:
                extra = generate_block_hash_extra_keys(request, position, position + span, 0)[0]
            self._running.update(view[start : start + span])
            self._running.update(b"%a\n" % (extra,) if extra else b"\n")
            self._hashes.append(self._running.digest()[:_HASH_BYTES])
