"""What the ranks of a process group tell each other. It is JSON, and never a pickle."""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .. import _errors
from .._errors import Error, InvalidArgument, PeerLost

_T = TypeVar("_T")


class Link:
    """A process group, and the devices through which its back ends move data."""

    def __init__(self, group: Any, src: int) -> None:
        if not (dist.is_available() and dist.is_initialized()):
            raise InvalidArgument("call torch.distributed.init_process_group() first")
        if dist.get_rank(group) < 0:
            raise InvalidArgument(
                "this rank is not in the process group; call it on those that are"
            )
        #: The global rank of each member.
        self.ranks: list[int] = dist.get_process_group_ranks(group or dist.group.WORLD)
        if src not in self.ranks:
            raise InvalidArgument(f"src must be one of the group's ranks {self.ranks}, not {src!r}")
        self.rank, self.src, self._group = dist.get_rank(), src, group
        pairs = str(dist.get_backend_config(group)).split(",")
        self._backends = dict(pair.partition(":")[::2] for pair in pairs)

    def wire(self, for_gpu: bool) -> torch.device:
        """Gloo would take GPU tensors, but only to stage each whole in host memory."""
        direct = for_gpu and self._backends.get("cuda", "gloo") != "gloo"
        if direct or "cpu" not in self._backends:
            return torch.device("cuda", torch.cuda.current_device())
        return torch.device("cpu")

    def start_broadcast(self, data: torch.Tensor) -> Any:
        return dist.broadcast(data, self.src, self._group, async_op=True)

    def announce(self, value: Any) -> Any:
        """The source's value."""
        own = self._encode(value) if self.rank == self.src else None
        with peers_needed():
            size = torch.tensor([0 if own is None else len(own)], device=self.wire(False))
            self.start_broadcast(size).wait()
            data = size.new_empty(int(size), dtype=torch.uint8) if own is None else own
            self.start_broadcast(data).wait()
            return _decode(data)

    def gather(self, value: Any) -> list[Any]:
        """Each member's value. If all are None, it takes one round."""
        own = self._encode(value)
        with peers_needed():
            size = torch.tensor([0 if value is None else len(own)], device=own.device)
            sizes = torch.cat(self._all_gather(size)).tolist()
            if not any(sizes):
                return [None] * len(sizes)
            padded = torch.nn.functional.pad(own, (0, max(sizes) - len(own)))
            parts = zip(self._all_gather(padded), sizes, strict=True)
            return [_decode(data[:size]) if size else None for data, size in parts]

    def together(self, work: Callable[[], _T]) -> _T:
        """Runs `work` on each member. If it fails on any, it raises on all."""
        try:
            result = work()
        except Exception as error:
            with contextlib.suppress(PeerLost):
                self.gather([type(error).__name__ if isinstance(error, Error) else "", str(error)])
            raise
        for rank, failure in zip(self.ranks, self.gather(None), strict=True):
            if failure is not None:
                raise getattr(_errors, failure[0], PeerLost)(f"on rank {rank}: {failure[1]}")
        return result

    def _all_gather(self, own: torch.Tensor) -> list[torch.Tensor]:
        parts = [torch.empty_like(own) for _ in self.ranks]
        dist.all_gather(parts, own, self._group)
        return parts

    def _encode(self, value: Any) -> torch.Tensor:
        text = bytearray(json.dumps(value), "ascii")
        return torch.frombuffer(text, dtype=torch.uint8).to(self.wire(False))


def _decode(data: torch.Tensor) -> Any:
    text = bytearray(len(data))
    torch.frombuffer(text, dtype=torch.uint8).copy_(data)
    return json.loads(text)


@contextlib.contextmanager
def peers_needed() -> Iterator[None]:
    """Around collectives, whose errors do not say what became of the entry."""
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, Error):
            raise
        raise PeerLost(
            f"torch.distributed failed, and no store has a part of the entry: {error}"
        ) from error
