"""How long a reader goes on waiting."""

import math
import threading
import time
from typing import Any

import ray

from .. import Error, NotFound, PeerLost

STEP_SECONDS = 0.1


class Patience:
    """It ends after `seconds`, unless they are negative, or when Ray aborts the transfer."""

    def __init__(self, seconds: float = -1) -> None:
        self._deadline = math.inf if seconds < 0 else time.monotonic() + seconds
        self._aborted = threading.Event()

    def abort(self) -> None:
        self._aborted.set()

    def check(self) -> None:
        if self._aborted.is_set() or time.monotonic() > self._deadline:
            raise TimeoutError("the tensors did not come from their producer in time")

    def result_of(self, call: Any) -> Any:
        """That of a call to the producer's node."""
        while True:
            self.check()
            try:
                return ray.get(call, timeout=STEP_SECONDS)
            except ray.exceptions.GetTimeoutError:
                continue
            except ray.exceptions.RayError as error:
                cause = getattr(error, "cause", None)
                if isinstance(cause, Error) and not isinstance(cause, NotFound):
                    raise type(cause)(f"on the producer's node: {cause}") from None
                raise PeerLost(
                    "the tensors are gone, as their producer has ended or its node is out of "
                    f"reach: {cause or error}"
                ) from None
