"""What the DataLoader's batches take, and that none changes while somebody has it."""

import gc
import multiprocessing
import os
import resource
import subprocess

import pytest
import torch
from torch.utils import data

import tensorshm
from support import datasets
from support.datasets import LARGE, Samples, buffers, check_later, image, is_whole
from support.peers import eventually
from support.system import descriptors, is_running
from tensorshm.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")


@pytest.fixture(autouse=True)
def no_other_loader():
    gc.collect()


def test_a_few_buffers_serve_a_whole_epoch_and_go_with_it():
    seen = set()
    for x, y in DataLoader(Samples(image, 200), num_workers=2):
        assert is_whole(x, y)
        seen |= buffers()
        x.zero_()
    del x, y
    assert len(seen) <= 2 * 2 * 5 and buffers() == set()


def test_an_epoch_that_is_dropped_ends_its_workers_and_frees_its_buffers_at_once():
    batches = iter(DataLoader(Samples(image, 200), num_workers=2))
    assert is_whole(*next(batches)) and buffers()
    workers = batches._workers
    del batches
    assert [it.exitcode for it in workers] == [0, 0] and buffers() == set()


def test_the_default_collate_stacks_straight_into_the_buffer_that_arrives():
    def collate(samples):
        x, _ = data.default_collate(samples)
        return x, buffers()

    ((_x, before_sending),) = DataLoader(Samples(image, 4), 4, num_workers=1, collate_fn=collate)
    assert buffers() == before_sending != set()


def test_a_batch_that_the_worker_goes_on_using_arrives_as_a_copy():
    own = []

    def collate(samples):
        own[:] = own or [data.default_collate([torch.zeros(LARGE)])]
        return own[0].add_(1)

    kept = [it.neg_() for it in DataLoader(range(9), num_workers=1, collate_fn=collate)]
    assert [it.unique().item() for it in kept] == list(range(-1, -10, -1))


def test_keeping_the_labels_does_not_keep_the_images():
    labels = [y for _, y in DataLoader(Samples(image, 100), num_workers=2)]
    assert torch.cat(labels).tolist() == list(range(100)) and buffers() == set()


def test_keeping_every_batch_takes_no_descriptors_and_each_goes_by_itself():
    before = len(descriptors(os.getpid()))
    loader = DataLoader(Samples(image, 150), num_workers=2, persistent_workers=True)
    kept = [*loader, *loader]
    assert len(descriptors(os.getpid())) - before < 30
    assert max(len(buffers(it.pid)) for it in loader._iterator._workers) < 50
    del loader
    assert all(is_whole(*it) for it in kept) and len(buffers()) == 300
    del kept[1:]
    assert len(buffers()) == 1


def test_beyond_a_number_of_kept_batches_they_take_no_mapping_either(monkeypatch):
    monkeypatch.setattr("tensorshm.torch._data_loader._inbox._MOST_HELD", 20)
    kept = list(DataLoader(Samples(image, 60), num_workers=1))
    assert all(is_whole(*it) for it in kept) and len(buffers()) <= 20


def test_buffers_follow_the_batches_size():
    def sample(index):
        return torch.full((LARGE * (100 if index == 0 else 1 + index % 7),), float(index)), index

    loader = DataLoader(Samples(sample, 60), num_workers=1, persistent_workers=True)
    assert (
        all(is_whole(*it) for it in loader) and sum(size for _, size in buffers()) < 4 * LARGE * 100
    )


@pytest.mark.parametrize(
    "cut",
    [
        lambda whole, n: [whole[n]],
        lambda whole, n: [whole[n, 3:-1], whole[n, 4:]],
        lambda whole, n: [whole[n], whole[-n - 1], whole[n, :0]],
        lambda whole, n: [whole[:, n], whole[::50, n].expand(2, -1)],
        lambda whole, n: [whole[n].view(torch.uint8)[1:], whole[n, 1:]],
    ],
)
def test_a_slice_of_the_dataset_travels_without_the_rest(cut):
    whole = torch.rand(100, 10_000)
    loader = DataLoader(Samples(lambda n: cut(whole, n)), batch_size=None, num_workers=1)
    for n, batch in enumerate(loader):
        torch.testing.assert_close(batch, cut(whole, n), rtol=0, atol=0)
        assert all(it.untyped_storage().nbytes() < 50_000 for it in batch)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_batch_that_a_child_has_is_not_used_again(method):
    context = multiprocessing.get_context(method)
    batches = iter(DataLoader(Samples(image, 40), num_workers=1))
    assert all(is_whole(*next(batches)) for _ in range(10))
    told, results = context.Event(), context.Queue()
    child = context.Process(target=check_later, args=(next(batches), told, results))
    child.start()
    assert all(is_whole(*it) for it in batches)
    told.set()
    assert results.get(timeout=120) == (True, 1 if method == "fork" else 0)
    child.join()


def test_workers_end_when_the_training_process_is_killed(spawn):
    def train(store, rig):
        batches = iter(tensorshm.torch.DataLoader(datasets.Samples(datasets.image), num_workers=2))
        for _ in range(2):  # By then each worker has noted who its parent is.
            next(batches)
        yield [it.pid for it in batches._workers]

    peer = spawn(train, directory="")
    workers = peer.step()
    peer.kill()
    assert eventually(lambda: not any(map(is_running, workers)))


def test_a_small_dev_shm_and_few_descriptors_stop_pytorchs_loader_and_not_ours(spawn):
    mount = 'mount -t tmpfs -o size=64m none /dev/shm && exec "$@"'
    prefix = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", mount, "sh"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode != 0:
        pytest.skip("this user cannot mount a /dev/shm of its own")

    def train(store, rig, which):
        resource.setrlimit(resource.RLIMIT_NOFILE, (1024, 1024))
        loader_class = (data.DataLoader, tensorshm.torch.DataLoader)[which]
        for options, length in [
            ({"batch_size": 300}, 600),
            ({"batch_size": 300, "collate_fn": lambda it: data.default_collate(it)}, 300),
            ({"batch_size": 1}, 1200),
            ({"batch_size": 1200, "collate_fn": lambda it: [*zip(*it, strict=True)]}, 1200),
        ]:
            dataset = datasets.Samples(datasets.image, length)
            try:
                kept = list(loader_class(dataset, num_workers=2, timeout=60, **options))
                firsts = [float(row[-1]) for x, _ in kept for row in x]
                yield firsts == list(range(length))
            except RuntimeError as error:
                yield str(error)

    ours, theirs = (spawn(train, it, directory="", prefix=prefix) for it in (1, 0))
    assert [ours.step() for _ in range(4)] == [True] * 4
    assert "shared memory" in theirs.step()
