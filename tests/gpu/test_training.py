"""The DataLoader's `device=`, and nested values, on a real GPU."""

import asyncio

import pytest
import torch
from torch.utils import data

from support import datasets
from support.datasets import Opaque, Samples, augmented, epochs, image, is_whole
from tensorshm.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")
TEN_MILLISECONDS = 20_000_000  # In the GPU's cycles.


def to_gpu(batch):
    return torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.cuda, batch)


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": 0},
        {"num_workers": 2},
        {"num_workers": 2, "persistent_workers": True, "pin_memory": True},
        {"num_workers": 1, "multiprocessing_context": "spawn", "count": 1},
    ],
    ids=str,
)
def test_batches_are_those_that_the_user_would_have_moved(options):
    options |= {"batch_size": 3, "shuffle": True}
    theirs = epochs(data.DataLoader, Samples(augmented), move=to_gpu, **options)
    assert epochs(DataLoader, Samples(augmented), device="cuda", **options) == theirs


@pytest.mark.parametrize("workers", [0, 4])
@pytest.mark.parametrize("has_own_stream", [False, True])
def test_no_batch_changes_under_a_step_that_is_far_behind(workers, has_own_stream):
    verdicts = []
    with torch.cuda.stream(torch.cuda.Stream() if has_own_stream else None):
        loader = DataLoader(Samples(image, 1600), 16, num_workers=workers, device="cuda")
        for number, (x, y) in enumerate(loader):
            torch.cuda._sleep(TEN_MILLISECONDS)
            wanted = torch.arange(16 * number, 16 * number + 16, device="cuda")
            verdicts.append((x == wanted.view(-1, 1)).all() & (y == wanted).all())
        assert torch.stack(verdicts).tolist() == [True] * 100


def test_the_gpu_reads_a_few_buffers_again_and_again():
    earlier, seen = datasets.buffers(), set()
    for batch in DataLoader(Samples(image, 200), num_workers=2, device="cuda"):
        assert is_whole(*batch)
        seen |= datasets.buffers()
    assert len(seen - earlier) <= 2 * 2 * 5


@pytest.mark.parametrize("workers", [0, 2])
def test_pin_memory_alone_pins_as_pytorch_does(workers):
    for x, y in DataLoader(Samples(image), 4, num_workers=workers, pin_memory=True):
        assert x.is_pinned() and y.is_pinned() and is_whole(x, y)


@pytest.mark.parametrize("workers", [0, 2])
def test_objects_move_by_their_own_methods_and_others_stay(workers):
    def collate(samples):
        x, y = data.default_collate(samples)
        return torch.nn.utils.rnn.pack_sequence(list(x)), x[:, :2].to_sparse(), Opaque(x), x, y

    options = {"num_workers": workers, "collate_fn": collate, "device": "cuda"}
    for packed, sparse, opaque, x, y in [*DataLoader(Samples(image, 40), 2, **options)]:
        assert packed.data.is_cuda and packed.batch_sizes.is_cpu and sparse.is_cuda and x.is_cuda
        assert is_whole(opaque.tensor, y.cpu()) and is_whole(sparse.to_dense(), y)


def test_a_workers_error_reaches_the_loop():
    loader = DataLoader(Samples(lambda it: datasets.failing("key", it)), num_workers=2, device=0)
    with pytest.raises(KeyError, match="gone"):
        list(loader)


def test_asend_follows_the_current_stream_also_after_it_has_waited(store):
    async def send(tx):
        for value in range(4):
            torch.cuda._sleep(10 * TEN_MILLISECONDS)
            await tx.asend((torch.full((1000,), value, device="cuda"), value))

    async def receive(rx):
        seen = []
        for _ in range(4):
            with await rx.arecv(30) as message:
                seen.append((message.tree()[0].unique().tolist(), message.tree()[1]))
        return seen

    async def main():
        rx = store.receiver("c", framework="torch")
        return await asyncio.gather(send(store.sender("c", depth=1)), receive(rx))

    with torch.cuda.stream(torch.cuda.Stream()):
        assert asyncio.run(main())[1] == [([n], n) for n in range(4)]
