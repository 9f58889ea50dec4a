"""The DataLoader does what PyTorch's does. Each test runs both."""

import collections
import functools
import re
import time

import pytest
import torch
from torch.utils import data

import tensorshm
from support import datasets
from support.datasets import Opaque, Pair, Record, Samples, augmented, epochs, image
from tensorshm.torch import DataLoader

pytestmark = pytest.mark.filterwarnings(
    "ignore:This DataLoader will create",
    "ignore:.*(nested tensors|TypedStorage|Sparse invariant|pin_memory|fork)",
)
LOADERS = data.DataLoader, DataLoader


def check_same(dataset, **options):
    theirs, ours = (epochs(it, dataset, **options) for it in LOADERS)
    assert ours == theirs and all(theirs)


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 0, "shuffle": True},
        {"shuffle": True},
        {"shuffle": True, "has_generator": True, "drop_last": True},
        {"shuffle": True, "persistent_workers": True, "prefetch_factor": 1},
        {"batch_size": None},
        {"sampler": data.WeightedRandomSampler(range(10), 7), "num_workers": 3},
        {"sampler": data.DistributedSampler(range(10), 2, 1), "timeout": 60},
        {"batch_sampler": [[1], [5, 5, 2], [0, 9]], "batch_size": 1},
        {"worker_init_fn": datasets.set_up_worker, "pin_memory": True},
        {"multiprocessing_context": "spawn", "persistent_workers": True, "num_workers": 1},
        {"multiprocessing_context": "forkserver", "count": 1, "num_workers": 1},
    ],
    ids=lambda it: "-".join(it),
)
def test_the_same_seed_gives_the_same_batches(options):
    check_same(Samples(augmented), **{"batch_size": 3, "num_workers": 2} | options)


@pytest.mark.parametrize(
    "options", [{}, {"drop_last": True, "persistent_workers": True}, {"batch_size": None}], ids=str
)
def test_an_iterable_dataset_gives_the_same_batches(options):
    check_same(datasets.Stream(), **{"batch_size": 2, "num_workers": 3} | options)


@pytest.mark.parametrize("collate_fn", [datasets.padded, datasets.odd_leaves, list, len, str])
def test_a_collate_function_gives_the_same_batches(collate_fn):
    check_same(Samples(image, 40), batch_size=20, num_workers=2, collate_fn=collate_fn, count=1)


def test_a_dataset_that_fetches_whole_batches_or_collates_by_itself():
    check_same(datasets.Batched(image), batch_size=4, num_workers=1)
    inner = Samples(lambda index: data.default_collate([image(index), image(index + 1)]), 60)
    check_same(inner, batch_size=20, num_workers=1)


def test_a_batch_that_the_worker_keeps_and_gives_again():
    @functools.cache
    def cached(index):
        return data.default_collate([image(index)])

    dataset = Samples(lambda index: cached(index % 3), 60)
    check_same(dataset, batch_size=None, num_workers=1, persistent_workers=True)


def test_shared_memory_that_a_collate_function_asks_pytorch_for_is_zeros():
    def collate(samples):
        storage = torch.ones(1)._typed_storage()._new_shared(datasets.LARGE)
        return torch.ones(1).new(storage).add_(samples[0])

    check_same(range(1, 20), num_workers=1, collate_fn=collate)


def test_an_epoch_that_is_left_early_does_not_reach_into_the_next():
    def run(loader_class):
        torch.manual_seed(0)
        loader = loader_class(Samples(image, 30), 2, True, num_workers=2, persistent_workers=True)
        return [
            datasets.describe(it)
            for n in (1, 4, 15)
            for _, it in zip(range(n), loader, strict=False)
        ]

    assert run(DataLoader) == run(data.DataLoader)


def test_batches_out_of_order_are_all_there():
    slow = Samples(lambda index: time.sleep(0.5 * (index == 0)) or image(index))
    seen = [(x.mean().item(), y.item()) for x, y in DataLoader(slow, num_workers=2, in_order=False)]
    assert sorted(seen) == [(n, n) for n in range(10)]


def outcome(loader_class, dataset, **options):
    """Each batch's labels or error. Only the traceback's lines and the process ids are left out."""
    seen, batches = [], iter(loader_class(dataset, batch_size=2, **options))
    while len(seen) < 5:
        try:
            seen.append(next(batches)[1].tolist())
        except Exception as error:
            lines = [it for it in str(error).replace("\\n", "\n").splitlines() if it[:1] != " "]
            seen.append((type(error), lines))
            if "timed out" in str(error):
                break
    batches._shutdown_workers()  # Left to the garbage collector, it takes 5 s for each worker.
    return seen


@pytest.mark.parametrize("fault", ["key", "unusual", "stop", "shape"])
def test_an_error_in_a_worker_is_the_same_and_the_epoch_goes_on(fault):
    dataset = Samples(functools.partial(datasets.failing, fault))
    theirs, ours = (outcome(it, dataset, num_workers=2) for it in LOADERS)
    assert ours == theirs and isinstance(ours[2], tuple) and ours[3] == [6, 7]


def test_an_error_in_worker_init_fn_and_a_time_out_are_the_same():
    theirs, ours = (
        outcome(it, Samples(image), num_workers=1, worker_init_fn=lambda worker: 1 / worker)[0]
        for it in LOADERS
    )
    assert ours == theirs and ours[0] is ZeroDivisionError
    dataset = Samples(functools.partial(datasets.failing, "sleep"))
    theirs, ours = (outcome(it, dataset, num_workers=1, timeout=2)[-1] for it in LOADERS)
    assert ours == theirs == (RuntimeError, ["DataLoader timed out after 2 seconds"])


@pytest.mark.parametrize("fault", ["kill", "exit"])
@pytest.mark.parametrize("which", [0, 1])
def test_a_worker_that_dies_ends_the_epoch_with_an_error(spawn, fault, which):
    def train(store, rig, fault, which):
        dataset = datasets.Samples(functools.partial(datasets.failing, fault))
        loader = (data.DataLoader, tensorshm.torch.DataLoader)[which](dataset, num_workers=2)
        batches = iter(loader)
        try:
            said = str(len(list(batches)))
        except RuntimeError as error:
            said = str(error)
        batches._shutdown_workers()
        yield said

    said = spawn(train, fault, which, directory="").step()
    assert re.match(r"DataLoader worker \(pid.*(killed by signal|exited unexpectedly)", said)


@pytest.mark.parametrize(
    ("leaf", "cause"),
    [
        (lambda: torch.ones(1, requires_grad=True) * 2, "non-leaf"),
        (lambda: lambda: 0, "local|lambda"),
    ],
)
def test_a_batch_that_cannot_travel_is_an_error_where_pytorch_would_wait_for_ever(leaf, cause):
    batches = iter(DataLoader(range(2), num_workers=1, collate_fn=lambda it: it[0] or leaf()))
    with pytest.raises(Exception, match=cause):
        next(batches)
    assert list(batches) == [1]


def test_it_is_a_dataloader_whose_attributes_are_the_users():
    class Own(DataLoader[int]):
        def __len__(self):
            return super().__len__() + 1

    loader = Own(range(5), 2, num_workers=1, collate_fn=sum, worker_init_fn=abs)
    assert isinstance(loader, data.DataLoader) and (list(loader), len(loader)) == ([1, 5, 4], 4)
    assert (loader.collate_fn, loader.worker_init_fn, loader.pin_memory) == (sum, abs, False)
    loader.collate_fn = max
    assert list(loader) == [1, 3, 4]
    for loader_class in LOADERS:
        with pytest.raises(ValueError, match="mutually exclusive"):
            loader_class(range(5), shuffle=True, sampler=[0])


class Movable:
    def __init__(self):
        self.data, self.lengths = torch.ones(2), torch.ones(2)

    def to(self, device):
        self.data = self.data.to(device)


@pytest.mark.parametrize("workers", [0, 1])
def test_device_reaches_every_tensor_and_keeps_every_class(workers):
    def collate(samples):
        x, y = data.default_collate(samples)
        inner = Pair(x, collections.UserDict(y=y, text=["a"]))
        return [Record(inner, (y, None)), Movable(), Opaque(y)]

    options = {"num_workers": workers, "collate_fn": collate, "device": "meta"}
    ((record, movable, opaque),) = DataLoader(Samples(image, 2), 2, **options)
    pair = record.image
    assert (type(pair), type(pair.second), pair.second["text"]) == (
        Pair,
        collections.UserDict,
        ["a"],
    )
    assert all(it.is_meta for it in (pair.first, pair.second["y"], record.note[0], movable.data))
    assert movable.lengths.is_cpu and opaque.tensor.tolist() == [0, 1]


def test_device_leaves_the_datasets_own_containers_and_the_random_numbers_alone():
    kept = {"x": [torch.ones(1)]}
    (batch,) = DataLoader([0], collate_fn=lambda _: kept, device="meta")
    assert batch["x"][0].is_meta and kept["x"][0].is_cpu
    for workers in 0, 2:
        options = {"shuffle": True, "num_workers": workers, "move": lambda it: it["worker"].shape}
        theirs = epochs(data.DataLoader, Samples(augmented), **options)
        assert epochs(DataLoader, Samples(augmented), device="meta", **options) == theirs


def test_a_device_that_is_not_there_is_named():
    with pytest.raises(tensorshm.InvalidArgument, match="unknown device 'gpu'"):
        DataLoader([0], device="gpu")
    with pytest.raises(tensorshm.DeviceError, match="cuda:99"):
        iter(DataLoader([0], num_workers=1, device=99))
