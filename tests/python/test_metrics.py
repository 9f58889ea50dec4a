"""`tensorshm metrics`."""

import os
import re
import shutil
import subprocess

import numpy as np
import pytest

import tensorshm
from support.system import BUILD, ROOT, cli, daemon_pid, serving

MIB = 1 << 20
LABEL = r'(\w+)="((?:[^"\\]|\\["\\])*)"'
# The last two differ, and are spelled alike once the first is made printable.
AWKWARD_NAMES = ['a"} 1 #\\', "\\n,é模", "x\u202e", "x\\u202e"]


def scrape(directory):
    """Values by the metric's name without its prefix, and then its labels' values."""
    samples = {}
    for line in cli(directory, "metrics").stdout.splitlines():
        if not line.startswith("#"):
            name, labels, value = re.fullmatch(r"tensorshm_(\w+)(\{.*\})? (\d+)", line).groups("")
            key = (name, *(re.sub(r"\\(.)", r"\1", text) for _, text in re.findall(LABEL, labels)))
            assert key not in samples
            samples[key] = int(value)
    return samples


@pytest.fixture
def limited(directory):
    with serving(directory, "--limit=cpu=1GiB"):
        yield tensorshm.connect(directory)


@pytest.fixture
def busy(limited):
    """The directory of a store that has something for every metric."""
    store = limited
    for name in AWKWARD_NAMES:
        store.put(name, bytes(MIB), device="cpu", evictable=True)
    store.put("w", bytes(2 * MIB), device="cpu")
    _old = store.get("w")
    store.put("w", {"a": bytes(MIB), "b": bytes(3 * MIB)}, device="cpu")
    tx = store.sender("frames", device="cpu", capacity=MIB, depth=4)
    for _ in range(3):
        tx.send(bytes(256))
    rx = store.receiver("frames")
    _message = rx.recv()
    _cache = store.cache("blocks", block_bytes=8, capacity=64)
    with store.group("ranks", rank=0, size=1, device="cpu") as group:
        group.barrier()
        yield store.directory


def test_groups_show_here_and_in_top(busy):
    samples = scrape(busy)
    assert (samples["group_size", "ranks"], samples["group_steps_total", "ranks", "0"]) == (1, 3)
    assert re.search(r"ranks +1 of 1 +cpu +0: .* at step 3", cli(busy, "top").stdout)


def test_with_no_daemon_it_reports_that_and_starts_none(directory):
    assert scrape(directory) == {("up",): 0}
    assert daemon_pid(directory) is None


def test_entries_holders_and_channels_are_measured(busy):
    samples = scrape(busy)
    expected = {
        ("up",): 1,
        ("entries",): 5,
        ("channels",): 1,
        ("memory_bytes", "cpu", "entries"): 8 * MIB,
        ("memory_bytes", "cpu", "old_versions"): 2 * MIB,
        ("entry_version", "w"): 2,
        ("entry_bytes", "w"): 4 * MIB,
        ("entry_tensors", "w"): 2,
        ("entry_holders", "w"): 0,
        ("old_versions", "w"): 1,
        ("old_version_bytes", "w"): 2 * MIB,
        ("channel_senders", "frames"): 1,
        ("channel_receivers", "frames"): 1,
        ("channel_capacity_bytes", "frames"): MIB,
        ("channel_depth_messages", "frames"): 4,
        ("channel_waiting_messages", "frames"): 2,
        ("channel_held_messages", "frames"): 1,
        ("channel_sent_messages_total", "frames"): 3,
        ("channel_sent_bytes_total", "frames"): 768,
    }
    assert {key: samples.get(key) for key in expected} == expected
    assert samples["memory_bytes", "cpu", "channels"] >= MIB
    held = {key[1:4]: value for key, value in samples.items() if key[0] == "held_bytes"}
    assert held == {("w", "old", str(os.getpid())): 2 * MIB}


def test_users_names_stay_text_and_no_series_comes_twice(busy):
    sizes = {key[1]: value for key, value in scrape(busy).items() if key[0] == "entry_bytes"}
    assert sizes == {'a"} 1 #\\': MIB, "\\n,é模": MIB, "x\\u202e": 2 * MIB, "w": 4 * MIB}


def test_memory_that_versions_share_counts_once(store):
    store.put("whole", np.zeros(4 * MIB, "uint8"), device="cpu")
    store.put("part", store.get("whole", framework="numpy").tensor[:MIB], copy=False)
    for _ in range(2):
        samples = scrape(store.directory)
        used = [samples["memory_bytes", "cpu", use] for use in ("entries", "old_versions")]
        assert used == [4 * MIB, 0]
        store.put("whole", b"", device="cpu")


def test_a_gpu_is_named_by_ordinal_and_uuid(directory, tmp_path, monkeypatch):
    monkeypatch.setenv("LD_LIBRARY_PATH", str(BUILD / "standin"))
    np.save(tmp_path / "a.npy", np.zeros(3))
    cli(directory, "load", tmp_path / "a.npy", "--device", "cuda:1")
    uuid = "GPU-a1a1a1a1-a1a1-a1a1-a1a1-a1a1a1a1a1a1"
    assert scrape(directory)["memory_bytes", "cuda:1", uuid, "entries"] == 2 * MIB
    assert re.search(r"cuda:1 +2.0 MiB .*\[#+ *\]", cli(directory, "top").stdout)


def test_the_docs_list_exactly_these_metrics(busy):
    page = (ROOT / "docs/monitoring.md").read_text().partition("| metric |")[2]
    first_cells = " ".join(re.findall(r"^\|(.*?)\|", page, re.M))
    assert set(re.findall(r"`(\w+)`", first_cells)) == {key[0] for key in scrape(busy)}


@pytest.mark.skipif(not shutil.which("promtool"), reason="promtool is not installed")
def test_promtool_accepts_it(busy):
    text = cli(busy, "metrics").stdout
    result = subprocess.run(
        ["promtool", "check", "metrics"], input=text, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout + result.stderr) == (0, "")
