"""Costs that must not grow with what came before. This needs no GPU."""

import time
from collections.abc import Iterator

import tensorshm
from bench_daemon import resident_mib
from harness import Row, new_store

NAMES = 1_000_000


def bench_names() -> Row:
    def name(number: int) -> str:
        return f"kv/llama-3-70b/session/{number:045}"

    with new_store() as store:
        for number in range(NAMES):
            last_version = store.put(name(number), {})
            store.remove(name(number))
        assert store.put(name(NAMES - 1), {}) == last_version + 1 and store.put(name(0), {}) > 1
        resident = resident_mib(store)
    return Row(
        f"daemon: both processes resident, after {NAMES:,} names were put and removed",
        f"{resident:.1f} MiB",
        target="under 64 MiB",
        met=resident < 64,
    )


def bench_publications() -> Row:
    pool, costs = tensorshm.Pool("cpu"), []
    with new_store() as store:
        for batch in range(10):
            start = time.thread_time()
            for number in range(300):
                block = pool.empty(1, "int64", framework="numpy")
                block[0] = number
                store.put(f"{batch}/{number}", block, copy=False)
            costs.append((time.thread_time() - start) / 300 * 1e6)
        assert store.get("0/299", framework="numpy").tensor[0] == 299
    return Row(
        "`put(copy=False)`, the caller's CPU time, with 3,000 published",
        f"{costs[-1]:.0f} µs",
        floor=f"for the first 300, {costs[0]:.0f} µs",
    )


def run(store: tensorshm.Store) -> Iterator[Row]:
    yield bench_publications()
    yield bench_names()
