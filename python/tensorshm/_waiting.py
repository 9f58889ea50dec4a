"""Lets a coroutine await a call that blocks in the library."""

import contextlib
import threading
from collections.abc import Callable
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
