"""Frameworks' own kinds of streams and memory."""

import pytest
import torch

import tensorshm
from tensorshm import ipc

A_TENTH_OF_A_SECOND = 200_000_000  # In the GPU's cycles.


def test_a_generic_torch_stream_orders_a_put(store):
    values = torch.zeros(4, device="cuda").add_(0)
    torch.cuda.synchronize()
    stream = torch.Stream(device="cuda")
    with stream:
        torch.cuda._sleep(A_TENTH_OF_A_SECOND)
        values += 7
    store.put("a", values, stream=stream)
    assert store.get("a", framework="torch").tensor.tolist() == [7] * 4


def test_a_jax_array_gives_its_raw_handle_or_names_its_allocator(rig, spawn):
    def exporter(store, rig):
        import jax

        array = jax.numpy.arange(4, dtype="int32") + 1
        try:
            yield tensorshm.ipc.export(array)
        except tensorshm.Unsupported as error:
            yield str(error)

    handle = spawn(exporter, env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}).step()
    if isinstance(handle, str):
        assert "has no raw handle" in handle
        pytest.skip(f"this JAX's allocator is refused by name: {handle}")
    assert rig.read(ipc.open(handle, 4, "int32")).tolist() == [1, 2, 3, 4]
