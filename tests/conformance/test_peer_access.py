"""Other GPUs and network cards reach our memory, and nothing goes while a peer still uses it."""

import numpy as np
import pytest

import tensorshm
from support import groups
from support.peers import eventually

pytestmark = pytest.mark.needs("virtual_memory")
SIZE = 4096
SEVENS = np.full(SIZE, 7, "uint8")
READ_ONLY = ["entry", "follower", "refreshed follower", "committed draft"]
WRITABLE = ["writable entry", "draft", "pool", "reservation", "message", "group"]


@pytest.fixture
def peer_gpu(rig):
    """A buffer of zeros on the second GPU."""
    if not rig.driver.can_reach(1, 0):
        pytest.skip("this machine's GPUs are not peers")
    return rig.tensor(np.zeros(SIZE, "uint8"), 1)


@pytest.fixture
def standin(rig):
    if not rig.driver.is_standin:
        pytest.skip("needs the stand-in driver")


def read_late(rig, buffer, tensor, record_stream=lambda stream: None):
    """Queues a copy on the second GPU, and returns a function that gives what it read."""
    with rig.on(1) as driver:
        stream = driver.new_stream()
        driver.stall(stream, 0.3)
        driver.copy(buffer.data_ptr, tensor.data_ptr, SIZE, stream)
    record_stream(stream)

    def result():
        out = np.empty(SIZE, "uint8")
        with rig.on(1) as driver:
            driver.wait(stream)
            driver.copy(out.ctypes.data, buffer.data_ptr, SIZE)
            driver.wait()
        return set(out.tolist())

    return result


def use_from_second_gpu(store, rig, kind):
    specs = {"data": (4096, "uint8")}
    if kind.endswith(("entry", "follower")):
        writable = kind == "writable entry"
        store.put("a", bytes(4096), device=rig.device, writable=writable)
        held = store.get("a", writable=writable) if kind.endswith("entry") else store.follow("a")
        if kind == "refreshed follower":
            store.put("a", bytes(4096), device=rig.device)
            assert held.refresh()
    elif kind.endswith("draft"):
        held = store.create("a", specs, device=rig.device)
    elif kind == "pool":
        held = {"data": tensorshm.Pool(rig.device).empty(*specs["data"])}
    elif kind == "group":
        group = store.group("g", rank=0, size=1, device=rig.device)
        held = {"data": group.symmetric(*specs["data"])[0]}
    else:
        sender = store.sender("c", device=rig.device)
        held = sender.reserve(specs)
        if kind == "message":
            held.commit()
            held = store.receiver("c").recv(60)
    tensor = held["data"]
    if kind == "committed draft":
        held.commit()
    had_context, out = rig.driver.has_context(1), np.empty(4096, "uint8")
    with rig.on(1) as driver:
        driver.copy(out.ctypes.data, tensor.data_ptr, 4096)
        driver.wait()
        driver.write_byte(tensor.data_ptr, 0)
        wrote = groups.error_of(driver.wait)[0] == "nothing"
    yield had_context, wrote


@pytest.mark.two_gpus
@pytest.mark.parametrize("kind", READ_ONLY + WRITABLE)
def test_a_peer_has_the_mappings_own_access_and_gets_no_context(rig, spawn, peer_gpu, kind):
    if rig.driver.is_amd and kind in READ_ONLY:
        pytest.skip("a fault ends the process on ROCm")
    assert spawn(use_from_second_gpu, kind).step() == (False, kind in WRITABLE)


@pytest.mark.two_gpus
def test_a_drop_waits_for_a_peers_queued_work(store, rig, peer_gpu):
    store.put("a", SEVENS, device=rig.device)
    result = read_late(rig, peer_gpu, store.get("a").tensor)
    assert eventually(lambda: not store.list()[0].holders)
    assert result() == {7}


@pytest.mark.two_gpus
@pytest.mark.parametrize("step", ["refresh", "sleep"])
def test_a_follower_waits_for_a_peers_queued_work(store, rig, peer_gpu, step):
    store.put("a", SEVENS, device=rig.device)
    follower = store.follow("a")
    store.put("a", SEVENS + 1, device=rig.device)
    result = read_late(rig, peer_gpu, follower.tensor)
    getattr(follower, step)()
    assert result() == {7}


@pytest.mark.two_gpus
def test_a_messages_space_waits_for_a_peers_recorded_stream(store, rig, peer_gpu):
    sender = store.sender("c", device=rig.device, capacity=1 << 20, depth=1)
    sender.send(SEVENS)
    message = store.receiver("c").recv(60)
    result = read_late(rig, peer_gpu, message.tensor, message.record_stream)
    del message
    sender.send(SEVENS + 1, timeout=60)
    assert result() == {7}


@pytest.mark.two_gpus
def test_a_pool_is_trimmed_after_a_peers_queued_work(rig, peer_gpu):
    pool = tensorshm.Pool(rig.device)
    tensor = pool.empty(SIZE, "uint8")
    rig.fill(tensor, 7)
    result = read_late(rig, peer_gpu, tensor)
    del tensor
    assert pool.trim() > 0
    assert result() == {7}


@pytest.mark.two_gpus
@pytest.mark.parametrize("names_stream", [False, True])
def test_commit_comes_after_a_peers_writes(store, rig, peer_gpu, names_stream):
    draft = store.create("a", {"data": (SIZE, "uint8")}, device=rig.device)
    with rig.on(1) as driver:
        stream = driver.new_stream()
        driver.stall(stream, 0.3)
        driver.copy(draft.tensor.data_ptr, rig.tensor(SEVENS, 1).data_ptr, SIZE, stream)
    draft.commit(stream=stream if names_stream else None)
    assert (rig.read(store.get("a").tensor) == 7).all()


@pytest.mark.two_gpus
def test_a_release_makes_no_context_on_a_peer(store, rig, spawn):
    def reader(store, rig):
        store.get("a").close()
        yield
        yield rig.driver.has_context(1)

    store.put("a", SEVENS, device=rig.device)
    peer = spawn(reader)
    peer.step()
    assert eventually(lambda: not store.list()[0].holders)
    assert peer.step() is False


@pytest.mark.two_gpus
def test_a_peer_whose_context_is_dead_stops_no_refresh(rig, spawn, standin):
    def engine(store, rig):
        store.put("a", b"1", device=rig.device)
        follower = store.follow("a")
        with rig.on(1) as driver:
            driver.write_byte(follower.tensor.data_ptr, 0)
            fault = groups.error_of(driver.wait)[0]
        store.put("a", b"2", device=rig.device)
        yield fault, follower.refresh(), rig.read_bytes(follower.tensor)

    assert spawn(engine).step() == ("DriverError", True, b"2")


@pytest.mark.parametrize(
    ("env", "grants"),
    [
        ({"CUDA_VISIBLE_DEVICES": "0"}, 1),
        ({}, 1),
        ({"STANDIN_LACKS": "peer-access"}, 1),
        ({"STANDIN_LACKS": "peer-grants"}, 3),
    ],
    ids=["one GPU", "peers", "no peers", "a peer that is refused"],
)
@pytest.mark.gpu
def test_an_open_sets_access_once_and_outlasts_a_refusal(store, rig, spawn, standin, env, grants):
    def reader(store, rig):
        first = store.get("a")
        before = [rig.driver.count(it) for it in ("grants", "peer queries")]
        second = store.get("b")
        after = [rig.driver.count(it) for it in ("grants", "peer queries")]
        yield np.subtract(after, before).tolist(), rig.read_bytes(second.tensor), first.nbytes

    for name in "ab":
        store.put(name, b"abc", device=rig.device)
    assert spawn(reader, env=env).step() == ([grants, 0], b"abc", 3)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["draft", "pool"])
def test_memory_is_rdma_capable_where_the_device_is(store, rig, kind):
    if rig.driver.is_amd or not rig.driver.offers_rdma(0):
        pytest.skip("the driver reports no GPUDirect RDMA")
    if kind == "draft":
        tensor = store.create("a", {"data": (SIZE, "uint8")}, device=rig.device).tensor
    else:
        tensor = tensorshm.Pool(rig.device).empty(SIZE, "uint8")
    assert rig.driver.is_rdma_capable(tensor.data_ptr)


@pytest.mark.gpu
@pytest.mark.parametrize("lacking", ["rdma", "capable-memory"])
def test_a_device_that_lacks_or_refuses_rdma_gets_plain_segments(spawn, standin, lacking):
    def writer(store, rig):
        tensor = store.create("a", {"data": (3, "uint8")}, device=rig.device).tensor
        yield "virtual_memory" in rig.features, rig.driver.is_rdma_capable(tensor.data_ptr)

    assert spawn(writer, env={"STANDIN_LACKS": lacking}).step() == (True, False)
