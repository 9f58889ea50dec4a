"""Runs the benchmarks, or those named, and prints a Markdown table: run.py [NAME...]."""

import importlib
import os
import platform
import subprocess
import sys
from pathlib import Path

from harness import new_store

NEED_A_GPU = ["entries", "load", "sharing", "frames", "live", "tiers", "cache", "vllm", "kv", "hip"]
EVERYWHERE = [
    "models",
    "loader",
    "checkpoint",
    "groups",
    "replicate",
    "delta",
    "ray",
    "channels",
    "senders",
    "match",
    "daemon",
    "scale",
    "history",
]


def describe_gpu() -> str | None:
    import torch

    if not torch.cuda.is_available():
        return None
    query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader", "--id=0"]
    name, driver = subprocess.check_output(query, text=True).strip().split(", ")
    return f"{name}, driver {driver}, PyTorch {torch.__version__}"


def describe_host() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next((line.split(": ")[1] for line in lines if line.startswith("model name")), "CPU")
    return f"{len(os.sched_getaffinity(0))} cores of {model}, Linux {platform.release()}"


def main(names: list[str]) -> None:
    gpu = describe_gpu()
    print(f"{gpu or 'No GPU'}; {describe_host()}\n")
    print("| work | tensorshm | peers | floor | target |\n|---|---|---|---|---|")
    with new_store() as store:
        for name in names or NEED_A_GPU + EVERYWHERE:
            if name in NEED_A_GPU and gpu is None:
                print(f"| {name} | skipped: there is no GPU | | | |")
                continue
            for row in importlib.import_module(f"bench_{name}").run(store):
                print(row)


if __name__ == "__main__":
    main(sys.argv[1:])
