"""Large host entries get huge pages where the kernel gives them, and the same bytes where not."""

import ctypes
import re
from pathlib import Path

import numpy as np
import pytest

from support import system


def publish_three(store, rig, folder, refuses):
    if refuses:
        assert ctypes.CDLL(None).prctl(41, 1, 0, 0, 0) == 0  # PR_SET_THP_DISABLE
    arrays, path = dict(np.load(folder / "a.npz")), folder / "a.safetensors"
    store.put("put", arrays, device="cpu")
    store.save("put", path)
    store.load("load", path, device="cpu")
    with store.create("create", dict.fromkeys(arrays, (700001, "uint8")), device="cpu") as draft:
        for key, array in arrays.items():
            assert not rig.read(draft[key]).any()
            rig.write(draft[key], array)
    yield


def mapped_as_huge_pages(address):
    for block in re.split(r"\n(?=[0-9a-f]+-)", Path("/proc/self/smaps").read_text()):
        start, end = (int(it, 16) for it in block.split()[0].split("-"))
        if start <= address < end:
            return int(re.search(r"ShmemPmdMapped: +(\d+)", block)[1]) << 10
    raise AssertionError("it is not mapped")


@pytest.mark.parametrize("refuses", [False, True])
def test_every_whole_huge_page_of_an_entry_is_one(store, spawn, tmp_path, refuses):
    said = next(
        it for it in system.cli(store.directory, "doctor").stdout.splitlines() if "host pages" in it
    )
    if not refuses and "small" in said:
        pytest.skip(said)
    random = np.random.default_rng(0)
    arrays = {f"t{i}": random.integers(0, 256, 700_001, dtype="uint8") for i in range(13)}
    np.savez(tmp_path / "a.npz", **arrays)
    spawn(publish_three, tmp_path, refuses).step()
    for name in "put", "load", "create":
        entry = store.get(name, framework="numpy")
        assert all(np.array_equal(entry[key], array) for key, array in arrays.items())
        assert mapped_as_huge_pages(entry["t0"].ctypes.data) == (0 if refuses else 8 << 20), name


def test_doctor_says_when_the_kernel_refuses_them(spawn):
    def doctor(store, rig):
        assert ctypes.CDLL(None).prctl(41, 1, 0, 0, 0) == 0
        yield system.cli(store.directory, "doctor").stdout

    assert re.search(r"note +host pages: small", spawn(doctor).step())
