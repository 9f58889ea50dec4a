"""Raw and named handles, in other systems' forms. tests/cpp has the registry's races."""

import base64
import json
import threading
import uuid
from pathlib import Path

import numpy as np
import pytest

import tensorshm
from support.system import cli
from tensorshm import ipc

VALUES = np.arange(1 << 19, dtype="int32")


@pytest.fixture
def shm_name():
    name = f"tensorshm-test-{uuid.uuid4().hex}_rank0.device0"
    yield name
    ipc.remove_named(name)


def exporter(store, rig, shm_name=None):
    whole = np.arange(1 << 19, dtype="int32")
    if shm_name:
        tensorshm.ipc.write_named(shm_name, rig.tensor(whole))
    yield tensorshm.ipc.export(rig.tensor(whole[64:70]))
    yield rig.read_bytes(rig.tensor(whole[64:65]))


@pytest.mark.gpu
def test_a_handle_opens_in_every_form_and_is_writable(rig, spawn):
    peer = spawn(exporter)
    handle = peer.step()
    assert (len(handle.raw), handle.offset, handle.nbytes) == (64, 256, 24)
    raw = handle.raw
    forms = [raw, bytearray(raw), b"\2c" + raw, raw.decode("latin-1"), np.frombuffer(raw, "uint8")]
    tensors = [ipc.open(form, (2, 3), "int32", offset=256) for form in forms]
    tensors.append(ipc.open(handle, [2, 3], 7))  # Paddle's number for int32.
    assert {(tensor.data_ptr, tensor.dtype) for tensor in tensors} == {
        (tensors[0].data_ptr, "int32")
    }
    assert rig.read(tensors[0]).tolist() == [[64, 65, 66], [67, 68, 69]]
    rig.fill(tensors[0], 1)
    assert peer.step() == b"\1" * 4
    encoded = base64.b64encode(raw).decode()
    assert handle.triton_record() == {
        "raw_handle": {"b64": encoded},
        "device_id": 0,
        "byte_size": 280,
    }


@pytest.mark.two_gpus
def test_a_reader_on_another_gpu_works(rig, spawn):
    tensor = ipc.open(spawn(exporter).step(), 2, "int32", device="cuda:1")
    assert (tensor.device, rig.read(tensor).tolist()) == (f"{rig.kind}:1", [64, 65])


@pytest.mark.parametrize(
    ("raw", "options", "error", "cause"),
    [
        (b"x" * 63, {}, tensorshm.InvalidArgument, "has 63"),
        (b"\x09c" + b"x" * 64, {}, tensorshm.InvalidArgument, "unknown prefix"),
        (b"\2e" + b"x" * 40, {}, tensorshm.Unsupported, "expandable_segments:False"),
        (bytes(64), {}, tensorshm.InvalidArgument, "all zeros"),
        (None, {}, tensorshm.InvalidArgument, "NoneType"),
        (b"x" * 64, {"offset": -4}, tensorshm.InvalidArgument, "offset"),
        (b"x" * 64, {"offset": 2}, tensorshm.InvalidArgument, "not aligned"),
        (b"x" * 64, {"device": "cpu"}, tensorshm.InvalidArgument, "only on a GPU"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_handle_is_refused_before_the_driver_sees_it(raw, options, error, cause):
    with pytest.raises(error, match=cause):
        ipc.open(raw, 1, "int32", **options)


@pytest.mark.needs("virtual_memory")
def test_memory_with_no_raw_handle_is_refused_by_its_allocator(rig):
    with pytest.raises(
        tensorshm.Unsupported, match="virtual memory" if rig.is_gpu else "host memory"
    ):
        ipc.export(tensorshm.Pool(rig.device).empty(4, "int32"))
    with pytest.raises(tensorshm.InvalidArgument, match="contiguous"):
        ipc.export(rig.tensor(VALUES[::2]))


@pytest.mark.gpu
@pytest.mark.needs("virtual_memory")
def test_virtual_memory_is_refused_with_the_flag_that_paddle_needs(rig):
    with pytest.raises(
        tensorshm.Unsupported, match="FLAGS_use_vmm_auto_growth_best_fit_allocator_v2=0"
    ):
        ipc.export(tensorshm.Pool(rig.device).empty(4, "int32"))


@pytest.mark.gpu
def test_jax_is_not_given_the_stream_that_it_takes_for_a_handle(rig):
    handle = ipc.export(rig.tensor(VALUES))
    tensor = ipc.open(handle, VALUES.shape, "int32")

    class Array:
        __module__ = "jaxlib._jax"
        __dlpack_device__ = staticmethod(tensor.__dlpack_device__)

        def __dlpack__(self, *, stream=None, **options):
            if stream == -1:
                raise RuntimeError("CUDA_ERROR_INVALID_HANDLE")
            return tensor.__dlpack__(stream=stream, **options)

    assert ipc.export(Array()) == handle


@pytest.mark.gpu
def test_a_named_handle_is_72_private_bytes_that_the_program_can_show(
    rig, spawn, shm_name, directory
):
    peer = spawn(exporter, shm_name)
    tensor = ipc.open_named("/" + shm_name, 3, "int32", timeout=60)
    assert rig.read(tensor).tolist() == [0, 1, 2]
    file = Path("/dev/shm", shm_name)
    assert (file.read_bytes(), file.stat().st_mode & 0o777) == (bytes(8) + peer.step().raw, 0o600)

    def show(*options):
        return cli(
            directory, "show", "--shm", shm_name, "--dtype", "int32", "--json", *options
        ).stdout

    assert json.loads(show())["max"] == VALUES[-1]
    assert json.loads(show("--shape", "2", "2"))["values"] == [0, 1, 2, 3]
    assert (ipc.remove_named(shm_name), ipc.remove_named(shm_name)) == (True, False)


@pytest.mark.gpu
def test_a_named_handle_of_a_slice_is_refused_and_the_old_one_stays_whole(rig, shm_name):
    file, sizes = Path("/dev/shm", shm_name), set()
    ipc.write_named(shm_name, rig.tensor(VALUES))
    writer = threading.Thread(
        target=lambda: [ipc.write_named(shm_name, rig.tensor(VALUES)) for _ in range(200)]
    )
    writer.start()
    while writer.is_alive():
        sizes.add(len(file.read_bytes()))
    with pytest.raises(tensorshm.InvalidArgument, match="4 bytes into its allocation"):
        ipc.write_named(shm_name, rig.tensor(VALUES[1:]))
    assert sizes <= {72}
    assert ipc.open_named(shm_name, 1, "int32").data_ptr == rig.tensor(VALUES).data_ptr


def test_a_missing_unfinished_or_foreign_object_is_named(shm_name, directory):
    for content, cause in [(None, "no named handle"), (b"", "empty"), (bytes(72), "empty")]:
        if content is not None:
            Path("/dev/shm", shm_name).write_bytes(content)
        with pytest.raises(tensorshm.NotFound, match=cause):
            ipc.open_named(shm_name, 1, "int8")
    with pytest.raises(tensorshm.Timeout):
        ipc.open_named(shm_name, 1, "int8", timeout=0.01)
    Path("/dev/shm", shm_name).write_bytes(b"x" * 80)
    assert (
        "80 bytes" in cli(directory, "show", "--shm", shm_name, "--dtype", "int8", status=1).stderr
    )
    cli(directory, "show", "--shm", shm_name, status=2)
    with pytest.raises(tensorshm.InvalidArgument, match="not a shared-memory name"):
        ipc.open_named("a/b", 1, "int8")
