"""What other libraries' streams, capsules and handles mean."""

import ctypes

import numpy as np
import pytest
import torch

import tensorshm
from tensorshm._arguments import stream_handle

CUDA, XPU = 1, 12  # PyTorch's numbers for them.


def test_a_generic_torch_stream_of_the_host_is_no_stream(store):
    assert store.put("a", np.ones(2), stream=torch.Stream(device="cpu")) == 1


def test_a_generic_torch_stream_is_looked_up_in_torch_cuda(monkeypatch):
    class Found:
        def __init__(self, *, stream_id, device_index, device_type):
            self.cuda_stream = {(35, 1, CUDA): 0x7000}[stream_id, device_index, device_type]

    monkeypatch.setattr(torch.cuda, "Stream", Found)
    assert stream_handle(torch.Stream(stream_id=35, device_index=1, device_type=CUDA)) == 0x7000


def test_a_torch_stream_of_another_kind_of_device_is_refused_by_name(store):
    stream = torch.Stream(stream_id=3, device_index=0, device_type=XPU)
    with pytest.raises(tensorshm.InvalidArgument, match="on xpu:0"):
        store.put("a", np.ones(2), stream=stream)


@pytest.mark.parametrize(
    ("copy", "meaning"), [(True, "copied"), (False, "read-only"), (None, "read-only")]
)
def test_a_dlpack_copy_is_flagged_as_one(store, copy, meaning):
    store.put("a", np.ones(2))
    capsule = store.get("a").tensor.__dlpack__(max_version=(1, 0), copy=copy)
    api = ctypes.PyDLL(None)
    api.PyCapsule_GetPointer.restype = ctypes.c_void_p
    managed = api.PyCapsule_GetPointer(ctypes.py_object(capsule), b"dltensor_versioned")
    *_, flags = (ctypes.c_uint64 * 4).from_address(managed)
    assert {1: "read-only", 2: "copied"}[flags] == meaning


def test_a_handle_of_the_wrong_size_names_paddles_flag():
    with pytest.raises(tensorshm.InvalidArgument, match="best_fit_allocator_v2=0"):
        tensorshm.ipc.open(b"x" * 90, 1, "int32")
