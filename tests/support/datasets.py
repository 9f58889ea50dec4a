"""Datasets and collate functions for the DataLoader's tests. Spawned workers can import them."""

import collections
import dataclasses
import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import IterableDataset, default_collate, get_worker_info

Pair = collections.namedtuple("Pair", "first second")
#: A float32 sample of this many values has a buffer of its own.
LARGE = 70_000


class Samples:
    """Each is made by a function of its index."""

    def __init__(self, make, length=10):
        self.make, self.length = make, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


class Stream(IterableDataset):
    """Each worker has another number of samples."""

    def __iter__(self):
        info = get_worker_info()
        worker = 0 if info is None else info.id
        return (augmented(100 * worker + it) for it in range(3 + 4 * worker))


class Batched(Samples):
    def __getitems__(self, indices):
        return [self.make(-it) for it in indices]


class Marked(torch.Tensor):
    pass


@dataclasses.dataclass
class Record:
    image: object
    note: object


class Opaque:
    def __init__(self, tensor):
        self.tensor = tensor

    def pin_memory(self):
        return Opaque(self.tensor.pin_memory())


def image(index):
    return torch.full((LARGE,), float(index)), index


def augmented(index):
    info = get_worker_info()
    return {
        "image": torch.rand(LARGE) + index,
        "mask": np.random.rand(3, 2) > 0.5,
        "pair": Pair(random.random(), (index, f"caption {index}")),
        "worker": -1 if info is None else info.seed % 1000 + info.id,
        "half": torch.tensor([index], dtype=torch.bfloat16),
        "setting": os.environ.get("TEST_WORKER", ""),
    }


def set_up_worker(worker):
    os.environ["TEST_WORKER"] = f"{worker} {type(get_worker_info().dataset).__name__}"


def padded(samples):
    rows = [torch.full((LARGE // 2 * (1 + it[1] % 5),), it[1]) for it in samples]
    return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True), default_collate(samples)


def odd_leaves(samples):
    whole, labels = default_collate(samples)
    marked = whole.clone().as_subclass(Marked)
    marked.note = "kept"
    return collections.OrderedDict(
        views=(whole[0, 5:9], whole, whole.t(), whole[:, ::2], labels.expand(3, -1)),
        tied=[labels, labels],
        empty=torch.empty(0, 3),
        scalar=torch.tensor(1 + 2j),
        last=torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
        parameter=torch.nn.Parameter(whole[0].clone()),
        leaf=torch.ones(2, requires_grad=True),
        marked=marked,
        sparse=whole[:, :4].to_sparse(),
        nested=torch.nested.nested_tensor([labels, labels[:1]]),
        packed=torch.nn.utils.rnn.pack_sequence([whole[0], whole[0, :3]]),
        meta=torch.empty(3, device="meta"),
        objects=[Record(whole + 1, {1.5: b"x"}), Opaque(whole + 2), {3}, range(4), whole.numpy()],
        storage=labels.untyped_storage(),
    )


class Unusual(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")


def failing(fault, index):
    if index == 4:
        # PyTorch's own loader fails in other ways if a worker dies while it hands a batch over.
        time.sleep(1 if fault in ("kill", "exit") else 0)
        if fault == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "exit":
            os._exit(3)
        if fault == "sleep":
            time.sleep(4)
        if fault == "shape":
            return torch.ones(3), index
        raise {"key": KeyError("gone"), "unusual": Unusual(1, 2), "stop": StopIteration()}[fault]
    return image(index)


def describe(value, storages=None):
    """Equal for batches of equal classes, bytes, strides and sharing."""
    storages = {} if storages is None else storages
    if isinstance(value, torch.UntypedStorage):
        return storages.setdefault(value._cdata, len(storages)), value.nbytes()
    if isinstance(value, torch.Tensor):
        head = type(value), value.dtype, value.device, value.requires_grad, vars(value)
        if value.is_nested or value.is_sparse:
            return head, [it.tolist() for it in value.to_dense().unbind()]
        data = (
            None if value.is_meta else value.detach().cpu().contiguous().flatten().view(torch.uint8)
        )
        place = value.shape, value.stride(), value.storage_offset()
        storage = describe(value.untyped_storage(), storages)
        return head, place, storage, None if data is None else data.numpy().tobytes()
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.flags.writeable, value.tobytes()
    if isinstance(value, (dict, Record, Opaque)):
        items = value if isinstance(value, dict) else vars(value)
        return type(value), [(key, describe(it, storages)) for key, it in items.items()]
    if isinstance(value, (list, tuple)):
        return type(value), [describe(it, storages) for it in value]
    return type(value), value


def epochs(loader_class, dataset, count=2, move=lambda batch: batch, **options):
    """The batches, and the random numbers that a training step would draw between them."""
    random.seed(1)
    np.random.seed(1)
    torch.manual_seed(1)
    if options.pop("has_generator", False):
        options["generator"] = torch.Generator().manual_seed(2)
    loader = loader_class(dataset, **options)
    return [[(describe(move(it)), torch.rand(1).item()) for it in loader] for _ in range(count)]


def is_whole(x, y):
    return bool((x == y.view(-1, 1)).all())


def buffers(pid="self"):
    """The inode and the size of each that the process has mapped."""
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    found = [(it.split()[4], it.split()[0].split("-")) for it in lines if "tensorshm-batch" in it]
    return {(inode, int(end, 16) - int(start, 16)) for inode, (start, end) in found}


def check_later(batch, told, results):
    torch.set_num_threads(1)  # OpenMP's threads do not come along through a fork.
    told.wait()
    results.put((is_whole(*batch), len(buffers())))
