"""examples/c/feed.c, between two Python ends."""

import os
import subprocess

import numpy as np
import pytest

from support.system import BUILD


def feed(store, *arguments):
    env = {**os.environ, "TENSORSHM_DIR": store.directory}
    command = [BUILD / "examples/c/feed", *arguments]
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)


@pytest.mark.needs("virtual_memory")
@pytest.mark.parametrize("order", "CF")
def test_it_feeds_an_entrys_rows_to_a_channel(store, rig, order):
    frames = np.arange(20 * 6 * 4, dtype=np.float32).reshape(20, 6, 4).copy(order)
    store.put("video", {"frames": frames}, device=rig.device)
    with store.receiver("rows", strict=True) as rx, feed(store, "video", "frames", "rows") as it:
        for row in frames:
            with rx.recv(60) as message:
                assert message["row"].device == rig.device
                np.testing.assert_array_equal(rig.read(message["row"]), row)
        where = "GPU" if rig.is_gpu else "host"
        assert it.stdout.read().decode() == f"sent 20 rows in {where} memory\n"
        assert list(rx) == []
    assert it.returncode == 0


def test_it_says_why_it_fails(store):
    with feed(store, "video", "frames", "rows") as it:
        assert it.stdout.read().startswith(b"tshm_get: there is no entry")
    assert it.returncode == 1
