"""1080p frames between two processes on one GPU, with a kernel on each side."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.multiprocessing

import tensorshm
from bench_channels import recovery_rows
from harness import Row, Timing, measure, run_program, two_processes

SHAPE = (1080, 1920, 3)
DEPTH = 32
Pass = Callable[[int], None]


def value_of(number: int) -> int:
    return number % 251


class Checker:
    """Checks every frame on the GPU, and looks at the results when the clock has stopped."""

    def __init__(self) -> None:
        self._extremes: list[torch.Tensor] = []

    def __call__(self, frame: torch.Tensor) -> None:
        self._extremes += torch.aminmax(frame)

    def finish(self) -> None:
        if self._extremes:
            found = torch.stack(self._extremes).tolist()
            assert found == [value_of(i // 2) for i in range(len(found))]


def wait_for(device: str) -> None:
    if device != "cpu":
        torch.cuda.current_stream().synchronize()


def channel_end(sends: bool, device: str, check: Checker, directory: str, name: str) -> Pass:
    store = tensorshm.connect(directory)
    if not sends:
        rx = store.receiver(name, framework="torch")
        return lambda number: check(rx.recv()["frame"])
    tx, specs = store.sender(name, device=device, depth=DEPTH), {"frame": (SHAPE, torch.uint8)}

    def send(number: int) -> None:
        with tx.reserve(specs, framework="torch") as out:
            out["frame"].fill_(value_of(number))

    return send


def queue_end(sends: bool, device: str, check: Checker, queue: Any) -> Pass:
    if not sends:
        return lambda number: check(queue.get())
    return lambda number: queue.put(
        torch.empty(SHAPE, dtype=torch.uint8, device=device).fill_(value_of(number))
    )


def ring_end(sends: bool, device: str, check: Checker, queue: Any, pipes: Any) -> Pass:
    """As people build it: buffers shared once, and a pipe that says which is full or free."""
    pipe = pipes[sends]
    if sends:
        ring = torch.empty(DEPTH, *SHAPE, dtype=torch.uint8, device=device).share_memory_()
        queue.put(ring)
    else:
        ring = queue.get()
    slots = ring.unbind()

    def step(number: int) -> None:
        if not sends or number >= DEPTH:
            pipe.recv_bytes()
        frame = slots[number % DEPTH]
        frame.fill_(value_of(number)) if sends else check(frame)
        wait_for(device)
        pipe.send_bytes(b"x")

    return step


def side(
    is_first: bool, device: str, counts: tuple[int, int], links: list[Any], end: Any
) -> Timing:
    """With one link, the first side receives a stream. With two, it times round trips."""
    check = Checker()
    sending = [not is_first] if len(links) == 1 else [is_first, not is_first]
    passes = [
        make(sends, device, check, *rest)
        for sends, (make, *rest) in zip(sending, links, strict=True)
    ]

    def both(number: int) -> None:
        passes[0](number)
        passes[1](number)

    timing = measure(*counts, passes[0] if len(passes) == 1 else both)
    check.finish()
    end.wait(60)  # PyTorch's sender must outlive its tensors.
    return timing


def rate(timing: Timing) -> str:
    return f"{1 / timing.median:,.0f} frames/s (99th percentile {1 / timing.p99:,.0f})"


def bench_python(store: tensorshm.Store, device: str, scale: int = 100) -> Iterator[Row]:
    context = torch.multiprocessing.get_context("spawn")

    def time_links(counts: tuple[int, int], *links: Any) -> Timing:
        return two_processes(side, device, counts, links, context.Barrier(2))

    ours = time_links((2 * scale, 128), (channel_end, store.directory, "frames"))
    queue = time_links((scale, 64), (queue_end, context.Queue(DEPTH)))
    ring = time_links((scale, 64), (ring_end, context.Queue(), context.Pipe()))
    ratios = queue.median / ours.median, ring.median / ours.median
    yield Row(
        f"frames, Python with PyTorch, depth {DEPTH}",
        rate(ours),
        f"Queue {rate(queue)}: {ratios[0]:.1f}x; a hand-built ring {rate(ring)}: {ratios[1]:.1f}x",
        target="8x and 6x",
        met=ratios[0] >= 8 and ratios[1] >= 6,
    )
    ours = time_links((10 * scale, 1), *((channel_end, store.directory, name) for name in "ab"))
    queue = time_links((10 * scale, 1), *((queue_end, context.Queue()) for _ in "ab"))
    yield Row("round trip, Python with PyTorch", str(ours), f"Queue {queue}")


def run(store: tensorshm.Store) -> Iterator[Row]:
    timings = run_program("bench_frames", store.directory)
    for depth in (8, 32):
        ours, floor = timings[f"ours_{depth}"], timings[f"floor_{depth}"]
        share = floor.median / ours.median
        floors = f"a bare ring {rate(floor)}: {share:.0%}"
        yield Row(f"frames, C++, depth {depth}", rate(ours), "", floors, "85%", share >= 0.85)
    ours, floor = timings["ours_trip"], timings["floor_trip"]
    ratio = ours.median / floor.median
    yield Row("round trip, C++", str(ours), "", f"{floor}: {ratio:.2f}x", "1.1x", ratio <= 1.1)
    yield from bench_python(store, "cuda")
    yield from recovery_rows(store, "cuda", 10)
