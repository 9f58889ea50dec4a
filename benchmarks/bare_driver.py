"""The floors: the fewest driver calls that can do the work, with no library around them."""

import ctypes
import functools
from ctypes import Structure, byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

PAGE_BYTES = 2 << 20
_DESCRIPTOR = 1
_DEVICE = 1
_READ, _READ_WRITE = 1, 3


class _Properties(Structure):
    _fields_ = (("words", c_int * 4), ("rest", c_uint64 * 2))


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def _call(name: str, *arguments: Any) -> None:
    if result := getattr(_library(), name)(*arguments):
        raise RuntimeError(f"{name} returned {result}")


class Segment:
    """One allocation on GPU 0, mapped. Made anew and exported, or imported from `fd`."""

    def __init__(self, nbytes: int, fd: int | None = None) -> None:
        self.nbytes = -(-nbytes // PAGE_BYTES) * PAGE_BYTES
        size, zero = c_size_t(self.nbytes), c_uint64(0)
        handle, address, exported = c_uint64(), c_uint64(), c_int(-1)
        if fd is None:
            properties = _Properties((1, _DESCRIPTOR, _DEVICE, 0))
            _call("cuMemCreate", byref(handle), size, byref(properties), zero)
            _call("cuMemExportToShareableHandle", byref(exported), handle, _DESCRIPTOR, zero)
        else:
            _call("cuMemImportFromShareableHandle", byref(handle), c_void_p(fd), _DESCRIPTOR)
        _call("cuMemAddressReserve", byref(address), size, zero, zero, zero)
        _call("cuMemMap", address, size, zero, handle, zero)
        access = (c_int * 3)(_DEVICE, 0, _READ_WRITE if fd is None else _READ)
        _call("cuMemSetAccess", address, size, access, c_size_t(1))
        _call("cuMemRelease", handle)
        self.address = address.value
        self.fd = exported.value

    def unmap(self) -> None:
        _call("cuMemUnmap", c_uint64(self.address), c_size_t(self.nbytes))
        _call("cuMemAddressFree", c_uint64(self.address), c_size_t(self.nbytes))


def copy(to: int, source: int, nbytes: int) -> None:
    _call("cuMemcpyAsync", c_uint64(to), c_uint64(source), c_size_t(nbytes), None)


def copy_batch(to: Any, sources: Any, sizes: Any, stream: int) -> None:
    """Each is a NumPy array of uint64. It takes CUDA 13."""
    in_stream_order, first = (c_int * 8)(1), c_size_t(0)
    arrays = [c_void_p(it.ctypes.data) for it in (to, sources, sizes)]
    count, one = c_size_t(len(sizes)), c_size_t(1)
    _call(
        "cuMemcpyBatchAsync_v2",
        *arrays,
        count,
        in_stream_order,
        byref(first),
        one,
        c_void_p(stream),
    )
