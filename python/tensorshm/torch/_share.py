"""Any object that holds tensors, made once on a host."""

import warnings
from collections.abc import Callable, Collection, Iterable
from fnmatch import fnmatchcase
from typing import Any, TypeVar

import torch

from .. import Conflict, InvalidArgument, Store, _core
from .._arguments import device_name, seconds, torch_device_name
from . import _pickling
from ._attach import glob_patterns
from ._object_graph import ObjectGraph, walk
from ._shared_object import SharedObject, make_room_for_successor, open_entry, publish
from ._swap import check_device, swap
from ._views import have_equal_bytes

_Value = TypeVar("_Value")


def share(
    store: Store,
    name: str,
    make: Callable[[], _Value],
    *,
    key: str = "",
    device: Any = None,
    private: str | Iterable[str] = (),
    timeout: float | None = None,
    evictable: bool = False,
) -> _Value:
    """What `make()` returns, over tensors that every caller on the host shares.

    The first caller runs `make`. The others wait for it, for `timeout` at most, and get an equal
    object. Another `key`, or another version of a package whose classes are in the object, makes it
    anew. Tensors keep their devices unless `device` is given. Those whose keys match a `private`
    glob pattern are cloned, so they can be written to. An `evictable` entry gives way once no
    caller has its object any more.
    """
    if not callable(make) or isinstance(make, torch.nn.Module):
        raise InvalidArgument(
            "`make` must be a function that returns the model, as `lambda: model`"
        )
    if not isinstance(key, str):
        raise InvalidArgument(f"`key` must be a str, not {type(key).__name__}")
    seconds(timeout)
    patterns = glob_patterns(private)
    if device is not None:
        device = torch_device_name(_core.resolve_device(device_name(device))[0])

    def is_private(key: str) -> bool:
        return any(fnmatchcase(key, pattern) for pattern in patterns)

    if (found := _find(store, name, key)) is None:
        with store.claim(name, timeout=timeout):
            if (found := _find(store, name, key)) is None:
                make_room_for_successor(store, name)
                made, graph = _make(make)
                obstacle = publish(
                    store,
                    name,
                    made,
                    graph,
                    key=key,
                    device_for=lambda tensor: device or str(tensor.device),
                    private=is_private,
                    evictable=evictable,
                )
                if obstacle:
                    _warn(name, obstacle)
                _warn_of_unused(patterns, graph.tensors, name)
                return made

    tensors = found.tensors(list(filter(is_private, found.entry)))
    _warn_of_unused(patterns, tensors, name)
    if device is not None:
        check_device(tensors, device, name)
    if (obstacle := found.header.obstacle) is None:
        data = found.read_pickle()
        try:
            value: _Value = _pickling.loads(data, tensors)
            return value
        except Exception as error:
            obstacle = f"{type(error).__name__}: {error}"
    made, graph = _make(make)
    if replaced := _swap_in(
        graph, tensors, name, device, is_whole=found.header.obstacle is not None
    ):
        obstacle += (
            f". This `make` gave other values for {replaced[:8]}, which the shared ones replace"
        )
    _warn(name, obstacle)
    return made


def _find(store: Store, name: str, key: str) -> SharedObject | None:
    if (opened := open_entry(store, name)) is None:
        return None
    if _core.SHARE_KEY not in opened.entry.metadata:
        raise Conflict(
            f"{name!r} is an entry that `share` did not make; remove it, or use another name"
        )
    found = SharedObject(opened)
    return found if found.is_current(key) else None


def _make(make: Callable[[], _Value]) -> tuple[_Value, ObjectGraph]:
    graph = walk(made := make())
    if not graph.tensors and not graph.modules:
        raise InvalidArgument(
            f"`make` returned a {type(made).__name__}, which holds no dense PyTorch tensor"
        )
    return made, graph


def _swap_in(
    graph: ObjectGraph,
    shared: dict[str, torch.Tensor],
    name: str,
    device: str | None,
    is_whole: bool,
) -> list[str]:
    """Gives the keys whose values change. An entry with a pickle lacks what pickling drops."""
    differing = [
        key
        for key, own in graph.tensors.items()
        if key not in shared or not have_equal_bytes(own, shared[key])
    ]
    # Keys count positions, and the order of a set differs from process to process.
    elsewhere: dict[Any, list[torch.Tensor]] = {}
    for key in filter(shared.__contains__, differing):
        elsewhere.setdefault(_sample(shared[key]), []).append(shared[key])
    for key in list(differing):
        own = graph.tensors[key]
        for tensor in elsewhere.get(_sample(own), ()):
            if have_equal_bytes(own, tensor):
                shared[key] = tensor
                differing.remove(key)
                break
    replaced = [key for key in differing if key in shared]
    for key, own in graph.tensors.items():
        if key not in shared and not is_whole:
            shared[key] = own.detach().to(device)
        elif key not in shared or (own.shape, own.dtype) != (shared[key].shape, shared[key].dtype):
            raise Conflict(
                f"`make` gave another object than {name!r} holds: they differ in {key!r}; pass "
                "another `key` or name"
            )
    swap(graph.tensors, shared, graph.modules)
    return replaced


def _sample(tensor: torch.Tensor) -> Any:
    """The same for equal tensors, and seldom for others."""
    corner = (
        tensor.detach()[(slice(2),) * tensor.dim()].resolve_conj().flatten()[:8].cpu().contiguous()
    )
    return (
        tensor.shape,
        tensor.dtype,
        tuple(corner.as_strided(corner.shape, (1,)).view(torch.uint8).tolist()),
    )


def _warn(name: str, obstacle: str) -> None:
    warnings.warn(
        f"{name!r} cannot travel as a pickle, so each caller runs `make` before it gets the shared "
        f"tensors: {obstacle}",
        stacklevel=3,
    )


def _warn_of_unused(patterns: list[str], keys: Collection[str], name: str) -> None:
    for pattern in patterns:
        if not any(fnmatchcase(key, pattern) for key in keys):
            warnings.warn(f"private={pattern!r} matches no key of {name!r}", stacklevel=3)
