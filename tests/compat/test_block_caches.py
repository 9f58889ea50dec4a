"""The release has no caches. It must neither lose one nor be confused by one."""

import subprocess

import pytest

import tensorshm
from support.caches import get, open_cache, put
from support.releases import RELEASED, TODAY


def test_the_releases_daemon_refuses_a_cache_and_is_still_listed(serve, directory):
    serve(RELEASED)
    with pytest.raises(tensorshm.Unsupported, match="tensorshm restart"):
        open_cache(tensorshm.connect(directory))
    for command in "ls", "top", "metrics", "status":
        assert "CACHE" not in TODAY.cli(directory, command)


def test_the_daemon_goes_back_to_the_release_once_that_has_removed_the_cache(serve, rig, directory):
    serve(TODAY)
    store = tensorshm.connect(directory)
    put(cache := open_cache(store), rig, [1])
    command = [RELEASED.program, "restart", "--dir", directory]
    assert subprocess.run(command, capture_output=True).returncode != 0
    assert TODAY.is_serving(directory) and get(open_cache(store), rig, [1]) == 1
    RELEASED.cli(directory, "ls")
    RELEASED.cli(directory, "rm", "kv")
    with pytest.raises(tensorshm.Closed, match="was removed"):
        cache.stats()
    RELEASED.cli(directory, "restart")
    assert RELEASED.is_serving(directory)
