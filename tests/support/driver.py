"""The CUDA driver as an application uses it: the real one, or the stand-in."""

import ctypes
from ctypes import byref, c_int, c_size_t, c_uint, c_uint64, c_void_p

NOT_READY = 600
PER_THREAD_STREAM = 2
_kept_for_good = []
_WRITE_A_BYTE = b"""
.version 7.0
.target sm_52
.address_size 64
.visible .entry write_byte(.param .u64 to) {
  .reg .u64 %address;
  .reg .u16 %one;
  ld.param.u64 %address, [to];
  mov.u16 %one, 1;
  st.u8 [%address], %one;
  ret;
}
"""


class DriverError(RuntimeError):
    pass


class Driver:
    is_amd = False

    def __init__(self):
        self.library = ctypes.CDLL("libcuda.so.1")
        self.is_standin = hasattr(self.library, "standin_count")
        self.call("cuInit", 0)

    def call(self, name, *arguments):
        if (result := getattr(self.library, name)(*arguments)) != 0:
            raise DriverError(f"{name} returned {result}")

    def _ask(self, name, kind, *arguments):
        answer = kind()
        self.call(name, byref(answer), *arguments)
        return answer.value

    def device_count(self):
        return self._ask("cuDeviceGetCount", c_int)

    def uuid(self, ordinal):
        raw = (ctypes.c_ubyte * 16)()
        newer = hasattr(self.library, "cuDeviceGetUuid_v2")
        self.call("cuDeviceGetUuid_v2" if newer else "cuDeviceGetUuid", raw, ordinal)
        text = bytes(raw).hex()
        return f"GPU-{text[:8]}-{text[8:12]}-{text[12:16]}-{text[16:20]}-{text[20:]}"

    def has_context(self, ordinal):
        flags, active = c_uint(), c_int()
        self.call("cuDevicePrimaryCtxGetState", ordinal, byref(flags), byref(active))
        return bool(active.value)

    def can_reach(self, ordinal, other):
        return bool(self._ask("cuDeviceCanAccessPeer", c_int, ordinal, other))

    def offers_rdma(self, ordinal):
        at_all, with_virtual_memory = 116, 110
        return all(
            self._ask("cuDeviceGetAttribute", c_int, it, ordinal)
            for it in (at_all, with_virtual_memory)
        )

    def is_rdma_capable(self, address):
        attribute, answer = c_int(15), c_uint64()
        answers = c_void_p(ctypes.addressof(answer))
        self.call("cuPointerGetAttributes", 1, byref(attribute), byref(answers), c_uint64(address))
        return bool(answer.value)

    def count(self, what):
        """One of the stand-in's counters."""
        return self.library.standin_count(what.encode())

    def push(self, ordinal):
        context = self._ask("cuDevicePrimaryCtxRetain", c_void_p, ordinal)
        self.call("cuCtxPushCurrent_v2", c_void_p(context))

    def pop(self, _previous=None):
        self._ask("cuCtxPopCurrent_v2", c_void_p)

    def free_bytes(self):
        return self._ask("cuMemGetInfo_v2", c_size_t, byref(c_size_t()))

    def used_bytes(self):
        free, total = c_size_t(), c_size_t()
        self.call("cuMemGetInfo_v2", byref(free), byref(total))
        return total.value - free.value

    def allocate(self, nbytes):
        return self._ask("cuMemAlloc_v2", c_uint64, c_size_t(nbytes))

    def free(self, address):
        self.call("cuMemFree_v2", c_uint64(address))

    def pin(self, array):
        _kept_for_good.append(array)
        self.call("cuMemHostRegister_v2", c_void_p(array.ctypes.data), c_size_t(array.nbytes), 0)

    def destroy_stream(self, stream):
        self.call("cuStreamDestroy_v2", c_void_p(stream))

    def new_stream(self):
        return self._ask("cuStreamCreate", c_void_p, 1)

    def stream_of_another_context(self, ordinal=0):
        self._ask("cuCtxCreate_v2", c_void_p, 0, ordinal)
        stream = self.new_stream()
        self.pop()
        return stream

    def green_stream(self):
        """A stream with 16 of the first GPU's multiprocessors. None before CUDA 12.5."""
        if self.is_standin:
            return self._ask("standin_green_stream", c_void_p)
        if not hasattr(self.library, "cuGreenCtxStreamCreate"):
            return None
        whole, part = (c_uint64 * 128)(), (c_uint64 * 128)()  # Each has room for a CUdevResource.
        self.call("cuDeviceGetDevResource", 0, whole, 1)
        self.call("cuDevSmResourceSplitByCount", part, byref(c_uint(1)), whole, None, 0, 16)
        resources = self._ask("cuDevResourceGenerateDesc", c_void_p, part, 1)
        context = self._ask("cuGreenCtxCreate", c_void_p, c_void_p(resources), 0, 1)
        return self._ask("cuGreenCtxStreamCreate", c_void_p, c_void_p(context), 1, 0)

    def copy(self, to, source, nbytes, stream=0):
        self.call(
            "cuMemcpyAsync", c_uint64(to), c_uint64(source), c_size_t(nbytes), c_void_p(stream)
        )

    def fill(self, to, value, nbytes, stream=0):
        self.call("cuMemsetD8Async", c_uint64(to), value, c_size_t(nbytes), c_void_p(stream))

    def write_byte(self, to, stream):
        """Writes a byte with a kernel, which the driver queues whether or not it may."""
        module = self._ask("cuModuleLoadData", c_void_p, _WRITE_A_BYTE)
        kernel = self._ask("cuModuleGetFunction", c_void_p, c_void_p(module), b"write_byte")
        address = c_uint64(to)
        arguments = (c_void_p * 1)(ctypes.addressof(address))
        self.call(
            "cuLaunchKernel", c_void_p(kernel), *[1] * 6, 0, c_void_p(stream), arguments, None
        )

    def capture(self, stream, work):
        """A function that replays what `work()` queues on the stream."""
        self.call("cuStreamBeginCapture_v2", c_void_p(stream), 0)
        graph = c_void_p()
        try:
            work()
        finally:
            self.call("cuStreamEndCapture", c_void_p(stream), byref(graph))
        replay = c_void_p(self._ask("cuGraphInstantiateWithFlags", c_void_p, graph, c_uint64(0)))
        return lambda: self.call("cuGraphLaunch", replay, c_void_p(stream))

    def stall(self, stream, seconds):
        sleep = ctypes.CDLL(None).usleep
        self.call("cuLaunchHostFunc", c_void_p(stream), sleep, c_void_p(int(seconds * 1e6)))

    def hold(self, stream, event):
        """Stalls the stream until the threading.Event is set."""
        _kept_for_good.append(ctypes.CFUNCTYPE(None, c_void_p)(lambda _: event.wait()))
        self.call("cuLaunchHostFunc", c_void_p(stream), _kept_for_good[-1], None)

    def busy(self, stream):
        return self.library.cuStreamQuery(c_void_p(stream)) == NOT_READY

    def wait(self, stream=0):
        self.call("cuStreamSynchronize", c_void_p(stream))
