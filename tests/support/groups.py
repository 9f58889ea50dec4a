"""What the tests of groups share."""

import concurrent.futures

import numpy as np

REDUCIBLE = ["float16", "bfloat16", "float32", "float64", "int32", "int64"]


def run_ranks(spawn, size, function, *arguments, **options):
    """Starts `function(store, rig, rank, size, *arguments)` for each rank, the last first."""
    return [spawn(function, rank, size, *arguments, **options) for rank in range(size)[::-1]][::-1]


def in_threads(store, rig, size, work, name="g"):
    def run(rank):
        with store.group(name, rank=rank, size=size, device=rig.device) as group:
            return work(group)

    with concurrent.futures.ThreadPoolExecutor(size) as threads:
        return list(threads.map(run, range(size)))


def step_all(ranks):
    """What each yields next. They run at the same time."""
    for rank in ranks:
        rank.start_step()
    return [rank.step() for rank in ranks]


def values(rank, count, dtype):
    """Any bits at all for 16-bit types and integers, so that every special case comes up."""
    if dtype == "bfloat16":
        import ml_dtypes  # noqa: F401 (it is slow to import, and gives NumPy the name)
    dtype = np.dtype(dtype)
    random = np.random.default_rng([rank, count])
    if dtype.itemsize == 2 or dtype.kind in "iu":
        return np.frombuffer(random.bytes(count * dtype.itemsize), dtype).copy()
    return random.normal(size=count).astype(dtype)


def reduced(op, parts):
    """In the order of the ranks."""
    function = {"sum": np.add, "min": np.minimum, "max": np.maximum}[op]
    wide = np.float32 if parts[0].itemsize == 2 else parts[0].dtype
    with np.errstate(all="ignore"):
        total = parts[0].astype(wide)
        for part in parts[1:]:
            total = function(total, part.astype(wide))
        return total.astype(parts[0].dtype)


def same(one, other):
    if one.itemsize == 2:
        with np.errstate(invalid="ignore"):
            one, other = one.astype(np.float32), other.astype(np.float32)
    return np.array_equal(one, other, equal_nan=True)


def upload(store, rig, array):
    """A writable tensorshm.Tensor with the array's values, of any dtype."""
    draft = store.create("scratch", {"data": (array.shape, array.dtype)}, device=rig.device)
    rig.write(draft.tensor, array)
    return draft.tensor


def error_of(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except Exception as error:
        return type(error).__name__, str(error)
    return "nothing", ""
