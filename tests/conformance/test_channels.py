"""What a channel delivers, to whom, and when it ends."""

import contextlib
import threading

import numpy as np
import pytest

import tensorshm
from support import channels
from support.channels import post, value_of, values
from support.peers import eventually


def test_messages_of_any_shapes_arrive_with_their_keys_strides_and_metadata(store, rig):
    base = np.arange(24, dtype="float32").reshape(2, 3, 4)
    sent = [
        {"z": base, "a": np.arange(3, dtype="int8"), "scalar": np.array(2.5)},
        {"z": base.transpose(2, 0, 1), "stepped": base[:, ::2, ::-1], "none": base[:0]},
        {"z": np.broadcast_to(base[0, 0], (5, 4))},
        {},
    ]
    with store.sender("c") as tx, store.receiver("c") as rx:
        for number, arrays in enumerate(sent):
            tensors = {key: rig.tensor(array) for key, array in arrays.items()}
            assert tx.send(tensors, metadata={"n": str(number), "é": "\0"}) == number
        for number, arrays in enumerate(sent):
            message = rx.recv(30)
            assert message and list(message) == list(arrays)
            assert (message.sequence, message.dropped) == (number, 0)
            assert message.metadata == {"n": str(number), "é": "\0"}
            assert message.nbytes == sum(array.nbytes for array in arrays.values())
            for key, array in arrays.items():
                assert message[key].device == rig.device
                np.testing.assert_array_equal(rig.read(message[key]), array, strict=True)


def test_tied_tensors_stay_tied_and_untied_ones_of_the_same_shapes_do_not(store, rig):
    first, second = rig.tensor(np.full(8, 1, "uint8")), rig.tensor(np.full(8, 2, "uint8"))
    with store.sender("c") as tx, store.receiver("c") as rx:
        tx.send({"a": first, "b": first})
        tx.send({"a": first, "b": second})
        tied, untied = rx.recv(30), rx.recv(30)
    assert tied["a"].data_ptr == tied["b"].data_ptr and tied.nbytes == 8
    assert rig.read_bytes(untied["b"]) == b"\2" * 8


def test_a_reservation_is_the_memory_that_the_receiver_gets(store, rig):
    specs = {"image": ((2, 3), "uint8", (1, 2)), "n": ([1], "int64")}
    with store.sender("c", device=rig.device) as tx, store.receiver("c") as rx:
        with tx.reserve(specs, metadata={"k": "v"}) as out:
            kept = out["image"]
            rig.fill(kept, 7)
            with pytest.raises(tensorshm.Timeout):
                rx.recv(0)
        message = rx.recv(30)
        rig.fill(message["image"], 8)
        assert rig.read_bytes(kept) == b"\x08" * 6 and message["image"].strides == (1, 2)
        assert message.metadata == {"k": "v"}
        specs["n"][0][0] = 5
        with tx.reserve(specs) as out:
            assert out["n"].shape == (5,)


def test_a_reservation_that_raises_sends_nothing_and_keeps_no_space(store, rig):
    with store.sender("c", device=rig.device, depth=1) as tx, store.receiver("c") as rx:
        with contextlib.suppress(ZeroDivisionError), tx.reserve({"x": (64, "uint8")}) as out:
            _kept = out["x"]
            raise ZeroDivisionError
        post(tx, rig, 2)
        message = rx.recv(30)
        assert (message.sequence, value_of(rig, message)) == (0, 2)


def test_open_reservations_are_sent_in_the_order_of_their_commits(store, rig):
    rx = store.receiver("c")
    with store.sender("c", device=rig.device) as tx:
        first, second = (tx.reserve({"x": (4, "uint8")}) for _ in range(2))
        rig.fill(first["x"], 1)
        rig.fill(second["x"], 2)
        assert (second.commit(), first.commit()) == (0, 1)
    assert values(rig, rx) == [2, 1]


@pytest.mark.gpu
def test_tensors_are_copied_to_the_device_that_the_first_of_them_decided(store, rig):
    on_host = np.arange(6, dtype="uint8")
    on_gpu = rig.tensor(on_host)
    for first, device in ({"a": on_host, "b": on_gpu}, rig.device), ({"a": on_host}, "cpu"):
        rx = store.receiver(device)
        with store.sender(device) as tx:
            for tensors in {}, first, {"a": on_host[::2], "b": on_gpu, "c": on_host}:
                tx.send(tensors)
        messages = list(rx)
        assert [message.sequence for message in messages] == [0, 1, 2]
        assert {t.device for message in messages for t in message.values()} == {device}
        found = [list(rig.read_bytes(tensor)) for tensor in messages[2].values()]
        assert found == [[0, 2, 4], [0, 1, 2, 3, 4, 5], [0, 1, 2, 3, 4, 5]]


def test_a_queue_gives_each_message_of_many_senders_to_one_receiver_in_order(store, rig, spawn):
    def sender(store, rig, name):
        with store.sender("c", device=rig.device, depth=4) as tx:
            for number in range(200):
                with tx.reserve({"x": (1 + number, "uint8")}, metadata={"from": name}) as out:
                    rig.fill(out["x"], number)
        yield

    def receiver(store, rig):
        rx = store.receiver("c", senders=3)
        yield
        yield [(m.metadata["from"], m.sequence, channels.value_of(rig, m)) for m in rx]

    receivers = [spawn(receiver) for _ in range(2)]
    for peer in receivers:
        peer.step()
        peer.resume()
    for name in "abc":
        spawn(sender, name)
    parts = [peer.step() for peer in receivers]
    assert sorted(parts[0] + parts[1]) == [(name, n, n) for name in "abc" for n in range(200)]
    for part in parts:
        assert sorted(part, key=lambda row: row[0]) == sorted(part)


def test_the_oldest_message_comes_first_whenever_its_sender_joined(store, rig):
    rx = store.receiver("c")
    with store.sender("c", device=rig.device) as first:
        post(first, rig, 1)
        with store.sender("c", device=rig.device) as second:
            for value, sender in enumerate([second, first, first, second], 2):
                post(sender, rig, value)
    assert values(rig, rx) == [1, 2, 3, 4, 5]


def test_a_broadcast_reaches_those_who_were_connected_when_it_was_sent(store, rig):
    with store.sender("c", device=rig.device, mode="broadcast", depth=4) as tx:
        for _ in range(10):
            post(tx, rig, 0)
        early = store.receiver("c")
        post(tx, rig, 1)
        late = store.receiver("c")
        post(tx, rig, 2)
    message = early.recv(30)
    assert (message.sequence, message.dropped, message.tensor.writable) == (10, 0, False)
    assert (value_of(rig, message), values(rig, early), values(rig, late)) == (1, [2], [2])


@pytest.mark.parametrize("mode", ["queue", "broadcast"])
def test_a_receiver_that_came_first_gets_all_of_senders_that_have_left(store, rig, mode):
    rx = store.receiver("c", senders=3)
    for value in range(3):
        with store.sender("c", device=rig.device, mode=mode, transient=True) as tx:
            post(tx, rig, value)
    assert values(rig, rx) == [0, 1, 2]


@pytest.mark.needs("virtual_memory")
def test_a_queue_keeps_messages_for_a_receiver_that_comes_after_the_sender_exited(
    store, rig, spawn
):
    def sender(store, rig):
        tx = store.sender("c", device=rig.device)
        stream = rig.late_stream(0.3) if rig.is_gpu else None
        for value in range(3):
            channels.post(tx, rig, value, stream=stream)
        yield

    peer = spawn(sender)
    peer.step()
    peer.finish()
    with store.receiver("c") as rx:
        assert value_of(rig, rx.recv(30)) == 0
    assert values(rig, store.receiver("c")) == [1, 2]
    assert "c" not in store


@pytest.mark.parametrize(
    "how",
    ["transient", pytest.param("removed", marks=pytest.mark.needs("virtual_memory")), "broadcast"],
)
def test_other_messages_go_with_their_sender(store, rig, how):
    mode = "broadcast" if how == "broadcast" else "queue"
    with store.sender("c", device=rig.device, transient=how == "transient", mode=mode) as tx:
        post(tx, rig, 1)
    if how == "removed":
        store.remove("c")
    assert "c" not in store
    with pytest.raises(tensorshm.Timeout, match="no sender is connected"):
        store.receiver("c").recv(0.01)


@pytest.mark.needs("virtual_memory")
def test_a_channel_ends_only_when_enough_senders_have_joined_and_all_have_closed(store):
    store.sender("c").close()  # It has nothing to send, and is gone before the receiver comes.
    rx = store.receiver("c", senders=2)
    with pytest.raises(tensorshm.Timeout):
        rx.recv(0)
    with store.sender("c"), pytest.raises(tensorshm.Timeout):
        rx.recv(0)
    assert list(rx) == []
    with pytest.raises(tensorshm.Closed, match="has ended"):
        rx.recv()
    store.sender("c").send({}, metadata={"again": ""})
    assert [message.metadata for message in rx] == [{"again": ""}]


@pytest.mark.parametrize("mode", ["queue", "broadcast"])
def test_a_lossy_receiver_sees_the_newest_and_holds_nobody_up(store, rig, mode):
    rx = store.receiver("c", keep_last=2)
    with store.sender("c", device=rig.device, mode=mode, depth=4) as tx:
        post(tx, rig, 0)
        held = rx.recv(30)
        for value in range(1, 50):
            post(tx, rig, value)
    assert [(value_of(rig, m), m.sequence, m.dropped) for m in rx] == [(48, 48, 47), (49, 49, 0)]
    assert value_of(rig, held) == 0
    assert channels.listed(store)["dropped"] == 47


@pytest.mark.parametrize("mode", ["queue", "broadcast"])
def test_a_lossy_receiver_takes_nothing_from_a_lossless_one_that_it_does_not_use(store, rig, mode):
    lossy, lossless = store.receiver("c", keep_last=1), store.receiver("c")
    with store.sender("c", device=rig.device, mode=mode, depth=4) as tx:
        for value in range(4):
            post(tx, rig, value)
        channels.await_usage(tx, "4 not yet received")
    assert values(rig, lossy) == [3]
    assert values(rig, lossless) == [0, 1, 2, 3][: 3 if mode == "queue" else 4]


def test_messages_can_be_dropped_in_any_order_and_one_can_be_kept_for_good(store, rig):
    with store.sender("c", device=rig.device, capacity=3000, depth=3) as tx:
        rx = store.receiver("c")
        post(tx, rig, 255, 1000)
        kept = rx.recv(30).tensor
        for value in range(0, 100, 2):
            post(tx, rig, value, 1000)
            post(tx, rig, value + 1, 1000)
            with rx.recv(30) as first, rx.recv(30) as second:
                assert (value_of(rig, first), value_of(rig, second)) == (value, value + 1)
        rx.close()
        post(tx, rig, 0, 2000)
    assert rig.read_bytes(kept) == b"\xff" * 1000


@pytest.mark.parametrize("mode", ["queue", "broadcast"])
@pytest.mark.parametrize("sizes", [[30, 45, 45, 55, 10], [10, 10, 40, 60, 40]])
def test_a_loop_is_not_stuck_while_any_two_messages_fit(store, rig, mode, sizes):
    def send_all():
        with tx:
            for size in sizes[3:]:
                post(tx, rig, size, size << 18)

    rx = store.receiver("c")
    tx = store.sender("c", device=rig.device, capacity=120 << 18, mode=mode)
    for size in sizes[:3]:
        post(tx, rig, size, size << 18)
    tx.reserve({}).close()
    thread = threading.Thread(target=send_all)
    thread.start()
    assert [rig.read_bytes(message.tensor, 0, 1)[0] for message in rx] == sizes
    thread.join()


def test_a_message_that_is_kept_in_the_middle_of_the_space_blocks_no_larger_one(store, rig):
    with store.sender("c", device=rig.device, capacity=24 << 20) as tx, store.receiver("c") as rx:
        for value in range(3):
            post(tx, rig, value, 8 << 20)
        middle = sorted((rx.recv(30) for _ in range(3)), key=lambda m: m.tensor.data_ptr)[1]
        post(tx, rig, 7, 16 << 20)
        assert (value_of(rig, rx.recv(30)), value_of(rig, middle)) == (7, middle.sequence)


@pytest.mark.parametrize("mode", ["queue", "broadcast"])
def test_a_full_sender_names_who_holds_its_space_and_goes_on_when_it_returns(store, rig, mode):
    rx = store.receiver("c")
    with store.sender("c", device=rig.device, capacity=1000, mode=mode) as tx:
        post(tx, rig, 1, 1000)
        held = [rx.recv(30).tensor]
        rx.close()
        with pytest.raises(tensorshm.Timeout, match=r"1 held by the receiver in process \d+"):
            post(tx, rig, 2, 1, timeout=0.05)
        threading.Timer(0.1, held.clear).start()
        post(tx, rig, 2, 1000)


def test_a_message_that_can_never_fit_is_refused_at_once(store, rig):
    with store.sender("c", capacity=1000) as tx:
        with pytest.raises(tensorshm.InvalidArgument, match=r"never fit.*at least 1001 bytes"):
            tx.send(rig.tensor(np.zeros(1001, "uint8")))
        with pytest.raises(tensorshm.InvalidArgument, match="the limit is 64 KiB"):
            tx.send({}, metadata={"k": "x" * (64 << 10)})
        assert tx.send(rig.tensor(np.zeros(1000, "uint8")), metadata={"": "x" * (64 << 10)}) == 0
        channels.await_usage(tx, "1 waiting for a receiver to connect")
        with pytest.raises(tensorshm.Timeout, match="waiting for a receiver to connect"):
            tx.send(b"x", timeout=0.2)


def test_names_are_shared_with_entries_and_modes_must_agree(store, rig):
    store.put("entry", b"")
    for join in store.sender, store.receiver:
        with pytest.raises(tensorshm.Conflict, match="is an entry"):
            join("entry")
    with store.sender("c", device=rig.device):
        assert "c" in store and [info.name for info in store.list()] == ["entry"]
        for call in lambda: store.put("c", b""), lambda: store.get("c"):
            with pytest.raises(tensorshm.Conflict, match="is a channel"):
                call()
        with pytest.raises(tensorshm.Conflict, match="queue mode"):
            store.sender("c", mode="broadcast")
    store.sender("c", mode="broadcast").close()
    assert store.put("c", b"") == 1


def test_removing_the_name_ends_waits_and_leaves_received_messages_valid(store, rig):
    tx, rx = store.sender("c", device=rig.device, depth=1), store.receiver("c")
    post(tx, rig, 1)
    held = rx.recv(30)
    threading.Timer(0.1, store.remove, ["c"]).start()
    for call in rx.recv, lambda: post(tx, rig, 2), lambda: list(rx):
        with pytest.raises(tensorshm.Closed, match="was removed"):
            call()
    assert value_of(rig, held) == 1


@pytest.mark.alone
def test_memory_stays_flat_and_returns_when_every_end_has_gone(store, rig, used_bytes):
    capacity = 64 << 20
    with store.sender("c", device=rig.device, capacity=capacity) as tx, store.receiver("c") as rx:
        for value in range(200):
            post(tx, rig, value, 1 << 20)
            tensor = rx.recv(30).tensor
        assert capacity <= used_bytes() <= capacity + (8 << 20)
    assert set(rig.read_bytes(tensor)) == {199}
    del tensor
    assert eventually(lambda: used_bytes() <= 0)
