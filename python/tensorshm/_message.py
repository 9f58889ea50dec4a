"""Messages and reservations: mappings of keys to tensors in a channel."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from . import _core
from ._arguments import stream_and_owner
from ._mapping import TensorMapping, as_tensor_mapping

if TYPE_CHECKING:

    class _Base(_core.MessageBase, TensorMapping[_core.TensorMap]): ...  # type: ignore[misc]
else:
    _Base = as_tensor_mapping(_core.MessageBase)


class _InChannel(_Base):
    __slots__ = ()

    # A fence has no tensors, and is a message all the same.
    def __bool__(self) -> bool:
        return True


class Message(_InChannel):
    """Its space returns to the sender once it and every tensor taken from it are dropped."""

    __slots__ = ()

    @property
    def sequence(self) -> int:
        """Counts each sender's messages from 0."""
        return self._sequence

    @property
    def dropped(self) -> int:
        """How many of that sender's messages a `keep_last` receiver missed just before this one."""
        return self._dropped

    def record_stream(self, stream: Any) -> None:
        """Says that work on `stream` uses the message too, so that its space waits for that."""
        self._use_on(*stream_and_owner(stream))


class Reservation(_InChannel):
    """A message's tensors, to write in place. `with` sends them on a clean exit, and only then."""

    __slots__ = ()

    def commit(self) -> int:
        """Sends the message after the work queued on its stream, and returns its sequence."""
        return self._commit()
