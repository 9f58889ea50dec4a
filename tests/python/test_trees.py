"""Nested values in entries, messages and files."""

import collections
import dataclasses
import enum
import json
import types

import numpy as np
import pytest
import torch
from hypothesis import given
from safetensors.numpy import load_file

import tensorshm
from support.trees import Box, Pair, describe, paths_of, trees

ONE = np.ones(2, "float32")


def round_trip(store, value, framework="numpy", like=None):
    store.put("t", value)
    return store.get("t", framework=framework).tree(like)


def check(mapping, value):
    assert sorted(mapping) == sorted(paths_of(value))
    assert describe(mapping.tree()) == describe(value, built_in=True)
    assert describe(mapping.tree(like=value)) == describe(value)


@given(value=trees)
def test_a_tree_comes_back_from_an_entry(store, value):
    store.put("t", value, metadata={"mine": "1"})
    entry = store.get("t", framework="numpy")
    check(entry, value)
    assert list(entry) == paths_of(value)
    assert entry.metadata == store.info("t").metadata == {"mine": "1"}


@given(value=trees)
def test_a_tree_comes_back_from_a_message(store, value):
    with store.sender("c", capacity="1MiB") as tx, store.receiver("c", framework="numpy") as rx:
        tx.send(value, metadata={"mine": "1"})
        with rx.recv(30) as message:
            check(message, value)
            assert message.metadata == {"mine": "1"}


@given(value=trees)
def test_a_tree_comes_back_from_a_file(store, tmp_path, value):
    store.put("t", value)
    store.save("t", tmp_path / "t.safetensors")
    store.load("again", tmp_path / "t.safetensors", device="cpu")
    check(store.get("again", framework="numpy"), value)
    assert sorted(load_file(tmp_path / "t.safetensors")) == sorted(paths_of(value))


def test_an_optimizers_state_resumes_training_bit_for_bit(store):
    def make():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.BatchNorm1d(4))
        optimizer = torch.optim.AdamW(model.parameters())
        return model, optimizer, torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 4])

    def train(model, optimizer, schedule):
        for step in range(3):
            optimizer.zero_grad()
            model(torch.arange(6.0).view(2, 3) ** step).pow(3).sum().backward()
            optimizer.step()
            schedule.step()

    first, second = make(), make()
    train(*first)
    states = round_trip(store, [it.state_dict() for it in first], "torch")
    assert states[0]._metadata == first[0].state_dict()._metadata
    for it, state in zip(second, states, strict=True):
        it.load_state_dict(state)
    train(*first)
    train(*second)
    torch.testing.assert_close(second[0].state_dict(), first[0].state_dict(), rtol=0, atol=0)
    assert store.get("t", framework="torch")["1/state/0/step"] == 3


@pytest.mark.parametrize("options", [{"keep_views": True}, {"evictable": True}, {"writable": True}])
def test_puts_options_apply_to_a_trees_tensors(store, options):
    whole = torch.arange(6)
    store.put("t", {"views": (whole, whole[2:], whole), "n": 1}, **options)
    tree = store.get("t", framework="torch").tree()
    first, rest, tied = tree["views"]
    assert (tree["n"], rest.tolist(), tied.data_ptr()) == (1, [2, 3, 4, 5], first.data_ptr())
    assert (rest.data_ptr() == first[2:].data_ptr()) == ("keep_views" in options)


def test_a_tree_of_many_tensors_and_one_that_is_not_copied(store):
    tree = round_trip(store, [torch.full((2,), n) for n in range(100)], "torch")
    assert [it.tolist() for it in tree] == [[n, n] for n in range(100)]
    own = tensorshm.Pool("cpu").empty(2, "int8", framework="numpy")
    store.put("own", [own, "text"], copy=False)
    own[:] = 7
    array, text = store.get("own", framework="numpy").tree()
    assert (array.tolist(), text) == ([7, 7], "text")


def test_get_or_create_and_a_follower_give_trees(store):
    entry = store.get_or_create("t", lambda: {"w": [ONE], "step": 1}, metadata={"a": "b"})
    assert (entry.tree()["step"], entry.metadata) == (1, {"a": "b"})
    assert store.get_or_create("t", pytest.fail, metadata={"a": "b"}).version == 1
    follower = store.follow("t", framework="numpy")
    store.put("t", {"w": [ONE * 2], "step": 2})
    assert follower.refresh()
    assert describe(follower.tree()) == describe({"w": [ONE * 2], "step": 2})


@pytest.mark.parametrize("value", [ONE, {"data": ONE}, {"a/b": ONE}, Pair(ONE, [1, "x"])], ids=repr)
def test_an_entry_or_a_message_that_is_passed_on_keeps_its_tree(store, value):
    store.put("t", value)
    tx, rx = store.sender("c"), store.receiver("c", framework="numpy")
    tx.send(store.get("t"))
    store.put("copy", rx.recv(30))
    check(store.get("copy", framework="numpy"), value)


def test_an_entry_inside_a_tree_keeps_its_plain_values(store):
    store.put("inner", [ONE, 3])
    tree = round_trip(store, {"inner": store.get("inner")})
    assert describe(tree) == describe({"inner": [ONE, 3]})


def test_what_was_a_tensor_in_a_flat_value_is_one_in_a_tree(store):
    value = {"bytes": b"ab", "scalar": np.float64(2), "view": memoryview(b"c")}
    store.put("flat", value)
    assert store.get("flat")._open().metadata() == {}
    store.put("t", value | {"text": np.str_("d")})
    flat, nested = (store.get(it, framework="numpy") for it in ("flat", "t"))
    assert describe(dict(nested)) == describe(dict(flat)) and nested.tree()["text"] == "d"


@pytest.mark.parametrize("framework", [None, "torch"])
def test_numpys_numbers_come_back_as_they_were_in_any_framework(store, framework):
    value = [
        np.float64(0.1),
        np.float32(np.inf),
        np.float16(0.1),
        np.uint64(2**64 - 1),
        np.int8(-1),
    ]
    value += [np.bool_(True), np.complex64(0.1j)]
    assert describe(round_trip(store, value, framework)) == describe(value)


def test_a_tied_tensor_that_a_file_cannot_name_is_refused_and_not_lost(store, tmp_path):
    store.put("t", {"a": ONE, "__metadata__": ONE, "step": 1})
    with pytest.raises(tensorshm.Unsupported, match="__metadata__"):
        store.save("t", tmp_path / "t.safetensors")


def test_a_file_that_pytorch_saved_gives_its_tree(store, tmp_path):
    torch.save({"state": {0: torch.ones(1)}, "betas": (0.9, 0.99)}, tmp_path / "a.pt")
    store.load("t", tmp_path / "a.pt", device="cpu")
    entry = store.get("t", framework="torch")
    assert entry.tree() == {"state": {0: torch.ones(1)}, "betas": (0.9, 0.99)}
    assert entry.metadata["betas"] == "[0.9, 0.99]"
    torch.save({"w": torch.ones(1), "dtype": torch.half}, tmp_path / "b.pt")
    store.load("t", tmp_path / "b.pt", device="cpu")
    assert list(store.get("t").tree()) == ["w"]


def test_a_messages_strings_may_pass_the_limit_of_its_metadata(store):
    tx, rx = store.sender("c", capacity="1MiB"), store.receiver("c")
    captions = [f"{n} 🐈" * 100 for n in range(6000)]
    held = []
    for _ in range(3):  # Two are more than one ring has room for.
        tx.send((ONE, captions), timeout=30)
        held.append(rx.recv(30))
    assert all(it.tree()[1] == captions for it in held)
    with pytest.raises(tensorshm.InvalidArgument, match="limit is 64 KiB"):
        tx.send((ONE,), metadata={"k": "x" * 70_000})


def nest(levels):
    return [ONE] if levels == 1 else [nest(levels - 1)]


def cycle():
    value = {"a": [ONE]}
    value["a"].append(value)
    return value


def doubled(levels):
    return [] if levels == 0 else [doubled(levels - 1)] * 2


@dataclasses.dataclass
class Unfinished:
    later: int = dataclasses.field(init=False)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (cycle, "'a/1' .* cycle"),
        (lambda: nest(65), f"'{'/'.join('0' * 64)}' .* limit of 64"),
        (lambda: {"a": [ONE, {1}]}, "'a/1': its type, set,"),
        (lambda: Box(torch.nn.ReLU(), 1), "'content'.*state_dict"),
        (lambda: {"a": {"b": torch.ones(1).to_sparse()}}, "'a/b'.*sparse"),
        (lambda: {"a": {1.5: ONE}}, "'a' has a key of type float"),
        (lambda: {"a": {True: ONE}}, "'a' has a key of type bool"),
        (lambda: {"a/b": ONE, "a": {"b": ONE}}, "'a/b' is the path of two"),
        (lambda: [{1: ONE, "1": ONE}], "'0/1' is the path of two"),
        (lambda: [Unfinished()], "'0' has a field with no value"),
        (lambda: {"a": [0.5] * 1_000_000}, "'a' .* limit of 1000000"),
        (lambda: doubled(60), "limit of 1000000"),
        (lambda: ["x" * (1 << 20)] * 100_000, "16 MiB"),
        (lambda: ["é" * (3 << 20)], "16 MiB"),
        (lambda: None, "put it in a dict or a list"),
    ],
)
def test_what_is_no_tree_is_refused_with_its_path_and_changes_nothing(store, make, cause):
    store.put("t", b"old")
    tx = store.sender("c")
    for publish in lambda it: store.put("t", it), tx.send:
        with pytest.raises(tensorshm.InvalidArgument, match=cause):
            publish(make())
    assert (store.get("t").version, tx.send({})) == (1, 0)


def test_a_tree_at_its_limits_comes_back(store):
    for value in nest(64), [doubled(3), -(10**5000), "\udc80\0"], {"a/b": {"c": ONE}}:
        assert describe(round_trip(store, value)) == describe(value)


class Colour(enum.IntEnum):
    RED = 1


@dataclasses.dataclass(slots=True)
class Scaled:
    value: float
    square: float = dataclasses.field(init=False)

    def __post_init__(self):
        self.value *= 2
        self.square = self.value**2


def test_like_gives_its_classes_and_none_of_its_values(store):
    def make(n):
        counts = collections.defaultdict(list, a=n)
        fixed = types.MappingProxyType({"b": n})
        return [Scaled(n), counts, fixed, collections.UserDict(c=n), torch.Size([n]), Colour.RED]

    like = make(1)
    tree = round_trip(store, make(5), like=like)
    assert (tree, list(map(type, tree)), like) == (make(5), list(map(type, like)), make(1))
    assert tree[1].default_factory is list
    assert round_trip(store, Box([1, 2, 3], Pair(1, 2)), like=Box(None, None)) == Box(
        [1, 2, 3], (1, 2)
    )
    assert type(round_trip(store, {"content": ONE, "label": ONE}, like=Box(0, 0))) is Box


@pytest.mark.parametrize(
    ("like", "cause"),
    [
        ({"a": (0, 0, 0)}, "'a' has 2 items, but in `like` it has 3"),
        ({"a": {}}, "'a' is a sequence, but in `like` it is of type dict"),
        ({"a": 0}, "'a' is a sequence"),
        ({"a": ([], 0)}, "'a/0' is a leaf"),
        ({}, "the value has the key 'a'"),
        ({"a": None, "b": None}, "the value has no key 'b'"),
        ({"a": collections.namedtuple("Swapped", "second first")(0, 0)}, "'a' has the fields"),
        ({"a": (0, Colour.RED)}, "'a/1' cannot be made a Colour"),
    ],
)
def test_a_like_of_another_structure_is_refused_with_the_path(store, like, cause):
    with pytest.raises(tensorshm.InvalidArgument, match=cause):
        round_trip(store, {"a": Pair(ONE, 2)}, like=like)


def with_structure(store, text):
    store.put("t", {"0": ONE}, metadata={"tensorshm.tree": text})
    return store.get("t", framework="numpy")


@pytest.mark.parametrize(
    "value",
    [[], [{}, {}], [{"class": "os.system"}], {"keys": [[]], "values": [{}]}, {"tuple": 1}],
    ids=repr,
)
def test_a_structure_that_does_not_fit_the_tensors_is_a_format_error(store, value):
    for text in json.dumps({"version": 1, "value": value}), "[" * 100_000, "[]":
        entry = with_structure(store, text)
        with pytest.raises(tensorshm.FormatError, match=r"tensorshm\.tree"):
            entry.tree()
        assert list(entry) == ["0"]


def test_the_structures_format_stays_as_it_was_first_written(store):
    text = (
        '{"version":1,"value":[{},null,true,1,0.5,"\\u00e9",{"int":"0x10000000000000000"},'
        '{"complex":[{"float":"inf"},-0.0]},{"tuple":[1,2],"fields":["first","second"]},'
        '{"keys":["a",1],"values":[[],{"tuple":[]}]}]}'
    )
    value = [ONE, None, True, 1, 0.5, "é", 2**64, complex(np.inf, -0.0), Pair(1, 2)]
    value.append({"a": [], 1: ()})
    check(with_structure(store, text), value)
    store.put("t", value)
    assert store.get("t")._structure() == text
    store.put("t", [np.int8(1)])
    assert store.get("t")._structure() == '{"version":1,"value":[{"numpy":"int8","value":1}]}'
    with pytest.raises(tensorshm.Unsupported, match="later release"):
        with_structure(store, '{"version":2}').tree()
