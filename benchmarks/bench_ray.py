"""One actor's tensors to four others on its node, against Ray's object store."""

import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import torch

import tensorshm
from harness import Row, checksums, milliseconds, timed

TENSORS, TENSOR_BYTES = 32, 4 << 20
READERS, ROUNDS = 4, 15
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]
#: Each way has actors of its own, with this transport and these variables.
WAYS = {
    "tensorshm": ("tensorshm", {}),
    "the object store": (None, {}),
    "with zero-copy tensors": (None, {"RAY_ENABLE_ZERO_COPY_TORCH_TENSORS": "1"}),
}
FLOOR = "the same calls for tensors of 4 bytes"
Tensors = dict[str, torch.Tensor]


class Actor:
    def make(self, device: str, number: int, nbytes: int) -> dict[str, int]:
        values = torch.arange(nbytes // 4, dtype=torch.int32, device=device)
        self.tensors = {str(it): values + number + it for it in range(TENSORS)}
        return checksums(self.tensors)

    def give(self) -> Tensors:
        return self.tensors

    def take(self, tensors: Tensors) -> None:
        """It reads a byte of every page, so that no cost of mapping them is left for later."""
        self.tensors = tensors
        for it in tensors.values():
            if it.is_cpu:
                it[::1024].sum()
        if it.is_cuda:
            torch.cuda.synchronize()

    def finish(self) -> tuple[dict[str, int], set[str]]:
        tensors, self.tensors = self.tensors, {}
        return checksums(tensors), {it.device.type for it in tensors.values()}


def measure() -> dict[str, dict[str, list[float]]]:
    """For each device and way, the seconds from asking the producer until all have its tensors."""
    import ray

    tensorshm.ray.register()
    ray.init(log_to_driver=False)
    teams = {}
    for way, (transport, variables) in WAYS.items():
        options = {"resources": {"node0": 1}, "runtime_env": {"env_vars": variables}}
        kind = ray.remote(num_cpus=0, enable_tensor_transport=bool(transport), **options)(Actor)
        teams[way] = [kind.remote() for _ in range(1 + READERS)]

    def one_round(way: str, device: str, number: int, nbytes: int = TENSOR_BYTES) -> float:
        producer, *readers = teams[way]
        give = producer.give.options(tensor_transport=WAYS[way][0])
        wanted = ray.get(producer.make.remote(device, number, nbytes))

        def hand_over() -> Any:
            ref = give.remote()
            return ref, ray.get([it.take.remote(ref) for it in readers])

        seconds, _ref = timed(hand_over)
        assert ray.get([it.finish.remote() for it in readers]) == [(wanted, {device})] * READERS
        return seconds

    found = {}
    for device in DEVICES:
        rounds = [{it: one_round(it, device, n) for it in WAYS} for n in range(3 + ROUNDS)][3:]
        found[device] = {way: [it[way] for it in rounds] for way in WAYS}
        found[device][FLOOR] = [one_round("tensorshm", device, n, 4) for n in range(ROUNDS)]
    return found


def run(_: tensorshm.Store) -> Iterator[Row]:
    if importlib.util.find_spec("ray") is None:
        yield Row("ray", "skipped: Ray is not installed")
        return
    launcher = Path(__file__).parents[1] / "scripts/local_ray.py"
    env = {**os.environ, "LOCAL_RAY_OBJECT_BYTES": str(2 << 30)}
    with tempfile.NamedTemporaryFile() as results:
        command = [sys.executable, launcher, sys.executable, __file__, results.name]
        subprocess.run(command, env=env, stdout=sys.stderr, check=True)
        found = json.load(results)
    for device, times in found.items():
        ours, floor = times.pop("tensorshm"), f"{FLOOR}, {milliseconds(times.pop(FLOOR))}"
        gains = {way: median(it) / median(ours) for way, it in times.items()}
        peers = "; ".join(f"{it}, {milliseconds(times[it])}: {gains[it]:.1f}x" for it in times)
        work = f"{TENSORS * TENSOR_BYTES >> 20} MiB on {device} to {READERS} Ray actors"
        yield Row(work, milliseconds(ours), peers, floor, "3x", min(gains.values()) >= 3)


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(json.dumps(measure()))
