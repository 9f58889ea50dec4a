"""A cache's lookup of 512 keys among a million or more, beside three busy processes."""

import multiprocessing
import os
import random
import time
from collections.abc import Iterator

import numpy as np

import tensorshm
from harness import Row, Timing, run_program

KEYS, RUNS, KEY_BYTES = 512, 2048, 32


def open_cache(store: tensorshm.Store) -> tensorshm.Cache:
    return store.cache("match", block_bytes=KEY_BYTES, capacity=2 * RUNS * KEYS * KEY_BYTES)


def keys_of(number: int) -> list[bytes]:
    words = np.stack([np.full(KEYS, number), np.arange(KEYS)] * 2, axis=1)
    return list(words.view(f"V{KEY_BYTES}").ravel().tolist())


def put(cache: tensorshm.Cache, number: int) -> None:
    cache.put(keys_of(number), [np.zeros((KEYS, KEY_BYTES), np.uint8)], range(KEYS))


def keep_busy(store: tensorshm.Store) -> None:
    cache = open_cache(store)
    while True:
        for _ in range(8):
            cache.match(keys_of(random.randrange(RUNS)))
        put(cache, random.getrandbits(60))


def in_python(store: tensorshm.Store) -> Timing:
    cache, times = open_cache(store), list[float]()
    for number in range(RUNS):
        put(cache, number)
    fork = multiprocessing.get_context("fork")
    others = [fork.Process(target=keep_busy, args=(store,), daemon=True) for _ in range(3)]
    for other in others:
        other.start()
    while len(times) < 50_000:
        keys = keys_of(number := random.randrange(RUNS))
        start = time.perf_counter()
        if cache.match(keys) == KEYS:
            times.append(time.perf_counter() - start)
        else:
            put(cache, number)
    for other in others:
        assert other.is_alive()
        other.kill()
        other.join()
    return Timing(*np.percentile(times, [50, 99]))


def run(store: tensorshm.Store) -> Iterator[Row]:
    cores = len(os.sched_getaffinity(0))
    note = "" if cores >= 4 else f", on {cores} cores"
    for language, target, measure in (
        ("C++", 20, lambda: run_program("bench_match", store.directory)["match"]),
        ("Python", 60, lambda: in_python(store)),
    ):
        timing = measure()
        store.remove("match")
        yield Row(
            f"`match` of {KEYS} keys, {language}{note}",
            str(timing),
            target=f"{target} µs",
            met=timing.median <= target * 1e-6,
        )
