"""Ranks of one process group, each with a store, that all run the same test."""

import datetime
import functools
import importlib
import os
import runpy

import torch

from . import groups
from .peers import Peer
from .replication import LOOPBACK


def _member(store, rig, rank, size, meeting, transport):
    os.environ["NCCL_HOSTID"] = f"host{rank}"
    torch.set_num_threads(1)
    patience = datetime.timedelta(seconds=60)
    torch.distributed.init_process_group(transport, f"file://{meeting}", patience, size, rank)
    bodies = importlib.import_module("support.ranks").bodies_in
    while True:
        path, name = yield
        bodies(path)[name].body(store, "cuda" if rig.is_gpu else "cpu")
        for it in store.list():
            store.remove(it.name)


bodies_in = functools.cache(runpy.run_path)


def start(directories, meeting, backend, transport):
    return [
        Peer(_member, (rank, len(directories), meeting, transport), it, backend, LOOPBACK)
        for rank, it in enumerate(directories)
    ]


def on_every_rank(body):
    """Makes a test of `body(store, device)`. Its module has a fixture `ranks`, from `start`."""

    def test(ranks):
        for rank in ranks:
            rank.resume((body.__code__.co_filename, body.__name__))
        groups.step_all(ranks)

    test.body = body
    return test
