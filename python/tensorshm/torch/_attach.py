"""Points a module at published tensors."""

import contextlib
import functools
import weakref
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch

from .. import Entry, Follower, InvalidArgument, Store, Unsupported, _core
from ._computed_buffers import compute_buffer
from ._load_hooks import run_post_hooks, run_pre_hooks
from ._module_note import ModuleNote, read_note
from ._places import (
    Place,
    attribute_places,
    check_module,
    meta_tensors_elsewhere,
    other_state,
    recomputed_weights,
    registered_places,
)
from ._views import Bases, View, identity
from ._writers import SMALL_BYTES, keep_rnns_in_place, rescales_itself, written_tensors


class AttachReport(NamedTuple):
    missing_keys: list[str]
    """The module has these and the entry does not; they are left as they were."""
    unexpected_keys: list[str]
    """The entry has these and the module did not."""


def glob_patterns(private: str | Iterable[str]) -> list[str]:
    patterns = (
        list(private)
        if isinstance(private, Iterable) and not isinstance(private, str)
        else [private]
    )
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise InvalidArgument(f"`private` takes glob patterns of keys, not {private!r}")
    return patterns


def attach_module(
    store: Store,
    source: str | Entry | Follower,
    module: torch.nn.Module,
    *,
    strict: bool = True,
    private: str | Iterable[str] = (),
) -> AttachReport:
    """Makes the module's tensors the entry's, with no copy.

    The module may be on the meta device. With `strict`, any difference in keys, shapes or dtypes
    raises InvalidArgument and leaves the module as it was. Without, the stored shapes and dtypes
    are adopted, and what else `put_module` found is installed. Keys that match a `private` glob
    pattern are cloned, so they can be written to. With a follower as the source, the module has
    whichever version that has mapped.
    """
    check_module(module)
    patterns = glob_patterns(private)
    entry = (
        source if isinstance(source, (Entry, Follower)) else store.get(source, framework="torch")
    )
    stored, metadata = entry._for_module(), entry._open().metadata()
    stored.pop(_core.PICKLE_KEY, None)
    places = [*registered_places(module), *attribute_places(module)]
    note = read_note(metadata)
    is_checkpoint = note is None and _core.SHARE_KEY not in metadata
    if _core.SOURCE_KEY in metadata:
        _drop_doubtful_aliases(stored, metadata, places)
    # A module's own tensors are as it wants them, unless they are from an older form of it.
    if is_checkpoint or any(it.kind == "parameter" and it.key not in stored for it in places):
        before, stored = stored, run_pre_hooks(module, stored)
        if isinstance(entry, Follower):
            _check_follows(before, stored, entry.name)

    plan = _Plan(module, places, stored, note or ModuleNote())
    if strict:
        plan.check_fit(entry.name)
    copies = plan.carry_out(patterns, installs=note is not None)
    if is_checkpoint:
        run_post_hooks(module, *map(list, plan.report))
    if isinstance(entry, Follower) and copies:
        entry._after_refresh.append(_Refresher(module, copies))
    return plan.report


def _drop_doubtful_aliases(
    stored: dict[str, torch.Tensor], metadata: Mapping[str, str], places: list[Place]
) -> None:
    """What `load` took for an alias may have stood for a slice, or been plain metadata."""
    wanted = {place.key: place.tensor for place in places}
    for key in [key for key in stored if metadata.get(key, key) != key]:
        if metadata[key] not in stored or identity(stored[key]) != identity(stored[metadata[key]]):
            continue
        if key not in wanted or not (
            _is_lazy(wanted[key]) or wanted[key].shape == stored[key].shape
        ):
            del stored[key]


def _check_follows(before: Mapping[str, Any], after: Mapping[str, Any], name: str) -> None:
    def storages(tensors: Mapping[str, Any]) -> dict[int, str]:
        return {it.untyped_storage().data_ptr(): key for key, it in tensors.items()}

    old, new = storages(before), storages(after)
    if old.keys() - new.keys() and (made := [new[it] for it in new.keys() - old.keys()]):
        raise Unsupported(
            f"the module's hooks compute {sorted(made)[:8]} from {name!r}, so those would not "
            "follow it; publish it with put_module"
        )


_is_lazy = torch.nn.parameter.is_lazy


class _Plan:
    """Where each of the module's tensors is to come from."""

    def __init__(
        self,
        module: torch.nn.Module,
        places: list[Place],
        stored: dict[str, torch.Tensor],
        note: ModuleNote,
    ) -> None:
        self._module, self._places, self._stored, self._note = module, places, stored, note
        # A checkpoint has only one of a set of tied tensors, and that one serves them all.
        tied = {id(it.tensor): it.key for it in reversed(places) if it.key in stored}
        self._keys = {
            it.key: it.key if it.key in stored else tied[id(it.tensor)]
            for it in places
            if id(it.tensor) in tied
        }
        self._views: dict[str, View] = {}
        #: By the id of the tensor that the module has now.
        self._own: dict[int, torch.Tensor] = {}
        rest = [it for it in places if it.key not in self._keys]
        bases = Bases((it.key, it.tensor) for it in places if rest and it.key in self._keys)
        missing = [it.key for it in rest if not self._find_another_way(it, bases)]
        missing += meta_tensors_elsewhere(module, places)
        known = {it.key for it in places}
        self._added = [key for key in (*stored, *note.views) if key not in known]
        # A cache that the publisher's module had filled is no difference between the two.
        unexpected = [key for key in self._added if note.kinds.get(key) != "attribute"]
        self.report = AttachReport(missing + other_state(module), unexpected)

    def _find_another_way(self, place: Place, bases: Bases) -> bool:
        view = self._note.views.get(place.key) or bases.view_of(place.tensor)
        if view is not None and view.base in self._keys:
            if fits := view.fits(self._stored[self._keys[view.base]]):
                self._views[place.key] = view
            return fits
        # One with a grad_fn was computed from the weights that are about to go.
        if place.kind in ("parameter", "buffer") or place.tensor.grad_fn is not None:
            return False
        if place.kind == "attribute":
            return not place.tensor.is_meta or id(place.tensor) in self._own
        value = compute_buffer(self._module, place) if place.tensor.is_meta else place.tensor
        if value is not None:
            self._own[id(place.tensor)] = value
        return value is not None

    def check_fit(self, name: str) -> None:
        problems = [f"the entry lacks {key!r}" for key in self.report.missing_keys]
        problems += [f"the module lacks {key!r}" for key in self.report.unexpected_keys]
        for key, own, kind, *_ in self._places:
            found = self._stored.get(key, own)
            # An attribute may be a cache that has grown.
            if kind == "attribute" or _is_lazy(own):
                continue
            if (found.shape, found.dtype) != (own.shape, own.dtype):
                problems.append(
                    f"{key!r} is {found.dtype} {list(found.shape)} in the entry and "
                    f"{own.dtype} {list(own.shape)} in the module"
                )
        if problems:
            more = f", and {len(problems) - 8} more" if len(problems) > 8 else ""
            advice = (
                "Build the module to match, or pass strict=False"
                if self._keys or not self.report.missing_keys
                else "No key matches; for a checkpoint of transformers, use from_pretrained"
            )
            raise InvalidArgument(
                f"{name!r} does not fit the module: {'; '.join(problems[:8])}{more}. {advice}"
            )

    def carry_out(
        self, patterns: list[str], *, installs: bool
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Gives the copies that the caller did not ask for, each with its original."""
        modules = list(self._module.modules())
        devices = {tensor.device for tensor in self._stored.values()}
        if any(device.type != "cpu" for device in devices):
            keep_rnns_in_place(modules)
        written = set(map(id, written_tensors(modules)))
        private = {id(it.tensor) for it in self._places if _matches(it.key, patterns)}
        registered = {id(it.tensor) for it in self._places if it.kind != "attribute"}
        copies, placed = [], {}
        made: dict[tuple[Any, ...], torch.Tensor] = {}  # So that tied tensors become one object.
        for place in self._places:
            if (key := self._keys.get(place.key)) is None:
                continue
            shared, old = self._stored[key], place.tensor
            on_host = key in self._note.on_host and not shared.is_cpu
            # Modules write to such counters and workspaces, which only the host survives.
            is_state = id(old) not in registered and shared.is_cuda and shared.nbytes <= SMALL_BYTES
            is_copy = on_host or is_state or id(old) in written or id(old) in private
            if (same := (identity(shared), type(old), is_copy)) not in made:
                data = shared.cpu() if on_host else shared.clone() if is_copy else shared
                made[same] = _like(old, data)
                if is_copy and id(old) not in private:
                    copies.append((made[same], shared))
            placed[place.key] = made[same]
        for place in self._places:
            if (view := self._views.get(place.key)) is not None:
                data = view.of(placed[view.base])
                data = data.clone() if id(place.tensor) in private else data
                placed[place.key] = _like(place.tensor, data)
            elif (own := self._own.get(id(place.tensor))) is not None:
                own = own.to(next(iter(devices))) if len(devices) == 1 else own
                placed[place.key] = self._own[id(place.tensor)] = own
            if place.key in placed:
                place.assign(placed[place.key])
        for key in self._added if installs else ():
            self._install(key, placed, _matches(key, patterns))
        _recompute_weights(modules)
        return copies

    def _install(self, key: str, placed: dict[str, torch.Tensor], is_private: bool) -> None:
        path, _, name = key.rpartition(".")
        try:
            owner: Any = functools.reduce(getattr, path.split(".") if path else (), self._module)
        except AttributeError:
            return
        if (
            not isinstance(owner, (torch.nn.Module, torch.nn.Parameter))
            or getattr(owner, name, None) is not None
        ):
            return
        if (view := self._note.views.get(key)) is None:
            tensor = self._stored[key].cpu() if key in self._note.on_host else self._stored[key]
        elif view.base in placed and view.fits(placed[view.base]):
            tensor = view.of(placed[view.base])
        else:
            return
        placed[key] = tensor = tensor.clone() if is_private else tensor
        kind = self._note.kinds.get(key, "parameter")
        if hasattr(owner, name):
            delattr(owner, name)
        if kind in ("buffer", "transient") and isinstance(owner, torch.nn.Module):
            owner.register_buffer(name, tensor, persistent=kind == "buffer")
        else:
            setattr(
                owner, name, torch.nn.Parameter(tensor, False) if kind == "parameter" else tensor
            )


def _matches(key: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def _like(old: torch.Tensor, data: torch.Tensor) -> torch.Tensor:
    if not isinstance(old, torch.nn.Parameter):
        return data
    if _is_lazy(old):
        return torch.nn.Parameter(data, requires_grad=False)
    # Engines keep their own parameter classes, and hang loaders and scales on them.
    new = torch.Tensor._make_subclass(type(old), data, False)
    new.__dict__.update(old.__dict__)
    return new


def _recompute_weights(modules: list[torch.nn.Module]) -> None:
    for owner in modules:
        for name, compute in recomputed_weights(owner).items():
            with torch.no_grad(), contextlib.suppress(RuntimeError):  # A part may be missing.
                setattr(owner, name, compute())


class _Refresher:
    """Brings a follower's new version into the private copies that its module has."""

    def __init__(
        self, module: torch.nn.Module, copies: list[tuple[torch.Tensor, torch.Tensor]]
    ) -> None:
        self._copies = [(weakref.ref(copy), shared) for copy, shared in copies]
        self._rescaling = weakref.WeakSet(filter(rescales_itself, module.modules()))

    def __call__(self) -> None:
        with torch.inference_mode():
            for reference, shared in self._copies:
                if (copy := reference()) is not None:
                    copy.copy_(shared)
        for device in {shared.device for _, shared in self._copies if shared.is_cuda}:
            torch.cuda.current_stream(device).synchronize()
        for module in self._rescaling:
            vars(module)["layers_are_rescaled"] = False
