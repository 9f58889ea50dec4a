"""tensorshm.torch on the host."""

import collections
import functools

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

import tensorshm
from support import memory, objects
from support.objects import Net, Tangle
from tensorshm.torch import attach_module, put_module


def meta_net(**options):
    with torch.device("meta"):
        return Net(**options).eval()


def test_a_meta_module_gets_ties_and_buffers_outside_the_state_dict(store):
    original, copy = Net().eval(), meta_net()
    copy.embed.weight.note = "kept"
    put_module(store, "net", original, metadata={"step": "1"})
    assert attach_module(store, "net", copy) == ([], [])
    assert torch.equal(copy(torch.arange(5)), original(torch.arange(5)))
    assert copy.head.weight is copy.embed.weight and copy.head.weight.note == "kept"
    assert not any(parameter.requires_grad for parameter in copy.parameters())
    assert list(copy.state_dict()) == list(original.state_dict())
    assert memory.entries_of(copy) == {"net"}
    assert store.get("net").metadata == store.list()[0].metadata == {"step": "1"}


def test_a_checkpoint_with_one_of_two_tied_keys_serves_both(store):
    tensors = {key: value for key, value in Net().state_dict().items() if key != "head.weight"}
    store.put("net", tensors)
    module = Net()
    scale = module.scale
    attach_module(store, store.get("net"), module)
    assert module.head.weight is module.embed.weight and module.scale is scale
    assert torch.equal(module.head.weight, tensors["embed.weight"])
    with pytest.raises(tensorshm.InvalidArgument, match="lacks 'scale'"):
        attach_module(store, "net", meta_net())


def test_strict_names_each_difference_and_leaves_the_module_alone(store):
    store.put("net", {**Net(width=6).half().state_dict(), "extra": torch.ones(1)})
    module = meta_net()
    with pytest.raises(tensorshm.InvalidArgument, match=r"lacks 'extra'.*float16 \[10, 6\]"):
        attach_module(store, "net", module)
    assert all(parameter.is_meta for parameter in module.parameters())
    assert attach_module(store, "net", module, strict=False) == (["scale"], ["extra"])
    assert (module.head.weight.shape, module.head.weight.dtype) == ((10, 6), torch.float16)


def test_private_keys_are_cloned(store):
    put_module(store, "net", Net())
    module, entry = meta_net(), store.get("net", framework="torch")
    attach_module(store, entry, module, private=["norm.running_*"])
    assert module.norm.running_mean.data_ptr() != entry["norm.running_mean"].data_ptr()
    assert module.norm.weight.data_ptr() == entry["norm.weight"].data_ptr()


def test_a_recurrent_module_uses_the_attached_weights(store):
    original, copy, steps = nn.LSTM(3, 3), nn.LSTM(3, 3), torch.rand(2, 1, 3)
    put_module(store, "lstm", original)
    attach_module(store, "lstm", copy)
    assert torch.allclose(copy(steps)[0], original(steps)[0])


def test_state_that_is_neither_parameter_nor_buffer_is_not_lost_silently(store):
    class Extra(nn.Linear):
        def get_extra_state(self):
            return torch.ones(1)

    with pytest.raises(tensorshm.InvalidArgument, match="_extra_state"):
        put_module(store, "a", Extra(1, 1))
    put_module(store, "a", nn.Linear(1, 1))
    module = Extra(1, 1)
    assert attach_module(store, store.get("a"), module, strict=False).missing_keys == [
        "_extra_state"
    ]
    assert module.weight.fill_(3).item() == 3 != store.get("a", framework="numpy")["weight"].item()


def test_a_module_in_pool_memory_is_published_in_place_even_if_its_data_is_swapped(store):
    pool, module = tensorshm.Pool("cpu"), nn.Linear(2, 2, bias=False)
    module.weight.data = pool.empty((2, 2), torch.float32, framework="torch").fill_(1)
    put_module(store, "a", module, copy=False)
    module.weight.data.fill_(2)
    module.weight.data = torch.zeros(2, 2)
    pool.empty((2, 2), torch.float32, framework="torch").fill_(3)
    assert store.get("a", framework="torch").tensor.tolist() == [[2, 2], [2, 2]]


def twin_of(make, device):
    with torch.device(device):
        return make().eval()


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_plain_attributes_and_views_of_weights_attach_and_follow(store, device):
    x, first, engine = torch.rand(2, 4), Tangle(), twin_of(Tangle, device)
    put_module(store, "a", first)
    live = store.follow("a")
    assert attach_module(store, live, engine) == ([], [])
    assert torch.equal(engine(x), first(x)) and engine.nested["pair"][1][1] == "text"
    assert engine.upper.data_ptr() == engine.fused.weight[4].data_ptr() and "upper" not in live
    put_module(store, "a", second := Tangle())
    assert live.refresh() and torch.equal(engine(x), second(x))


@pytest.mark.parametrize("device", ["meta", "cpu"])
def test_views_of_a_weight_are_rebuilt_over_a_plain_checkpoint(store, device):
    original, engine = Tangle(), twin_of(Tangle, device)
    engine.table, engine.nested = original.table, original.nested
    store.put("a", original.state_dict())
    attach_module(store, "a", engine, private="fused.weight")
    assert torch.equal(engine(torch.ones(1, 4)), original(torch.ones(1, 4)))
    engine.fused.weight.zero_()
    assert not engine.upper.any() and not engine.row.any()


def test_tensors_in_any_usual_container_attach(store):
    def make():
        layer = nn.Linear(2, 2)
        layer.weight.scale = torch.rand(2)
        layer.by_key = {key: torch.rand(2) for key in ((0, 1), torch.int8, 1, "1")}
        layer.hidden, layer.queue = [nn.Linear(2, 2), layer], collections.deque([torch.rand(2)])
        return layer

    def values(it):
        return [it.weight.scale, *it.by_key.values(), it.hidden[0].weight, it.queue[0]]

    put_module(store, "a", original := make())
    assert attach_module(store, "a", engine := twin_of(make, "meta")) == ([], [])
    assert all(map(torch.equal, values(engine), values(original))) and engine.hidden[1] is engine
    attach_module(store, "a", bare := nn.Linear(2, 2))
    assert torch.equal(bare.weight.scale, original.weight.scale)


def test_strict_leaves_nothing_on_the_meta_device_and_nothing_stale(store):
    store.put("a", Tangle().state_dict())
    with pytest.raises(tensorshm.InvalidArgument, match=r"lacks 'table'.*lacks 'nested.pair.1.0'"):
        attach_module(store, "a", twin_of(Tangle, "meta"))
    engine = Tangle()
    engine.doubled = engine.fused.weight * 2
    with pytest.raises(tensorshm.InvalidArgument, match="lacks 'doubled'"):
        attach_module(store, "a", engine)
    # The same values in another order of dimensions leave no room for the view.
    store.put(
        "b", {**engine.state_dict(), "fused.weight": engine.fused.weight.t().contiguous().t()}
    )
    assert attach_module(store, "b", Tangle(), strict=False).missing_keys == ["row", "upper"]


def test_strict_does_not_advise_a_loose_attach_that_would_attach_nothing(store):
    store.put("a", nn.Linear(2, 2).state_dict())
    with pytest.raises(tensorshm.InvalidArgument, match=r"lacks 'bias'\. No key matches"):
        attach_module(store, "a", nn.Sequential(nn.Linear(2, 2)))


def test_strict_finds_a_meta_tensor_that_an_object_of_another_class_holds(store):
    def make():
        layer = nn.LSTM(2, 2)
        layer.helper, layer.project = (
            objects.Slotted(),
            functools.partial(torch.mv, layer.weight_ih_l0),
        )
        layer.helper.tensor = torch.ones(2)
        return layer

    put_module(store, "a", make())
    assert attach_module(store, "a", twin_of(lambda: nn.LSTM(2, 2), "meta")) == ([], [])
    with pytest.raises(tensorshm.InvalidArgument, match=r"'helper.tensor'.*'project.args.0'"):
        attach_module(store, "a", twin_of(make, "meta"))


def test_a_loose_attach_installs_what_post_processing_added(store):
    done, engine = nn.Linear(4, 4, bias=False), nn.Linear(4, 4, bias=False, device="meta")
    done.weight = nn.Parameter(torch.ones(2, 4, dtype=torch.int8), requires_grad=False)
    done.bias = nn.Parameter(torch.rand(4))
    done.register_buffer("scale", torch.rand(4))
    done.register_buffer("workspace", torch.zeros(4), persistent=False)
    done.transposed, done.lookup = done.weight.t(), torch.arange(3)
    put_module(store, "a", done)
    report = attach_module(store, "a", engine, strict=False, private="work*")
    assert report == ([], ["bias", "scale", "workspace"])
    assert list(engine.state_dict()) == list(done.state_dict())
    assert isinstance(engine.bias, nn.Parameter) and "lookup" in vars(engine)
    for name in ("weight", "bias", "scale", "transposed", "lookup"):
        assert torch.equal(getattr(engine, name), getattr(done, name))
        assert memory.entry_of(getattr(engine, name)) == "a"
    assert memory.entry_of(engine.workspace) is None

    store.put("checkpoint", done.state_dict())
    attach_module(store, "checkpoint", engine := nn.Linear(4, 4, bias=False), strict=False)
    assert engine.bias is None


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize(
    "publish", [put_module, lambda store, name, it: store.put(name, it.state_dict())]
)
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (nn.utils.weight_norm, parametrizations.weight_norm),
        (nn.utils.weight_norm, nn.utils.weight_norm),
        (nn.utils.spectral_norm, nn.utils.spectral_norm),
        (
            lambda it: prune.random_unstructured(it, "weight", 3),
            lambda it: prune.identity(it, "weight"),
        ),
    ],
)
def test_weights_that_hooks_compute_or_rename_attach(store, publish, old, new):
    original, engine = old(nn.Linear(4, 4)).eval(), new(nn.Linear(4, 4)).eval()
    publish(store, "a", original)
    assert attach_module(store, "a", engine) == ([], [])
    weight, x = engine.weight, torch.rand(2, 4)
    assert torch.equal(engine(x), original(x)) and torch.equal(weight, original.weight)
    assert memory.entries_of(engine) == {"a"}


class Renamed(nn.Linear):
    """Its checkpoints have the weight transposed and negated, under an older key."""

    def _load_from_state_dict(self, state, prefix, *rest):
        if f"{prefix}kernel" in state:
            state[f"{prefix}weight"] = -state.pop(f"{prefix}kernel").t()
        super()._load_from_state_dict(state, prefix, *rest)


def test_a_modules_own_conversion_of_old_checkpoints_runs_and_cannot_follow(store):
    state = {"0.kernel": torch.rand(3, 2), "0.bias": torch.rand(2)}
    store.put("a", state)
    theirs, ours = nn.Sequential(Renamed(3, 2)), nn.Sequential(Renamed(3, 2, device="meta"))
    theirs.load_state_dict(state)
    with pytest.raises(tensorshm.Unsupported, match=r"\['0.weight'\].*would not follow"):
        attach_module(store, store.follow("a"), ours)
    assert ours[0].bias.is_meta
    ours.register_load_state_dict_post_hook(lambda module, keys: setattr(module, "loaded", True))
    attach_module(store, "a", ours)
    assert torch.equal(ours[0].weight, theirs[0].weight) and ours.loaded


@pytest.mark.parametrize("strict", [False, True])
def test_an_alias_that_stood_for_a_slice_is_not_given_to_a_module(store, tmp_path, strict):
    def make():
        module = nn.Linear(4, 8)
        module.upper = nn.Parameter(module.weight.detach()[4:])
        return module

    safetensors.torch.save_model(original := make(), tmp_path / "a", {"best": "bias"})
    store.load("a", tmp_path / "a", device="cpu")
    assert store.get("a")["upper"].shape == (8, 4)
    assert attach_module(store, "a", engine := make(), strict=strict) == ([], [])
    assert torch.equal(engine.upper, original.upper)
    (engine := nn.Linear(4, 8)).upper = nn.Parameter(torch.zeros(4, 4))
    assert attach_module(store, "a", engine, strict=False).missing_keys == ["upper"]


@pytest.mark.parametrize("source", ["name", "entry", "replaced entry"])
def test_a_write_to_one_module_reaches_no_other(store, source):
    put_module(store, "a", original := nn.Linear(4, 4))
    given = "a" if source == "name" else store.get("a", framework="torch")
    if source == "replaced entry":
        store.put("a", b"")
    first, second = nn.Linear(4, 4), nn.Linear(4, 4)
    attach_module(store, given, first)
    attach_module(store, given, second)
    first.weight.zero_()
    assert torch.equal(second.weight, original.weight)
    if source != "replaced entry":
        assert torch.equal(store.get("a", framework="torch")["weight"], original.weight)


def test_a_layer_that_writes_in_eval_mode_has_a_copy_that_follows(store, spawn):
    def engine(store, rig):
        live, layer = store.follow("a"), torch.nn.Embedding(8, 8, max_norm=1.0, device="meta")
        tensorshm.torch.attach_module(store, live, layer)
        while True:
            memory.make_writes_fault()
            yield layer(torch.arange(8)).tolist()
            assert live.refresh()

    peer = None
    for _ in range(2):
        put_module(store, "a", trained := nn.Embedding(8, 8, max_norm=1.0))
        peer = peer or spawn(engine)
        assert peer.step() == trained(torch.arange(8)).tolist()


@pytest.mark.parametrize("inference", [False, True])
def test_a_refresh_changes_the_version_of_each_tensor_that_was_taken(store, inference):
    put_module(store, "a", Tangle())
    live, engine = store.follow("a", framework="torch"), Tangle()
    with torch.inference_mode(inference):
        taken = live["table"]
    attach_module(store, live, engine)
    tensors = [taken, engine.fused.weight, engine.upper, engine.row]
    before = [it._version for it in tensors]
    assert not live.refresh() and [it._version for it in tensors] == before
    put_module(store, "a", Tangle())
    assert live.refresh() and all(
        it._version > old for it, old in zip(tensors, before, strict=True)
    )


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
def test_float8_is_put_opened_and_sent_in_every_supported_pytorch(store, dtype):
    values = torch.arange(6.0).view(2, 3).to(dtype)
    store.put("a", {"x": values, "t": values.t()})
    store.sender("c", device="cpu").send(values)
    entry, message = (
        store.get("a", framework="torch"),
        store.receiver("c", framework="torch").recv(30),
    )
    for found in (dict(entry.items())["x"], entry["t"].t(), message.tensor):
        assert found.dtype == dtype and torch.equal(found.float(), values.float())
