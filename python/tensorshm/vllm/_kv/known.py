"""What the scheduler knows of its workers' identities, and of what vLLM's own caches hold."""

import itertools
from typing import Any

from .messages import Adapter, Check, Identities, Step, adapter_of

_MIXED: Identities = ()


class Provenance:
    """What the contents of one of vLLM's own caches were computed with, since its last reset.

    Those tell adapters apart by name and path, and weights not at all.
    """

    def __init__(self) -> None:
        self._by_adapter: dict[Any, Identities] = {}

    def note_identities(self, adapter: Adapter, identities: Identities) -> None:
        if self._by_adapter.get(adapter and adapter[1:], identities) != identities:
            self._by_adapter[adapter and adapter[1:]] = _MIXED

    def note_use(self, lora: Any, identities: Identities) -> bool:
        """Says whether all that the cache has for that adapter has these identities."""
        adapter = adapter_of(lora)
        kind = adapter and adapter[1:]
        self._by_adapter.setdefault(kind, identities)
        self.note_identities(adapter, _MIXED if lora and lora.load_inplace else identities)
        return self._by_adapter[kind] == identities

    def reset(self) -> None:
        self._by_adapter.clear()


class KnownIdentities:
    def __init__(self, first: Identities) -> None:
        self._ranks = len(first)
        self._known: dict[Adapter, Identities] = {None: first}
        self._check = Check.NOTHING
        self._numbers = itertools.count()
        self._unsent: list[tuple[int, Any]] = []
        #: The questions since the last doubt, and the answers so far to any question.
        self._asked: dict[Adapter, int] = {}
        self._answers: dict[int, tuple[Adapter, dict[int, bytes]]] = {}
        self.prefix_cache, self.encoder_cache = Provenance(), Provenance()

    def get(self, lora: Any) -> Identities | None:
        """None until the workers have answered."""
        adapter = adapter_of(lora)
        if adapter not in self._known and adapter not in self._asked:
            self._asked[adapter] = number = next(self._numbers)
            self._answers[number] = adapter, {}
            self._unsent.append((number, lora))
        return self._known.get(adapter)

    def doubt(self, check: Check) -> None:
        """A sample leaves the identities as they are, until a worker reports a change."""
        self._check = max(self._check, check)
        if check != Check.SAMPLE:
            self._known.clear()
            self._asked.clear()

    def fill(self, step: Step, is_awake: bool) -> None:
        step.questions, self._unsent = self._unsent, []
        if is_awake or step.questions:
            step.check, self._check = self._check, Check.NOTHING

    def hear(self, number: int, rank: int, identity: bytes) -> tuple[Adapter, Identities] | None:
        """Gives the whole answer, once every rank has given its part."""
        adapter, parts = self._answers[number]
        parts[rank] = identity
        if len(parts) < self._ranks:
            return None
        del self._answers[number]
        identities = tuple(it for _, it in sorted(parts.items()))
        for cache in self.prefix_cache, self.encoder_cache:
            cache.note_identities(adapter, identities)
        if self._asked.get(adapter) == number:
            del self._asked[adapter]
            self._known[adapter] = identities
        return adapter, identities
