"""What is HIP's alone: its versions, its spellings, and a machine with no AMD GPU."""

import ctypes.util
import os
import re
import subprocess

import numpy as np
import pytest

import tensorshm
from support import groups
from support.containers import can_make_containers
from support.system import BUILD, PROGRAM, cli

BOTH_VENDORS = {"LD_LIBRARY_PATH": f"{BUILD / 'hip-shim'}:{BUILD / 'standin'}"}


@pytest.fixture
def backend():
    return "hip"


@pytest.fixture
def rig():
    """Only peers use a GPU."""


@pytest.fixture
def on_shim(spawn):
    def start(function, **switches):
        env = {f"HIP_SHIM_{name.upper()}": value for name, value in switches.items()}
        return spawn(function, env={**BOTH_VENDORS, "TENSORSHM_GPU": "hip", **env}).step()

    return start


def round_trip(store, rig):
    store.put("a", rig.tensor(np.arange(6, dtype="uint8")[::2]), transient=True)
    yield "virtual_memory" in rig.features, rig.read_bytes(store.get("a").tensor)


@pytest.mark.parametrize("version", ["5.2", "5.7", "6.4", "7.0", "7.1"])
def test_each_versions_conventions_are_followed(on_shim, version):
    assert on_shim(round_trip, version=version) == (True, bytes([0, 2, 4]))


def test_a_runtime_whose_import_gives_other_memory_is_not_trusted(on_shim):
    assert on_shim(round_trip, lacks="import") == (False, bytes([0, 2, 4]))


@pytest.mark.parametrize("version", ["5.1", "8.0"])
def test_an_unknown_version_is_refused_by_its_number(on_shim, version):
    def user(store, rig):
        yield groups.error_of(store.put, "a", b"abc", device="hip")

    kind, message = on_shim(user, version=version)
    assert kind == "Unsupported"
    assert f"is HIP {version}" in message


def test_gpus_with_no_uuid_are_told_apart(on_shim):
    def user(store, rig):
        for name in "01":
            store.put(name, b"abc", device=f"hip:{name}")
        yield [entry.devices for entry in store.list()]

    assert on_shim(user, lacks="uuid") == [["hip:0"], ["hip:1"]]


def test_rocm_frameworks_are_met_with_their_spelling_and_their_stream_rules(on_shim):
    def user(store, rig):
        import torch

        for device in "hip", "cuda", "cuda:0", torch.device("cuda", 0), None:
            with store.create("a", {"x": (3, "uint8")}, device=device):
                pass
            assert store.get("a")["x"].device == "hip:0"
        tensor, asked = store.get("a")["x"], []

        class RocmTensor:
            __dlpack_device__ = tensor.__dlpack_device__

            def __dlpack__(self, stream, **_):
                asked.append(stream)
                return tensor.__dlpack__(stream=stream)

        side = rig.late_stream(0)
        for stream in None, 0, side:
            store.put("b", RocmTensor(), stream=stream)
        yield tensor.__dlpack_device__(), asked == [0, 0, side]

    assert on_shim(user) == ((10, 0), True)


def test_a_failed_call_leaves_no_last_error_and_the_current_device_as_it_was(on_shim):
    def user(store, rig):
        with rig.on(1) as driver:
            kind, _ = groups.error_of(tensorshm.ipc.open, b"x" * 64, 1, "uint8", device="hip:0")
            yield kind, driver.library.hipGetLastError(), driver.push(1)

    assert on_shim(user) == ("DeviceError", 0, 1)


def test_with_amds_runtime_and_no_gpu_the_error_is_clear_and_the_host_works(spawn):
    def user(store, rig):
        refusal = groups.error_of(store.put, "a", b"abc", device="hip:0")
        with store.create("a", {"x": (3, "uint8")}), store.sender("c") as tx:
            tx.send(b"abc")
        yield refusal, store.get("a")["x"].device, bytes(store.receiver("c").recv(30).tensor)

    if ctypes.util.find_library("amdhip64") is None or os.path.exists("/dev/kfd"):
        pytest.skip("needs AMD's runtime, and no AMD GPU")
    peer = spawn(user, env={"TENSORSHM_GPU": "hip"})
    (kind, message), *rest = peer.step()
    assert (kind, rest) == ("Unsupported", ["cpu", b"abc"])
    assert "HIP finds no AMD GPU" in message
    peer.finish()


@pytest.fixture
def doctor_beside_an_amd_gpu(directory, tmp_path):
    """Runs it where /dev has an empty file in the place of AMD's driver."""
    if not can_make_containers():
        pytest.skip("needs root and namespaces")
    for name in "null", "kfd":
        (tmp_path / name).touch()
    mounts = 'mount --bind /dev/null "$0/null" && mount --rbind "$0" /dev && exec "$@"'
    command = ["unshare", "--mount", "sh", "-c", mounts, tmp_path, PROGRAM, "doctor"]
    own = {"PATH": os.environ["PATH"], "TENSORSHM_DIR": directory}
    return lambda **env: subprocess.check_output(command, env=own | env, text=True)


def test_doctor_tries_the_gpus_of_both_vendors(doctor_beside_an_amd_gpu):
    printed = doctor_beside_an_amd_gpu(**BOTH_VENDORS)
    assert "ok     cuda:1 groups" in printed and "ok     hip:1 groups" in printed


def test_when_neither_vendor_works_both_reasons_are_given(doctor_beside_an_amd_gpu):
    printed = doctor_beside_an_amd_gpu(**BOTH_VENDORS, CUDA_VISIBLE_DEVICES="")
    [line] = [it for it in printed.splitlines() if it.startswith("note   GPUs")]
    assert "cannot initialise CUDA" in line and "HIP finds no AMD GPU" in line


def test_the_command_line_says_how_to_load_where_entries_cannot_last(
    directory, tmp_path, monkeypatch
):
    np.save(tmp_path / "a.npy", np.arange(3))
    for name, value in {**BOTH_VENDORS, "HIP_SHIM_LACKS": "export"}.items():
        monkeypatch.setenv(name, value)
    load = directory, "load", tmp_path / "a.npy", "--device"
    assert "--device cpu" in cli(*load, "hip", status=1).stderr
    assert "on cpu" in cli(*load, "cpu").stdout


@pytest.mark.parametrize("name", ["kernels", "group_kernels", "delta_kernels"])
def test_the_source_that_hiprtc_is_given_compiles_with_no_other_file(name, tmp_path):
    text = (BUILD / f"src/{name}_source.hpp").read_text()
    (tmp_path / "alone.cu").write_text(text.partition('R"source(')[2].rpartition(')source"')[0])
    [nvrtc] = re.findall(r"TENSORSHM_NVRTC:FILEPATH=(.*)", (BUILD / "CMakeCache.txt").read_text())
    command = [BUILD / "src/embed_ptx", nvrtc, tmp_path / "alone.cu", tmp_path / "out.hpp"]
    subprocess.run(command, check=True, env={"LD_LIBRARY_PATH": os.path.dirname(nvrtc)})
    assert ".entry" in (tmp_path / "out.hpp").read_text()


def test_an_unknown_vendor_is_refused(spawn):
    def user(store, rig):
        yield groups.error_of(store.put, "a", b"abc", device="cuda")

    assert "must be 'cuda' or 'hip'" in spawn(user, env={"TENSORSHM_GPU": "amd"}).step()[1]
