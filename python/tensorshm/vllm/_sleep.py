"""An engine's sleep. vLLM saves and frees its own memory, and this does the same for the entry."""

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from vllm.device_allocator.sleep_mode_backend import CuMemBackend, SleepModeBackendFactory

from .. import Error, NotFound
from ._log import logger
from ._plugin import NAME
from ._ranks import Ranks
from ._room import evict_for, free_bytes
from ._shared_weights import SharedWeights

_sleepers: "weakref.WeakSet[Sleeper]" = weakref.WeakSet()


def _has_weights(tags: list[str] | None) -> bool:
    return tags is None or "weights" in tags


class Sleeper:
    def __init__(
        self,
        weights: SharedWeights,
        model_config: Any,
        files_now: Callable[[], str],
        reload: Callable[[], None],
    ) -> None:
        """`files_now` gives the checkpoint's state, and `reload` reads it again."""
        self._weights, self._model_config = weights, model_config
        self._files_now, self._reload = files_now, reload
        self._level = 0
        self._free_before = self._own_bytes = 0

    def sleep(self, level: int) -> None:
        tenancy, config = self._weights.tenancy, self._model_config
        # A checkpoint's entry is kept at any level, for the engines that start later.
        is_updated = tenancy.follower.name != tenancy.checkpoint
        tenancy.sleep(
            discard=level == 2 and is_updated and not config.sleep_preserve_parameter_names
        )
        self._level, self._free_before = level, free_bytes(self._weights.device)
        _sleepers.add(self)
        # Not sooner, since vLLM's cache of compiled models goes by this name too.
        if config.sleep_mode_backend == "cumem":
            config.sleep_mode_backend = NAME

    def note_vllm_asleep(self) -> None:
        self._own_bytes = free_bytes(self._weights.device) - self._free_before

    @contextlib.contextmanager
    def waking(self, tags: list[str] | None) -> Iterator[None]:
        """Makes room for what vLLM takes back in the block, and wakes the weights meanwhile.

        `finish_waking` tries again whatever fails here, and raises.
        """
        tenancy, device = self._weights.tenancy, self._weights.device
        follower, is_wanted = tenancy.follower, _has_weights(tags)
        with contextlib.suppress(Error):
            if is_wanted and not tenancy.is_parked:
                tenancy.wake()  # First, so that it is not evicted to make the room.
            needs_copy = is_wanted and follower.asleep
            evict_for(tenancy.store, device, self._own_bytes + needs_copy * follower.nbytes)
        with ThreadPoolExecutor(1) as thread:
            if is_wanted and follower.asleep:
                thread.submit(tenancy.wake)
            yield

    def finish_waking(self, tags: list[str] | None) -> None:
        if not _has_weights(tags):
            return
        tenancy = self._weights.tenancy

        def wake() -> bool:
            with contextlib.suppress(NotFound):
                if tenancy.follower.asleep:
                    tenancy.wake()
            return not tenancy.follower.asleep

        ranks = Ranks.of_engine()
        if not ranks.all(ranks.together(wake)):
            self._recover(f"{tenancy.follower.name} left the store while the engine slept")
        elif self._level == 2:  # vLLM has dropped the parameters that it holds.
            self._weights.take_private_parts()

    def _recover(self, loss: str) -> None:
        weights = self._weights
        if not Ranks.of_engine().all(weights.files == self._files_now()):
            raise NotFound(f"{loss}, and its checkpoint has other weights; restart the engine")
        logger.warning("tensorshm: %s, so its checkpoint is read again", loss)
        weights.tenancy.let_go(discard=True)
        weights.tenancy.wake()
        self._reload()


class Backend(CuMemBackend):
    """vLLM takes back its KV cache before it tells the loader, too late to make room for that."""

    def suspend(self, discardable: Collection[int] = ()) -> None:
        super().suspend(discardable)
        for sleeper in _sleepers:
            sleeper.note_vllm_asleep()

    def resume(self, tags: list[str] | None = None) -> None:
        with contextlib.ExitStack() as stack:
            for sleeper in _sleepers:
                stack.enter_context(sleeper.waking(tags))
            super().resume(tags)


SleepModeBackendFactory.register_backend(NAME, __name__, Backend.__name__)
