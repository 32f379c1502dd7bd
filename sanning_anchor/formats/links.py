"""What a writer puts in a chain store, and under which names."""

import re
from functools import lru_cache
from typing import Any

import msgspec

from sanning_anchor.formats.canonical import Count, Hash, parse_as, sha256
from sanning_anchor.formats.checkpoint import Mark, WriterId
from sanning_anchor.formats.statement import Signed
from sanning_anchor.formats.times import Time


@lru_cache(maxsize=256)
def slug(name: str) -> str:
    """A readable name that is safe, and distinct, on any file system."""
    readable = re.sub(r"[^a-z0-9]+", "-", name.lower())[:40].strip("-")
    return f"{readable}_{sha256(name.encode(errors='replace'))[:16]}"


def chains_prefix(agent_id: str | None) -> str:
    """What the names of one agent's chains start with, or of every agent's."""
    return f"{slug(agent_id)}/" if agent_id else ""


def writers_chain(agent_id: str) -> str:
    return f"{slug(agent_id)}/writers"


def heads_chain(agent_id: str, writer: str) -> str:
    return f"{slug(agent_id)}/heads/{writer}"


def named_chain(agent_id: str, chain_key: str) -> str:
    return f"{slug(agent_id)}/named/{slug(chain_key)}"


def parked_chain(agent_id: str, writer: str) -> str:
    """Where a spool keeps the links that could not be given a place before their writer closed."""
    return f"{slug(agent_id)}/parked/{writer}"


def is_parked(chain: str) -> bool:
    return chain.split("/")[1:2] == ["parked"]


class _Statement(msgspec.Struct, frozen=True, tag_field="kind"):
    agent_id: str
    writer: WriterId
    public_key: Hash
    time: Time
    number: Count | None
    """Its place on its chain, unless it was parked."""


class Claim(_Statement, frozen=True, tag="claim"):
    """A writer's place among those of its agent."""

    previous_writer: WriterId | None

    @property
    def chain(self) -> str:
        return writers_chain(self.agent_id)


class Timestamp(msgspec.Struct, frozen=True):
    kind: str
    token: bytes


class Head(_Statement, frozen=True, tag="head"):
    """How far a writer's batches reach."""

    checkpoint: Mark
    final: bool
    witness: Timestamp | None

    @property
    def chain(self) -> str:
        return heads_chain(self.agent_id, self.writer)


class NamedLink(_Statement, frozen=True, tag="named"):
    """A record's place on a named chain, taken before the record is stored."""

    chain_key: str
    previous_hash: str
    envelope: dict[str, str]

    @property
    def chain(self) -> str:
        return named_chain(self.agent_id, self.chain_key)


Statement = Claim | Head | NamedLink


def parse_link(data: bytes) -> tuple[Statement, Signed]:
    signed = Signed.decode(data)
    shape: Any = Statement
    return parse_as(signed.body, shape, "the link"), signed
