"""Replication between stores that stand for hosts, on loopback."""

import datetime
import importlib
import os
import signal
import socket
import subprocess
import sys

import torch

import tensorshm

from . import groups, system
from .peers import TESTS, eventually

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


def check_killed_sender(directories, spawn, folder, transport, device, has_base=False):
    def member(store, rig, rank, meeting, transport, device, has_base):
        os.environ["NCCL_HOSTID"] = f"host{rank}"
        values = torch.ones(4 << 20, dtype=torch.int64, device=device)
        store.put("model", values)
        base = store.get("model") if has_base and rank == 0 else None
        if rank == 0:
            values[::2] = 2
            store.put("model", values)
        torch.distributed.init_process_group(
            transport, f"file://{meeting}", datetime.timedelta(seconds=60), 2, rank
        )
        stream = importlib.import_module("tensorshm.distributed._stream")
        stream.CHUNK_BYTES = stream.DIRECT_GPU_CHUNK_BYTES = 1 << 16
        importlib.import_module("tensorshm.distributed._delta").CHUNK_BYTES = 1 << 17
        broadcast, calls = torch.distributed.broadcast, iter(range(1000))

        def die_halfway(*arguments, **options):
            if rank == 0 and next(calls) == 40:
                assert arguments[0].dtype == (torch.int32 if has_base else torch.uint8)
                torch.ones(1, device=device).item()  # The chunks before this one have left.
                os.kill(os.getpid(), signal.SIGKILL)
            return broadcast(*arguments, **options)

        torch.distributed.broadcast = die_halfway
        yield groups.error_of(tensorshm.distributed.replicate, store, "model", base=base)

    # NCCL's watchdog is to end the collective and spare the process, which then could publish.
    watchdog = {
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2",
        "TORCH_NCCL_DUMP_ON_TIMEOUT": "0",
        "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "1",
    }
    arguments = folder / "meeting", transport, device, has_base
    sender, receiver = (
        spawn(member, rank, *arguments, directory=place, env=LOOPBACK | watchdog)
        for rank, place in enumerate(directories)
    )
    assert receiver.step()[0] == "PeerLost"
    assert sender.process.wait(30) == -signal.SIGKILL
    entry = tensorshm.connect(directories[1]).get("model", framework="torch")
    assert (entry.version, entry.tensor.unique().tolist()) == (1, [1])
    if device == "cpu":  # A GPU's draft cannot be told from what PyTorch and NCCL keep there.
        assert eventually(lambda: system.accounted_bytes(directories[1]) < 1.5 * entry.nbytes)
        assert eventually(lambda: system.segment_bytes([receiver.pid], "tensorshm-segment") == 0)
