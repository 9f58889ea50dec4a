"""How long a trainer pauses for a checkpoint in host memory, against PyTorch's async_save."""

import tempfile
import warnings
from collections.abc import Iterator
from statistics import median
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

import tensorshm
from harness import Row, checksums, link_rates, llama_shapes, other_process, timed

ROUNDS = 4
HAS_GPU = torch.cuda.is_available()
PEERS = ["async_save", *["cached pinned buffers", "a pinned stager"] * HAS_GPU]


def make_state() -> dict[str, Any]:
    """With a GPU, 16 GB of a model and its optimizer. Without one, a part of that."""
    shapes = llama_shapes() if HAS_GPU else llama_shapes(2)
    tensors = [
        torch.empty(shape, dtype=torch.bfloat16, device="cuda" if HAS_GPU else "cpu").uniform_()
        for key, shape in shapes.items()
        if HAS_GPU or key.startswith("layers")
    ]
    third = len(tensors) // 3
    moments = zip(tensors[third : 2 * third], tensors[2 * third :], strict=True)
    state = {
        at: {"step": torch.tensor(1.0), "exp_avg": first, "exp_avg_sq": second}
        for at, (first, second) in enumerate(moments)
    }
    groups = [{"lr": 1e-3, "betas": (0.9, 0.999), "params": list(state)}]
    model = {f"weight{at}": it for at, it in enumerate(tensors[:third])}
    if HAS_GPU:
        torch.cuda.synchronize()
    return {"model": model, "optimizer": {"state": state, "param_groups": groups}, "step": 0}


def sums_of(state: dict[str, Any]) -> dict[str, int]:
    moments = {str(at): it["exp_avg_sq"] for at, it in state["optimizer"]["state"].items()}
    return checksums(state["model"] | moments)


def our_pauses(store: tensorshm.Store) -> tuple[list[float], int]:
    state, pauses = make_state(), []
    for state["step"] in range(1 + ROUNDS):
        pauses.append(timed(lambda: store.put("checkpoint", state, device="cpu"))[0])
    with store.get("checkpoint", framework="torch") as entry:
        assert entry.tree()["step"] == ROUNDS and sums_of(entry.tree()) == sums_of(state)
    store.remove("checkpoint")
    return pauses, entry.nbytes


class NoDisk(dcp.FileSystemWriter):
    """The pause is over before the writing starts, so that is left out."""

    def write_data(self, plan: Any, planner: Any) -> Any:
        written: Any = torch.futures.Future()
        written.set_result([])
        return written

    def finish(self, metadata: Any, results: Any) -> None:
        pass


def peers_pauses(peer: str) -> list[float]:
    """Until the state may be changed again."""
    warnings.filterwarnings("ignore", "torch.distributed is")
    state, pauses = make_state(), []
    pinned = StagingOptions(use_shared_memory=False)
    with tempfile.TemporaryDirectory() as folder:
        writer = NoDisk(folder, cache_staged_state_dict=peer == "cached pinned buffers")

        def save() -> Any:
            # In PyTorch 2.11, a stager cannot be used twice.
            stager = DefaultStager(pinned) if peer == "a pinned stager" else None
            saving = dcp.async_save(state, storage_writer=writer, async_stager=stager)
            if hasattr(saving, "staging_completion"):
                saving.staging_completion.result()
            if HAS_GPU:
                torch.cuda.synchronize()
            return getattr(saving, "upload_completion", saving)

        for _ in range(1 + ROUNDS):
            pause, saving = timed(save)
            pauses.append(pause)
            saving.result()
    return pauses


def run(store: tensorshm.Store) -> Iterator[Row]:
    with other_process() as call:
        ours, nbytes = call(our_pauses, store)
        floor = f"the link, {nbytes / 1e9 / call(link_rates)[1]:.2f} s" if HAS_GPU else ""
    peers = {}
    for peer in PEERS:
        with other_process() as call:
            peers[peer] = call(peers_pauses, peer)
    work = (
        f"pause for a checkpoint of {nbytes / 1e9:.1f} GB from the {'GPU' if HAS_GPU else 'host'}"
    )
    for which, pick in ("first", lambda it: it[0]), ("later", lambda it: median(it[1:])):
        others = "; ".join(f"{name}, {pick(it):.2f} s" for name, it in peers.items())
        row = Row(f"{work}, {which}", f"{pick(ours):.2f} s", others, floor)
        if HAS_GPU:
            is_ahead = which == "later" or ours[0] < min(it[0] for it in peers.values())
            row.target = "under 0.7 s" + ", and ahead" * (which == "first")
            row.met = pick(ours) < 0.7 and is_ahead
        yield row
