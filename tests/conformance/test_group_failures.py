"""Ranks that die, leave, are late or disagree."""

import os
import random
import signal
import threading
import time

import numpy as np
import pytest

import tensorshm
from support import groups
from support.groups import run_ranks, step_all
from support.peers import eventually
from support.system import cli, daemon_pids, kill_daemon


def obedient(store, rig, rank, size, timeout=60):
    """Evaluates each line that it is sent, and yields the error that this or check() raises."""
    group = store.group("g", rank=rank, size=size, device=rig.device, timeout=timeout)
    scope = {"group": group, "x": groups.upload(store, rig, np.ones(8, np.float32))}
    scope["y"] = groups.upload(store, rig, np.ones(9, np.float32))
    line = yield
    while True:
        line = yield groups.error_of(eval, f"{line}, group.check()", scope)


def formed(spawn, size, *arguments):
    ranks = run_ranks(spawn, size, obedient, *arguments)
    step_all(ranks)
    return ranks


def tell(ranks, *lines):
    for rank, line in zip(ranks, lines * len(ranks) if len(lines) == 1 else lines, strict=True):
        rank.resume(line)
    return [rank.step() for rank in ranks]


def test_joining_times_out_naming_who_is_missing_and_frees_the_name(store, rig):
    with pytest.raises(tensorshm.Timeout, match="ranks 0, 2 of group 'g' did not join"):
        store.group("g", rank=1, size=3, device=rig.device, timeout=0.05)
    assert "g" not in store


def test_a_rank_that_dies_before_all_have_met_can_be_replaced(store, spawn):
    first, doomed = spawn(obedient, 0, 3), spawn(obedient, 1, 3)
    assert eventually(lambda: "2 of 3" in cli(store.directory, "ls").stdout)
    doomed.kill()
    ranks = [first, spawn(obedient, 1, 3), spawn(obedient, 2, 3)]
    step_all(ranks)
    assert tell(ranks, "group.all_reduce(x)") == [("nothing", "")] * 3


@pytest.mark.parametrize(
    ("other", "words"),
    [
        ("group.barrier()", "called barrier"),
        ("group.all_reduce(y)", "of 9 float32"),
        ("group.all_reduce(x, 'max')", "all_reduce(max)"),
        ("group.symmetric(8, 'float32')", "called symmetric"),
    ],
)
def test_a_mismatched_call_fails_every_rank_and_names_both_calls(spawn, other, words):
    ranks = formed(spawn, 3)
    for kind, message in tell(ranks, "group.all_reduce(x)", other, "group.all_reduce(x)"):
        assert kind == "Conflict"
        assert words in message
        assert "all_reduce(sum) of 8 float32" in message


def test_symmetric_buffers_of_different_shapes_are_an_error(spawn):
    results = tell(formed(spawn, 2), *(f"group.symmetric({n}, 'uint8')" for n in (4, 5)))
    assert any(kind == "Conflict" and "[4]" in words and "[5]" in words for kind, words in results)
    assert all(kind != "nothing" for kind, _ in results)


def test_a_late_rank_is_named_and_every_later_call_fails(spawn):
    ranks = formed(spawn, 3, 3)
    results = tell(ranks[:2], "group.all_reduce(x)") + tell(ranks, "group.barrier()")
    assert all(kind == "Timeout" and words.startswith("rank 2 of") for kind, words in results)


def test_a_rank_that_exits_lets_the_others_finish_and_fails_only_later_calls(spawn):
    def once(store, rig, rank, size):
        group = store.group("g", rank=rank, size=size, device=rig.device)
        tensor = groups.upload(store, rig, np.ones(1, np.int32))
        group.all_reduce(tensor, stream=rig.late_stream(0.2) if rig.is_gpu else None)
        yield
        group.check()
        yield rig.read(tensor).item(), groups.error_of(group.barrier)

    stayer, leaver = run_ranks(spawn, 2, once)
    step_all([stayer, leaver])
    leaver.finish()
    total, (kind, message) = stayer.step()
    assert (total, kind) == (2, "PeerLost")
    assert f"rank 1 (process {leaver.pid}) of group 'g' closed it" in message


def test_an_orderly_exit_from_a_with_block_lets_the_others_finish(spawn):
    def leaver(store, rig):
        with store.group("g", rank=0, size=2, device=rig.device) as group:
            yield
            group.barrier(stream=rig.late_stream(0) if rig.is_gpu else None)
            raise SystemExit(0)

    first, other = spawn(leaver), spawn(obedient, 1, 2)
    step_all([first, other])
    first.resume()
    time.sleep(0.2)
    assert other.step("group.barrier()") == ("nothing", "")
    first.finish()


def test_a_wait_ends_when_the_awaited_rank_exits(spawn):
    waiter, leaver = formed(spawn, 2)
    waiter.resume("group.barrier()")
    time.sleep(0.1)
    leaver.finish()
    assert waiter.step()[0] == "PeerLost"


@pytest.mark.alone
def test_survivors_of_kills_in_mid_collective_form_new_groups_and_nothing_leaks(
    store, spawn, used_bytes
):
    def loop(store, rig, rank, size):
        while True:
            group = store.group("g", rank=rank, size=size, device=rig.device)
            tensor = groups.upload(store, rig, np.zeros(1 << 16, np.int32))
            yield
            try:
                while True:
                    rig.fill(tensor, rank + 1)
                    group.all_reduce(tensor)
                    group.check()
                    assert set(rig.read_bytes(tensor)) == {6}
            except tensorshm.PeerLost as error:
                yield str(error)

    choose, ranks = random.Random(6), run_ranks(spawn, 3, loop)
    for _ in range(6):
        step_all(ranks)
        for rank in ranks:
            rank.start_step()
        time.sleep(choose.uniform(0.01, 0.05))
        victim = choose.randrange(3)
        ranks[victim].kill()
        for rank in ranks[:victim] + ranks[victim + 1 :]:
            assert (
                f"rank {victim} (process {ranks[victim].pid}) of group 'g' has died" in rank.step()
            )
        ranks[victim] = spawn(loop, victim, 3)
    step_all(ranks)
    for rank in ranks:
        rank.finish()
    assert eventually(lambda: "g" not in store and used_bytes() <= 0)


def test_a_group_goes_on_through_a_killed_server_and_sees_deaths_with_no_daemon(store, spawn):
    first = spawn(obedient, 0, 2)
    assert eventually(lambda: "g" in store)
    os.kill(daemon_pids(store.directory)[0], signal.SIGKILL)
    ranks = [first, spawn(obedient, 1, 2)]
    step_all(ranks)
    os.kill(daemon_pids(store.directory)[0], signal.SIGKILL)
    assert "g" in store
    assert tell(ranks, "group.symmetric(4, 'uint8')") == [("nothing", "")] * 2
    kill_daemon(store.directory)
    assert tell(ranks, "group.all_reduce(x)") == [("nothing", "")] * 2
    first.resume("group.all_reduce(x)")
    ranks[1].kill()
    assert "has died" in first.step()[1]


def test_ctrl_c_ends_a_wait(spawn):
    def interrupted(store, rig):
        try:
            with store.group("g", rank=0, size=2, device=rig.device, timeout=None) as group:
                threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
                group.barrier()
                group.check()
        except KeyboardInterrupt:
            yield "interrupted"

    waiter, other = spawn(interrupted), spawn(obedient, 1, 2)
    assert waiter.step() == "interrupted"
    other.step()
    assert "was interrupted" in other.step("group.barrier()")[1]


def test_leaving_a_with_block_raises_a_failure_that_nothing_has_reported(store, rig, spawn):
    other = spawn(obedient, 1, 2)
    group = store.group("g", rank=0, size=2, device=rig.device)
    other.step()
    threading.Timer(0.2, other.kill).start()
    with pytest.raises(tensorshm.PeerLost, match="has died"), group:
        group.barrier()


def test_a_forked_child_neither_uses_nor_ends_its_parents_rank(spawn):
    def parent(store, rig):
        group = store.group("g", rank=0, size=2, device=rig.device)
        if (child := os.fork()) == 0:
            refused = groups.error_of(group.barrier)[0] == "Closed"
            group.close()
            del group
            os._exit(0 if refused else 1)
        status = os.waitpid(child, 0)[1]
        group.barrier()
        group.check()
        yield status

    forker, other = spawn(parent), spawn(obedient, 1, 2)
    other.step()
    assert other.step("group.barrier()") == ("nothing", "")
    assert forker.step() == 0


@pytest.mark.needs("stream_waits")
def test_dropping_memory_during_a_blocked_collective_holds_up_no_launch(spawn):
    def dropper(store, rig):
        group = store.group("g", rank=0, size=2, device=rig.device)
        dropped, kept = (groups.upload(store, rig, np.zeros(8, np.uint8)) for _ in range(2))
        blocked, free = rig.late_stream(0), rig.late_stream(0)
        rig.fill(kept, 1, free)
        group.barrier(stream=blocked)
        del dropped
        time.sleep(0.3)
        rig.fill(kept, 2, free)
        with rig.on() as driver:
            yield driver.busy(blocked)
        yield group.check()

    waiter, other = spawn(dropper), spawn(obedient, 1, 2)
    other.step()
    assert waiter.step()
    assert other.step("group.barrier()") == ("nothing", "")
    assert waiter.step() is None
