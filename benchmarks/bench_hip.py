"""What the HIP back end costs beyond the CUDA one, on an NVIDIA GPU through the tests' shim."""

import contextlib
import os
from collections.abc import Iterator
from statistics import median
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch

import tensorshm
from bench_frames import rate
from harness import (
    PROGRAM,
    Row,
    await_unmapping,
    checksums,
    llama_shapes,
    milliseconds,
    other_process,
    random_tensors,
    run_program,
    timed,
)

SHIM = PROGRAM.parents[3] / "hip-shim"
KINDS = "cuda", "hip"
_expected: dict[str, int] = {}


def through(kind: str) -> Any:
    """For the processes that are started meanwhile."""
    path = os.pathsep.join(filter(None, [str(SHIM), os.environ.get("LD_LIBRARY_PATH")]))
    return mock.patch.dict(os.environ, TENSORSHM_GPU=kind, LD_LIBRARY_PATH=path)


def publish(directory: str, kind: str) -> None:
    tensors = {key: it.view(torch.int16) for key, it in random_tensors(llama_shapes()).items()}
    _expected.update(checksums(tensors))
    tensorshm.connect(directory).put(kind, tensors, transient=True)
    tensors.clear()
    torch.cuda.empty_cache()


def as_torch(tensor: tensorshm.Tensor) -> torch.Tensor:
    """A CUDA build of PyTorch takes no ROCm capsule, and no interface that says read-only."""
    interface = {**tensor.__cuda_array_interface__, "data": (tensor.data_ptr, False)}
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device="cuda")


def attach(directory: str, kind: str) -> list[float]:
    store, samples = tensorshm.connect(directory), []
    for _ in range(10):
        seconds, tensors = timed(lambda: dict(store.get(kind).items()))
        assert tensors["head"].device == f"{kind}:0"
        assert checksums({key: as_torch(it) for key, it in tensors.items()}) == _expected
        del tensors
        await_unmapping(store, kind)
        samples.append(seconds)
    return samples


def run(store: tensorshm.Store) -> Iterator[Row]:
    if not SHIM.exists():
        yield Row("hip", "skipped: it was built without ROCm's headers")
        return
    samples: dict[str, list[float]] = {kind: [] for kind in KINDS}
    with contextlib.ExitStack() as stack:
        calls = {}
        for kind in KINDS:
            with through(kind):
                calls[kind] = stack.enter_context(other_process())
            calls[kind](publish, store.directory, kind)
        for kind in KINDS * 4:
            samples[kind] += calls[kind](attach, store.directory, kind)
    ratio = median(samples["hip"]) / median(samples["cuda"])
    peer = f"CUDA {milliseconds(samples['cuda'])}: {ratio:.2f}x"
    yield Row(
        "`get` of 16 GB through HIP", milliseconds(samples["hip"]), peer, "", "1.1x", ratio <= 1.1
    )

    timings = {}
    for kind in KINDS:
        with through(kind):
            timings[kind] = run_program("bench_frames", store.directory)
    for depth in 8, 32:
        cuda, hip = (timings[kind][f"ours_{depth}"] for kind in KINDS)
        share = cuda.median / hip.median
        yield Row(
            f"frames through HIP, depth {depth}",
            rate(hip),
            f"CUDA {rate(cuda)}: {share:.0%}",
            "",
            "90%",
            share >= 0.9,
        )
