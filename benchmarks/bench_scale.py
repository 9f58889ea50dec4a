"""The usual sizes beside ten times those. Time and memory should grow no faster than the work."""

import multiprocessing
import os
import resource
import signal
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

import numpy as np
import torch

import tensorshm
from bench_daemon import daemon_pids, resident_mib
from harness import Row, await_unmapping, new_store, timed

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
#: Ten times the work, and room for caches that no longer hold it.
MOST_GROWTH = 15
Figures = dict[str, float]


def median_ms(work: Callable[[], Any], between: Callable[[], Any] = lambda: None) -> float:
    return 1e3 * median((between(), timed(work)[0])[1] for _ in range(5))


def open_anew(store: tensorshm.Store, name: str) -> float:
    return median_ms(
        lambda: list(store.get(name, framework="torch").values()),
        lambda: await_unmapping(store, name),
    )


def many_tensors(store: tensorshm.Store, count: int) -> Figures:
    whole = torch.arange(count * 1024, dtype=torch.int32, device=DEVICE).view(count, 1024)
    tensors = {f"layers.{i}.weight": row for i, row in enumerate(whole)}
    path = f"{store.directory}/many.safetensors"
    figures = {
        "`put`, ms": median_ms(lambda: store.put("many", tensors)),
        "`save`, ms": median_ms(lambda: store.save("many", path)),
        "`load`, ms": median_ms(lambda: store.load("many", path, device=DEVICE)),
        "`get`, ms": open_anew(store, "many"),
    }
    entry = store.get("many", framework="torch")
    assert torch.equal(torch.stack([entry[key] for key in tensors]), whole)
    return figures


def many_entries(store: tensorshm.Store, count: int) -> Figures:
    names = [f"small/{i}" for i in range(count)]

    def read(name: str) -> None:
        assert bytes(store.get(name).tensor).decode() == name

    def recover() -> None:
        os.kill(servers.pop(), signal.SIGKILL)
        read(names[0])

    servers: list[int] = []
    return {
        "`put` of each, ms": 1e3 * timed(lambda: [store.put(it, it.encode()) for it in names])[0],
        "`get` of each, ms": 1e3 * timed(lambda: list(map(read, names)))[0],
        "`list`, ms": median_ms(store.list),
        "the daemon, MiB": resident_mib(store),
        "from killing the server to a `get`, ms": median_ms(
            recover, lambda: servers.append(daemon_pids(store)[0])
        ),
    }


def one_client(store: tensorshm.Store, number: int, barrier: Any) -> None:
    own = np.full(16, number)
    store.list()  # So that it is connected.
    barrier.wait()
    for _ in range(20):
        store.put(f"own/{number}", own)
        for _ in range(5):
            assert (store.get(f"own/{number}", framework="numpy").tensor == number).all()
    barrier.wait()
    barrier.wait()


def many_clients(store: tensorshm.Store, count: int) -> Figures:
    context = multiprocessing.get_context("fork")
    barrier = context.Barrier(count + 1, timeout=120)
    clients = [context.Process(target=one_client, args=(store, i, barrier)) for i in range(count)]
    for client in clients:
        client.start()
    while barrier.n_waiting < count:
        time.sleep(0.01)
    seconds, _ = timed(lambda: (barrier.wait(), barrier.wait()))
    resident = resident_mib(store)
    barrier.wait()
    for client in clients:
        client.join()
    return {"20 `put` and 100 `get` in each, ms": 1e3 * seconds, "the daemon, MiB": resident}


def large_entry(store: tensorshm.Store, gigabytes: int) -> Figures:
    """A source of 1 GB is given once for each, from another offset so that none are tied."""
    source = torch.arange(250_000_000 + gigabytes, dtype=torch.int32, device=DEVICE)
    tensors = {f"t{i}": source[i : i + 250_000_000] for i in range(gigabytes)}

    def make_room() -> None:
        if "large" in store:
            store.remove("large", wait=10)
            time.sleep(0.2)  # The driver scrubs freed memory, which would slow the next copy.

    figures = {
        "`put`, ms": median_ms(lambda: store.put("large", tensors), make_room),
        "`get`, ms": open_anew(store, "large"),
    }
    entry = store.get("large", framework="torch")
    assert all(torch.equal(entry[key], tensor) for key, tensor in tensors.items())
    return figures


def in_a_new_store(measure: Callable[[tensorshm.Store, int], Figures], size: int) -> Figures:
    with new_store() as store:
        return measure(store, size)


def run(_store: tensorshm.Store) -> Iterator[Row]:
    # The daemon needs two descriptors for each entry.
    entries = min(10_000, (resource.getrlimit(resource.RLIMIT_NOFILE)[1] - 200) // 2)
    cases = [
        (many_clients, 26, 256, "clients"),
        (many_entries, entries // 10, entries, "entries"),
        (many_tensors, 10_000, 100_000, f"tensors on {DEVICE}"),
        (large_entry, 6, 60, "GB in one entry"),
    ]
    for measure, usual, large, unit in cases:
        if measure is large_entry:
            if DEVICE != "cpu":
                torch.cuda.empty_cache()
            if DEVICE == "cpu" or torch.cuda.mem_get_info()[0] < (large + 4) * 1e9:
                yield Row(f"{large} {unit}", "skipped: no GPU has room for it")
                continue
        before, after = in_a_new_store(measure, usual), in_a_new_store(measure, large)
        for what in before:
            growth = after[what] / before[what]
            yield Row(
                f"{large:,} {unit}: {what}",
                f"{after[what]:.1f}",
                f"with {usual:,}, {before[what]:.1f}: {growth:.1f}x",
                target=f"{MOST_GROWTH}x or less",
                met=growth <= MOST_GROWTH,
            )
