import pytest
import torch

import tensorshm
from support import batch_norm, replication
from support.groups import run_ranks, step_all


@pytest.mark.parametrize("size", [2, 3, 4])
def test_group_batch_norm_matches_the_joined_batch_over_a_thousand_steps(spawn, size):
    def train(store, rig, rank, size):
        with store.group("g", rank=rank, size=size) as group:
            yield batch_norm.largest_errors(group, 1000)

    for errors in step_all(run_ranks(spawn, size, train)):
        assert len(errors) == 5
        assert all(error < 1e-4 for error in errors.values()), errors


def test_pytorch_captures_collectives_and_a_dead_rank_ends_a_replay(spawn):
    def replay(store, rig, rank, size):
        group = store.group("g", rank=rank, size=size)
        layer = tensorshm.torch.GroupBatchNorm(1, group, device="cuda")
        x, graph = torch.zeros(4, 1, device="cuda"), torch.cuda.CUDAGraph()
        buffers = group.symmetric(1, torch.float32, framework="torch")
        layer(x)
        with torch.cuda.graph(graph):
            gathered, normalised = group.all_gather(x), layer(x)
            buffers[1 - rank].add_(group.all_reduce(x)[0])
            group.barrier()
        for step in range(1, 101):
            x.fill_(step * rank)
            graph.replay()
        yield gathered.sum().item(), round(normalised[0].item(), 3), buffers[rank].item()
        graph.replay()
        torch.cuda.synchronize()
        try:
            group.check()
        except tensorshm.PeerLost:
            yield torch.ones(2, device="cuda").sum().item()

    ranks = run_ranks(spawn, 2, replay)
    assert step_all(ranks) == [(400, -1, 5050), (400, 1, 5050)]
    ranks[0].start_step()
    ranks[1].kill()
    assert ranks[0].step() == 2


def test_collectives_on_two_streams_of_one_capture_keep_their_order(store):
    x, graph, side = torch.ones(1, device="cuda"), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    out = torch.zeros(1, device="cuda")
    torch.cuda._sleep(1)
    with store.group("g", rank=0, size=1) as group:
        with torch.cuda.graph(graph):
            side.wait_stream(torch.cuda.current_stream())
            torch.cuda._sleep(100_000_000)
            group.all_reduce(x.add_(1))
            group.all_gather(x, out=out, stream=side)
            torch.cuda.current_stream().wait_stream(side)
        graph.replay()
    assert out.item() == 2


def test_cupy_and_jax_take_part(spawn):
    def mixed(store, rig, rank, size):
        numbers = __import__(["cupy", "jax.numpy"][rank], fromlist=["arange"])
        with store.group("g", rank=rank, size=size) as group:
            gathered = group.all_gather(numbers.arange(3, dtype="float32") + rank)
            yield type(gathered).__module__[:3], (gathered + 0).tolist()

    results = step_all(run_ranks(spawn, 2, mixed, env={"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}))
    assert results == [(name, [[0, 1, 2], [1, 2, 3]]) for name in ("cup", "jax")]


@pytest.mark.parametrize("transport", ["gloo", "nccl"])
def test_three_stores_get_identical_bytes_under_torchrun(directories, transport):
    replication.check_torchrun(directories(3), transport, "cuda")


@pytest.mark.parametrize("transport", ["gloo", "nccl"])
def test_a_killed_sender_leaves_the_old_version(directories, spawn, tmp_path, transport):
    replication.check_killed_sender(directories(2), spawn, tmp_path, transport, "cuda")
