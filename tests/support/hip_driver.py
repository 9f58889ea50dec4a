"""The HIP runtime as an application uses it: AMD's, or the shim over a CUDA driver."""

import contextlib
import ctypes
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p

from .driver import NOT_READY, Driver

#: Calls that differ from the CUDA driver's in their names alone.
_RENAMED = {
    "cuDeviceCanAccessPeer": "hipDeviceCanAccessPeer",
    "cuDeviceGetCount": "hipGetDeviceCount",
    "cuDeviceGetUuid": "hipDeviceGetUuid",
    "cuLaunchHostFunc": "hipLaunchHostFunc",
    "cuLaunchKernel": "hipModuleLaunchKernel",
    "cuMemAlloc_v2": "hipMalloc",
    "cuMemFree_v2": "hipFree",
    "cuMemGetInfo_v2": "hipMemGetInfo",
    "cuMemHostRegister_v2": "hipHostRegister",
    "cuMemsetD8Async": "hipMemsetD8Async",
    "cuModuleGetFunction": "hipModuleGetFunction",
    "cuModuleLoadData": "hipModuleLoadData",
    "cuStreamBeginCapture_v2": "hipStreamBeginCapture",
    "cuStreamCreate": "hipStreamCreateWithFlags",
    "cuStreamDestroy_v2": "hipStreamDestroy",
    "cuStreamEndCapture": "hipStreamEndCapture",
    "cuStreamSynchronize": "hipStreamSynchronize",
}


def _load():
    for major in 7, 6, 5:
        with contextlib.suppress(OSError):
            return ctypes.CDLL(f"libamdhip64.so.{major}")
    raise OSError("there is no HIP runtime; put ROCm's lib folder on LD_LIBRARY_PATH")


class HipDriver(Driver):
    def __init__(self):
        self.library = _load()
        self.is_standin = hasattr(self.library, "standin_count")
        self.is_amd = not hasattr(self.library, "shim_has_context")
        self.device_count()

    def call(self, name, *arguments):
        super().call(_RENAMED.get(name, name), *arguments)

    def uuid(self, ordinal):
        if not self.is_amd:
            return super().uuid(ordinal)
        raw = ctypes.create_string_buffer(17)
        self.call("cuDeviceGetUuid", raw, ordinal)
        return f"GPU-{raw.value.decode()}"

    def has_context(self, ordinal):
        return not self.is_amd and bool(self.library.shim_has_context(ordinal))

    def push(self, ordinal):
        previous = self._ask("hipGetDevice", c_int)
        self.call("hipSetDevice", ordinal)
        self.call("hipStreamIsCapturing", c_void_p(2), byref(c_int()))  # Now the GPU is in use.
        return previous

    def pop(self, previous):
        self.call("hipSetDevice", previous)

    def copy(self, to, source, nbytes, stream=0):
        by_address = 4
        sides = c_uint64(to), c_uint64(source)
        self.call("hipMemcpyAsync", *sides, c_size_t(nbytes), by_address, c_void_p(stream))

    def busy(self, stream):
        return self.library.hipStreamQuery(c_void_p(stream)) == NOT_READY
