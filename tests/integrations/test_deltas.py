"""`replicate(base=)` between four stores. With `--backend cuda` the entries are on the GPU."""

import contextlib
import hashlib
import logging
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import tensorshm
from support import groups, replication, system
from support import ranks as all_ranks
from support.groups import error_of
from support.ranks import on_every_rank
from tensorshm.distributed import _delta, _stream, _tiles, replicate

TILE = tensorshm._core.DELTA_TILE_BYTES
DTYPES = [
    *("bool", "uint8", "uint16", "uint32", "uint64", "int8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64", "complex32", "complex64", "complex128"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
    "float4_e2m1fn_x2",
]


@pytest.fixture(scope="module", params=["gloo", "nccl"])
def transport(request):
    if request.config.getoption("--backend") == "host" and request.param == "nccl":
        pytest.skip("NCCL needs a real GPU, and --backend cuda")
    return request.param


@pytest.fixture(scope="module")
def ranks(request, transport, tmp_path_factory):
    meeting, *directories = (tmp_path_factory.mktemp("ranks") for _ in range(5))
    backend = request.config.getoption("--backend")
    started = all_ranks.start(directories, meeting / "meeting", backend, transport)
    try:
        groups.step_all(started)
        yield started
    finally:
        for rank, directory in zip(started, directories, strict=True):
            rank.close()
            system.cli(directory, "stop", "--force", status=None)


def described(tensors):
    def bits(tensor):
        words = tensor.unsqueeze(-1).view(torch.uint8) if tensor.numel() else torch.empty(0)
        return hashlib.sha256(words.cpu().contiguous().numpy()).hexdigest()

    return [(key, it.dtype, it.shape, bits(it)) for key, it in tensors.items()]


def send(store, tensors, *, group=None, base=None, name="model", **options):
    """Rank 0 publishes its tensors, and every store must get them. Gives what rank 0 logged."""
    if dist.get_rank() == 0:
        base = store.get(name) if base is None and name in store else base
        store.put(name, tensors, metadata={"note": "größe"})
    logged, handler = [], logging.Handler()
    handler.emit = lambda record: logged.append(record.getMessage())
    _delta.log.setLevel(logging.INFO)
    with mock.patch.object(_delta.log, "handlers", [handler]):
        version = replicate(store, name, group=group, base=base, **options)
    truth = [described(tensors) if dist.get_rank() == 0 else None, "\n".join(logged)]
    dist.broadcast_object_list(truth, 0, group)
    with store.get(options.get("target") or name, framework="torch") as entry:
        assert (entry.version, entry.metadata) == (version, {"note": "größe"})
        assert described(entry) == truth[0]
    return truth[1]


def noise(nbytes, device, seed=0):
    random = torch.Generator().manual_seed(seed)
    return torch.randint(256, (nbytes,), dtype=torch.uint8, generator=random).to(device)


def versions(device, count=2):
    """Each differs from the first in a few bytes."""
    found = [{"b": noise(3 * TILE + 5, device), "a": noise(70, device)} for _ in range(count)]
    for number, it in enumerate(found):
        it["b"][::1001] += number
    return found


@contextlib.contextmanager
def bytes_received():
    sizes = []

    def counting(function):
        def call(tensor, *arguments, **options):
            sizes.append(tensor.nbytes)
            return function(tensor, *arguments, **options)

        return call

    wrapped = {it: counting(getattr(dist, it)) for it in ("broadcast", "irecv")}
    with mock.patch.multiple(dist, **wrapped):
        yield lambda: sum(sizes)


def training(device):
    """Gives each step's state: bf16 weights of a float32 master, and awkward company."""
    torch.manual_seed(0)
    layers = torch.nn.Embedding(999, 160), torch.nn.LayerNorm(160), torch.nn.Linear(160, 999)
    model = torch.nn.Sequential(*layers).to(device)
    model[2].weight = model[0].weight
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    others = {it: noise(16 * 401 + 1, device)[1:].clone() for it in DTYPES}
    special = [0.0, -0.0, float("nan"), -float("nan"), float("inf"), 1e-45]
    specials = torch.tensor(special, device=device).repeat(50)
    while True:
        tokens = torch.randint(999, (2, 16), device=device)
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(tokens[0]), tokens[1]).backward()
        optimizer.step()
        for it in others.values():
            it[torch.randint(len(it), (3,))] ^= 1 << int(torch.randint(8, ()))
        others["bool"] &= 1
        specials.view(torch.int32)[:150] ^= -(1 << 31)  # To `==`, a zero then stays as it was.
        specials.view(torch.int32)[152::6] += 1  # And a NaN never does, whatever its bits.
        state = {key: it.detach().bfloat16() for key, it in model.named_parameters()}
        state |= {"2.weight": state["0.weight"], "specials": specials}
        state |= {key: it.view(getattr(torch, key)) for key, it in others.items()}
        state |= {f"bias.{key}": it for key, it in optimizer.state[model[2].bias].items()}
        state |= {"turned": model[2].bias.detach().view(27, 37).T, "empty": specials[:0]}
        yield state | {"odd": others["uint8"][:333]}


@on_every_rank
def test_two_hundred_steps_of_an_optimizer_arrive_bit_for_bit(store, device):
    pair, steps = dist.new_group([0, 1]), training(device)
    for step in range(201 if dist.get_rank() < 2 else 0):
        logged = send(store, next(steps) if dist.get_rank() == 0 else None, group=pair)
        assert step == 0 or re.fullmatch(r".* ranks \[1\] as a difference of \d+ bytes", logged)
        with store.get("model") as entry:
            assert entry["0.weight"].data_ptr == entry["2.weight"].data_ptr
            assert entry["turned"].strides == (1, 37)
            assert (entry["bias.step"].device, entry["odd"].device[:3]) == ("cpu", device[:3])
    dist.barrier()


@on_every_rank
def test_one_value_in_a_hundred_takes_under_a_thirtieth_of_the_bytes(store, device):
    weights = noise(8 << 20, device).view(torch.int16)
    send(store, {"w": weights.view(torch.bfloat16)})
    weights[torch.randperm(len(weights))[: len(weights) // 100]] += 1
    with bytes_received() as total:
        send(store, {"w": weights.view(torch.bfloat16)})
    assert weights.nbytes / 100 < total() < weights.nbytes / 30


@on_every_rank
def test_a_difference_in_many_chunks_with_full_and_untouched_tiles(store, device):
    tensors = {"a": noise(150 * TILE + 3, device), "b": noise(TILE // 2, device)}
    send(store, tensors)
    tensors["a"][7 * TILE + 1 : 12 * TILE] += 1
    tensors["a"][20 * TILE :: 97] += 1
    tensors["a"][-3:] += 1
    for chunk_bytes in TILE, 5 * TILE + 4, 32 << 20:
        with mock.patch.object(_delta, "CHUNK_BYTES", chunk_bytes):
            assert "ranks [1, 2, 3] as a difference" in send(store, tensors)
        tensors["a"][5 * TILE :: 89] += 1


@on_every_rank
def test_an_equal_entry_gets_a_new_version_and_readers_keep_the_old(store, device):
    first, second = versions(device)
    send(store, first)
    with store.get("model", framework="torch") as held:
        assert "as a difference of 20 bytes" in send(store, first)
        assert "as a difference" in send(store, second)
        assert store.get("model").version == held.version + 2
        assert described(held) == described(first)


@on_every_rank
def test_only_a_rank_that_has_the_very_base_gets_the_difference(store, device):
    first, second, other = versions(device, 3)
    other["b"] = first["b"].clone()
    other["b"][-1] ^= 1
    swapped = {"b": first["b"].roll(16), "a": first["a"]}
    strangers = [None, other, swapped, {"a": first["a"]}, first | {"a": first["a"].view(7, 10)}]
    with mock.patch.multiple(_stream, CHUNK_BYTES=50_000, DIRECT_GPU_CHUNK_BYTES=50_000):
        for stranger in strangers:
            store.remove("model", missing_ok=True)
            if (own := first if dist.get_rank() in (0, 2) else stranger) is not None:
                store.put("model", own)
            with bytes_received() as total:
                logged = send(store, second)
            assert "ranks [2] as a difference" in logged and "whole to ranks [1, 3]" in logged
            assert dist.get_rank() == 0 or (total() > 3 * TILE) == (dist.get_rank() != 2)


@on_every_rank
def test_what_cannot_be_compared_or_would_not_pay_goes_whole(store, device):
    first, second = versions(device)
    send(store, first)
    assert "difference would take" in send(store, first | {"b": first["b"] + 1})
    assert "another layout" in send(store, second | {"c": first["a"]})
    assert "another layout" in send(store, second | {"c": first["a"].view(torch.int8)})
    assert "another layout" in send(store, second | {"c": second["a"]})
    if dist.get_rank():
        store.remove("model")
    assert "no other store has its base" in send(store, first | {"c": first["a"]})
    for _ in range(2):
        assert send(store, {"empty": first["a"][:0]}).count("difference") == 0


@on_every_rank
def test_an_entry_that_was_not_copied_in_is_compared_where_it_lies(store, device):
    def publish(number, step):
        memory = tensorshm.default_pool(device).empty((2 * TILE,), "uint8", framework="torch")
        memory.copy_(noise(2 * TILE, device))[9] = number
        store.put("model", {"unaligned": memory[3::step]}, copy=False)
        return memory[3::step]

    for step in 1, 2:
        base = None
        for number in range(2):
            if dist.get_rank() == 0:
                publish(number, step)
            with bytes_received() as total:
                replicate(store, "model", base=base)
            base = store.get("model")
        wanted = noise(2 * TILE, device)
        wanted[9] = 1
        assert torch.equal(store.get("model", framework="torch")["unaligned"], wanted[3::step])
        assert (total() < 1000) == (step == 1)


@on_every_rank
def test_the_base_may_have_another_name_and_the_copy_another_name_and_device(store, device):
    first, second, third = versions(device, 3)
    rank = dist.get_rank()
    send(store, first, name="step1")
    assert "[1, 2, 3] as a difference" in send(store, second, name="step2", base=store.get("step1"))
    assert described(store.get("step1", framework="torch")) == described(first)
    options = {"target": f"own{rank}" if rank else None, "device": "cpu" if rank == 2 else None}
    send(store, first, **options)
    assert "[1, 2, 3] as a difference" in send(store, third, **options)
    assert rank != 2 or store.get("own2")["a"].device == "cpu"


@on_every_rank
def test_a_tree_gets_its_new_plain_values(store, device):
    base = None
    for step, tensors in enumerate(versions(device)):
        if dist.get_rank() == 0:
            store.put("state", {"model": [tensors], "step": step})
        with bytes_received() as total:
            replicate(store, "state", base=base)
        base = store.get("state", framework="torch")
    assert total() < TILE and base.tree()["step"] == 1
    assert described(base.tree()["model"][0]) == described(tensors)


@on_every_rank
def test_a_result_that_fails_its_check_is_replaced_by_the_whole_entry(store, device):
    first, second = versions(device)
    send(store, first)
    with mock.patch.object(_tiles.Tiles, "apply") if dist.get_rank() == 3 else mock.MagicMock():
        logged = send(store, second)
    assert "wrong from its difference on ranks [3]" in logged and "ranks [1, 2] as a" in logged


@on_every_rank
def test_an_error_on_one_rank_is_raised_on_all_and_nothing_is_published(store, device):
    first, second = versions(device)
    send(store, first)
    rank, base, closed = dist.get_rank(), store.get("model"), store.get("model")
    closed.close()
    if rank == 0:
        store.put("model", second)
    for bad in "model", 1, first:
        kind, text = error_of(replicate, store, "model", base=bad)
        assert kind == "InvalidArgument" and "`base` must be an entry" in text
    assert "closed" in error_of(replicate, store, "model", base=closed)[1]
    for failing, step in (0, "encode"), (2, "apply"), (1, "survey"):
        fault = mock.patch.object(_tiles.Tiles, step, side_effect=MemoryError("no room"))
        with fault if rank == failing else contextlib.nullcontext():
            assert "no room" in error_of(replicate, store, "model", base=base)[1]
    assert rank == 0 or not base.stale
    replicate(store, "model", base=base if rank == 0 else "only the source's is read")
    assert described(store.get("model", framework="torch")) == described(second)


def test_a_killed_sender_leaves_the_old_version(directories, spawn, tmp_path, transport, rig):
    device = "cuda" if rig.is_gpu else "cpu"
    replication.check_killed_sender(directories(2), spawn, tmp_path, transport, device, True)
