"""Clients mix every feature under a limit, kills, pauses and failed calls. See --help."""

import argparse
import os
import sys
import tempfile
from pathlib import Path

from support.system import BUILD

from .board import MOST_CLIENTS
from .supervisor import Soak, leaks

FAULTS = str(BUILD / "tests/libfaults.so")


def report(soak, before, after, evictions):
    seats, dials = soak.board.seats, [soak.client_dial, soak.daemon_dial]
    counts = {
        **soak.progress(),
        **{f"kills: {name}": count for name, count in sorted(soak.kills.items())},
        **{f"pauses: {name}": count for name, count in sorted(soak.pauses.items())},
        "jobs that the limit ended": sum(it.over_limit for it in seats),
        "evictions": evictions,
        "failed system calls": sum(it.system_faults for it in dials),
        "failed driver calls": sum(it.driver_faults for it in dials),
        "jobs that those ended": sum(it.refused for it in seats),
    }
    for what, count in counts.items():
        print(f"{what:36}{count:>14,}")
    print(f"\n{'in use':36}{'before':>14}{'after':>14}")
    for what in before:
        print(f"{what:36}{before[what]:>14,}{after[what]:>14,}")


def main():
    parser = argparse.ArgumentParser(prog="soak", description=__doc__)
    parser.add_argument("--seconds", type=float, default=60)
    parser.add_argument("--backend", choices=["host", "cuda"], default="host")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    if not 3 <= options.clients <= MOST_CLIENTS:
        parser.error(f"there must be 3 to {MOST_CLIENTS} clients")
    if os.environ.get("LD_PRELOAD") != FAULTS:
        env = {**os.environ, "LD_PRELOAD": FAULTS, "OPENBLAS_NUM_THREADS": "1"}
        os.execve(sys.executable, sys.orig_argv, env)
    with tempfile.TemporaryDirectory() as folder:
        soak = Soak(Path(folder), options.backend, options.clients, options.seed)
        try:
            before, after = soak.run(options.seconds)
            evictions = soak.evictions()
        finally:
            soak.close()
        report(soak, before, after, evictions)
    if leaked := leaks(before, after):
        sys.exit(f"leaked: {'; '.join(leaked)}")
    print("\nNo wrong byte, hang or leak.")


if __name__ == "__main__":
    main()
