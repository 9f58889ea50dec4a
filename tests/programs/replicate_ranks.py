"""Under torchrun: replicate_ranks.py BACKEND DEVICE DIRECTORY..., one for each rank."""

import os
import sys

import torch
import torch.distributed as dist

import tensorshm
from support.groups import error_of
from tensorshm.distributed import _stream

backend, device, *directories = sys.argv[1:]
rank = int(os.environ["RANK"])
if device != "cpu":
    os.environ["NCCL_HOSTID"] = f"host{rank}"  # NCCL refuses two ranks on one GPU of one host.
    torch.cuda.set_device(0)
dist.init_process_group(backend)
store = tensorshm.connect(directories[rank])
replicate = tensorshm.distributed.replicate
_stream.GPU_CHUNK_BYTES, _stream.DIRECT_GPU_CHUNK_BYTES = 16 << 20, 48 << 20


def contents(name):
    entry = store.get(name, framework="torch")
    return {key: (it.device.type, it.dtype, it.tolist()) for key, it in entry.items()}


def check_equal_everywhere(value):
    values = [None] * len(directories)
    dist.all_gather_object(values, value)
    assert values == [value] * len(directories), values


assert error_of(replicate, store, "missing" * 30)[0] == "NotFound"
assert error_of(replicate, store, "model" if rank else "other")[0] == "NotFound"
assert error_of(replicate, store, "other" if rank else "model")[0] == "Conflict"
assert error_of(replicate, store, "model", src=0 if rank != 1 else 2)[0] == "Conflict"
assert error_of(replicate, store, "model", src=0 if rank != 1 else 9)[0] == "InvalidArgument"
refused = error_of(replicate, store, "model", target="bad\n" if rank == 1 else None)
assert refused[0] == "InvalidArgument", refused
assert rank == 0 or directories[rank] == directories[0] or store.list() == []

assert replicate(store, "model") == store.get("model").version

# Over NCCL, one rank stages and the others do not.
own = f"again/{rank}" if rank else "model"
replicate(store, "model", target=own, device="cpu" if rank == 2 else None)
assert torch.equal(*(store.get(it, framework="torch")["large"].cpu() for it in (own, "model")))

if rank == 1:
    base = tensorshm.default_pool(device).empty((6, 8), "int16", framework="torch")
    base.copy_(torch.arange(48).view(6, 8))
    views = {"stepped": base[::2, 1::3], "whole": base.T, "expanded": base[0].expand(2, 8)}
    store.put("views", views, copy=False)
replicate(store, "views", src=1)
check_equal_everywhere(contents("views"))

own = f"views/{rank}" if rank else None
replicate(store, "views", target=own, device="cpu")
assert store.get(own or "views")["whole"].device == (
    "cpu" if rank else store.get("views")["whole"].device
)
check_equal_everywhere([value[1:] for value in contents(own or "views").values()])

for value in [{0: torch.ones(1, device=device)}, ("text", None)], {"step": 3}:
    if rank == 0:
        store.put("tree", value)
    replicate(store, "tree")
    assert store.get("tree", framework="torch").tree() == value

if rank == 0:
    tensorshm.torch.share(store, "object", lambda: torch.ones(4))
replicate(store, "object", target=f"object/{rank}" if rank else None)
if rank:
    assert error_of(tensorshm.torch.share, store, f"object/{rank}", dict)[0] == "PermissionDenied"
dist.destroy_process_group()
