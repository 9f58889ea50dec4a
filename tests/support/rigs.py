"""One way to make, read and write tensors on every back end."""

import contextlib
import ctypes
import functools

import numpy as np

import tensorshm

from .driver import Driver
from .hip_driver import HipDriver


class _Rig:
    def read(self, tensor):
        """A NumPy copy of a tensorshm.Tensor, with its strides."""
        reach = 1 + sum(
            (size - 1) * step for size, step in zip(tensor.shape, tensor.strides, strict=True)
        )
        count = reach * np.dtype(tensor.dtype).itemsize if tensor.nbytes else 0
        raw = np.frombuffer(self.read_bytes(tensor, 0, count), tensor.dtype)
        strides = [stride * raw.itemsize for stride in tensor.strides]
        return np.lib.stride_tricks.as_strided(raw, tensor.shape, strides)

    def read_bytes(self, tensor, start=0, count=None):
        count = tensor.nbytes if count is None else count
        return ctypes.string_at(tensor.data_ptr + start, count) if count else b""


class HostRig(_Rig):
    device = "cpu"
    is_gpu = False
    features = frozenset({"virtual_memory"})

    def tensor(self, array):
        return array

    def fill(self, tensor, value, stream=0, wait=True):
        ctypes.memset(tensor.data_ptr, value, tensor.nbytes)

    def write(self, tensor, array):
        ctypes.memmove(tensor.data_ptr, array.tobytes(), array.nbytes)

    def read_array(self, array):
        """The bytes of a contiguous result of tensor()."""
        return array.tobytes()


class GpuArray:
    """A NumPy array's twin in plain GPU memory, at the same offset and strides in its base."""

    def __init__(self, memory, array):
        self._memory = memory
        self.data_ptr = memory.address + array.ctypes.data - memory.base.ctypes.data
        self.nbytes = array.nbytes
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": array.shape,
            "strides": array.strides,
            "typestr": array.dtype.str,
            "data": (self.data_ptr if array.size else 0, False),
        }


class _GpuMemory:
    def __init__(self, rig, base, ordinal):
        self.base = base
        with rig.on(ordinal) as driver:
            self.address = driver.allocate(max(base.nbytes, 1))
            if base.nbytes:
                driver.copy(self.address, base.ctypes.data, base.nbytes)
            driver.wait()


class GpuRig(_Rig):
    is_gpu = True

    def __init__(self, kind):
        self.kind, self.device = kind, f"{kind}:0"
        self._uploaded = {}

    @functools.cached_property
    def driver(self):
        return Driver() if self.kind == "cuda" else HipDriver()

    @functools.cached_property
    def features(self):
        return set(tensorshm._core.gpu_features(self.device))

    @contextlib.contextmanager
    def on(self, ordinal=0):
        previous = self.driver.push(ordinal)
        try:
            yield self.driver
        finally:
            self.driver.pop(previous)

    def tensor(self, array, ordinal=0):
        base = array
        while isinstance(base.base, np.ndarray):
            base = base.base
        if (id(base), ordinal) not in self._uploaded:
            self._uploaded[id(base), ordinal] = _GpuMemory(self, base, ordinal)
        return GpuArray(self._uploaded[id(base), ordinal], array)

    def free_all(self):
        for (_, ordinal), memory in self._uploaded.items():
            with self.on(ordinal) as driver:
                driver.free(memory.address)
        self._uploaded.clear()

    def read_bytes(self, tensor, start=0, count=None):
        if getattr(tensor, "device", self.device) == "cpu":
            return super().read_bytes(tensor, start, count)
        out = np.empty(tensor.nbytes if count is None else count, np.uint8)
        with self.on(int(getattr(tensor, "device", self.device).partition(":")[2])) as driver:
            if out.size:
                driver.copy(out.ctypes.data, tensor.data_ptr + start, out.size)
            driver.wait()
        return out.tobytes()

    def fill(self, tensor, value, stream=0, wait=True):
        with self.on() as driver:
            driver.fill(tensor.data_ptr, value, tensor.nbytes, stream)
            if wait:
                driver.wait(stream)

    def write(self, tensor, array):
        if tensor.device == "cpu":
            return HostRig.write(self, tensor, array)
        array = np.ascontiguousarray(array)
        with self.on(int(tensor.device.partition(":")[2])) as driver:
            if array.size:
                driver.copy(tensor.data_ptr, array.ctypes.data, array.nbytes)
            driver.wait()

    read_array = read_bytes

    def late_stream(self, seconds):
        """A new stream that is `seconds` behind."""
        with self.on() as driver:
            stream = driver.new_stream()
            driver.stall(stream, seconds)
        return stream


class View:
    """Some bytes of a tensorshm.Tensor, as a framework's slice of it would be."""

    def __new__(cls, tensor, shape, strides=None, offset=0):
        interface = {"version": 3, "shape": shape, "strides": strides, "typestr": "|u1"}
        interface["data"] = tensor.data_ptr + offset, False
        view = super().__new__(cls)
        view.owner, view.data_ptr, view.nbytes = tensor, interface["data"][0], int(np.prod(shape))
        if tensor.device != "cpu":
            view.__cuda_array_interface__ = interface
            return view
        view.__array_interface__ = interface
        array = np.asarray(view).view(_HostView)
        array.data_ptr = view.data_ptr
        return array


class _HostView(np.ndarray):
    pass


def make_rig(backend):
    return HostRig() if backend == "host" else GpuRig(backend)


@functools.cache
def make_everything_transient():
    """For a GPU on which nothing outlives its creator, so that the other tests run there."""

    def if_refused(method):
        @functools.wraps(method)
        def call(*arguments, **options):
            try:
                return method(*arguments, **options)
            except tensorshm.Unsupported as error:
                if "cannot export virtual memory" not in str(error) or "transient" in options:
                    raise
                return method(*arguments, **options, transient=True)

        return call

    for name in "put", "create", "load":
        setattr(tensorshm.Store, name, if_refused(getattr(tensorshm.Store, name)))
    for name in "get_or_create", "sender":
        method = functools.partialmethod(getattr(tensorshm.Store, name), transient=True)
        setattr(tensorshm.Store, name, method)
