"""GPUs are matched by UUID, and processes need share only the directory (hazards 5 and 7)."""

import os
import subprocess

import numpy as np
import pytest

import tensorshm

NAMESPACES = [
    "unshare",
    "--pid",
    "--ipc",
    "--net",
    "--mount",
    "--fork",
    "--kill-child",
    "--mount-proc",
]
OWN_SHM = ["sh", "-c", 'mount -t tmpfs none /dev/shm && exec "$@"', "sh"]
NO_PTRACE = ["setpriv", "--bounding-set=-sys_ptrace"]


def viewer(store, rig):
    try:
        tensor = store.get("a").tensor
    except tensorshm.DeviceError as error:
        yield str(error), store.list()[0].devices
    else:
        contexts = [i for i in range(rig.driver.device_count()) if rig.driver.has_context(i)]
        if rig.driver.is_amd:  # Its runtime has none.
            contexts = [int(tensor.device[4:])]
        yield tensor.device, rig.read_bytes(tensor), contexts


@pytest.mark.gpu
def test_a_uuid_in_cuda_visible_devices_works(store, rig, spawn):
    store.put("a", b"abc", device="cuda:0")
    peer = spawn(viewer, env={"CUDA_VISIBLE_DEVICES": rig.driver.uuid(0)})
    assert peer.step() == (rig.device, b"abc", [0])


@pytest.mark.gpu
def test_with_no_gpu_visible_the_error_gives_the_wanted_uuid(store, rig, spawn):
    store.put("a", b"abc", device="cuda:0")
    message, devices = spawn(viewer, env={"CUDA_VISIBLE_DEVICES": ""}).step()
    assert rig.driver.uuid(0) in message
    assert devices == [f"{rig.kind}:{rig.driver.uuid(0)}"]


@pytest.mark.two_gpus
@pytest.mark.parametrize(("visible", "ordinal"), [([0, 1], 1), ([1, 0], 0), ([1], 0)])
def test_a_tensor_reports_the_local_ordinal_of_its_gpu(store, rig, spawn, visible, ordinal):
    store.put("a", b"abc", device="cuda:1")
    peer = spawn(viewer, env={"CUDA_VISIBLE_DEVICES": ",".join(map(rig.driver.uuid, visible))})
    assert peer.step() == (f"{rig.kind}:{ordinal}", b"abc", [ordinal])


@pytest.mark.two_gpus
def test_a_hidden_gpu_is_named_beside_the_visible_ones(store, rig, spawn):
    store.put("a", b"abc", device="cuda:1")
    message, _ = spawn(viewer, env={"CUDA_VISIBLE_DEVICES": rig.driver.uuid(0)}).step()
    assert rig.driver.uuid(1) in message and rig.driver.uuid(0) in message


@pytest.mark.two_gpus
def test_tensors_stay_on_their_gpus_or_move_between_them(store, rig):
    array = np.arange(12).reshape(3, 4)
    tensors = {
        "x": rig.tensor(array[::-1], 0),
        "y": rig.tensor(array[:, 1::2], 1),
        "z": rig.tensor(array, 0),
    }
    for device, expected in [(None, [0, 1, 0]), ("cuda:1", [1, 1, 1])]:
        store.put("a", tensors, device=device, stream=rig.late_stream(0.01))
        entry = store.get("a")
        assert [tensor.device for tensor in entry.values()] == [f"{rig.kind}:{i}" for i in expected]
        for tensor, values in zip(
            entry.values(), [array[::-1], array[:, 1::2], array], strict=True
        ):
            assert (rig.read(tensor) == values).all()


@pytest.mark.two_gpus
def test_cuda_alone_means_the_current_gpu(store, rig):
    with rig.on(1):
        store.put("a", b"abc", device="cuda")
    assert store.get("a").tensor.device == f"{rig.kind}:1"


@pytest.mark.gpu
def test_a_gpu_that_is_not_there_is_refused(store):
    with pytest.raises(tensorshm.InvalidArgument, match="no device cuda:99"):
        store.put("a", b"abc", device="cuda:99")


@pytest.mark.needs("virtual_memory")
def test_containers_with_the_same_pid_share_only_the_directory(store, spawn):
    def contained(store, rig, own, other):
        store.put(own, own.encode(), device=rig.device, transient=True)
        tensor = store.get(other, timeout=60).tensor
        with store.sender(f"to {other}") as tx:
            tx.send(tensor)
        assert rig.read_bytes(store.receiver(f"to {own}").recv(60).tensor) == own.encode()
        yield os.getpid(), rig.read_bytes(tensor)

    prefix = NAMESPACES + OWN_SHM + NO_PTRACE
    if subprocess.run([*prefix, "true"], capture_output=True).returncode != 0:
        pytest.skip("this user may not make namespaces")
    first, second = (spawn(contained, *names, prefix=prefix) for names in ("ab", "ba"))
    assert (first.step(), second.step()) == ((1, b"b"), (1, b"a"))
    assert len({entry.holders[0].pid for entry in store.list()}) == 2
    first.finish()
    assert [entry.name for entry in store.list()] == ["b"]
