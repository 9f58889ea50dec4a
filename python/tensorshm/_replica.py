"""An entry's layout in plain values, from which another store makes a draft like it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from . import _core
from ._arguments import put_options
from ._entry import Draft, Entry
from ._frameworks import framework_named
from ._store import Store

_ALIGNMENT = 256


class Row(NamedTuple):
    """One tensor. `replicate` sends these fields in this order."""

    key: str
    shape: list[int]
    dtype: str
    #: None are given for a tensor that is empty or has gaps, and its copy is row-major.
    strides: list[int]
    is_on_gpu: bool
    #: The position of an earlier tensor with the same memory.
    tied_to: int | None
    nbytes: int


def rows_of(entry: Entry) -> list[Row]:
    firsts: dict[tuple[Any, ...], int] = {}
    rows = []
    for i, (key, it) in enumerate(zip(entry, entry._open().tensors(), strict=True)):
        first = firsts.setdefault((it.data_ptr, it.shape, it.strides, it.dtype), i)
        strides = it.strides if it.nbytes and is_dense(it.shape, it.strides) else ()
        tied_to = first if first != i and it.nbytes else None
        rows.append(
            Row(key, [*it.shape], it.dtype, [*strides], it.device != "cpu", tied_to, it.nbytes)
        )
    return rows


def with_bytes(rows: Sequence[Row]) -> list[Row]:
    """Those that have memory of their own, in the order in which a copied entry lays them out."""
    return sorted((it for it in rows if it.tied_to is None and it.nbytes), key=lambda it: it.key)


def offsets_of(rows: Sequence[Row]) -> list[int]:
    """Where a copied entry has each of these, and where the last ends."""
    offsets, end = [], 0
    for row in rows:
        offsets.append(end + -end % _ALIGNMENT)
        end = offsets[-1] + row.nbytes
    return [*offsets, end]


def is_dense(shape: Sequence[int], strides: Sequence[int]) -> bool:
    step = 1
    for stride, size in sorted(zip(strides, shape, strict=True)):
        if size != 1 and stride != step:
            return False
        step *= size
    return True


def empty_draft(
    store: Store, name: str, rows: Sequence[Row], devices: Sequence[str], **options: Any
) -> Draft:
    places = [(device, row.tied_to) for device, row in zip(devices, rows, strict=True)]
    specs = [row[:4] for row in rows]
    native = _core.create_replica(store._native, name, specs, places, put_options(None, **options))
    return Draft(native, framework_named(None))


def draft_from(
    store: Store, name: str, base: Entry, devices: Sequence[str], **options: Any
) -> Draft:
    """It starts as a copy of `base`."""
    given = put_options(None, **options)
    return Draft(
        _core.copy_replica(store._native, name, base._open(), devices, given), framework_named(None)
    )
