"""What the ranks of a process group tell each other. It is JSON, and never a pickle."""

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist

from .. import Error, InvalidArgument, PeerLost, _errors

_SIZE_BYTES = 4
_SHORT_BYTES = 256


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

    def pass_on(self, data: torch.Tensor) -> None:
        """A broadcast has reached everybody."""

    def announce(self, text: bytes, size: int) -> bytearray:
        """The source's text, whose size every member knows."""
        with peers_needed():
            data = self._upload(text, size)
            self.start_broadcast(data).wait()
            return _download(data)

    def together(self, work: Callable[[], Any]) -> dict[int, Any]:
        """Runs `work` on each member, and gives each one's result by its rank.

        If it fails on any, it raises on all.
        """
        try:
            result = work()
        except Exception as error:
            with contextlib.suppress(PeerLost):
                self._gather([type(error).__name__ if isinstance(error, Error) else "", str(error)])
            raise
        outcomes = dict(zip(self.ranks, self._gather([None, result]), strict=True))
        for rank, (failure, value) in outcomes.items():
            if failure is not None:
                raise getattr(_errors, failure, PeerLost)(f"on rank {rank}: {value}")
        return {rank: value for rank, (_, value) in outcomes.items()}

    def _gather(self, value: Any) -> list[Any]:
        """It takes a second round only for a long value."""
        text = json.dumps(value).encode()
        text = len(text).to_bytes(_SIZE_BYTES, "little") + text
        with peers_needed():
            parts = self._all_gather(text, _SHORT_BYTES)
            ends = [_SIZE_BYTES + int.from_bytes(part[:_SIZE_BYTES], "little") for part in parts]
            if max(ends) > _SHORT_BYTES:
                parts = self._all_gather(text, max(ends))
        return [json.loads(part[_SIZE_BYTES:end]) for part, end in zip(parts, ends, strict=True)]

    def _all_gather(self, text: bytes, size: int) -> list[bytearray]:
        own = self._upload(text, size)
        parts = own.new_empty((len(self.ranks), size))
        dist.all_gather(list(parts), own, self._group)
        joined = _download(parts.flatten())
        return [joined[start : start + size] for start in range(0, len(joined), size)]

    def _upload(self, text: bytes, size: int) -> torch.Tensor:
        padded = bytearray(text[:size].ljust(size))
        return torch.frombuffer(padded, dtype=torch.uint8).to(self.wire(False))


class Chain:
    """Takes a broadcast from the source to some members alone. Each passes it on to the next."""

    def __init__(self, link: Link, receivers: list[int]) -> None:
        self.rank, self.src, self._group = link.rank, link.src, link._group
        self.ranks = [link.src, *receivers]

    def start_broadcast(self, data: torch.Tensor) -> Any:
        if self.rank == self.src:
            return dist.isend(data, self.ranks[1], self._group)
        return dist.irecv(data, self.ranks[self.ranks.index(self.rank) - 1], self._group)

    def pass_on(self, data: torch.Tensor) -> None:
        if self.rank in self.ranks[1:-1]:
            dist.send(data, self.ranks[self.ranks.index(self.rank) + 1], self._group)


def _download(data: torch.Tensor) -> bytearray:
    text = bytearray(len(data))
    torch.frombuffer(text, dtype=torch.uint8).copy_(data)
    return text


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
