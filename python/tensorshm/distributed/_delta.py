"""Sends an entry as its difference from a base that the receivers have."""

import contextlib
import functools
import logging
import secrets
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .. import Draft, Entry, Error, InvalidArgument, Store
from .._replica import Row, is_dense, rows_of, with_bytes
from ._link import Link, peers_needed
from ._tiles import RECORD_BYTES, Tiles

#: Of the checksums, the records, and the steps that carry them.
FORMAT = 1
CHUNK_BYTES = 32 << 20
#: A larger difference, as a share of the entry, saves less than finding and applying it costs.
_LARGEST_SHARE = 0.5

log = logging.getLogger("tensorshm.distributed")


def make_offer(entry: Entry, rows: Sequence[Row], base: Any) -> dict[str, Any] | None:
    """What the source tells the others, unless the two cannot be compared."""
    if not isinstance(base, Entry):
        raise InvalidArgument(
            f"`base` must be an entry that `get` gave and that is still open, and its type "
            f"is {type(base).__name__}"
        )
    pairs = list(zip(entry._open().tensors(), base._open().tensors(), strict=False))
    if _has_gaps(entry):
        log.info("%r goes whole: it has a tensor with gaps", entry.name)
    elif not _is_laid_out_as(base, rows) or any(new.device != old.device for new, old in pairs):
        log.info("%r goes whole: its base has another layout, key order or device", entry.name)
    elif with_bytes(rows):
        return {"name": base.name, "seed": secrets.randbits(64)}
    return None


def _is_laid_out_as(entry: Entry, rows: Sequence[Row]) -> bool:
    def anywhere(given: Sequence[Row]) -> list[Row]:
        return [it._replace(is_on_gpu=False) for it in given]

    return not _has_gaps(entry) and anywhere(rows_of(entry)) == anywhere(rows)


def _has_gaps(entry: Entry) -> bool:
    return any(it.nbytes and not is_dense(it.shape, it.strides) for it in entry._open().tensors())


class Delta:
    """One rank's part in it. The source calls `compare` first, and a receiver `find_bases`."""

    def __init__(self, link: Link, rows: Sequence[Row], seed: int) -> None:
        self._link, self._rows, self._seed = link, rows, seed
        self._own_rows = sorted(with_bytes(rows), key=lambda it: it.is_on_gpu)
        self._wire = link.wire(any(it.is_on_gpu for it in self._own_rows))
        self._tiles: Tiles | None = None
        self._bases: dict[str, Entry] = {}
        self._sizes: torch.Tensor | None = None
        self._failure: Exception | None = None

    def _tensors(self, entry: Entry | Draft) -> list[Any]:
        return [entry._open().tensor(it.key) for it in self._own_rows]

    def compare(self, entry: Entry, base: Entry) -> dict[str, Any]:
        self._tiles = Tiles(self._tensors(entry), self._tensors(base))
        newer, older, self._sizes = self._tiles.survey(self._seed)
        records = int(self._sizes.sum())
        return {"newer": newer, "older": older, "tiles": self._tiles.count, "records": records}

    def find_bases(self, store: Store, names: Sequence[str]) -> list[str]:
        """The checksum of each of these entries that could be the source's base."""
        for name in dict.fromkeys(names):
            with contextlib.suppress(Error):  # Whatever keeps it closed, the whole entry will do.
                if _is_laid_out_as(entry := store.get(name), self._rows):
                    self._bases[Tiles(self._tensors(entry)).survey(self._seed).newer] = entry
        return list(self._bases)

    def carry_out(
        self, surveys: dict[int, Any], start_draft: Callable[[Entry], Draft], name: str
    ) -> list[int]:
        """Gives the ranks whose drafts are now the source's entry."""
        link, found = self._link, surveys[self._link.src]
        say = log.info if link.rank == link.src else log.debug
        takers = [rank for rank, it in surveys.items() if rank != link.src and found["older"] in it]
        nbytes = (found["tiles"] + found["records"]) * RECORD_BYTES
        if nbytes > _LARGEST_SHARE * sum(it.nbytes for it in self._own_rows):
            say("%r goes whole: its difference would take %d bytes", name, nbytes)
            return []
        if not takers:
            say("%r goes whole: no other store has its base", name)
            return []
        base = self._bases.get(found["older"])
        link.together(lambda: self._prepare(found, None if base is None else start_draft(base)))
        with peers_needed():
            self._transfer(found["tiles"])
        checksums = link.together(lambda: self._checksum(base is not None))
        if wrong := [it for it in takers if checksums[it] != found["newer"]]:
            log.warning(
                "%r came out wrong from its difference on ranks %s; sending it whole", name, wrong
            )
        done = [it for it in takers if it not in wrong]
        say("%r went to ranks %s as a difference of %d bytes", name, done, nbytes)
        return done

    def _prepare(self, found: dict[str, Any], draft: Draft | None) -> None:
        self._bases.clear()
        if draft is not None:
            self._tiles = Tiles(self._tensors(draft))
        length = max(found["tiles"], min(found["records"], CHUNK_BYTES // RECORD_BYTES))
        pin = self._wire.type == "cpu" and torch.cuda.is_initialized()
        self._buffer = torch.empty(length, dtype=torch.int32, device=self._wire, pin_memory=pin)

    def _transfer(self, tile_count: int) -> None:
        sizes = self._buffer[:tile_count]
        if self._sizes is not None:
            sizes.copy_(self._sizes)
        self._link.start_broadcast(sizes).wait()
        starts = torch.nn.functional.pad(sizes.cpu().cumsum(0), (1, 0))
        sends = self._link.rank == self._link.src
        for first, end in _chunks(starts, len(self._buffer)):
            records = self._buffer[: starts[end] - starts[first]]
            if sends:
                self._try(Tiles.encode, starts, first, end, records)
            self._link.start_broadcast(records).wait()
            if not sends:
                self._try(Tiles.apply, starts, first, end, records)

    def _try(self, step: Callable[..., None], *arguments: Any) -> None:
        """A rank that fails goes on taking part, or the others would wait for it."""
        try:
            if self._tiles is not None and self._failure is None:
                step(self._tiles, *arguments)
        except Exception as error:
            self._failure = error

    def _checksum(self, has_draft: bool) -> str | None:
        if self._failure is not None:
            raise self._failure
        return self._tiles.survey(self._seed).newer if self._tiles and has_draft else None

    def close(self) -> None:
        self._bases.clear()
        self._tiles = self._failure = None


def _chunks(starts: torch.Tensor, most_records: int) -> Iterator[tuple[int, int]]:
    """Runs of tiles, of which each has some records and no more than that."""
    after = functools.partial(torch.searchsorted, starts, right=True)
    first = int(after(0)) - 1
    while first < len(starts) - 1:
        end = int(after(starts[first] + most_records)) - 1
        yield first, end
        first = end
