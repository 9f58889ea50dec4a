"""Decisions that an engine's ranks take together.

Loading can have collectives in it, so either every rank loads or none does. And only the first rank
claims, or two engines could each hold the claim that a rank of the other waits for.
"""

import contextlib
import hashlib
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from vllm import distributed

from .. import Error, Store, Timeout

_Value = TypeVar("_Value")


class Ranks:
    def __init__(self, *groups: Any) -> None:
        self._groups = [group for group in groups if group.world_size > 1]

    @classmethod
    def at_start(cls) -> "Ranks":
        return cls(distributed.get_world_group())

    @classmethod
    def of_engine(cls) -> "Ranks":
        """Without other data-parallel engines, which may get a call at other times."""
        return cls(
            distributed.get_tp_group(), distributed.get_pcp_group(), distributed.get_pp_group()
        )

    def gather(self, value: _Value) -> list[_Value]:
        values = [value]
        for group in self._groups:
            parts: list[Any] = [None] * group.world_size
            torch.distributed.all_gather_object(parts, values, group.cpu_group)
            values = [it for part in parts for it in part]
        return values

    def all(self, condition: bool) -> bool:
        return all(self.gather(condition))

    def together(self, work: Callable[[], _Value]) -> _Value:
        """Raises on every rank if `work` raises on any."""
        try:
            result = work()
        except Exception as error:
            self.gather(f"{error}")
            raise
        if failures := [it for it in self.gather(None) if it is not None]:
            raise Error(f"on another rank, {failures[0]}")
        return result

    @contextlib.contextmanager
    def turn(
        self, store: Store, name: str, before_waiting: Callable[[], None] = lambda: None
    ) -> Iterator[bool]:
        """Holds off other engines whose ranks have the same names. Gives whether it waited."""
        claim = "vllm/turn/" + hashlib.sha256(repr(self.gather(name)).encode()).hexdigest()
        with contextlib.ExitStack() as held:

            def take(timeout: float | None) -> bool:
                try:
                    if all(group.rank_in_group == 0 for group in self._groups):
                        held.enter_context(store.claim(claim, timeout=timeout))
                except Timeout:
                    return False
                return True

            if waits := not self.all(self.together(lambda: take(0))):
                self.together(before_waiting)
                self.together(lambda: take(None))
            yield waits
            self.gather(None)
