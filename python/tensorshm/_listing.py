"""What the store tells of its entries and its memory."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from . import _core
from ._mapping import users_metadata


class Holder(NamedTuple):
    pid: int
    command: str


@dataclass(frozen=True)
class EntryInfo:
    name: str
    version: int
    nbytes: int
    tensor_count: int
    devices: list[str]
    metadata: dict[str, str]
    holders: list[Holder]
    evictable: bool = False
    #: When it was last published, opened, refreshed or moved, as `time.time()` counts.
    last_used: float = field(default=0.0, compare=False)
    #: The devices that have a spare of it.
    spares: list[str] = field(default_factory=list)
    #: While it is evicted, the GPU that opening it brings it back to.
    evicted_from: str | None = None


@dataclass(frozen=True)
class Usage:
    """The store's memory on one device."""

    used_bytes: int
    #: The part that is spares and evictable entries which nobody holds.
    evictable_bytes: int
    limit_bytes: int | None


def entry_info(row: _core._Listed) -> EntryInfo:
    return EntryInfo(*row[:5], users_metadata(row[5]), [Holder(*it) for it in row[6]], *row[7:])
