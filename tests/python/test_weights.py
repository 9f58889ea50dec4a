"""Modules that follow a name, and weights that stream through a channel."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import tensorshm
from tensorshm.torch import attach_module, put_module, receive_weights, send_weights


def make_model(seed):
    torch.manual_seed(seed)
    layers = torch.nn.Conv2d(8, 16, 3), torch.nn.BatchNorm2d(16), torch.nn.Linear(30, 30)
    model = torch.nn.Sequential(*layers, torch.nn.Linear(30, 30))
    model[3].weight = model[2].weight
    model(torch.randn(2, 8, 32, 32))
    return model.eval()


def are_equal(first, second):
    def raw(tensor):
        return tensor.shape, tensor.dtype, tensor.flatten().view(torch.uint8).tolist()

    return {k: raw(v) for k, v in first.items()} == {k: raw(v) for k, v in second.items()}


@pytest.fixture
def background():
    with ThreadPoolExecutor(1) as pool:
        yield pool.submit


@pytest.mark.parametrize("framework", [None, "torch"])
def test_a_module_on_a_follower_has_each_version_that_is_mapped(store, framework):
    put_module(store, "policy", make_model(0))
    engine, live = make_model(9).to("meta"), store.follow("policy", framework=framework)
    attach_module(store, live, engine)
    images = torch.randn(1, 8, 32, 32)
    for seed in (1, 2):
        put_module(store, "policy", trained := make_model(seed))
        assert live.refresh() and torch.equal(engine(images), trained(images))


@pytest.mark.parametrize("framework", [None, "torch"])
def test_a_refresh_discards_what_was_written_by_accident(store, framework):
    store.put("a", torch.ones(4))
    live = store.follow("a", framework=framework)
    (tensor := torch.from_dlpack(live.tensor)).zero_()
    store.put("a", torch.full((4,), 2.0))
    assert live.refresh() and tensor.tolist() == [2] * 4


@pytest.mark.parametrize(("capacity", "depth"), [(1 << 20, 32), (2000, 32), (1000, 1), (100, 2)])
def test_a_module_gets_every_tensor_in_place_through_any_capacity(
    store, background, capacity, depth
):
    trained, engine = make_model(1), make_model(2).to(memory_format=torch.channels_last)
    addresses = [tensor.data_ptr() for tensor in engine.state_dict().values()]
    rx, tx = store.receiver("w"), store.sender("w", capacity=capacity, depth=depth)
    sending = background(send_weights, tx, trained.state_dict(), metadata={"step": "7"}, timeout=30)
    assert receive_weights(rx, engine, timeout=30) == {"step": "7"}
    sending.result()
    assert are_equal(engine.state_dict(), trained.state_dict())
    assert addresses == [tensor.data_ptr() for tensor in engine.state_dict().values()]


def test_a_module_that_was_built_in_inference_mode_receives(store):
    with torch.inference_mode():
        engine = make_model(2)
    send_weights(store.sender("w"), trained := make_model(1).state_dict())
    receive_weights(store.receiver("w"), engine, timeout=30)
    assert are_equal(engine.state_dict(), trained)


def test_a_loader_gets_whole_tensors_that_it_may_keep_from_a_lazy_iterator(store, background):
    dtypes = torch.bfloat16, torch.float8_e4m3fn, torch.complex64, torch.bool, torch.int64
    sent = {str(dtype): torch.randn(33, 17).to(dtype) for dtype in dtypes}
    sent |= {
        "scalar": torch.tensor(1.5),
        "none": torch.zeros(0, 3),
        "turned": torch.randn(40, 50).T,
    }
    sent |= {f"é{'x' * 500}{i}": torch.tensor([i]) for i in range(200)}

    def lazily():
        for name, tensor in sent.items():
            scratch = tensor.clone()
            yield name, scratch
            scratch.zero_()

    for capacity in 1024, 1 << 20:
        kept = {}
        with store.receiver("w") as rx, store.sender("w", capacity=capacity) as tx:
            sending = background(send_weights, tx, lazily(), timeout=30)
            receive_weights(rx, kept.update, timeout=30)
            sending.result()
        assert list(kept) == list(sent) and are_equal(kept, sent)


def test_dtype_converts_floating_point_tensors_alone_and_a_broadcast_reaches_all(store):
    receivers = [store.receiver("w", framework=name) for name in (None, "numpy")]
    tensors = {"w": torch.randn(9), "steps": torch.tensor(70001)}
    send_weights(store.sender("w", mode="broadcast"), tensors, dtype=torch.bfloat16)
    for rx in receivers:
        receive_weights(rx, (kept := {}).update)
        assert are_equal(kept, tensors | {"w": tensors["w"].bfloat16()})


def numbered(count, value=0.0):
    return [(str(i), torch.full((1000,), value)) for i in range(count)]


def test_a_sender_that_dies_halfway_leaves_weights_that_are_said_to_be_incomplete(store, spawn):
    def sender(store, rig):
        def halfway():
            yield from ((str(i), torch.zeros(1000)) for i in range(20))
            __import__("os")._exit(0)

        tensorshm.torch.send_weights(store.sender("w", capacity=1 << 16), halfway())
        yield

    def swallowing_loader(pairs):
        with pytest.raises(tensorshm.PeerLost):
            list(pairs)

    rx = store.receiver("w")
    spawn(sender)
    with pytest.raises(tensorshm.PeerLost, match=r"incomplete.*after \d+ tensors.*died"):
        receive_weights(rx, swallowing_loader, timeout=60)
    send_weights(store.sender("w"), numbered(2), metadata={"step": "2"})
    assert receive_weights(rx, list) == {"step": "2"}


@pytest.mark.parametrize("depth", [32, 3, 1])
def test_an_update_that_fails_is_reported_and_the_next_one_arrives(store, background, depth):
    def failing():
        yield from numbered(6)
        raise ZeroDivisionError

    rx, tx = (
        store.receiver("w"),
        store.sender("w", capacity=1 << 14, depth=depth),
    )
    with pytest.raises((ZeroDivisionError, tensorshm.Timeout)):
        send_weights(tx, failing(), timeout=0.05)
    sending = background(send_weights, tx, numbered(3, 1.0), metadata={"step": "2"}, timeout=30)
    with pytest.raises(tensorshm.PeerLost, match=r"incomplete.*the sender failed"):
        receive_weights(rx, list, timeout=30)
    assert receive_weights(rx, (kept := {}).update, timeout=30) == {"step": "2"}
    sending.result()
    assert are_equal(kept, dict(numbered(3, 1.0)))


@pytest.mark.parametrize(
    ("into", "words"),
    [
        (torch.nn.Linear(2, 2), "incomplete.*the module lacks '0'"),
        (torch.nn.ParameterList([torch.zeros(5)]), r"sent as \[1000\], and is \[5\]"),
        (
            torch.nn.ParameterList([torch.nn.Parameter(torch.zeros(1000).int(), False)]),
            "is torch.int32",
        ),
        (lambda pairs: (pair for pair in pairs), "incomplete.*not later"),
        (next, None),
    ],
)
def test_a_receiver_that_stops_early_holds_up_no_sender(store, background, into, words):
    rx, tx = store.receiver("w"), store.sender("w", capacity=4096)
    sending = background(send_weights, tx, numbered(20), timeout=30)
    if words is None:
        receive_weights(rx, into, timeout=30)
    else:
        with pytest.raises(tensorshm.InvalidArgument, match=words):
            receive_weights(rx, into, timeout=30)
    sending.result()
    with pytest.raises(tensorshm.Timeout, match=r"^no message"):
        receive_weights(rx, into, timeout=0)


def test_a_receiver_that_joins_in_the_middle_gets_the_next_update(store, background):
    joined, halfway = threading.Event(), threading.Event()

    def pausing():
        yield from numbered(5)
        halfway.set()
        joined.wait(30)
        yield from numbered(5)

    def send_two(tx):
        send_weights(tx, pausing(), metadata={"step": "1"}, timeout=30)
        send_weights(tx, [], metadata={"step": "2"}, timeout=30)

    sending = background(send_two, store.sender("w", mode="broadcast", capacity=1 << 14))
    halfway.wait(30)
    rx = store.receiver("w")
    joined.set()
    assert receive_weights(rx, list, timeout=30) == {"step": "2"}
    sending.result()


@pytest.mark.parametrize(
    ("given", "options", "words"),
    [
        (torch.nn.Linear(1, 1), {}, "named_parameters"),
        ([torch.zeros(2)], {}, "pairs"),
        ({"a": [1]}, {}, "'a': a list is not"),
        ({"a": torch.zeros(1, device="meta")}, {}, "'a': it is on the meta device"),
        ({}, {"dtype": torch.int8}, "floating-point"),
        ({}, {"dtype": 5}, "floating-point"),
        ({}, {"metadata": {"k": "x" * (64 << 10)}}, "64 KiB"),
    ],
)
def test_bad_weights_are_refused_before_anything_is_sent(store, given, options, words):
    with store.sender("w") as tx, pytest.raises(tensorshm.InvalidArgument, match=words):
        send_weights(tx, given, **options)
    assert list(store.receiver("w")) == []


def test_a_sender_that_times_out_says_so_although_the_channel_is_full(store):
    rx, tx = store.receiver("w"), store.sender("w", capacity=4096, depth=4)
    with pytest.raises(tensorshm.Timeout):
        send_weights(tx, numbered(20), timeout=0.01)
    with pytest.raises(tensorshm.PeerLost, match="the sender failed"):
        receive_weights(rx, list, timeout=30)


def test_what_would_load_nothing_or_crash_is_refused(store):
    def lazy_loader(pairs):
        yield from pairs

    with pytest.raises(tensorshm.InvalidArgument, match="not later"):
        receive_weights(store.receiver("w"), lazy_loader)
    put_module(store, "a", model := make_model(0))
    with pytest.raises(tensorshm.InvalidArgument, match="for a state dict"):
        put_module(store, "a", model.state_dict())
    (live := store.follow("a")).sleep()
    with pytest.raises(tensorshm.InvalidArgument, match="asleep"):
        attach_module(store, live, model, private="*")


def test_another_kind_of_message_is_refused(store):
    store.sender("w").send(b"x")
    with pytest.raises(tensorshm.FormatError, match="not from send_weights"):
        receive_weights(store.receiver("w"), list)


@pytest.mark.parametrize("keeps", [False, True])
def test_a_function_borrows_views_of_the_channel_unless_it_keeps_them(store, background, keeps):
    sent = {str(number): torch.full((100,), float(number)) for number in range(60)}
    sent["large"] = torch.arange(5000.0)
    got, borrowed = {}, []

    def load(pairs):
        for name, tensor in pairs:
            got[name] = tensor if keeps else tensor.clone()
            borrowed.append(not tensor.untyped_storage().resizable())

    rx = store.receiver("updates")
    with store.sender("updates", capacity=4096, mode="broadcast") as tx:
        done = background(send_weights, tx, sent, timeout=30)
        receive_weights(rx, load, timeout=30, borrow=True)
        done.result()
    assert are_equal(got, sent) and sum(borrowed) == (4 if keeps else 60)
