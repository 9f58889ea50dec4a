"""A trainer checkpoints to host memory, saves to disk in the background, is killed, and resumes.

It ends with the very bits of a run that nothing disturbed. It runs on the host if there is no GPU.
"""

import copy
import hashlib
import multiprocessing
import os
import signal
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

import tensorshm

STEPS, STEPS_TO_MEMORY, STEPS_TO_DISK = 60, 5, 20
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def train(store: tensorshm.Store, file: Path, killed_at: int | None) -> None:
    torch.manual_seed(0)
    layers = torch.nn.Linear(32, 64), torch.nn.Dropout(0.1), torch.nn.ReLU(), torch.nn.Linear(64, 1)
    model = torch.nn.Sequential(*layers).to(DEVICE)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    generator = torch.cuda if DEVICE == "cuda" else torch
    parts = {"model": model, "optimizer": optimizer, "schedule": schedule}

    done = 0
    if "checkpoint" not in store and file.exists():  # As after a reboot.
        store.load("checkpoint", file, device="cpu")
        print("read the file")
    if "checkpoint" in store:
        state = store.get("checkpoint", framework="torch").tree()
        for name, part in parts.items():
            part.load_state_dict(copy.deepcopy(state[name]))  # An optimizer would keep the entry.
        generator.set_rng_state(state["random"])
        done = state["step"]
        del state  # So that this version's memory can go when the next one replaces it.
        print(f"resumed on {DEVICE} after step {done}", flush=True)

    with ThreadPoolExecutor(1) as background:
        saving = None
        for step in range(done + 1, STEPS + 1):
            x = torch.randn(16, 32, device=DEVICE)
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x), x.sum(1, keepdim=True)).backward()
            optimizer.step()
            schedule.step()
            if step % STEPS_TO_MEMORY == 0:
                state = {name: part.state_dict() for name, part in parts.items()}
                state |= {"random": generator.get_rng_state(), "step": step}
                store.put("checkpoint", state, device="cpu")  # Training pauses only for this.
            if step % STEPS_TO_DISK == 0:
                if saving is not None:
                    saving.result()  # It raises if the last save failed.
                saving = background.submit(store.save, "checkpoint", file)
            if step == killed_at:
                os.kill(os.getpid(), signal.SIGKILL)
        if saving is not None:
            saving.result()


def run(store: tensorshm.Store, file: Path, killed_at: int | None = None) -> str:
    """Runs a trainer, and returns a hash of the tensors in its last checkpoint."""
    trainer = multiprocessing.get_context("spawn").Process(
        target=train, args=(store, file, killed_at)
    )
    trainer.start()
    trainer.join()
    assert trainer.exitcode == (0 if killed_at is None else -signal.SIGKILL)
    with store.get("checkpoint") as entry:
        return hashlib.sha256(b"".join(bytes(entry[key]) for key in sorted(entry))).hexdigest()


def main(store: tensorshm.Store, folder: Path) -> None:
    undisturbed = run(store, folder / "undisturbed.safetensors")
    store.remove("checkpoint")

    file = folder / "checkpoint.safetensors"
    run(store, file, killed_at=17)
    run(store, file, killed_at=43)
    store.remove("checkpoint")  # Only the file is left.
    assert run(store, file) == undisturbed
    print("killed twice, and the same bit for bit")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(tensorshm.connect(Path(temporary, "store")), Path(temporary))
