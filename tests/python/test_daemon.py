"""Starting, stopping and guarding the daemon (hazard 9)."""

import os
import pickle
import shutil
import subprocess
import tempfile
import threading
from pathlib import Path

import pytest

import tensorshm
from support.peers import eventually
from support.system import (
    PROGRAM,
    cli,
    daemon_pid,
    daemon_pids,
    descriptors,
    is_running,
    kill_daemon,
)

needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")


def daemons_of(directory):
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        try:
            words = (process / "cmdline").read_bytes().split(b"\0")
        except OSError:
            continue
        if b"serve" in words and os.fsencode(directory) in words:
            found.append(int(process.name))
    return found


def test_sixteen_racing_clients_get_one_daemon(directory, spawn):
    def client(_, rig, directory, number):
        yield
        yield tensorshm.connect(directory).put("a", bytes([number]))

    clients = [spawn(client, directory, number, directory="") for number in range(16)]
    [peer.step() for peer in clients]
    [peer.resume() for peer in clients]
    assert sorted(peer.step() for peer in clients) == list(range(1, 17))
    assert eventually(lambda: set(daemons_of(directory)) == set(daemon_pids(directory)))


def test_a_started_daemon_is_detached_and_inherits_nothing(directory, tmp_path):
    with open(tmp_path / "private", "w") as file:
        os.set_inheritable(file.fileno(), True)
        tensorshm.connect(directory)
    pid = daemon_pid(directory)
    assert os.getsid(pid) != os.getsid(0)
    assert f"PPid:\t{os.getpid()}\n" not in Path(f"/proc/{pid}/status").read_text()
    assert os.readlink(f"/proc/{pid}/cwd") == "/"
    assert not [path for path in descriptors(pid).values() if "private" in path or "pipe" in path]


def test_after_both_daemon_processes_are_killed_tensors_live_and_the_store_goes_on(store):
    store.put("a", b"abc")
    entry = store.get("a")
    waited = []
    waiter = threading.Thread(target=lambda: waited.append(store.get("b", timeout=60).version))
    waiter.start()
    kill_daemon(store.directory)
    assert store.put("a", b"new") == store.put("b", b"") == 1
    waiter.join()
    assert (bytes(entry.tensor), entry.stale, waited) == (b"abc", True, [1])
    with pytest.raises(tensorshm.Conflict):
        pickle.loads(pickle.dumps(entry))


def test_an_idle_daemon_exits_but_not_while_it_has_a_client_or_an_entry(directory):
    cli(directory, "serve", "--detach", "--idle-seconds", "1")
    store, pid = tensorshm.connect(directory), daemon_pid(directory)
    assert not eventually(lambda: not is_running(pid), 1.5)
    store.put("a", b"")
    store.close()
    assert not eventually(lambda: not is_running(pid), 1.5)
    cli(directory, "rm", "a")
    assert eventually(lambda: not is_running(pid))


def test_a_deleted_file_is_made_again_and_a_deleted_directory_ends_the_daemon(directory):
    with tensorshm.connect(directory) as store:
        store.put("a", b"")
    pid = daemon_pid(directory)
    for file in (directory / "daemon.sock", directory / "daemon.lock"):
        file.unlink()
        with tensorshm.connect(directory) as store:
            assert "a" in store
        assert eventually(file.exists)
    shutil.rmtree(directory)
    assert eventually(lambda: not is_running(pid))


def test_serve_runs_alone_and_ends_cleanly_on_sigterm(directory):
    with pytest.raises(tensorshm.NotFound, match="tensorshm serve"):
        tensorshm.connect(directory, autostart=False)
    with subprocess.Popen([PROGRAM, "serve", "--dir", directory], stdout=subprocess.PIPE) as server:
        assert b"serving" in server.stdout.readline()
        assert tensorshm.connect(directory, autostart=False).put("a", b"") == 1
        assert "already serves" in cli(directory, "serve", status=1).stderr
        server.terminate()
    assert server.returncode == 0


def test_directories_are_private_namespaces_of_any_length(store, directory, monkeypatch):
    deep = directory.joinpath(*["d" * 200] * 25)
    monkeypatch.setenv("TENSORSHM_DIR", str(deep))
    try:
        tensorshm.connect().put("a", b"")
        assert "a" in tensorshm.connect(deep) and "a" not in store
        assert (directory / ("d" * 200)).stat().st_mode & 0o777 == 0o700
    finally:
        cli(deep, "stop", "--force")


def test_an_unsafe_directory_is_refused(directory, tmp_path):
    (tmp_path / "link").symlink_to(directory)
    for path in (tmp_path / "link", f"{tmp_path}/link/", f"{tmp_path}/link/."):
        with pytest.raises(PermissionError, match="symlink"):
            tensorshm.connect(path)
    directory.chmod(0o777)
    with pytest.raises(PermissionError, match="chmod 700"):
        tensorshm.connect(directory)


@pytest.fixture
def owned_by_another():
    """A function that starts a daemon of user 1001, and gives its directory."""
    servers = []
    with tempfile.TemporaryDirectory() as folder:
        os.chown(folder, 1001, 1001)
        os.chmod(folder, 0o755)
        program = shutil.copy(PROGRAM, folder)

        def serve(*options):
            command = [program, "serve", "--dir", f"{folder}/store", *options]
            identity = {"user": 1001, "group": 1001, "extra_groups": [2000]}
            servers.append(subprocess.Popen(command, stdout=subprocess.PIPE, **identity))
            servers[-1].stdout.readline()
            return f"{folder}/store"

        yield serve
        for server in servers:
            server.terminate()
            server.communicate()


def visitor(_, rig, directory, user, groups):
    os.setgroups(groups)
    os.setgid(user)
    os.setuid(user)
    try:
        store = tensorshm.connect(directory)
        store.put(str(user), b"abc")
        yield [bytes(store.get(entry.name).tensor) for entry in store.list()]
    except tensorshm.PermissionDenied:
        yield "denied"


@needs_root
@pytest.mark.parametrize("options", [(), ("--group", "2000")])
def test_only_the_owner_connects_unless_a_group_is_named(owned_by_another, spawn, options):
    directory = owned_by_another(*options)
    visitors = [(1001, []), (1002, [2000]), (1003, []), (0, [])]
    seen = [spawn(visitor, directory, *who, directory="").step() for who in visitors]
    assert seen == [[b"abc"], [b"abc"] * 2 if options else "denied", "denied", "denied"]


@needs_root
def test_the_daemon_checks_users_even_if_the_permissions_were_opened(owned_by_another, spawn):
    directory = owned_by_another()
    os.chown(directory, -1, 2000)
    os.chmod(directory, 0o2755)
    os.chmod(f"{directory}/daemon.sock", 0o666)
    assert spawn(visitor, directory, 1002, [2000], directory="").step() == "denied"
