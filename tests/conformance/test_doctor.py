"""`tensorshm doctor` (hazard 11)."""

import os
import subprocess

import pytest

from support.system import PROGRAM


def doctor(directory, *prefix, **env):
    command = [*prefix, PROGRAM, "doctor", "--dir", directory]
    result = subprocess.run(command, capture_output=True, text=True, env={**os.environ, **env})
    assert result.stderr == ""
    return result.returncode, result.stdout


def test_every_mechanism_of_a_healthy_device_is_tried_and_nothing_is_left(store, rig, tmp_path):
    status, printed = doctor(store.directory, TMPDIR=str(tmp_path), CUDA_VISIBLE_DEVICES="0")
    assert status == 0, printed
    for mechanism in ["entries", "channels", "groups", *["raw handles", "releases"] * rig.is_gpu]:
        assert f" {rig.device} {mechanism}" in printed
    assert ("cannot export virtual memory" in printed) == ("virtual_memory" not in rig.features)
    assert (store.list(), list(tmp_path.iterdir())) == ([], [])


def test_a_driver_whose_import_gives_other_memory_is_found_out(directory, rig):
    if rig.device != "cuda:0" or not rig.driver.is_standin:
        pytest.skip("needs the CUDA back end on the stand-in driver")
    status, printed = doctor(directory, STANDIN_LACKS="sharing", CUDA_VISIBLE_DEVICES="0")
    assert status == 1
    assert (
        "FAILED cuda:0 entries: every call succeeds, but the other process reads zeros" in printed
    )
    assert "use device='cpu'" in printed
    assert "ok     cuda:0 raw handles" in printed


def test_a_bad_directory_and_a_low_limit_each_come_with_a_remedy(tmp_path):
    tmp_path.chmod(0o777)
    status, printed = doctor(tmp_path, "prlimit", "--nofile=128", CUDA_VISIBLE_DEVICES="")
    assert status == 1
    for words in "FAILED store", "--dir", "FAILED descriptors", "ulimit -Hn", "ok     cpu groups":
        assert words in printed


@pytest.mark.parametrize("parent", ["file", "link"])
def test_directories_that_cannot_be_made_are_found_out(tmp_path, parent):
    (tmp_path / "file").touch()
    (tmp_path / "link").symlink_to("nowhere")
    status, printed = doctor(tmp_path / parent / "store", TMPDIR=str(tmp_path / parent))
    assert status == 1
    assert "FAILED store" in printed and "Set TMPDIR" in printed
