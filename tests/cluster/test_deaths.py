"""Whoever is killed, the others go on. Each test ends with a check that the stores are empty."""

import os
import signal
import subprocess
import sys

import pytest
import ray
import torch

import tensorshm
from support import actors, system
from support.actors import entries, kill, run, start
from support.peers import eventually


def counts():
    return [len(it) for it in entries()]


def test_a_killed_producer_takes_its_entries_along_and_readers_keep_their_tensors(workers):
    producer = start(0)
    ref = producer.give.remote(torch.ones, 1 << 20)
    ray.get([it.keep.remote(lambda tensor: tensor, ref) for it in workers[1:3]])
    assert counts() == [1, 1]
    kill(producer)
    assert eventually(lambda: counts() == [0, 0], 30)
    for reader in workers[1:3]:
        with pytest.raises(tensorshm.PeerLost, match="producer has ended"):
            run(reader, len, ref)
        assert ray.get(reader.use_kept.remote(torch.sum)) == 1 << 20
        ray.get(reader.keep.remote(dict))


def test_a_producer_that_is_killed_halfway_leaves_no_part_of_a_copy(workers):
    def die_at_the_third_chunk():
        flat, calls = tensorshm._core.bytes_from, iter(range(99))

        def bytes_from(*arguments):
            if next(calls) == 2:
                os.kill(os.getpid(), signal.SIGKILL)
            return flat(*arguments)

        tensorshm._core.bytes_from = bytes_from

    producer = start(0)
    run(producer, die_at_the_third_chunk)
    with pytest.raises(tensorshm.PeerLost):
        run(workers[2], len, producer.give.remote(torch.ones, 20 << 20))
    assert counts()[1] == 0
    assert run(workers[2], len, "ab") == 2


def test_when_the_reader_that_fetched_a_copy_is_killed_another_fetches_it(workers):
    first = start(1)
    ref = workers[0].give.remote(torch.ones, 1 << 20)
    assert run(first, len, ref) == 1 << 20
    kill(first)
    assert eventually(lambda: counts() == [1, 0], 30)
    assert run(workers[2], torch.sum, ref) == 1 << 20


def test_a_killed_reader_that_owned_the_reference_frees_the_producer_too(workers):
    def pull(producer):
        ref = producer.give.remote(torch.ones, 1 << 20)
        return ref, ray.get(ref)

    def kept_by_ray():
        return ray._private.worker.global_worker.rdt_manager.rdt_store.get_num_objects()

    reader = start(1)
    survivor = workers[0].give.remote(torch.ones, 3)
    ray.get(reader.keep.remote(pull, workers[0]))
    assert counts() == [2, 1]
    kill(reader)
    assert eventually(lambda: counts() == [1, 0], 30)
    assert eventually(lambda: run(workers[0], kept_by_ray) == 1)
    assert ray.get(survivor).tolist() == [1, 1, 1]


DRIVER = """
import pickle, sys, ray, torch
from support import actors
ray.init(sys.argv[1], namespace="tests", log_to_driver=False)
producer, reader = pickle.loads(bytes.fromhex(sys.argv[2])) or map(actors.start, range(2))
refs = [producer.give.remote(torch.ones, 9), ray.put(torch.ones(9), _tensor_transport="tensorshm")]
print([actors.run(reader, len, it) for it in refs], flush=True)
if sys.stdin.readline():
    ray.shutdown()
    sys.stdin.read()
"""


@pytest.mark.parametrize(
    ("whose", "end"), [("its own", "killed"), ("lasting", "killed"), ("lasting", "shut down")]
)
def test_a_driver_that_ends_leaves_nothing(whose, end):
    lasting = [start(it) for it in range(2) if whose == "lasting"]
    handles = ray.cloudpickle.dumps(lasting).hex()
    command = [sys.executable, "-c", DRIVER, os.environ["RAY_ADDRESS"], handles]
    assert [run(it, len, "ab") for it in lasting] == [2] * len(lasting)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as driver:
        try:
            assert driver.stdout.readline() == b"[9, 9]\n"
            assert counts() == [2, 2]
            driver.kill() if end == "killed" else os.write(driver.stdin.fileno(), b"\n")
            assert actors.become_empty()
            assert (driver.poll() is None) == (end == "shut down")
            assert [run(it, len, "ab") for it in lasting] == [2] * len(lasting)
        finally:
            driver.kill()
            for it in lasting:
                ray.kill(it)


def test_a_reader_does_not_keep_the_producer_alive(workers):
    producer = start(0)
    pid = run(producer, os.getpid)
    assert run(workers[2], len, producer.give.remote(torch.ones, 3)) == 3
    del producer
    # Ray itself keeps the source of its last transfer.
    assert run(workers[2], len, workers[0].give.remote(torch.ones, 3)) == 3
    assert eventually(lambda: not system.is_running(pid), 30)


def test_restarted_actors_go_on():
    producer, reader = (start(it, max_restarts=1, max_task_retries=-1) for it in range(2))
    for it in producer, reader:
        assert run(reader, len, producer.give.remote(torch.ones, 3)) == 3
        kill(it)
    assert run(reader, len, producer.give.remote(torch.ones, 4)) == 4
