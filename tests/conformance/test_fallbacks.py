"""GPUs that cannot export virtual memory, or whose streams cannot set or wait for flags."""

import numpy as np
import pytest

import tensorshm
from support import channels, groups
from support.peers import eventually

pytestmark = pytest.mark.gpu
SIZE = 8 << 20


@pytest.fixture
def lacking(rig):
    """The environment for a peer whose GPU lacks something, and nothing else."""
    if rig.driver.is_amd or not (rig.driver.is_standin or rig.kind == "hip"):
        pytest.skip("needs the stand-in driver or the HIP shim")
    switch = "HIP_SHIM_LACKS" if rig.kind == "hip" else "STANDIN_LACKS"
    return lambda feature: {switch: feature, "TEST_ALL_TRANSIENT": ""}


@pytest.mark.parametrize(
    ("feature", "lost"),
    [
        ("", set()),
        ("export", {"virtual_memory"}),
        ("import", {"virtual_memory"}),
        ("stream-writes", {"stream_waits", "captured_waits"}),
        ("stream-waits", {"stream_waits", "captured_waits"}),
    ],
)
def test_a_gpu_falls_back_for_what_it_lacks_and_no_more(rig, spawn, lacking, feature, lost):
    def user(store, rig):
        stream = rig.late_stream(0.1)
        rx, tx = store.receiver("c"), store.sender("c", device=rig.device, transient=True, depth=1)
        for value in 1, 2, 3:
            channels.post(tx, rig, value, stream=stream)
            assert channels.value_of(rig, rx.recv(30, stream)) == value
        yield rig.features

    full = {"virtual_memory", "stream_waits", *["captured_waits"] * (rig.kind == "cuda")}
    assert spawn(user, env=lacking(feature)).step() == full - lost


def test_what_raw_handles_cannot_promise_is_refused_with_the_reason(spawn, lacking):
    def user(store, rig):
        store.put("host", b"abc")
        store.put("own", b"abc", device=rig.device, transient=True)
        block = tensorshm.Pool(rig.device).empty(3, "uint8")
        yield [
            groups.error_of(store.put, "a", b"abc", device=rig.device),
            groups.error_of(store.create, "a", {"x": (1, "uint8")}, device=rig.device),
            groups.error_of(store.put, "a", block, copy=False),
            groups.error_of(store.sender, "a", device=rig.device),
            groups.error_of(store.move, "host", rig.device),
            groups.error_of(store.follow, "own"),
        ]
        yield [entry.name for entry in store.list()], "a" in store

    peer = spawn(user, env=lacking("export"))
    for kind, message in peer.step():
        assert kind == "Unsupported"
        assert "cannot export virtual memory" in message
    assert peer.step() == (["host", "own"], False)


@pytest.mark.alone
def test_a_raw_entry_is_kept_for_its_holders_and_freed_after_the_last(
    store, rig, spawn, lacking, used_bytes
):
    def publisher(store, rig, size):
        for value in range(1, 200):
            store.put("a", bytes([value]) * size, device=rig.device, transient=True)
            yield

    peer = spawn(publisher, SIZE, env=lacking("export"))
    peer.step()
    with_one = used_bytes()
    first = store.get("a").tensor
    for _ in range(10):
        peer.step()
    assert set(rig.read_bytes(first)) == {1}
    assert set(rig.read_bytes(store.get("a").tensor)) == {11}
    del first
    assert eventually(lambda: used_bytes() <= with_one + SIZE // 2)


def test_messages_that_went_with_their_senders_process_are_reported(store, spawn, lacking):
    def sender(store, rig):
        with store.sender("c", device=rig.device, transient=True) as tx:
            channels.post(tx, rig, 1)
        yield

    rx = store.receiver("c")
    peer = spawn(sender, env=lacking("export"))
    peer.step()
    peer.finish()
    store.receiver("c").close()
    with pytest.raises(tensorshm.PeerLost, match="none of its messages"):
        rx.recv(30)
    assert list(rx) == []


def test_a_group_works_when_only_one_rank_falls_back(spawn, lacking):
    def member(store, rig, rank):
        group = store.group("g", rank=rank, size=2, device=rig.device)
        own = group.symmetric(1, "int64")[rank]
        rig.write(own, np.array([1]))
        for _ in range(20):
            group.all_reduce(own)
        group.check()
        yield rig.read(own).item()

    ranks = [
        spawn(member, rank, env=lacking(it)) for rank, it in enumerate(["", "export,stream-writes"])
    ]
    assert groups.step_all(ranks) == [1 << 20] * 2
