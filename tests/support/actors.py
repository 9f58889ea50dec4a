"""Actors that run what they are given, on the two nodes of scripts/local_ray.py."""

import asyncio
import hashlib
import os
import signal

import ray
import torch

import tensorshm

from . import system
from .peers import eventually

tensorshm.ray.register()


@ray.remote(num_cpus=0)
class Worker:
    def run(self, function, *arguments):
        return function(*arguments)

    @ray.method(tensor_transport="tensorshm")
    def give(self, function, *arguments):
        return function(*arguments)

    def keep(self, function, *arguments):
        self.kept = function(*arguments)

    def use_kept(self, function):
        return function(self.kept)


@ray.remote(num_cpus=0)
class AsyncWorker:
    async def run(self, function, *arguments):
        await asyncio.sleep(0)
        return function(*arguments)

    @ray.method(tensor_transport="tensorshm")
    async def give(self, function, *arguments):
        await asyncio.sleep(0.01)
        return function(*arguments)


def start(node, kind=Worker, gpus=None, **options):
    """`gpus` are those that it sees."""
    if gpus is not None:
        options["runtime_env"] = {"env_vars": {"CUDA_VISIBLE_DEVICES": gpus}}
    return kind.options(resources={f"node{node}": 1}, **options).remote()


def run(actor, function, *arguments):
    return ray.get(actor.run.remote(function, *arguments), timeout=100)


def kill(actor):
    os.kill(run(actor, os.getpid), signal.SIGKILL)


def directories():
    return os.environ["LOCAL_RAY_STORES"].split(os.pathsep)


def entries():
    """Those of each node's store."""
    return [tensorshm.connect(it).list() for it in directories()]


def become_empty():
    """Whether every store comes to have no entry, and no memory that somebody holds."""
    return eventually(
        lambda: entries() == [[], []] and not any(map(system.accounted_bytes, directories())), 30
    )


def described(value):
    """All that tells two values apart, with their tensors as hashes."""
    if isinstance(value, torch.Tensor):
        if value.is_meta or value.is_nested or value.is_quantized or value.layout != torch.strided:
            return type(value), repr(value)
        dense = value.detach().resolve_conj().cpu().clone(memory_format=torch.contiguous_format)
        facts = type(value), value.dtype, value.shape, str(value.device), value.requires_grad
        digest = hashlib.sha256(dense.flatten().view(torch.uint8).numpy()).hexdigest()
        return *facts, described(vars(value)), digest
    if isinstance(value, dict):
        return type(value), [(key, described(it)) for key, it in value.items()]
    if isinstance(value, (list, tuple)):
        return type(value), list(map(described, value))
    return (type(value), described(vars(value))) if hasattr(value, "__dict__") else repr(value)
