"""Opening and publishing GPU entries, against PyTorch's IPC and the bare driver."""

import os
import time
from collections.abc import Iterator
from multiprocessing.reduction import DupFd
from statistics import median
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_tensor

import tensorshm
from bare_driver import Segment, copy
from harness import (
    SCRUB_SECONDS,
    Row,
    Shapes,
    await_unmapping,
    checksums,
    llama_shapes,
    milliseconds,
    other_process,
    random_tensors,
    start_context,
    timed,
)

REPEATS = 15
#: Ours, the floor and the peer take turns, so that a noisy moment hits them alike.
ROUNDS, OPENS_IN_A_ROUND = 7, 5


def used_bytes() -> int:
    free, total = torch.cuda.mem_get_info()
    return total - free


def open_ours(directory: str, expected: dict[str, int]) -> list[float]:
    store, samples = tensorshm.connect(directory), []
    for _ in range(OPENS_IN_A_ROUND):
        seconds, tensors = timed(lambda: dict(store.get("model", framework="torch").items()))
        assert checksums(tensors) == expected
        del tensors
        await_unmapping(store, "model")
        samples.append(seconds)
    return samples


def open_ipc(handles: dict[str, Any], expected: dict[str, int]) -> float:
    seconds, tensors = timed(
        lambda: {key: make(*fields) for key, (make, fields) in handles.items()}
    )
    assert checksums(tensors) == expected
    return seconds


def open_bare(shared: Any, nbytes: int, count: int) -> list[float]:
    fd, samples, one = shared.detach(), [], torch.zeros(4, 4, device="cuda")

    def work(capsules: list[Any]) -> tuple[Segment, list[torch.Tensor]]:
        return Segment(nbytes, fd), list(map(torch._C._from_dlpack, capsules))

    for _ in range(OPENS_IN_A_ROUND):
        capsules = [torch.utils.dlpack.to_dlpack(one) for _ in range(count)]
        time.sleep(0.002)  # As ours waits for its unmapping. A core that has slept is slower.
        seconds, (segment, _) = timed(lambda: work(capsules))  # noqa: B023
        segment.unmap()
        samples.append(seconds)
    os.close(fd)
    return samples


def extra_bytes_of_a_reader(directory: str) -> int:
    store = tensorshm.connect(directory)
    before = used_bytes()
    tensors = dict(store.get("model", framework="torch").items())
    return used_bytes() - before if tensors else 0


def bench_get(store: tensorshm.Store, shapes: Shapes, work: str, times: int) -> Iterator[Row]:
    tensors = random_tensors(shapes)
    expected, nbytes = checksums(tensors), sum(t.nbytes for t in tensors.values())
    store.put("model", tensors)
    bare = Segment(nbytes)
    ours, floor, peer = [], [], []
    with other_process() as call:
        call(start_context)
        for _ in range(ROUNDS):
            ours += call(open_ours, store.directory, expected)
            floor += call(open_bare, DupFd(bare.fd), nbytes, len(shapes))
            # The handles are made, sent and unpickled before the peer's clock starts.
            handles = {key: reduce_tensor(t) for key, t in tensors.items()}
            peer.append(call(open_ipc, handles, expected))
    bare.unmap()
    os.close(bare.fd)
    store.remove("model")
    ratio = median(peer) / median(ours)
    yield Row(
        work,
        f"{milliseconds(ours)}, first {1e3 * ours[0]:.2f}",
        f"PyTorch IPC {milliseconds(peer)}: {ratio:.1f}x",
        milliseconds(floor),
        f"{times}x",
        ratio >= times,
    )


def put_bare(tensors: dict[str, torch.Tensor]) -> Segment:
    segment = Segment(sum(tensor.nbytes for tensor in tensors.values()))
    to = segment.address
    for tensor in tensors.values():
        copy(to, tensor.data_ptr(), tensor.nbytes)
        to += tensor.nbytes
    torch.cuda.synchronize()
    return segment


def time_puts(store: tensorshm.Store, tensors: dict[str, Any]) -> tuple[list[float], list[float]]:
    """Ours, and the floor's."""
    expected = checksums(tensors)
    ours, floor = [], []
    for _ in range(REPEATS):
        ours.append(timed(lambda: store.put("model", tensors))[0])
        assert checksums(store.get("model", framework="torch")) == expected
        store.remove("model", wait=10)
        time.sleep(SCRUB_SECONDS)
        seconds, segment = timed(lambda: put_bare(tensors))
        segment.unmap()
        os.close(segment.fd)
        floor.append(seconds)
        time.sleep(SCRUB_SECONDS)
    return ours, floor


def bench_small_put(store: tensorshm.Store, shapes: Shapes) -> Row:
    ours, floor = time_puts(store, random_tensors(shapes))
    floors = f"a copy for each tensor {milliseconds(floor)}"
    work = "`put`, 10,000 tensors of 512 KiB"
    return Row(work, milliseconds(ours), "", floors, "25 ms", median(ours) <= 25e-3)


def bench_put(store: tensorshm.Store) -> Iterator[Row]:
    tensors = random_tensors(llama_shapes())
    ours, floor = time_puts(store, tensors)
    ratio = median(ours) / median(floor)
    yield Row(
        "`put`, 291 tensors, 16 GB",
        milliseconds(ours),
        "",
        f"{milliseconds(floor)}: {ratio:.2f}x",
        "1.5x the floor",
        ratio <= 1.5,
    )

    before = used_bytes()
    store.put("model", tensors)
    padding = (used_bytes() - before) / store.list("model")[0].nbytes - 1
    yield Row(
        "GPU memory: padding of that entry", f"{padding:.3%}", target="under 1%", met=padding < 0.01
    )
    with other_process() as call:
        call(start_context)
        extra = call(extra_bytes_of_a_reader, store.directory)
    yield Row(
        "GPU memory: a further reader", f"{extra / 2**20:.0f} MiB", target="0", met=extra <= 0
    )
    store.remove("model")


def run(store: tensorshm.Store) -> Iterator[Row]:
    small = {f"t{i}": (512, 512) for i in range(10_000)}
    yield from bench_get(store, llama_shapes(), "`get`, 291 tensors, 16 GB", 10)
    torch.cuda.ipc_collect()
    torch.cuda.empty_cache()
    yield from bench_get(store, small, "`get`, 10,000 tensors of 512 KiB", 20)
    torch.cuda.ipc_collect()
    torch.cuda.empty_cache()
    yield bench_small_put(store, small)
    torch.cuda.empty_cache()
    yield from bench_put(store)
