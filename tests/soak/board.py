"""The memory through which the supervisor, its clients and faults.cpp tell each other things."""

import ctypes
import enum
import mmap

MOST_CLIENTS = 64
DRIVER_RESOURCES = (
    "memory handles",
    "mappings",
    "address ranges",
    "plain allocations",
    "raw handles",
    "pinned ranges",
    "events",
    "streams",
    "modules",
)


class Phase(enum.IntEnum):
    WORK = 1
    LET_GO = 2
    """Mortal clients exit, and steady ones drop what they hold."""
    TRIM = 3
    """The names are gone, so pools can give everything back."""
    EXIT = 4


class Seat(ctypes.Structure):
    _fields_ = (
        ("heard_at", ctypes.c_double),
        ("job", ctypes.c_char * 24),
        ("phase", ctypes.c_int64),
        ("acknowledged_version", ctypes.c_int64),
        ("gpu_bytes", ctypes.c_int64),
        ("driver_resources", ctypes.c_int64 * len(DRIVER_RESOURCES)),
        ("done", ctypes.c_int64 * 32),
        ("messages", ctypes.c_int64),
        ("blocks", ctypes.c_int64),
        ("refused", ctypes.c_int64),
        ("over_limit", ctypes.c_int64),
    )


class Board(ctypes.Structure):
    _fields_ = (("phase", ctypes.c_int64), ("seats", Seat * MOST_CLIENTS))


class Dial(ctypes.Structure):
    _fields_ = tuple((it, ctypes.c_uint64) for it in ("one_in", "system_faults", "driver_faults"))


def shared(kind, path):
    """A zeroed `kind` in a new file."""
    path.write_bytes(bytes(ctypes.sizeof(kind)))
    with path.open("r+b") as file:
        return kind.from_buffer(mmap.mmap(file.fileno(), 0))
