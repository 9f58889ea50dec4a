"""Readers that do not have the producer's GPU."""

import os

import numpy as np
import pytest
import ray
import torch
from ray.experimental import set_target_device_for_ref

import tensorshm
from support import actors, rigs
from support.actors import entries, run, start
from tensorshm.ray import _parts
from tensorshm.ray._origin import Origin
from tensorshm.ray._patience import Patience

pytestmark = pytest.mark.gpu


# PyTorch cannot use the stand-in driver, so this begins just below the code that needs PyTorch.
@pytest.mark.two_gpus
@pytest.mark.parametrize("producer_kind", ["an actor", "the driver"])
def test_each_gpu_gets_one_copy_and_each_node_one_in_host_memory(backend, producer_kind):
    values = np.arange(5 << 20, dtype=np.int32)

    def publish():
        origin, rig = Origin.here(), rigs.make_rig(backend)
        part = _parts.publish(origin, {"0": rig.tensor(values), "1": rig.tensor(values[:0])}, 0)
        rig.free_all()
        return origin, part

    def read(origin, part):
        with _parts.Reader(origin, None, Patience()).open(part, lambda _: "cuda:0") as entry:
            assert rigs.make_rig(backend).read_bytes(entry["0"]) == values.tobytes()
            return entry["0"].device, entry.name.removeprefix(part.name) == ""

    producer = start(0, gpus="0")

    def as_producer(function, *arguments):
        is_actor = producer_kind == "an actor"
        return run(producer, function, *arguments) if is_actor else function(*arguments)

    origin, part = as_producer(publish)
    readers = [start(node, gpus=gpu) for node, gpu in [(0, "0"), (0, "1"), (1, "0"), (1, "1")]]
    found = ray.get([it.run.remote(read, origin, part) for it in readers * 2])
    assert found == [("cuda:0", True), *[("cuda:0", False)] * 3] * 2
    places = [sorted(it.devices[0] for it in node) for node in entries()]
    assert places == [["cpu", "cuda:0", "cuda:1"]] * 2
    as_producer(_parts.withdraw, part)
    assert actors.become_empty()


def test_a_reader_with_no_gpu_is_told_how_to_get_the_tensors(workers, device):
    def pull(producer, onto):
        ref = producer.give.remote(lambda: torch.arange(3, device=device))
        if onto:
            set_target_device_for_ref(ref, onto)
        return ray.get(ref).tolist()

    for reader in start(0, gpus="-1"), start(1, gpus="-1"):
        pid = run(reader, os.getpid)
        with pytest.raises(tensorshm.DeviceError, match="set_target_device_for_ref"):
            run(reader, pull, workers[0], None)
        assert run(reader, pull, workers[0], "cpu") == [0, 1, 2]
        assert run(reader, os.getpid) == pid


def test_the_entry_has_what_was_still_queued_when_the_method_returned(workers, device):
    def late():
        tensor = torch.zeros(1 << 20, device=device)
        torch.cuda._sleep(400_000_000)
        return tensor.add_(1)

    ref = workers[0].give.remote(late)
    assert [run(it, lambda tensor: tensor.sum().item(), ref) for it in workers[1:3]] == [
        1 << 20
    ] * 2
