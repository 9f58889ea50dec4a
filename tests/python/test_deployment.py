"""What docs/containers.md claims, and the systemd unit."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import tempfile

import pytest

import tensorshm
from support.containers import Node, can_make_containers, end, first_process
from support.system import PROGRAM, ROOT

OWNER, MEMBER, OTHER_MEMBER, GROUP = 1001, 1002, 1003, 2000
UNIT = (ROOT / "deploy/tensorshm.service").read_text()
LOAD = ["tensorshm", "load", "sample.npy", "--device", "cpu"]
SHOW = ["tensorshm", "show", "sample", "data"]


@pytest.fixture
def node():
    if not can_make_containers():
        pytest.skip("this needs root, with the right to make namespaces")
    with tempfile.TemporaryDirectory() as folder:
        node = Node(folder)
        node.own_volume(OWNER, OWNER, 0o700)
        yield node
        node.close()


def shell(_, rig, directory, user, groups):
    """Becomes `user`, and evaluates what it is sent."""
    os.setgroups(groups)
    os.setgid(user)
    os.setuid(user)
    scope = {"store": tensorshm.connect(directory)}
    result = os.getpid()
    while True:
        result = eval((yield result), scope)


@pytest.fixture
def client(node, spawn):
    """A function that starts `shell` in a container, where the volume is read-only."""

    def client(user, *groups):
        peer = spawn(shell, str(node.mount), user, groups, directory="", prefix=node.entering("ro"))
        assert peer.step() == 1
        return peer

    return client


def test_users_in_containers_share_through_a_daemon_in_another(node, client):
    node.own_volume(0, 0, 0o755)  # As a runtime makes a host folder that is missing.
    node.serve(0, "--group", str(GROUP), group=GROUP)
    member = {"groups": [GROUP], "access": "ro"}
    node.run(MEMBER, *LOAD, **member)
    assert "[4, 5, 6]" in node.run(OTHER_MEMBER, *SHOW, **member)
    assert "[4, 5, 6]" in node.run(MEMBER, *SHOW, "--dir", node.volume, **member)  # By any path.
    assert "owned by user 0" in node.run(MEMBER, *SHOW, access="ro", status=1)

    first, second = client(MEMBER, GROUP), client(OTHER_MEMBER, GROUP)
    first.step("store.put('brief', b'abc', device='cpu', transient=True)")
    first.step("(tx := store.sender('c', device='cpu', capacity=4096)).send(b'hello')")
    assert second.step("bytes((entry := store.get('brief')).tensor)") == b"abc"
    assert second.step("bytes((rx := store.receiver('c')).recv(60).tensor)") == b"hello"
    # The daemon cannot see into their PID namespaces, so it gives the ids that they have inside.
    assert first.step("sorted(h.pid for h in store.list('brief')[0].holders)") == [1]

    end(first.process)
    with pytest.raises(AssertionError, match="PeerLost"):
        second.step("rx.recv(60)")
    listed = json.loads(node.run(MEMBER, "tensorshm", "ls", "--json", **member))
    assert [item["name"] for item in listed if item.get("current")] == ["sample"]


def test_a_daemon_that_a_client_started_ends_with_that_container(node):
    assert "[4, 5, 6]" in node.run(OWNER, "sh", "-c", shlex.join(LOAD) + "&&" + shlex.join(SHOW))
    assert "no daemon" in node.run(OWNER, *SHOW, status=1)


def test_serve_fails_if_a_client_has_started_a_daemon_first(node):
    early = node.start(OWNER, "sh", "-c", shlex.join(LOAD) + "&& sleep 600")
    assert "'sample' version 1" in early.stdout.readline()
    assert "already serves" in node.run(OWNER, "tensorshm", "serve", status=1)


def test_only_the_owner_with_a_writable_volume_starts_a_daemon(node):
    node.own_volume(OWNER, GROUP, 0o2750)
    assert "no daemon" in node.run(MEMBER, *LOAD, groups=[GROUP], status=1)
    assert "cannot start the daemon" in node.run(OWNER, *LOAD, access="ro", status=1)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_new_container_for_the_daemon_has_no_names_but_clients_go_on(node, client, number):
    daemon = node.serve(OWNER)
    user = client(OWNER)
    user.step("store.put('a', b'abc', device='cpu'), (tensor := store.get('a').tensor).nbytes")
    assert (end(daemon, number) == 0) == (number == signal.SIGTERM)
    node.serve(OWNER)
    assert user.step("bytes(tensor), store.list()") == (b"abc", [])
    assert user.step("store.put('a', b'new', device='cpu')") == 1


def test_restart_from_another_container_keeps_the_entries_and_the_container(node):
    daemon = node.serve(OWNER)
    node.run(OWNER, *LOAD)
    newer = shutil.copy(PROGRAM, node.folder / "newer")
    node.run(OWNER, newer, "restart")
    assert "[4, 5, 6]" in node.run(OWNER, *SHOW)
    server = json.loads(node.run(OWNER, "tensorshm", "status", "--json"))["pids"][0]
    inside = f"/proc/{first_process(daemon)}/root/proc/{server}/exe"
    assert os.path.samefile(inside, newer) and daemon.poll() is None


@pytest.mark.parametrize("mode", [0o777, 0o2777])
def test_a_volume_that_all_may_write_to_needs_a_directory_inside_it(node, mode):
    node.own_volume(0, GROUP, mode)
    assert "a new directory inside it" in node.run(OWNER, "tensorshm", "serve", status=1)
    node.serve(OWNER, directory="store")
    node.run(OWNER, *LOAD, directory="store")
    assert "[4, 5, 6]" in node.run(OWNER, *SHOW, directory="store")


def test_in_a_user_namespace_the_id_outside_counts(node):
    as_root = ["unshare", "--map-root-user"]
    if node.start(OWNER, *as_root, "true").wait() != 0:
        pytest.skip("users may not make user namespaces here")
    node.serve(OWNER)
    node.run(OWNER, *as_root, *LOAD)
    assert "[4, 5, 6]" in node.run(OWNER, *SHOW)
    assert "owned by user" in node.run(MEMBER, *as_root, *SHOW, status=1)


def test_the_units_commands_start_await_and_reload_a_daemon(node):
    settings = dict(re.findall(r"^(\w+)=(.*)$", UNIT.replace("/usr/local/bin/", ""), re.M))
    start, wait, reload = (
        shlex.split(settings[key].replace("--group tensorshm", f"--group {GROUP}"))
        for key in ("ExecStart", "ExecStartPost", "ExecReload")
    )
    mode = int(settings["RuntimeDirectoryMode"], 8)
    node.own_volume(OWNER, GROUP, mode)
    waiting = node.start(OWNER, *wait, group=GROUP)
    node.start(OWNER, *start, group=GROUP)
    assert waiting.wait(60) == 0
    assert node.volume.stat().st_mode & 0o7777 == mode
    node.run(MEMBER, *LOAD, groups=[GROUP])
    node.run(OWNER, *reload, group=GROUP)
    assert "[4, 5, 6]" in node.run(MEMBER, *SHOW, groups=[GROUP])


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
def test_systemd_finds_no_fault_in_the_unit(tmp_path):
    unit = tmp_path / "tensorshm.service"
    unit.write_text(UNIT.replace("/usr/local/bin/tensorshm", str(PROGRAM)))
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    # It only warns of a setting that it does not know, and also speaks of the machine's own units.
    assert result.returncode == 0 and unit.name not in result.stderr, result.stderr
