"""Blocks whose bytes follow from their keys, so that any reader can check them."""

import numpy as np

#: A block is a row of each of two tensors. Neither size is a multiple of a word.
ROW_BYTES = (4099, 1002)
BLOCK_BYTES = sum(ROW_BYTES)


def keys_of(numbers):
    return [b"block %d" % it for it in numbers]


def rows_of(numbers, row_bytes=ROW_BYTES):
    """A row of each tensor for each number."""
    column = np.array(numbers, np.int64).reshape(-1, 1)
    return [
        ((column * 7 + np.arange(size) * (column % 5 + part + 1)) % 251 + 1).astype(np.uint8)
        for part, size in enumerate(row_bytes)
    ]


def open_cache(store, blocks=8, device="cpu", name="kv"):
    return store.cache(name, block_bytes=BLOCK_BYTES, capacity=blocks * BLOCK_BYTES, device=device)


def start_put(cache, rig, numbers, stream=None):
    tensors = [rig.tensor(it) for it in rows_of(numbers)]
    return cache.put(keys_of(numbers), tensors, range(len(numbers)), stream=stream)


def put(cache, rig, numbers):
    """Returns how many it stored."""
    done = start_put(cache, rig, numbers)
    done.wait(60)
    return done.count


def start_get(cache, rig, numbers, stream=None):
    """Returns a function that waits, checks every byte, and gives the count."""
    tensors = [rig.tensor(np.zeros_like(it)) for it in rows_of(numbers)]
    done = cache.get(keys_of(numbers), tensors, range(len(numbers)), stream=stream)

    def finish():
        done.wait(60)
        for tensor, wanted in zip(tensors, rows_of(numbers), strict=True):
            wanted[done.count :] = 0
            assert rig.read_array(tensor) == wanted.tobytes(), f"a block of {numbers} is wrong"
        return done.count

    return finish


def get(cache, rig, numbers):
    return start_get(cache, rig, numbers)()


def has_whole_capacity(cache, rig):
    cache.clear()
    numbers = range(10**6, 10**6 + cache.stats().capacity_blocks)
    return put(cache, rig, numbers) == len(numbers) == get(cache, rig, numbers)
