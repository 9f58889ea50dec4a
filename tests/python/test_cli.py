"""The `tensorshm` program."""

import json
import os
import pty
import subprocess

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from support.checkpoints import write_bytes
from support.system import PROGRAM, cli, daemon_pid, is_running
from support.terminal import display_width

FLOAT8_KINDS = ["e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"]


def as_json(directory, *arguments, **options):
    return json.loads(cli(directory, *arguments, "--json", **options).stdout)


def test_a_checkpoint_is_loaded_listed_shown_saved_and_removed(directory, tmp_path):
    arrays = {"w": np.array([[1, np.nan], [-3, 8]], "float32"), "n": np.array([2**63 - 1])}
    safetensors.numpy.save_file(arrays, tmp_path / "tiny.safetensors", {"step": "7"})
    result = cli(directory, "load", tmp_path / "tiny.safetensors", "--device", "cpu")
    assert "'tiny' version 1: 24 B on cpu" in result.stdout and result.stderr == ""
    assert cli(directory, "ls").stdout.splitlines()[1].split() == [
        "tiny",
        "1",
        "2",
        "24",
        "B",
        "cpu",
        "-",
    ]
    assert as_json(directory, "ls", "other") == []
    assert "float32  [2, 2]" in cli(directory, "show", "tiny").stdout
    assert as_json(directory, "show", "tiny")["metadata"]["step"] == "7"
    shown = as_json(directory, "show", "tiny", "w")
    assert [shown[key] for key in ("values", "min", "max", "mean", "nan_count")] == [
        [1, "nan", -3, 8],
        -3,
        8,
        2,
        1,
    ]
    assert f"[{2**63 - 1}]" in cli(directory, "show", "tiny", "n").stdout
    cli(directory, "save", "tiny", tmp_path / "out")
    np.testing.assert_equal(safetensors.numpy.load_file(tmp_path / "out"), arrays)
    assert "'gone'" in cli(directory, "rm", "gone", "tiny", status=1).stderr
    assert as_json(directory, "ls") == []


@pytest.mark.parametrize("name", ["bfloat16", *(f"float8_{kind}" for kind in FLOAT8_KINDS)])
@pytest.mark.filterwarnings("ignore:invalid value")
def test_show_reads_narrow_floats_as_ml_dtypes_does(store, name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    every = np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype)
    exact = every.astype("float64")
    store.put("a", {"all": every, "positive": every[np.isfinite(exact) & (exact > 0)]})
    shown = as_json(store.directory, "show", "a", "all")
    assert (shown["values"], shown["nan_count"]) == (exact[:10].tolist(), np.isnan(exact).sum())
    assert (float(shown["min"]), float(shown["max"])) == (np.nanmin(exact), np.nanmax(exact))
    mean = exact[np.isfinite(exact) & (exact > 0)].mean()
    assert as_json(store.directory, "show", "a", "positive")["mean"] == pytest.approx(mean)


def test_ls_shows_old_versions_that_are_still_held(store):
    store.put("a", b"1")
    held = store.get("a")
    store.put("a", b"22")
    old, new = as_json(store.directory, "ls")
    assert (old["version"], old["current"], old["holders"][0]["pid"]) == (1, False, os.getpid())
    assert (new["nbytes"], new["current"], new["holders"]) == (2, True, [])
    assert "1 (old)" in cli(store.directory, "ls").stdout
    held.close()
    assert len(as_json(store.directory, "ls")) == 1


def test_users_text_stays_text(store):
    text = '\x1b[2J\x9b"\\\n\u202e'
    store.put('a"\\', {text: b"1"}, metadata={text: text})
    for arguments in (
        ["show", 'a"\\'],
        ["show", 'a"\\', text],
        ["show", 'a"\\', text + "?"],
        ["rm", text],
    ):
        result = cli(store.directory, *arguments, status=None)
        assert "\\x1b[2J" in result.stdout + result.stderr
        assert not set("\x1b\x9b\u202e") & set(result.stdout + result.stderr)
    assert as_json(store.directory, "ls")[0]["metadata"] == {text: text}


def test_columns_line_up_after_wide_characters(store):
    for name in "模型模型模型", "abc":
        store.put(name, b"1")
    lines = cli(store.directory, "ls").stdout.splitlines()[1:]
    assert [display_width(line.partition("1")[0]) for line in lines] == [14, 14]


def test_a_wrong_command_or_directory_is_pointed_out(directory):
    assert "no command 'lod'" in cli(directory, "lod", "x", status=2).stderr
    ours, theirs = pty.openpty()
    listing = subprocess.run(
        [PROGRAM, "ls", "--dir", directory], stdout=theirs, stderr=subprocess.PIPE
    )
    os.close(ours)
    os.close(theirs)
    assert listing.returncode == 0 and b"no daemon" in listing.stderr


def test_stop_needs_force_while_there_are_entries(store):
    store.put("a", b"abc")
    status = as_json(store.directory, "status")
    assert (status["entries"], status["nbytes"], sum(map(is_running, status["pids"]))) == (1, 3, 2)
    assert "--force" in cli(store.directory, "stop", status=1).stderr
    cli(store.directory, "stop", "--force")
    assert as_json(store.directory, "status", status=1)["pids"] == []


def test_looking_starts_no_daemon(directory):
    assert as_json(directory, "ls") == []
    assert "'a'" in cli(directory, "show", "a", status=1).stderr
    cli(directory, "stop")
    assert daemon_pid(directory) is None


@pytest.mark.parametrize(
    "arguments", [[], ["fly"], ["load"], ["ls", "--all"], ["load", "x", "--device", "tpu"]]
)
def test_bad_usage_exits_with_2(directory, arguments):
    assert cli(directory, *arguments, status=2).stderr


def test_load_draws_a_bar_on_a_terminal(directory, tmp_path):
    file = write_bytes(tmp_path / "m.safetensors", x=bytes(1 << 20))
    ours, theirs = pty.openpty()
    subprocess.run(
        [PROGRAM, "load", file, "--dir", directory, "--name", "m"], stderr=theirs, check=True
    )
    assert b"of 1.0 MiB" in os.read(ours, 4096)
    os.close(ours)
    os.close(theirs)
