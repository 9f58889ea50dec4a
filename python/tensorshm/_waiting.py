"""Lets coroutines await calls that block in the library."""

import contextlib
import math
import threading
from collections.abc import AsyncIterator, Callable
from typing import Any, TypeVar

from . import _core

_Result = TypeVar("_Result")


async def in_thread(call: Callable[[], _Result], wake: Callable[[], None] | None = None) -> _Result:
    """Cancelling it ends the call's waits, drops its result, and returns once the call has ended.

    Each call has a thread of its own, since long waits would fill the loop's executor. `wake` makes
    a sleeping call look again.
    """
    import asyncio

    loop, cancellation = asyncio.get_running_loop(), _core.Cancellation()
    ended = loop.create_future()
    results: list[Any] = []
    errors: list[BaseException] = []

    def run() -> None:
        try:
            results.append(cancellation.run(lambda _: call(), None))
        except BaseException as error:
            errors.append(error)
        with contextlib.suppress(RuntimeError):  # The loop has been closed.
            loop.call_soon_threadsafe(ended.set_result, None)

    threading.Thread(target=run, name="tensorshm-wait", daemon=True).start()
    try:
        await asyncio.wait([ended])
    except BaseException as interruption:
        cancellation.cancel()
        while isinstance(interruption, asyncio.CancelledError) and not ended.done():
            if wake is not None:
                wake()
            await asyncio.wait([ended], timeout=0.02)
        results.clear()
        raise
    if errors:
        raise errors.pop()
    result: _Result = results.pop()
    return result


class Turns:
    """Lets coroutines through one at a time, in the order in which they came.

    asyncio's lock loses that order when some of them wait with a time-out.
    """

    def __init__(self) -> None:
        self._last: Any = None

    @contextlib.asynccontextmanager
    async def take(self, limit: float) -> AsyncIterator[bool]:
        """Gives False if the turn has not come within `limit` seconds."""
        import asyncio

        loop = asyncio.get_running_loop()
        before, own = self._last, loop.create_future()
        self._last = own

        def is_behind() -> bool:
            return before is not None and before.get_loop() is loop and not before.done()

        try:
            await asyncio.sleep(0)  # So that calls that need not wait do not keep the loop.
            if is_behind():
                await asyncio.wait([before], timeout=limit if limit < math.inf else None)
            yield not is_behind()
        finally:
            if is_behind():
                before.add_done_callback(lambda _: own.set_result(None))
            else:
                own.set_result(None)
