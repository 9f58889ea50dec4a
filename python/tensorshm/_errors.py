"""The exception types."""


class Error(Exception):
    """The base of every tensorshm error, and what a refusal by the operating system raises."""


class NotFound(Error, KeyError):
    """There is no such entry, tensor, file or daemon."""

    __str__ = Exception.__str__  # KeyError would show the message's repr.


class Conflict(Error):
    """What is under the name disagrees with what the caller asked for."""


class Timeout(Error, TimeoutError):
    """A wait ran out."""


class InvalidArgument(Error, ValueError):
    """An argument is malformed or past a limit."""


class FormatError(Error, ValueError):
    """A file or a message is damaged, or is not what it should be."""


class OutOfMemory(Error, MemoryError):
    """The GPU or the host has no room."""


class PermissionDenied(Error, PermissionError):
    """The directory, the daemon or the entry does not allow this."""


class Unsupported(Error):
    """This machine, framework or file format cannot do it."""


class Closed(Error):
    """The handle was closed, or the channel has ended."""


class PeerLost(Error):
    """The process on the other side is gone."""


class DeviceError(Error):
    """The GPU failed, or this process cannot use it."""


# By the numbers of ErrorCode in <tensorshm/error.hpp>.
BY_CODE: dict[int, type[Error]] = {
    1: Error,
    2: NotFound,
    3: Conflict,
    4: Timeout,
    5: InvalidArgument,
    6: FormatError,
    7: OutOfMemory,
    8: PermissionDenied,
    9: Unsupported,
    10: Closed,
    11: PeerLost,
    12: DeviceError,
}

for _type in BY_CODE.values():
    _type.__module__ = "tensorshm"
