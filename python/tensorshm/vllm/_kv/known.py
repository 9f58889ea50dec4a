"""What the scheduler knows of its workers' identities, and of what its own prefix cache holds."""

import itertools
from typing import Any

from .messages import Adapter, Check, Identities, Step, adapter_of

_MIXED: Identities = ()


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
        #: What the blocks in vLLM's own prefix cache were computed with. That cache tells adapters
        #: apart by name and path, and weights not at all.
        self._local: dict[Any, Identities] = {}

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
        if self._local.get(adapter and adapter[1:], identities) != identities:
            self._local[adapter and adapter[1:]] = _MIXED
        if self._asked.get(adapter) == number:
            del self._asked[adapter]
            self._known[adapter] = identities
        return adapter, identities

    def note_computing(self, lora: Any, identities: Identities) -> bool:
        """Says whether all of that adapter's blocks in vLLM's own cache have these identities."""
        kind = lora and (lora.lora_name, lora.lora_path)
        is_changing = lora is not None and lora.load_inplace
        if is_changing or self._local.setdefault(kind, identities) != identities:
            self._local[kind] = _MIXED
        return self._local[kind] == identities

    def note_local_reset(self) -> None:
        self._local.clear()
