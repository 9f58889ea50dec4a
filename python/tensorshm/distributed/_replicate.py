"""Decides who sends, who receives and what, and publishes the copies."""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import torch

from .. import Conflict, Draft, Entry, InvalidArgument, Store, _core
from .._arguments import device_name
from .._replica import Row, draft_from, empty_draft, offsets_of, rows_of, with_bytes
from . import _delta
from ._link import Chain, Link, peers_needed
from ._stream import Broadcast, Run

#: Of the messages between ranks.
_FORMAT = 1


def replicate(
    store: Store,
    name: str,
    *,
    src: int = 0,
    group: Any = None,
    target: str | None = None,
    device: Any = None,
    base: Entry | None = None,
) -> int:
    """Copies the entry from the store of rank `src` to that of every other rank of `group`.

    Every rank calls it, and one for each store receives. It returns the version in this rank's
    store, once all have published. A rank that gives `target` gets its copy under that name. Host
    tensors stay on the host and GPU tensors go to PyTorch's current GPU, unless `device` is given.

    `base` is an older version that the source holds. A store that has it gets only the difference.
    """
    link = Link(group, src)
    part = _Part(link, store, name, name if target is None else target, device)
    try:
        hellos = link.together(lambda: part.greet(base))
        holders = _find_holders(link, hellos)
        part.take_header(
            holders[link.rank], link.announce(part.header, hellos[src]["header_bytes"])
        )
        served = part.send_delta(hellos, base)
        lacking = sorted({*holders.values()} - {src, *served})
        if lacking and served and link.rank == src:
            _delta.log.info("%r goes whole to ranks %s, which have no usable base", name, lacking)
        if lacking or not served:
            staging = link.together(lambda: part.prepare(Chain(link, lacking) if served else link))
            with peers_needed():
                part.carry_out(staging)
            link.together(lambda: None)  # A collective that a death has ended may look finished.
        return int(link.together(part.publish)[holders[link.rank]])
    finally:
        part.close()


def _find_holders(link: Link, hellos: dict[int, Any]) -> dict[int, int]:
    """For each rank, the one that has or receives the copy for its store and name."""
    own = hellos[link.rank]
    for rank, hello in hellos.items():
        if hello["format"] != _FORMAT:
            raise Conflict(f"rank {rank} has another release of tensorshm; use one everywhere")
        if (theirs := hello["wanted"]) != own["wanted"]:
            raise Conflict(f"rank {rank} replicates {theirs}, and this one {own['wanted']}")
    places = {rank: tuple(hello["place"]) for rank, hello in hellos.items()}
    firsts = {places[rank]: rank for rank in reversed([link.src, *places])}
    return {rank: firsts[place] for rank, place in places.items()}


class _Part:
    """One rank's part in it, step by step."""

    def __init__(self, link: Link, store: Store, name: str, target: str, device: Any) -> None:
        self._link, self._store, self._name, self._target = link, store, name, target
        self._device = device
        self._own: Entry | Draft | None = None
        self._broadcasts: list[Broadcast] = []
        self.header = b""

    def greet(self, base: Any) -> dict[str, Any]:
        link, names, offer = self._link, (self._name, self._target), None
        if link.src not in link.ranks:
            raise InvalidArgument(f"src must be one of the ranks {link.ranks}, not {link.src!r}")
        if not all(isinstance(it, str) for it in names):
            raise InvalidArgument(f"a name must be a str, not one of {names!r}")
        if link.rank == link.src:
            if self._target != self._name:
                raise InvalidArgument("the source keeps its entry, and takes no other `target`")
            self._own = entry = self._store.get(self._name)
            rows = rows_of(entry)
            self.header = json.dumps(
                {"metadata": entry._open().metadata(), "tensors": rows}
            ).encode()
            offer = None if base is None else _delta.make_offer(entry, rows, base)
        return {
            "format": _FORMAT,
            "wanted": f"{self._name!r} from rank {link.src}",
            "place": [_core.daemon_id(self._store._native), self._target],
            "header_bytes": len(self.header),
            "deltas": _delta.FORMAT,
            "base": offer,
        }

    def take_header(self, holder: int, text: bytearray) -> None:
        header = json.loads(text)
        self._holder, self._metadata = holder, header["metadata"]
        self._rows = [Row(*it) for it in header["tensors"]]

    @property
    def _receives(self) -> bool:
        link = self._link
        if self._holder == link.src != link.rank and self._device is not None:
            raise InvalidArgument(
                "this rank shares the source's store; name a `target` for its copy"
            )
        return self._holder == link.rank != link.src

    def _devices(self) -> list[str]:
        gpu = f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_initialized() else "cuda"
        given = device_name(self._device)
        return [given or (gpu if it.is_on_gpu else "cpu") for it in self._rows]

    def send_delta(self, hellos: dict[int, Any], base: Any) -> list[int]:
        """Gives the ranks that need no more."""
        if (offer := hellos[self._link.src].get("base")) is None:
            return []
        if any(it.get("deltas") != _delta.FORMAT for it in hellos.values()):
            _delta.log.info("%r goes whole: a rank has another release of tensorshm", self._name)
            return []

        def survey() -> Any:
            if isinstance(self._own, Entry):
                return delta.compare(self._own, base)
            names = [self._target, *{offer["name"]} - {self._name}]
            return delta.find_bases(self._store, names) if self._receives else []

        def start_draft(own_base: Entry) -> Draft:
            given = self._store, self._target, own_base, self._devices()
            self._own = draft_from(*given, metadata=self._metadata)
            return self._own

        with contextlib.closing(_delta.Delta(self._link, self._rows, offer["seed"])) as delta:
            return delta.carry_out(self._link.together(survey), start_draft, self._name)

    def prepare(self, route: Link | Chain) -> list[bool]:
        """Gives whether this rank stages each broadcast."""
        if self._receives and self._own is None:
            given = self._store, self._target, self._rows, self._devices()
            self._own = empty_draft(*given, metadata=self._metadata)
        if route.rank in route.ranks:
            self._broadcasts = list(self._plan_broadcasts(route))
        return [it.stages for it in self._broadcasts]

    def _plan_broadcasts(self, route: Link | Chain) -> Iterator[Broadcast]:
        """One for the tensors that the source has on GPUs, and one for those on its host."""
        for on_gpu in False, True:
            if rows := [it for it in with_bytes(self._rows) if it.is_on_gpu == on_gpu]:
                offsets, own = offsets_of(rows), self._own
                run = None if own is None else Run([own[it.key] for it in rows], offsets)
                yield Broadcast(route, run, offsets[-1], self._link.wire(on_gpu))

    def carry_out(self, staging: dict[int, list[bool]]) -> None:
        for at in range(len(self._broadcasts)):
            self._broadcasts.pop(0).carry_out(any(it[at] for it in staging.values() if it))

    def publish(self) -> int | None:
        if isinstance(self._own, Draft):
            return self._own.commit()
        return None if self._own is None else self._own.version

    def close(self) -> None:
        self._broadcasts.clear()
        if self._own is not None:
            self._own.close()
