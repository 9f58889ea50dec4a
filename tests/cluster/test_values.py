"""What comes through the transport is what would come through Ray's object store."""

import collections
import os
import signal
import subprocess
import sys
import time
import types
import weakref

import numpy as np
import pytest
import ray
import torch
from ray.experimental import RDTManager, set_target_device_for_ref, set_target_for_ref

import tensorshm
from support import actors, system
from support.actors import described, entries, run

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])
pytestmark = pytest.mark.filterwarnings("ignore:RDT ObjectRef.* is being passed back")


def trained(device):
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.Linear(4, 9)).to(device)
    model[1].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.arange(9, device=device)).sum().backward()
    optimizer.step()
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 1}


def views(device):
    base = torch.randn(6, 8, device=device)
    spectrum = torch.randn(3, dtype=torch.complex64, device=device)
    last = torch.randn(2, 3, 4, 5, device=device).to(memory_format=torch.channels_last)
    return base, base.T, base[1::2, ::3], base[0].expand(4, 8), spectrum.conj(), last, base[:0]


def dtypes(device):
    kinds = "bool", "uint8", "int16", "bfloat16", "float16", "float64", "complex128", "int64"
    return [torch.arange(5, device=device).to(getattr(torch, it)) for it in kinds]


def no_plain_memory(device):
    values = torch.randn(3, 2, device=device)
    quantized = torch.ao.quantization.quantize_dynamic(torch.nn.Sequential(torch.nn.Linear(2, 2)))
    nested = torch.nested.nested_tensor([values, values[:1]])
    return values, values.to_sparse(), values.to("meta"), nested, quantized.state_dict()


def objects(device):
    noted = torch.ones(2, device=device, requires_grad=True)
    noted.note = {"scale": 0.5}
    parameter = torch.nn.Parameter(torch.randn(3, device=device))
    inner = types.SimpleNamespace(at=torch.tensor(7), array=np.arange(3), text="größe")
    return collections.OrderedDict(noted=noted, parameter=parameter, inner=inner)


VALUES = {
    "bare": lambda device: torch.randn(3, device=device),
    "trained": trained,
    "views": views,
    "dtypes": dtypes,
    "objects": objects,
    "no plain memory": no_plain_memory,
    "no tensor": lambda device: {"text": "only"},
    "only an empty tensor": lambda device: torch.ones(0, 2, device=device),
    "several chunks": lambda device: [torch.randn(n, device=device) for n in (3, 21 << 20, 5)],
}


@pytest.mark.parametrize("kind", VALUES)
def test_a_value_arrives_as_it_does_through_the_object_store(workers, device, kind):
    def make():
        torch.manual_seed(0)
        return VALUES[kind](device)

    producer, near, far, _ = workers
    wanted = run(near, described, producer.run.remote(make))
    ref = producer.give.remote(make)
    assert [run(it, described, ref) for it in (near, far)] == [wanted] * 2
    assert described(ray.get(ref)) == run(producer, described, ref) == wanted


def test_strides_are_kept_and_what_is_expanded_is_stored_once(workers, device):
    def make():
        row = torch.arange(1024.0, device=device, requires_grad=True)
        last = torch.ones(4, 3, 1, 1, device=device).to(memory_format=torch.channels_last)
        return (
            row.expand(1 << 30, 1024),
            row.view(32, 1, 32).mT.expand(32, 32, 9),
            row[:, None],
            last,
        )

    def layouts(tensors):
        return [(it.shape, it.stride(), it.requires_grad, it[-1].tolist()) for it in tensors]

    ref = workers[0].give.remote(make)
    wanted = run(workers[1], layouts, workers[0].run.remote(make))
    assert [run(it, layouts, ref) for it in workers[:3]] == [wanted] * 3
    assert sum(it.nbytes for it in entries()[0]) < 1 << 16


def test_a_pickle_that_somebody_replaced_is_not_loaded(workers):
    ref = workers[0].give.remote(lambda: torch.ones(2).to_sparse())
    ray.wait([ref])
    store, (listed,) = tensorshm.connect(), entries()[0]
    with store.get(listed.name, framework="torch") as entry:
        store.put(listed.name, {"0": entry["0"] + 1})
    with pytest.raises(tensorshm.Conflict, match="not trusted"):
        run(workers[1], repr, ref)


def test_readers_map_one_entry_on_each_node(workers, device):
    ref = workers[0].give.remote(lambda: torch.ones(1 << 20, device=device))
    ray.get([it.keep.remote(lambda tensor: tensor, ref) for it in workers[1:]])
    pids = [run(it, os.getpid) for it in workers[1:]]

    def readers():
        in_place = [
            [it for it in node if (it.devices == ["cpu"]) == (device == "cpu")]
            for node in entries()
        ]
        return [[sorted(one.pid for one in it.holders) for it in node] for node in in_place]

    assert actors.eventually(lambda: readers() == [[pids[:1]], [sorted(pids[1:])]]), readers()
    ray.get([it.keep.remote(dict) for it in workers[1:]])


def test_the_bytes_cross_once_however_many_read_and_whenever(workers):
    def sent_bytes():
        with open("/proc/net/dev") as table:
            return next(int(line.split()[1]) for line in table if line.split()[0] == "lo:")

    size = 64 << 20
    ref = workers[0].give.remote(lambda: torch.ones(size, dtype=torch.uint8))
    before = sent_bytes()
    for _ in range(2):
        assert (
            ray.get([it.run.remote(torch.count_nonzero, ref) for it in workers[1:]]) == [size] * 3
        )
    assert size < sent_bytes() - before < 1.2 * size


def test_nobody_sees_a_later_write_by_the_producer_or_by_a_reader(workers):
    def tied():
        sys.weight = torch.ones(4)
        return sys.weight, sys.weight.detach()

    def halved(tensors):
        return [it.mul_(0.5).tolist() for it in tensors]

    producer = workers[0]
    wanted = run(workers[1], halved, producer.run.remote(tied))
    ref = producer.give.remote(tied)
    run(producer, lambda: sys.weight.zero_())
    assert [run(it, halved, ref) for it in workers * 2] == [wanted] * 8 == [[[0.5] * 4] * 2] * 8


def test_a_producer_gets_what_it_put_and_ray_does_not_keep_its_own_tensor(workers, device):
    def put_and_get():
        tensor, target = torch.ones(2, device=device), torch.zeros(2, device=device)
        ref, own = ray.put(tensor, _tensor_transport="tensorshm"), weakref.ref(tensor.add_(1))
        del tensor
        got = ray.get(ref).tolist()
        set_target_for_ref(ref, [target])
        ray.get(ref)
        return own(), got, target.tolist()

    assert put_and_get() == run(workers[0], put_and_get) == (None, [1, 1], [1, 1])


def test_targets_that_ray_has_lost_or_that_cannot_be_filled_are_reported(workers):
    ref = workers[0].give.remote(torch.ones, 2)
    set_target_for_ref(ref, [torch.zeros(2)])
    with pytest.warns(match="keep their list in a variable"):
        assert ray.get(ref).tolist() == [1, 1]
    ref = workers[0].give.remote(lambda: torch.ones(2).to_sparse())
    set_target_device_for_ref(ref, "cpu")
    with pytest.raises(tensorshm.Unsupported, match="takes no target"):
        ray.get(ref)


@pytest.mark.parametrize("node", [0, 1])
def test_target_buffers_are_filled(workers, device, node):
    producer = workers[2 * node]
    ref = producer.give.remote(
        lambda: [torch.arange(6.0, device=device).view(2, 3).T, torch.ones(2)]
    )
    targets = [torch.zeros(3, 2), torch.nn.Parameter(torch.zeros(2, device=device))]
    set_target_for_ref(ref, targets)
    got = ray.get(ref)
    assert got[0] is targets[0] and got[1] is targets[1]
    assert [it.tolist() for it in targets] == [[[0, 3], [1, 4], [2, 5]], [1, 1]]
    set_target_device_for_ref(ref, "cpu")
    assert described(ray.get(ref)) == described([it.detach().cpu() for it in targets])


def test_what_the_driver_or_an_actor_puts_reaches_actors_and_tasks_on_both_nodes(workers, device):
    def put():
        return [ray.put(torch.arange(4, device=device), _tensor_transport="tensorshm")]

    @ray.remote(num_cpus=0)
    def task(refs):
        return ray.get(refs[0]).tolist()

    for refs in put(), run(workers[0], put):
        assert [run(it, torch.Tensor.tolist, refs[0]) for it in workers[1:]] == [[0, 1, 2, 3]] * 3
        tasks = [task.options(resources={f"node{it}": 1}).remote(refs) for it in range(2)]
        assert ray.get(tasks) == [[0, 1, 2, 3]] * 2
    assert run(workers[2], len, ray.put("no tensor", _tensor_transport="tensorshm")) == 9


def test_whoever_is_handed_an_actor_can_pull_from_it_at_once(workers):
    @ray.remote(num_cpus=0, max_calls=1)
    def task(producer):
        return ray.get(producer.give.remote(bytearray, 2))

    @ray.remote(num_cpus=0)
    class Plain:
        def __init__(self, producer):
            self.ref = producer.run.options(tensor_transport="tensorshm").remote(torch.arange, 3)

        def pulled(self):
            return ray.get(self.ref).tolist()

    assert ray.get(task.remote(workers[0])) == bytes(2)
    assert ray.get(Plain.remote(workers[2]).pulled.remote()) == [0, 1, 2]


def test_two_nodes_may_read_from_each_other_at_once(workers):
    one, other = workers[0], workers[2]
    for _ in range(5):
        refs = [it.give.remote(torch.ones, 1 << 20) for it in (one, other)]
        ray.wait(refs, num_returns=2, fetch_local=False)
        sums = [one.run.remote(torch.sum, refs[1]), other.run.remote(torch.sum, refs[0])]
        assert ray.get(sums, timeout=30) == [1 << 20] * 2


def test_asynchronous_actors_give_and_take_with_many_calls_at_once():
    one, other = (actors.start(node, actors.AsyncWorker) for node in range(2))
    sums = [other.run.remote(torch.sum, one.give.remote(torch.ones, it)) for it in range(30)]
    assert ray.get(sums) == [*range(30)]


def test_an_actors_first_object_arrives_however_its_threads_take_turns(workers):
    def dawdle():
        init = RDTManager.__init__
        RDTManager.__init__ = lambda self: time.sleep(1) or init(self)

    reader = actors.start(0)
    run(reader, dawdle)
    total = reader.run.remote(torch.sum, workers[0].give.remote(torch.ones, 3))
    assert ray.get(total, timeout=30) == 3


def test_what_cannot_be_carried_is_refused_and_the_actors_go_on(workers):
    pids = [run(it, os.getpid) for it in workers]
    ref = workers[0].give.remote(lambda: [torch.ones(2), torch.empty(2, dtype=torch.bits8)])
    for reader in workers[:3]:
        with pytest.raises(tensorshm.InvalidArgument, match="Bit types"):
            run(reader, repr, ref)
    with pytest.raises(tensorshm.InvalidArgument, match="Bit types"):
        ray.get(ref)
    with pytest.raises(ZeroDivisionError):
        run(workers[1], repr, workers[0].give.remote(divmod, 1, 0))
    assert [run(it, os.getpid) for it in workers] == pids


def test_a_full_store_is_an_error_and_the_actors_go_on(workers):
    ref = workers[0].give.remote(lambda: torch.ones(1 << 21).unfold(0, 1 << 20, 1))
    with pytest.raises(tensorshm.OutOfMemory, match="producer could not publish"):
        run(workers[2], len, ref)
    assert run(workers[2], len, workers[0].give.remote(torch.ones, 3)) == 3


def test_the_time_out_of_a_get_holds_while_the_producer_is_stopped(workers):
    pid = run(workers[2], os.getpid)
    ref = workers[2].give.remote(torch.ones, 3)
    ray.wait([ref])
    os.kill(pid, signal.SIGSTOP)
    try:
        with pytest.raises(ray.exceptions.GetTimeoutError):
            ray.get(ref, timeout=0.5)
    finally:
        os.kill(pid, signal.SIGCONT)
    assert ray.get(ref).tolist() == [1, 1, 1]


def test_the_example_trains_with_rollouts_on_both_nodes(device):
    command = [sys.executable, system.ROOT / "examples/ray/rl.py"]
    printed = subprocess.check_output(command, text=True, timeout=200)
    assert "4 rollout actors on 2 nodes" in printed and "had the trainer's weights" in printed
    assert float(printed.split("reward rose to ")[1].split()[0]) > 0.9
