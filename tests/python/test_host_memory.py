"""Host memory that a publisher is refused, or charged for."""

import os
import subprocess

import pytest

import tensorshm
from support import groups
from support.system import daemon_pid, descriptors

MIB = 1 << 20


def test_small_allocations_are_checked_against_what_the_host_has(spawn, tmp_path):
    def publisher(store, rig):
        size = 12 << 20
        yield (
            [
                groups.error_of(store.put, "a", bytes(size), device="cpu"),
                groups.error_of(store.put, "a", b"", metadata={"k": "x" * size}),
                groups.error_of(store.create, "a", {"x": (size, "uint8")}, device="cpu"),
                groups.error_of(store.sender, "a", device="cpu", capacity=size),
            ],
            store.put("a", bytes(1 << 20), device="cpu"),
        )

    (tmp_path / "meminfo").write_text("MemAvailable: 10240 kB\nSwapFree: 0 kB\n")
    script = f'mount --bind {tmp_path}/meminfo /proc/meminfo && exec "$@"'
    prefix = ["unshare", "--mount", "sh", "-c", script, "sh"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode != 0:
        pytest.skip("this user cannot make a mount namespace")
    refusals, version = spawn(publisher, prefix=prefix).step()
    assert all(kind == "OutOfMemory" and "10.0 MiB available" in why for kind, why in refusals)
    assert version == 1


@pytest.mark.parametrize("source", ["draft", "pool"])
def test_pages_that_a_publisher_never_wrote_are_its_own_and_not_a_readers(store, source):
    if source == "draft":
        store.create("a", {"x": (8 * MIB, "uint8")}, device="cpu").commit()
    else:
        store.put("a", tensorshm.Pool("cpu").empty(8 * MIB, "uint8"), copy=False)
    files = descriptors(daemon_pid(store.directory))
    (segment,) = (os.stat(link) for link, target in files.items() if "segment" in target)
    assert segment.st_blocks * 512 >= 8 * MIB
