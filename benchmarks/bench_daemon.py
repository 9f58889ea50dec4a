"""What the daemon costs. This needs no GPU."""

import functools
import json
import os
import signal
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

import tensorshm
from harness import PROGRAM, Row, milliseconds, status_bytes, timed


def cpu_nanoseconds(pid: int) -> int:
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks)


def daemon_pids(store: tensorshm.Store) -> list[int]:
    status = subprocess.check_output([PROGRAM, "status", "--json", "--dir", store.directory])
    return json.loads(status)["pids"]


def resident_mib(store: tensorshm.Store) -> float:
    return sum(status_bytes(pid, "VmRSS") for pid in daemon_pids(store)) / 2**20


def bench_kills(store: tensorshm.Store, names: list[str]) -> Iterator[Row]:
    def kill_and_get(pid: int, name: str) -> bytes:
        os.kill(pid, signal.SIGKILL)
        return bytes(store.get(name).tensor)

    for index, role in enumerate(("server", "keeper")):
        samples = []
        for name in names[:30]:
            seconds, data = timed(functools.partial(kill_and_get, daemon_pids(store)[index], name))
            assert data.decode() == name
            samples.append(seconds)
        work = f"from killing the {role} to the next `get`, 1,000 entries"
        yield Row(work, milliseconds(samples), target="under 100 ms", met=max(samples) < 0.1)


def run(store: tensorshm.Store) -> Iterator[Row]:
    pids = daemon_pids(store)
    names = [f"small/{i}" for i in range(1000)]
    for name in names:
        store.put(name, name.encode())
    opens = [timed(lambda: bytes(store.get(name).tensor)) for name in names]  # noqa: B023
    assert [data.decode() for _, data in opens] == names
    yield Row("`get`, one small host tensor", milliseconds([seconds for seconds, _ in opens]))

    resident = resident_mib(store)
    yield Row(
        "daemon: both processes resident, with 1,000 entries",
        f"{resident:.1f} MiB",
        target="under 20 MiB",
        met=resident < 20,
    )
    time.sleep(0.2)
    before = sum(map(cpu_nanoseconds, pids))
    time.sleep(2)
    spent = sum(map(cpu_nanoseconds, pids)) - before
    yield Row("daemon: CPU time in 2 idle seconds", f"{spent} ns", target="0", met=spent == 0)
    loaded = any("libcuda" in Path(f"/proc/{pid}/maps").read_text() for pid in pids)
    yield Row(
        "daemon: GPU memory",
        "a driver is loaded" if loaded else "0: no driver is loaded",
        target="0",
        met=not loaded,
    )
    yield from bench_kills(store, names)
    for name in names:
        store.remove(name)
