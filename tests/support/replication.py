"""Replication between stores that stand for hosts, on loopback."""

import os
import socket
import subprocess
import sys

import torch

import tensorshm

from .peers import TESTS

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def _described(store):
    entry = store.get("model")
    tensors = store.get("model", framework="torch")
    return entry.metadata, [
        (
            key,
            it.shape,
            it.strides,
            it.dtype,
            it.device,
            tensors[key].data_ptr() == tensors["tied"].data_ptr(),
        )
        for key, it in entry.items()
    ]


def check_torchrun(directories, backend, device):
    """`directories` has each rank's."""
    stores = [tensorshm.connect(directory) for directory in directories]
    weight = torch.randn(33, 7, device=device)
    model = {
        "weight": weight,
        "tied": weight,
        "large": torch.randint(0, 256, ((130 << 20) + 3,), dtype=torch.uint8, device=device),
        "größe": torch.randn(2, 3, 4, 5, device=device).to(memory_format=torch.channels_last),
        "narrow": torch.randn(5, device=device).to(torch.float8_e4m3fn),
        "empty": torch.ones(0, 3, device=device),
        "step": torch.tensor(7),
    }
    stores[0].put("model", model, metadata={"step": "7"})
    path = os.pathsep.join(filter(None, [str(TESTS), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={len(stores)}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command += [TESTS / "programs/replicate_ranks.py", backend, device, *directories]
    env = {**os.environ, **LOOPBACK, "PYTHONPATH": path}
    result = subprocess.run(command, env=env, capture_output=True, text=True, timeout=100)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-6000:]
    for store in stores:
        assert _described(store) == _described(stores[0])
        assert store.get("model").version == 1
        for key, tensor in store.get("model", framework="torch").items():
            assert torch.equal(*(it.flatten().view(torch.uint8) for it in (tensor, model[key])))
