"""Members of one cache that are killed and stopped at random. Run it in a fresh process."""

import mmap
import os
import random
import signal
import time

import numpy as np

from . import caches
from .chaos import start_forked
from .peers import eventually

BLOCKS, MEMBERS = 48, 3


def _work(store, rig, seed, read, place):
    choose, cache = random.Random(seed), caches.open_cache(store, BLOCKS)
    stream = rig.late_stream(0) if rig.is_gpu else None
    numbers = range(12 * 8)
    rows, keys = caches.rows_of(numbers), caches.keys_of(numbers)
    sources = [rig.tensor(it) for it in rows]
    targets = [rig.tensor(np.zeros_like(it[:8])) for it in rows]
    while True:
        first = choose.randrange(12) * 8
        chosen = slice(first, first + choose.randint(1, 8))
        if rig.is_gpu and choose.random() < 0.2:
            with rig.on() as driver:
                driver.stall(stream, 0.002)
        if choose.random() < 0.6:
            cache.put(keys[chosen], sources, numbers[chosen], stream=stream)
        if choose.random() < 0.01:
            cache.clear()
        done = cache.get(keys[chosen], targets, range(len(keys[chosen])), stream=stream)
        done.wait()
        for target, wanted in zip(targets, rows, strict=True):
            found = rig.read_array(target)[: done.count * wanted.shape[1]]
            assert found == wanted[first : first + done.count].tobytes(), "a block is wrong"
        read[place] += done.count


def run(store, rig, kills):
    """Returns the number of blocks that were read."""
    choose = random.Random(kills)
    read = np.frombuffer(mmap.mmap(-1, 8 * MEMBERS), np.int64)

    def goes_on(place):
        before = read[place]
        return eventually(lambda: read[place] > before, 60)

    pids = [start_forked(_work, store, rig, it, read, it) for it in range(MEMBERS)]
    try:
        for number in range(MEMBERS, MEMBERS + kills):
            victim = choose.randrange(MEMBERS)
            # Some are killed while they join, and the rest in the midst of their work.
            assert number % 8 == 0 or goes_on(victim), f"kill {number} finds a hang"
            time.sleep(choose.random() * 0.002)
            if number % 4 == 1:
                os.kill(pids[victim], signal.SIGSTOP)
                assert goes_on(victim - 1), f"stop {number} holds up another member"
            os.kill(pids[victim], signal.SIGKILL)
            status = os.waitpid(pids.pop(victim), 0)[1]
            assert os.waitstatus_to_exitcode(status) == -signal.SIGKILL
            pids.insert(victim, start_forked(_work, store, rig, number, read, victim))
        assert all(map(goes_on, range(MEMBERS)))
    finally:
        for pid in pids:
            os.kill(pid, signal.SIGKILL)
            os.waitpid(pid, 0)
    return int(read.sum())
