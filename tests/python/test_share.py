"""tensorshm.torch.share on the host."""

import dataclasses
import functools
import gc
import sys
import threading
import time
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import tensorshm
from support import memory, objects
from support.objects import Net, Tangle, never
from support.peers import eventually
from tensorshm.torch import _object_graph, _shared_object, attach_module, share

IDS = torch.arange(5)


@pytest.fixture(autouse=True)
def no_unexpected_warning():
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*cannot travel as a pickle")
        yield


def test_a_later_process_gets_an_equal_model_after_the_first_is_killed(store, spawn):
    def caller(store, rig, is_first):
        model = tensorshm.torch.share(
            store, "a", (lambda: objects.Net().eval()) if is_first else objects.never
        )
        tied = model.head.weight is model.embed.weight
        yield model(torch.arange(5)).tolist(), memory.entries_of(model), tied, model.training

    first = spawn(caller, True)
    made = first.step()
    first.kill()
    assert spawn(caller, False).step() == made and made[1:] == ({"a"}, True, False)


def test_the_entry_is_an_ordinary_one_with_the_keys_of_the_state_dict(store):
    model = share(store, "a", lambda: Net().eval())
    assert set(store.get("a")) == {*model.state_dict(), "scale", "tensorshm.pickle"}
    assert attach_module(store, "a", twin := Net().eval()) == ([], [])
    assert torch.equal(twin(IDS), model(IDS))


def test_any_structure_comes_back_with_its_classes_ties_and_views(store):
    def make():
        whole = torch.arange(24.0).view(4, 6)
        weight = objects.Scaled(torch.ones(3, dtype=torch.int8), requires_grad=False)
        weight.scales, slotted = [torch.rand(3)], objects.Slotted()
        slotted.tensor = torch.rand(2).requires_grad_()
        return {
            "apart": (whole[0], whole[2:, ::2], whole[1].view(torch.uint8)[4:9]),
            "wide": torch.rand(3).expand(1000, 3),
            "holder": types.SimpleNamespace(weight=weight, again=weight, slotted=slotted),
            "odd": [torch.empty(0, 2), torch.ones(2, device="meta"), torch.eye(2).to_sparse()],
            "conjugate": torch.tensor([1j]).conj(),
        }

    torch.manual_seed(0)
    own = make()
    torch.manual_seed(0)
    for got in (share(store, "a", make), share(store, "a", never)):
        for mine, theirs in zip(
            [*got["apart"], got["wide"]], [*own["apart"], own["wide"]], strict=True
        ):
            assert torch.equal(mine, theirs) and memory.entry_of(mine) == "a"
            assert (mine.stride(), mine.storage_offset()) == (
                theirs.stride(),
                theirs.storage_offset(),
            )
        assert len({it.untyped_storage().data_ptr() for it in got["apart"]}) == 1
        weight = got["holder"].weight
        assert type(weight) is objects.Scaled and weight is got["holder"].again
        assert torch.equal(weight.scales[0], own["holder"].weight.scales[0])
        assert (
            memory.entry_of(weight.scales[0])
            == memory.entry_of(got["holder"].slotted.tensor)
            == "a"
        )
        assert got["holder"].slotted.tensor.requires_grad and not weight.requires_grad
        empty, meta, sparse = got["odd"]
        assert (
            empty.shape == (0, 2) and meta.is_meta and torch.equal(sparse.to_dense(), torch.eye(2))
        )
        assert got["conjugate"].tolist() == [-1j]
    assert store.get("a")["wide"].strides == (0, 1)


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("no_room", [False, True])
def test_the_first_caller_keeps_none_of_its_own_memory(store, inference, no_room):
    def make():
        model = Tangle()
        model.part = torch.rand(300, 300)[1:]
        expected.append(model(torch.ones(1, 4)))
        storages.extend(
            StorageWeakRef(it.untyped_storage()) for it in (model.part, model.fused.weight)
        )
        if no_room:  # What follows an OutOfMemory on a GPU.
            _shared_object.park_on_host(store, _object_graph.walk(model).tensors, [])
            assert all(it.expired() for it in storages)
        return model

    expected, storages = [], []
    with torch.inference_mode(inference), torch.set_grad_enabled(False):
        model = share(store, "a", make)
        assert all(it.expired() for it in storages)
        assert torch.equal(model(torch.ones(1, 4)), expected[0])
    assert [it.name for it in store.list()] == ["a"] and memory.entry_of(model.upper) == "a"
    assert torch.equal(share(store, "a", never)(torch.ones(1, 4)), expected[0])


def test_a_dropped_model_lets_go_of_the_entry_without_the_garbage_collector(store):
    gc.disable()
    try:
        share(store, "a", Net), share(store, "a", never)
        assert eventually(lambda: not store.list()[0].holders)
    finally:
        gc.enable()


def test_one_of_many_callers_makes_it_and_another_takes_over_from_a_failure(store):
    def make():
        calls.append(None)
        time.sleep(0.05)
        return Net().eval() if len(calls) > 1 else 1 / 0

    calls = []
    with ThreadPoolExecutor(4) as pool:
        results = [pool.submit(share, store, "a", make) for _ in range(4)]
    outputs = [it.result()(IDS).tolist() for it in results if it.exception() is None]
    assert len(calls) == 2 and outputs == [outputs[0]] * 3


def test_a_caller_waits_for_the_maker_no_longer_than_its_time_out(store):
    with store.claim("a"), pytest.raises(tensorshm.Timeout, match="still making 'a'"):
        share(store, "a", never, timeout=0.05)


def test_another_key_makes_it_anew_and_holders_keep_theirs(store):
    first = share(store, "a", lambda: torch.zeros(2), key="1")
    second = share(store, "a", lambda: torch.ones(2), key="2")
    assert [it.tolist() for it in (first, second, share(store, "a", never, key="2"))] == [
        [0, 0],
        [1, 1],
        [1, 1],
    ]


@pytest.mark.parametrize("where", ["attribute", "distribution", "torch"])
def test_another_version_of_a_package_makes_it_anew(store, tmp_path, monkeypatch, where):
    def set_version(version):
        if where == "distribution":
            (info / "METADATA").write_text(f"Name: Some-Layers\nVersion: {version}\n")
        else:
            package = torch if where == "torch" else layers
            monkeypatch.setattr(package, "__version__", version, raising=False)

    (tmp_path / "layers.py").write_text("import torch\nclass Layer(torch.nn.Linear): pass\n")
    (info := tmp_path / "Some_Layers-1.dist-info").mkdir()
    (info / "top_level.txt").write_text("layers\n")
    (info / "METADATA").write_text("Name: Some-Layers\nVersion: 0\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "layers", raising=False)
    layers = __import__("layers")
    for version, expected in [("9.1", 1), ("9.1", 1), ("9.2", 2)]:
        set_version(version)
        share(store, "a", lambda: layers.Layer(1, 1))
        assert store.get("a").version == expected


def with_lambda():
    layer = nn.Linear(4, 4)
    layer.activation = lambda x: x
    return layer


def with_tensor_hook():
    layer = nn.Linear(4, 4)
    layer.weight.register_hook(torch.zeros_like)
    return layer


def with_lock():
    return dataclasses.make_dataclass("Local", ["lock", "layer"])(threading.Lock(), nn.Linear(4, 4))


def in_closure():
    layer = nn.Linear(4, 4)
    return lambda: layer


@pytest.mark.filterwarnings("ignore:.*jit.*deprecated")
@pytest.mark.parametrize(
    ("make", "layer_of", "cause"),
    [
        (with_lambda, lambda it: it, "lambda"),
        (with_tensor_hook, lambda it: it, "tensor has hooks"),
        pytest.param(
            lambda: torch.jit.trace(nn.Linear(4, 4), torch.ones(4)),
            lambda it: it,
            "",
            marks=pytest.mark.skipif(
                not hasattr(torch.jit, "trace"), reason="PyTorch has dropped it"
            ),
        ),
        (with_lock, lambda it: it.layer, "Local"),
        (in_closure, lambda it: it(), "lambda"),
        pytest.param(
            lambda: torch.jit.script(nn.Linear(4, 4)),
            lambda it: it,
            "__getstate__|ickl",
            marks=pytest.mark.skipif(
                not hasattr(torch.jit, "script"), reason="PyTorch has dropped it"
            ),
        ),
        (
            lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
            lambda it: it,
            "parametrized",
        ),
    ],
)
def test_what_cannot_be_pickled_is_made_by_each_caller_over_the_shared_tensors(
    store, make, layer_of, cause
):
    outputs = []
    for _ in range(2):
        with pytest.warns(UserWarning, match=f"each caller runs `make`.*({cause})") as warned:
            layer = layer_of(share(store, "a", make))
        assert len([it for it in warned if "`make`" in str(it.message)]) == 1
        assert memory.entries_of(layer) == {"a"}
        outputs.append(layer(torch.ones(4)).tolist())
    assert outputs[0] == outputs[1] and store.get("a").version == 1
    with pytest.raises(tensorshm.Conflict, match="another object"):
        share(store, "a", lambda: nn.Linear(2, 2))


def test_a_caller_that_makes_its_tensors_in_another_order_gets_the_right_ones(store):
    def make(order):
        return [torch.full((size,), float(size)) for size in order], lambda: None

    for order in ([1, 2, 3], [3, 1, 2]):
        with pytest.warns(UserWarning, match="each caller runs") as warned:
            tensors, _ = share(store, "a", functools.partial(make, order))
        assert [it.tolist() for it in tensors] == [[size] * size for size in order]
        assert set(map(memory.entry_of, tensors)) == {"a"} and "other values" not in str(
            warned[0].message
        )
    with pytest.warns(UserWarning, match=r"other values for \['0.0'\]"):
        share(store, "a", lambda: ([torch.zeros(1)], lambda: None))


@pytest.mark.parametrize("inside", [False, True])
def test_a_model_from_another_inference_mode_than_the_callers_runs(store, inside):
    def make():
        with torch.inference_mode(inside):
            return Net().eval()

    with torch.inference_mode(not inside):
        model = share(store, "a", make)
    with torch.inference_mode(inside):
        assert torch.equal(model(IDS), share(store, "a", never)(IDS))
    assert memory.entries_of(model) == {"a"}


def test_a_lazy_layer_stays_lazy_and_a_pattern_that_matches_nothing_is_reported(store):
    for make in (lambda: nn.Sequential(nn.Linear(2, 2), nn.LazyLinear(3)), never):
        with pytest.warns(UserWarning, match="'wieght' matches no key"):
            model = share(store, "a", make, private="wieght")
        assert model(torch.ones(2)).shape == (3,) and memory.entries_of(model[0]) == {"a"}


def test_a_caller_that_cannot_import_a_class_makes_its_own(store, monkeypatch):
    first = share(store, "a", lambda: Net().eval())
    monkeypatch.delattr(objects, "Net")
    with pytest.warns(UserWarning, match=r"(Can't get|has no) attribute 'Net'"):
        second = share(store, "a", lambda: Net().eval())
    assert torch.equal(first(IDS), second(IDS)) and memory.entries_of(second) == {"a"}


def test_patched_methods_and_hooks_keep_working_in_a_new_process(store, spawn):
    def caller(store, rig):
        def make():
            layer = torch.nn.Linear(2, 2)
            layer.forward = types.MethodType(objects.doubled_forward, layer)
            layer.register_forward_hook(objects.double_output)
            return layer

        layer = tensorshm.torch.share(store, "a", make)
        layer.register_forward_hook(objects.double_output)
        yield (layer(torch.zeros(2)) / layer.bias).tolist()

    assert [spawn(caller).step() for _ in range(2)] == [[8, 8]] * 2


def test_a_model_that_writes_in_eval_mode_writes_to_no_shared_memory(store, spawn):
    def caller(store, rig):
        torch.manual_seed(0)
        own = objects.Counting().eval()
        torch.manual_seed(0)
        both = [tensorshm.torch.share(store, "a", lambda: objects.Counting().eval()) for _ in "ab"]
        memory.make_writes_fault()
        yield [[it(torch.arange(3)).tolist() for _ in "ab"] for it in (own, *both)]
        yield [memory.entries_of(it.linear) for it in both]
        yield both[0].linear.weight.data.zero_()

    peer = spawn(caller)
    own, first, later = peer.step()
    assert first == later == own and peer.step() == [{"a"}] * 2
    with pytest.raises(AssertionError, match="the peer ended"):
        peer.step()


def test_a_write_reaches_no_other_caller_and_private_keys_are_cloned(store):
    first = share(store, "a", Net, private="norm.b*")
    before = first.embed.weight.clone()
    first.embed.weight.data.zero_()
    second = share(store, "a", never, private=["head.*"])
    assert torch.equal(second.embed.weight, before) and second.embed.weight is second.head.weight
    assert [memory.entry_of(it.norm.bias) for it in (first, second)] == [None, "a"]
    assert [memory.entry_of(it.embed.weight) for it in (first, second)] == ["a", None]


def test_bad_calls_are_refused_with_the_cause_and_change_nothing(store):
    store.put("plain", b"1")
    refusals = {
        "lambda: model": lambda: share(store, "a", Net()),
        "returned a NoneType": lambda: share(store, "a", lambda: None),
        "`key` must be a str": lambda: share(store, "a", Net, key=1),
        "glob patterns": lambda: share(store, "a", Net, private=3),
        "time-out": lambda: share(store, "a", Net, timeout="1"),
        "device": lambda: share(store, "a", Net, device="tpu"),
        "`share` did not make": lambda: share(store, "plain", Net),
        "claimed 'a' already": lambda: share(store, "a", lambda: share(store, "a", Net)),
    }
    for cause, call in refusals.items():
        with pytest.raises(tensorshm.Error, match=cause):
            call()
    assert [(it.name, it.version) for it in store.list()] == [("plain", 1)]
