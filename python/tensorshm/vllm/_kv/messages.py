"""What the scheduler's half of the connector and its workers tell each other.

An identity is a hash of all but the tokens that decides a rank's blocks. Workers work it out, and
check it before each copy. So the scheduler's lookup is only a hint, and a stale one costs a miss.
"""

from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any, NamedTuple

from vllm.distributed.kv_transfer.kv_connector.v1 import base

#: For each rank. An empty one is that of an adapter which cannot be loaded.
Identities = tuple[bytes, ...]
#: A LoRA adapter's number, name and path, or None for the model alone.
Adapter = tuple[int, str, str] | None


def adapter_of(lora: Any) -> Adapter:
    return None if lora is None else (lora.lora_int_id, lora.lora_name, lora.lora_path)


def keys_of(identity: bytes, hashes: list[bytes]) -> list[bytes]:
    return [identity + it for it in hashes]


@dataclass
class Greeting(base.KVConnectorHandshakeMetadata):
    rank: int
    host: str
    block_bytes: int
    identity: bytes


class Job(NamedTuple):
    """Blocks of one request, to load or to save."""

    request_id: str
    lora: Any
    identities: Identities
    hashes: list[bytes]
    block_ids: list[int]


class Check(IntEnum):
    """How much of the weights a worker reads again."""

    NOTHING = 0
    SAMPLE = 1
    ALL = 2


@dataclass
class Step(base.KVConnectorMetadata):
    check: Check = Check.NOTHING
    #: Each is a number to answer with, and a LoRA request or None.
    questions: list[tuple[int, Any]] = field(default_factory=list)
    loads: list[Job] = field(default_factory=list)
    #: Of requests that have ended, whose blocks this very step may reuse.
    last_saves: list[Job] = field(default_factory=list)
    saves: list[Job] = field(default_factory=list)
    #: The blocks that it starts to write to.
    new_block_ids: list[int] = field(default_factory=list)
    #: Whether the engine has nothing to do but wait for its one load.
    is_idle: bool = False


@dataclass
class Report(base.KVConnectorWorkerMetadata):
    #: A question's number, the rank, and its identity.
    answers: list[tuple[int, int, bytes]] = field(default_factory=list)
    #: Whether an identity that the scheduler has is no longer true.
    is_outdated: bool = False

    def aggregate(self, other: Any) -> "Report":
        return Report(self.answers + other.answers, self.is_outdated or other.is_outdated)
