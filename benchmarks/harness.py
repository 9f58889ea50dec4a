"""What every benchmark shares: workloads, timing, helper processes and the report."""

import contextlib
import gc
import itertools
import multiprocessing
import os
import statistics
import subprocess
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import tensorshm

PROGRAM = Path(tensorshm._core.__file__).parent / "bin" / "tensorshm"
#: The driver scrubs freed memory, which slows a copy that comes within this time of freeing 16 GB.
SCRUB_SECONDS = 0.06
Shapes = dict[str, tuple[int, ...]]


@dataclass
class Row:
    work: str
    ours: str
    peers: str = ""
    floor: str = ""
    target: str = ""
    met: bool | None = None

    def __str__(self) -> str:
        verdict = {None: "", True: ": met", False: ": MISSED"}[self.met]
        return (
            f"| {self.work} | {self.ours} | {self.peers} | {self.floor} | {self.target}{verdict} |"
        )


def llama_shapes(layers: int = 32) -> Shapes:
    """With 32 layers, the 291 tensors of Llama 3 8B: 16 GB in bf16."""
    width, inner, kv, words = 4096, 14336, 1024, 128256
    shapes: Shapes = {"embed": (words, width), "norm": (width,), "head": (words, width)}
    layer = {"q": (width, width), "k": (kv, width), "v": (kv, width), "o": (width, width)}
    layer |= {"gate": (inner, width), "up": (inner, width), "down": (width, inner)}
    layer |= {"norm1": (width,), "norm2": (width,)}
    return shapes | {
        f"layers.{i}.{key}": shape for i in range(layers) for key, shape in layer.items()
    }


def random_tensors(shapes: Shapes) -> dict[str, Any]:
    import torch

    return {
        k: torch.randn(shape, dtype=torch.bfloat16, device="cuda") for k, shape in shapes.items()
    }


def checksums(tensors: Any) -> dict[str, int]:
    """The sum of each tensor's 32-bit words."""
    import torch

    sums = [tensor.view(-1).view(torch.int32).sum() for tensor in tensors.values()]
    return dict(zip(tensors, torch.stack(sums).tolist(), strict=True))


@contextlib.contextmanager
def new_store(*limits: str) -> Iterator[tensorshm.Store]:
    with tempfile.TemporaryDirectory() as directory, contextlib.ExitStack() as stack:
        if limits:
            command = [PROGRAM, "serve", "--dir", directory, *(f"--limit={it}" for it in limits)]
            daemon = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
            assert daemon.stdout is not None and daemon.stdout.readline()
        stack.callback(subprocess.run, [PROGRAM, "stop", "--force", "--dir", directory], check=True)
        yield stack.enter_context(tensorshm.connect(directory))


def await_unmapping(store: tensorshm.Store, name: str) -> None:
    """So that the next `get` maps it anew."""
    while store.list(name)[0].holders:
        time.sleep(0.002)


def timed(work: Callable[[], Any]) -> tuple[float, Any]:
    """With the garbage collector off, as timeit has it."""
    gc.disable()
    try:
        start = time.perf_counter()
        result = work()
        return time.perf_counter() - start, result
    finally:
        gc.enable()


def link_rates() -> tuple[float, float]:
    """GB/s to the GPU and from it, for memory that the driver has pinned. Other guests share it."""
    import torch

    pinned = torch.empty(2 << 30, dtype=torch.uint8, pin_memory=True)
    on_gpu = pinned.cuda()
    up, down = (
        min(timed(lambda: to.copy_(source))[0] for _ in range(3))  # noqa: B023
        for to, source in [(on_gpu, pinned), (pinned, on_gpu)]
    )
    return pinned.nbytes / 1e9 / up, pinned.nbytes / 1e9 / down


def milliseconds(samples: list[float]) -> str:
    low, high = 1e3 * min(samples), 1e3 * max(samples)
    return f"{1e3 * statistics.median(samples):.2f} ms ({low:.2f} to {high:.2f})"


class Timing(NamedTuple):
    """In seconds."""

    median: float
    p99: float

    def scaled(self, factor: float) -> "Timing":
        return Timing(self.median * factor, self.p99 * factor)

    def __str__(self) -> str:
        return f"{1e6 * self.median:.2f} µs (99th percentile {1e6 * self.p99:.2f})"


def measure(samples: int, steps: int, step: Callable[[int], Any]) -> Timing:
    """The time of one `step(number)`, from groups of `steps`, after a tenth as many to warm up."""
    marks, clock = [], time.perf_counter
    gc.disable()
    for first in range(0, (samples + samples // 10 + 1) * steps, steps):
        for number in range(first, first + steps):
            step(number)
        marks.append(clock())
    gc.enable()
    times = sorted(end - start for start, end in itertools.pairwise(marks[-samples - 1 :]))
    return Timing(statistics.median(times), times[len(times) * 99 // 100]).scaled(1 / steps)


def run_program(name: str, directory: str) -> dict[str, Timing]:
    """Runs a C++ benchmark that prints lines of a name and two times in nanoseconds."""
    path, env = PROGRAM.parents[3] / "benchmarks" / name, {**os.environ, "TENSORSHM_DIR": directory}
    lines = map(str.split, subprocess.check_output([path], env=env, text=True).splitlines())
    return {key: Timing(float(median), float(p99)).scaled(1e-9) for key, median, p99 in lines}


def _run_side(result: Connection, side: Callable[..., Any], *arguments: Any) -> None:
    result.send(side(*arguments))


def two_processes(side: Callable[..., Any], *arguments: Any) -> Any:
    """Runs `side(is_first, *arguments)` in two fresh processes, and gives the first's result."""
    return _run_all(side, [True, False], arguments)


def processes(count: int, side: Callable[..., Any], *arguments: Any) -> Any:
    """The same for `side(number, *arguments)`."""
    return _run_all(side, range(count), arguments)


def _run_all(side: Callable[..., Any], roles: Sequence[int], arguments: Sequence[Any]) -> Any:
    context = multiprocessing.get_context("spawn")
    pipes = [context.Pipe(duplex=False) for _ in roles]
    processes = [
        context.Process(target=_run_side, args=(pipes[i][1], side, role, *arguments))
        for i, role in enumerate(roles)
    ]
    try:
        for process, (_, theirs) in zip(processes, pipes, strict=True):
            process.start()
            theirs.close()
        waiting, results = [ours for ours, _ in pipes], {}
        while waiting:
            if not (ready := multiprocessing.connection.wait(waiting, 120)):
                raise TimeoutError(f"{side.__name__} does not return")
            results[ready[0]] = ready[0].recv()
            waiting.remove(ready[0])
        for process in processes:
            process.join(10)
        return results[pipes[0][0]]
    finally:
        for process in processes:
            process.kill()
            process.join()


def _serve(connection: Connection) -> None:
    while request := connection.recv():
        try:
            connection.send((True, request[0](*request[1])))
        except Exception:
            connection.send((False, traceback.format_exc()))


@contextlib.contextmanager
def other_process() -> Iterator[Callable[..., Any]]:
    """Gives `call(function, *arguments)`, which runs the function in one fresh process."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_serve, args=(theirs,))
    process.start()
    theirs.close()

    def call(function: Callable[..., Any], *arguments: Any) -> Any:
        ours.send((function, arguments))
        if not ours.poll(180):
            raise TimeoutError(f"{function.__name__} does not return")
        succeeded, result = ours.recv()
        if not succeeded:
            raise RuntimeError(result)
        return result

    try:
        yield call
    finally:
        process.kill()
        process.join()


def start_context() -> None:
    import torch

    checksums({"warm": torch.zeros(2, device="cuda")})


def status_bytes(pid: int | str, field: str) -> int:
    with open(f"/proc/{pid}/status") as status:
        return next(1024 * int(line.split()[1]) for line in status if line.startswith(f"{field}:"))
