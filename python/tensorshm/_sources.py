"""Borrows the tensors that a caller hands in, from any framework."""

import functools
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from . import _core
from ._arguments import (
    LEGACY_STREAM,
    check_count,
    dtype_name,
    if_imported,
    is_byte_float,
    package_of,
    stream_handle,
)
from ._errors import Error, InvalidArgument, Unsupported

BARE_KEY = "data"
_UNORDERED = object()
_MANY = 32
_DLPACK_ROCM = 10
_DLPACK_GPUS = (2, 13, _DLPACK_ROCM)  # CUDA, its managed memory, and ROCm.
_ARRAY_KINDS = {"b": "bool", "i": "int", "u": "uint", "f": "float", "c": "complex"}


class Borrowed:
    """The caller's tensors, and one stream whose work comes after all that writes them."""

    def __init__(self, named: Mapping[Any, Any], stream: Any, *, in_place: bool = False) -> None:
        check_count(len(named))
        self._in_place = in_place
        self._given = stream is not None
        self._ordered = stream is not _UNORDERED
        self._stream = stream_handle(stream) if self._given and self._ordered else None
        self._gpu: int | None = None
        self._torch_gpus = {-1}
        #: For each class of PyTorch tensor, the device whose stream has been seen to.
        self._familiar: dict[type, int] = {}
        self.keys: list[str] = []
        self.sources: list[_core.Source] = []
        for key, value in list(named.items()):
            try:
                self.sources.append(self._borrow_familiar(value) or self._borrow(value))
            except Error as error:
                raise type(error)(f"tensor {key!r}: {error}") from None
            except (BufferError, RuntimeError, TypeError, ValueError, KeyError) as error:
                raise InvalidArgument(
                    f"tensor {key!r}: its framework cannot export it ({error}); make a dense "
                    "copy on one device"
                ) from error
            self.keys.append(key)

    @property
    def stream(self) -> int:
        return 0 if self._stream is None else self._stream or LEGACY_STREAM

    def _borrow_familiar(self, tensor: Any) -> _core.Source | None:
        """A quicker way for the rest of a model. It leaves all that is unusual to `_borrow`."""
        device = self._familiar.get(type(tensor))
        if device is None:
            return None
        try:
            if tensor.get_device() != device or tensor.is_conj() or tensor.is_neg():
                return None
            # This refuses sparse, nested, quantized and meta tensors.
            return self._borrow_plain(tensor.detach() if self._in_place else tensor)
        except (BufferError, RuntimeError):
            return None

    def _borrow(self, value: Any) -> _core.Source:
        torch = if_imported("torch")
        if torch is not None and isinstance(value, torch.Tensor):
            return self._borrow_torch(torch, value)
        numpy = if_imported("numpy")
        if numpy is not None and isinstance(value, (numpy.ndarray, numpy.generic)):
            return _borrow_numpy(numpy, value, self._in_place)
        if hasattr(value, "__dlpack__"):
            return self._borrow_dlpack(value)
        if hasattr(value, "__cuda_array_interface__"):
            return _borrow_cuda_array(value, self._ordered)
        try:
            return _core.borrow_buffer(value)
        except TypeError:
            raise InvalidArgument(_remedy(value)) from None

    def _follow(self, gpu: int, current: int, can_take: bool = True) -> None:
        """Takes a framework's current stream, or waits for it if another was taken already."""
        if self._stream is None and can_take:
            self._stream, self._gpu = current, gpu
        elif (gpu, current) != (self._gpu, self._stream):
            _core.wait_for_stream(f"cuda:{gpu}", current)

    # Not through __dlpack__, which is slower and refuses tensors that are not on the current GPU.
    def _borrow_torch(self, torch: Any, tensor: Any) -> _core.Source:
        check_torch(torch, tensor)
        kind = type(tensor)
        if tensor.is_conj() or tensor.is_neg():
            if self._in_place:
                raise Unsupported("its sign or conjugation is lazy, and takes a copy to resolve")
            tensor = tensor.resolve_conj().resolve_neg()
            if tensor.is_cuda:
                torch.cuda.current_stream(tensor.device).synchronize()
        if self._in_place:
            tensor = tensor.detach()  # Keeps the storage, even if the caller assigns to `.data`.
        if not self._given and (gpu := _torch_gpu(torch, tensor)) not in self._torch_gpus:
            self._torch_gpus.add(gpu)
            self._follow(gpu, torch.cuda.current_stream(gpu).cuda_stream, tensor.is_cuda)
        self._export = torch.utils.dlpack.to_dlpack
        # Once CUDA is in use, each host tensor must be asked whether it is pinned.
        if self._given or tensor.is_cuda or not torch.cuda.is_initialized():
            self._familiar[kind] = tensor.get_device()
        return self._borrow_plain(tensor)

    def _borrow_plain(self, tensor: Any) -> _core.Source:
        try:
            capsule = self._export(tensor)
        except (BufferError, RuntimeError):
            if not is_byte_float(dtype := dtype_name(tensor.dtype)):
                raise
            source = self._borrow_plain(tensor.detach().view(sys.modules["torch"].uint8))
            source.reinterpret(dtype)
            return source
        return _core.borrow_in_storage(
            capsule, tensor.untyped_storage().nbytes(), tensor.storage_offset()
        )

    def _borrow_dlpack(self, value: Any) -> _core.Source:
        if package_of(value) == "paddle":
            value = value.detach()
        options: dict[str, Any] = {}
        kind, gpu = value.__dlpack_device__() if hasattr(value, "__dlpack_device__") else (1, 0)
        if kind in _DLPACK_GPUS and not self._ordered:
            # JAX takes -1 for a stream's handle. Given none, it waits until the array is ready.
            options["stream"] = None if package_of(value) in ("jax", "jaxlib") else -1
        elif kind in _DLPACK_GPUS:
            if self._stream is None:
                is_cupy = package_of(value) == "cupy"
                self._follow(
                    gpu, sys.modules["cupy"].cuda.get_current_stream(gpu).ptr if is_cupy else 0
                )
            # The producer makes this stream wait for its own. Other GPUs use their default stream.
            on_our_gpu = self._gpu in (None, gpu)
            stream = (self.stream if on_our_gpu else 0) or LEGACY_STREAM
            options["stream"] = 0 if kind == _DLPACK_ROCM and stream == LEGACY_STREAM else stream
        try:
            return _core.borrow_capsule(value.__dlpack__(max_version=(1, 1), **options))
        except TypeError:
            return _core.borrow_capsule(value.__dlpack__(**options))


def borrow_batch(tensors: dict[str, Any], stream: Any) -> tuple[_core.Batch, int] | None:
    """A quicker `Borrowed`, and its stream, for a dict of many PyTorch tensors that are alike."""
    if not _MANY <= len(tensors) <= _core.MAX_TENSORS:
        return None
    keys, values = list(tensors), list(tensors.values())
    first, kind = Borrowed({keys[0]: values[0]}, stream), type(values[0])
    functions = getattr(kind, "__dlpack_c_exchange_api__", None)  # From PyTorch 2.10 on.
    if functions is None or kind not in first._familiar:
        return None
    try:
        batch = _core.borrow_alike(keys, values, first.sources[0], functions)
    except (BufferError, RuntimeError, TypeError, Error):
        return None  # `Borrowed` says which tensor it is.
    return None if batch is None else (batch, first.stream)


def borrow_one(tensor: Any) -> _core.Source:
    """For calls that take a tensor's address and wait for nothing."""
    if isinstance(tensor, Mapping):
        raise InvalidArgument("this takes one tensor, not a mapping")
    return Borrowed({BARE_KEY: tensor}, _UNORDERED, in_place=True).sources[0]


def storage_of(tensor: Any) -> int:
    """The address of the allocation that a tensor is a view of, or 0 if that is not known.

    It is 0 too for a tensor that `Borrowed` copies, since the copy lies elsewhere.
    """
    torch, numpy = if_imported("torch"), if_imported("numpy")
    if torch is not None and isinstance(tensor, torch.Tensor):
        return 0 if tensor.is_conj() or tensor.is_neg() else tensor.untyped_storage().data_ptr()
    if numpy is not None and isinstance(tensor, numpy.ndarray):
        whole = tensor.base if isinstance(tensor.base, numpy.ndarray) else tensor
        is_known = whole.flags.forc and not _needs_copy(tensor)
        return whole.__array_interface__["data"][0] if is_known else 0
    return tensor.data.mem.ptr if package_of(tensor) == "cupy" else 0


def must_keep(tensors: Iterable[Any], stream: Any) -> bool:
    """Whether the tensors must be kept until queued work has used them.

    PyTorch and CuPy reuse memory in the order of the current stream. Others might do so at once.
    """
    return stream is not None or any(package_of(it) not in ("torch", "cupy") for it in tensors)


def is_read_only(tensor: Any, source: _core.Source) -> bool:
    """Whether a result must not be written to it. JAX does not say so of its arrays."""
    jax = if_imported("jax")
    return source.read_only or (jax is not None and isinstance(tensor, jax.Array))


def check_torch(torch: Any, tensor: Any) -> None:
    """Refuses a PyTorch tensor that has no plain memory."""
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise InvalidArgument(
            f"a {type(tensor).__name__} has no memory of its own; pass its plain tensor, such "
            "as full_tensor() or to_local() of a DTensor"
        )
    if tensor.layout is not torch.strided or tensor.is_nested:
        raise InvalidArgument("it is sparse or nested; pass to_dense(), or its parts")
    if tensor.is_quantized:
        raise InvalidArgument("it is quantized; pass int_repr() and the scales")
    if tensor.is_meta:
        raise InvalidArgument("it is on the meta device and has no data; materialise it")
    if tensor.numel() != 0 and tensor.untyped_storage().nbytes() == 0:
        raise InvalidArgument("its storage was freed, as FSDP does; gather the parameter first")


def _torch_gpu(torch: Any, tensor: Any) -> int:
    """The GPU whose stream may still be writing the tensor, or -1."""
    if tensor.is_cuda:
        return int(tensor.get_device())
    is_pinned = torch.cuda.is_initialized() and tensor.is_pinned()
    return int(torch.cuda.current_device()) if is_pinned else -1


@functools.cache
def _numpy_dtype_name(dtype: Any) -> str:
    return str(dtype.name)


def _needs_copy(array: Any) -> bool:
    return not array.dtype.isnative or any(stride % array.itemsize for stride in array.strides)


# Not through __dlpack__, which refuses the types of ml_dtypes.
def _borrow_numpy(numpy: Any, array: Any, in_place: bool) -> _core.Source:
    if hasattr(array, "filled") and hasattr(array, "mask"):
        raise InvalidArgument("a masked array would lose its mask; pass filled(), or both parts")
    read_only, array = not array.flags.writeable, numpy.asarray(array)
    dtype = array.dtype
    if dtype.kind in "OSUTMm" or dtype.names:
        raise InvalidArgument(f"an array of {dtype} is not numeric; convert it with astype()")
    if _needs_copy(array):
        if in_place:
            raise Unsupported("its byte order or strides take a copy to resolve; use astype()")
        array = array.astype(dtype.newbyteorder("="))
    address = array.__array_interface__["data"][0]
    name = _numpy_dtype_name(array.dtype)
    return _core.borrow_pointer(address, array.shape, name, array.strides, False, array, read_only)


def _borrow_cuda_array(value: Any, ordered: bool) -> _core.Source:
    interface = value.__cuda_array_interface__
    order, kind, size = interface["typestr"][0], interface["typestr"][1], interface["typestr"][2:]
    if order == ">" or kind not in _ARRAY_KINDS or interface.get("mask") is not None:
        raise Unsupported(f"a masked or {interface['typestr']} array is not supported; convert it")
    dtype = _ARRAY_KINDS[kind] + ("" if kind == "b" else str(8 * int(size)))
    strides = interface.get("strides") or ()
    address, read_only = interface["data"]
    source = _core.borrow_pointer(
        address, interface["shape"], dtype, strides, True, value, bool(read_only)
    )
    if ordered and interface.get("stream") and source.device != "cpu":
        _core.wait_for_stream(source.device, interface["stream"])
    return source


def _remedy(value: Any) -> str:
    if hasattr(value, "state_dict"):
        advice = "use tensorshm.torch.put_module, or its state_dict()"
    elif isinstance(value, Iterator):
        advice = "make a dict() of (key, tensor) pairs"
    elif isinstance(value, str):
        advice = "the name comes first, text goes in a dict or a list, and a file's path to load()"
    elif value is None or isinstance(value, (int, float, complex)):
        advice = "make an array of it, or put it in a dict or a list"
    elif package_of(value) == "jax":
        advice = "pass jax.random.key_data() of a random key"
    else:
        advice = "make an array or a str of it"
    return f"its type, {type(value).__name__}, is not a tensor; {advice}"
