"""Decides who sends, who receives and what, and publishes the copies."""

from typing import Any

import torch

from .. import _core
from .._arguments import device_name, put_options
from .._entry import Draft, Entry
from .._errors import Conflict, InvalidArgument
from .._frameworks import framework_named
from .._store import Store
from ._link import Link, peers_needed
from ._stream import Run, broadcast, is_dense, offsets_of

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
) -> int:
    """Copies the entry from the store of rank `src` to that of every other rank of `group`.

    Every rank calls it, and one for each store receives. It returns the version in this rank's
    store, once all have published. A rank that gives `target` gets its copy under that name. Host
    tensors stay on the host and GPU tensors go to PyTorch's current GPU, unless `device` is given.
    """
    link = Link(group, src)
    is_source = link.rank == src
    target = name if target is None else target

    def prepare() -> tuple[str, Entry | None]:
        if is_source and target != name:
            raise InvalidArgument("the source keeps its entry, and takes no other `target`")
        if not isinstance(target, str):
            raise InvalidArgument(f"a name must be a str, not {target!r}")
        return _core.daemon_id(store._native), store.get(name) if is_source else None

    daemon, entry = link.together(prepare)
    receives = _is_receiver(link, name, [daemon, target])
    header = link.announce(None if entry is None else _describe(entry))
    draft = link.together(lambda: _make_draft(store, target, header, device) if receives else None)
    try:
        with peers_needed():
            for on_gpu in False, True:
                _send_part(link, entry if draft is None else draft, header, on_gpu)
        link.gather(None)  # A collective that a death has ended may look finished.
        version = link.together(lambda: None if draft is None else draft.commit())
    finally:
        if draft is not None:
            draft.close()
    versions = link.gather([daemon, target, version if entry is None else entry.version])
    return next(int(it[2]) for it in versions if it[:2] == [daemon, target] and it[2] is not None)


def _is_receiver(link: Link, name: str, place: list[str]) -> bool:
    hellos = dict(zip(link.ranks, link.gather([_FORMAT, name, place]), strict=True))
    for rank, hello in hellos.items():
        if hello[0] != _FORMAT:
            raise Conflict(f"rank {rank} has another release of tensorshm; use one on every host")
        if hello[1] != name:
            raise Conflict(f"rank {rank} replicates {hello[1]!r}, and rank {link.rank} {name!r}")
    there = [rank for rank, hello in hellos.items() if hello[2] == place]
    return link.src not in there and link.rank == there[0]


def _describe(entry: Entry) -> dict[str, Any]:
    firsts: dict[tuple[Any, ...], int] = {}
    rows = []
    for i, (key, it) in enumerate(entry.items()):
        first = firsts.setdefault((it.data_ptr, it.shape, it.strides, it.dtype), i)
        strides = it.strides if it.nbytes and is_dense(it.shape, it.strides) else ()
        tied_to = first if first != i and it.nbytes else None
        rows.append([key, it.shape, it.dtype, strides, it.device != "cpu", tied_to, it.nbytes])
    return {"metadata": dict(entry.metadata), "tensors": rows}


def _make_draft(store: Store, name: str, header: dict[str, Any], device: Any) -> Draft:
    given, rows = device_name(device), header["tensors"]
    gpu = f"cuda:{torch.cuda.current_device()}" if torch.cuda.is_initialized() else "cuda"
    places = [(given or (gpu if row[4] else "cpu"), row[5]) for row in rows]
    options = put_options(None, header["metadata"])
    native = _core.create_replica(store._native, name, [row[:4] for row in rows], places, options)
    return Draft(native, framework_named(None))


def _send_part(link: Link, own: Any, header: dict[str, Any], on_gpu: bool) -> None:
    """The tensors that the source has on GPUs, or those that it has on the host."""
    sizes = {
        key: nbytes
        for key, *_, is_on_gpu, tied_to, nbytes in sorted(header["tensors"])
        if is_on_gpu == on_gpu and tied_to is None and nbytes
    }
    if sizes:
        offsets = offsets_of(list(sizes.values()))
        run = None if own is None else Run([own[key] for key in sizes], offsets)
        broadcast(link, run, offsets[-1], link.wire(on_gpu))
