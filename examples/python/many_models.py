"""One server answers for six models, on a GPU whose limit holds two.

Each model is a follower of an evictable entry, so its addresses never change, and the CUDA graph
that was captured once stays valid however often the weights leave and come back. With no GPU it
runs on the host, where nothing needs to give way.
"""

import random
import subprocess
import tempfile
import time
from pathlib import Path

import torch

import tensorshm

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
WIDTH, MODELS = 2048, 6


def make_model() -> torch.nn.Module:
    layers = [torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3)]  # 48 MiB
    return torch.nn.Sequential(*layers).requires_grad_(False)


class Served:
    """A model that holds no memory between requests."""

    def __init__(self, store: tensorshm.Store, name: str) -> None:
        self.weights = store.follow(name, timeout=60)
        with torch.device("meta"):
            self.model = make_model()
        tensorshm.torch.attach_module(store, self.weights, self.model)
        self.question = torch.zeros(1, WIDTH, device=DEVICE)
        self.answer = self.model(self.question)
        self.graph = torch.cuda.CUDAGraph() if DEVICE == "cuda" else None
        if self.graph is not None:
            with torch.cuda.graph(self.graph):
                self.answer = self.model(self.question)
        self.weights.sleep()

    def __call__(self, question: torch.Tensor) -> torch.Tensor:
        self.weights.refresh(timeout=60)  # If the model was evicted, this brings it back.
        try:
            if self.graph is None:
                return torch.as_tensor(self.model(question))
            self.question.copy_(question)
            self.graph.replay()
            return torch.as_tensor(self.answer.clone())
        finally:
            self.weights.sleep()  # This waits for the queued work, and lets the model give way.


def main(store: tensorshm.Store) -> None:
    question, expected = torch.randn(1, WIDTH, device=DEVICE), {}
    for number in range(MODELS):
        model = make_model().to(DEVICE)
        expected[f"model/{number}"] = model(question)
        tensorshm.torch.put_module(store, f"model/{number}", model, evictable=True)
    models = {name: Served(store, name) for name in expected}

    requests = random.Random(0).choices(list(models), k=60)
    wakes, start = 0, time.perf_counter()
    for name in requests:
        wakes += store.info(name).evicted_from is not None
        torch.testing.assert_close(models[name](question), expected[name])
    milliseconds = 1e3 * (time.perf_counter() - start) / len(requests)
    assert wakes > 0 or DEVICE == "cpu"
    print(
        f"{MODELS} models gave {len(requests)} right answers on {DEVICE}, in {milliseconds:.1f} ms "
        f"each; {wakes} had to be brought back first"
    )


if __name__ == "__main__":
    program = Path(tensorshm._core.__file__).parent / "bin/tensorshm"
    with tempfile.TemporaryDirectory() as temporary:
        command = [str(program), "serve", "--dir", temporary, "--limit", "cuda=96MiB"]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as daemon:
            try:
                assert daemon.stdout is not None and daemon.stdout.readline()
                main(tensorshm.connect(temporary))
            finally:
                daemon.terminate()
