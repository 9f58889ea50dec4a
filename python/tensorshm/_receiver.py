"""The receiving end of a channel."""

from __future__ import annotations

import math
import os
import time
from typing import Any, NoReturn

from . import _core
from ._arguments import seconds, whole_number
from ._errors import InvalidArgument
from ._frameworks import FrameworkName, framework_named
from ._message import Message
from ._worker_exit import close_at_worker_exit

#: The seconds that the daemon gets for an answer, however short the time-out is, as in `recv`.
_DAEMON_GRACE = 1.0


class Receiver(_core.Receiver):
    """One receiver of a channel. Thread-safe. Iterating ends when its senders have all closed."""

    def __init__(
        self,
        store: _core.Store,
        name: str,
        framework: FrameworkName,
        keep_last: int | None,
        senders: int,
        strict: bool,
    ) -> None:
        chosen = framework_named(framework)
        if keep_last is not None:
            keep_last = whole_number(keep_last, "keep_last must be a number of messages")
        super().__init__(
            store,
            name,
            keep_last,
            whole_number(senders, "senders must be a count"),
            chosen.may_write,
            bool(strict),
            Message,
            chosen if framework else None,
            chosen.stream_in_use,
        )
        self._name = name
        #: The start of an update that `receive_weights` met in the middle of another.
        self._next_weights: dict[str, str] | None = None
        close_at_worker_exit(self)

    @property
    def name(self) -> str:
        return self._name

    async def arecv(self, timeout: float | None = None, stream: Any = None) -> Message:
        """`recv` for asyncio. Cancelling it loses no message."""
        limit = seconds(timeout)
        found = await self._await_message(limit, stream)
        if isinstance(found, bool):
            self._raise_for(found, limit)
        return found

    async def _await_message(self, limit: float, stream: Any) -> Message | bool:
        import asyncio

        if not limit >= 0:
            self._receive(limit, stream)  # It raises.
        start = time.monotonic()
        await asyncio.sleep(0)  # So that a busy channel does not keep the loop to itself.
        while True:
            # A new sender may have the oldest message. A thread asks the daemon for its memory.
            pause = 0.0002
            while self._expects_a_ring() and time.monotonic() - start < max(limit, _DAEMON_GRACE):
                await asyncio.sleep(pause)
                pause = min(2 * pause, 0.02)
            found = self._receive_now(stream)
            if found is not False or (left := start + limit - time.monotonic()) <= 0:
                return found
            await self._await_readable(left)

    async def _await_readable(self, limit: float) -> None:
        import asyncio

        loop, ready = asyncio.get_running_loop(), asyncio.Event()
        own = os.dup(self.fileno())  # A loop has one reader for each descriptor.
        timer = None if limit == math.inf else loop.call_later(limit, ready.set)
        try:
            loop.add_reader(own, ready.set)
            await ready.wait()
        finally:
            if timer is not None:
                timer.cancel()
            loop.remove_reader(own)
            os.close(own)

    def _close_at_exit(self, failed: bool) -> None:
        self.close()

    def __iter__(self) -> Receiver:
        return self

    def __aiter__(self) -> Receiver:
        return self

    async def __anext__(self) -> Message:
        found = await self._await_message(math.inf, None)
        if isinstance(found, bool):
            raise StopAsyncIteration
        return found

    def __enter__(self) -> Receiver:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise InvalidArgument("a receiver belongs to one process; pass the store and the name")

    def __repr__(self) -> str:
        return f"<tensorshm.Receiver of {self._name!r}>"
