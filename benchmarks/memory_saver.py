"""The peer of bench_tiers.py: torch_memory_saver. Each function runs in a process of its own."""

import time
from typing import Any

import torch

from harness import SCRUB_SECONDS, Shapes, checksums, random_tensors, timed

_models: dict[str, dict[str, Any]] = {}


def _saver() -> Any:
    from torch_memory_saver import torch_memory_saver

    if not _models:
        torch_memory_saver.hook_mode = "torch"
    return torch_memory_saver


def load(tag: str, shapes: Shapes, retains: bool) -> None:
    saver = _saver()
    saver.retain_cpu_backup = retains
    with saver.region(tag=tag, enable_cpu_backup=True):
        _models[tag] = random_tensors(shapes)
    torch.cuda.synchronize()


def pause(tag: str) -> float:
    return timed(lambda: _saver().pause(tag))[0]


def resume(tag: str) -> float:
    return timed(lambda: (_saver().resume(tag), torch.cuda.synchronize()))[0]


def time_all(shapes: Shapes, retains: bool, rounds: int) -> dict[str, list[float]]:
    """Two models take turns."""
    expected, first_parks = {}, []
    for tag in "ab":
        load(tag, shapes, retains)
        expected[tag] = checksums(_models[tag])
        first_parks.append(pause(tag))
    resume("b")
    parks, wakes, switches = [], [], []
    for leaving, coming in (["ba", "ab"] * rounds)[:rounds]:
        switches.append(pause(leaving) + resume(coming))
        assert checksums(_models[coming]) == expected[coming]
        parks.append(pause(coming))
        time.sleep(SCRUB_SECONDS)
        wakes.append(resume(coming))
    return {"first park": first_parks, "park": parks, "wake": wakes, "switch": switches}
