"""Reads a chain store, checking each link on its own and the numbering of each chain."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from sanning_anchor.audit.findings import Findings
from sanning_anchor.audit.trust import Trust, signature_failure
from sanning_anchor.errors import DamagedError
from sanning_anchor.formats.links import Claim, Head, NamedLink, Statement, is_parked, parse_link
from sanning_anchor.plugins.protocols import ChainStore, Link


def check_link(link: Link, trust: Trust, findings: Findings) -> Statement | None:
    """What the link says, if it is readable, in its place, and signed by its own key."""
    name = f"link {link.number} of {link.chain}"
    if link.problem:
        findings.add("damaged", f"{name}: {link.problem}")
    try:
        statement, signed = parse_link(link.data)
    except DamagedError as error:
        if not link.problem:
            findings.add("damaged", f"{name}: {error}")
        return None
    if not signed.is_by(statement.public_key, "link"):
        findings.add("bad_signature", f"{name}: {signature_failure(statement.public_key)}")
        return None
    if objection := trust.objection(statement.public_key, statement.time):
        findings.add("untrusted_key", f"writer {statement.writer} is {objection}")
    in_place = statement.chain == link.chain and statement.number in (None, link.number)
    if not (in_place or is_parked(link.chain)):
        findings.add("altered", f"{name}: it was signed for another place")
        return None
    return statement


@dataclass
class ChainLinks:
    claims: dict[str, dict[int, Claim | None]] = field(default_factory=lambda: defaultdict(dict))
    """By chain and number; None where the link is damaged."""
    heads: list[Head] = field(default_factory=list)

    @classmethod
    def read(
        cls,
        store: ChainStore,
        prefix: str,
        trust: Trust,
        findings: Findings,
        on_named: Callable[[NamedLink], None],
    ) -> "ChainLinks":
        links = cls()
        counts: dict[str, int] = defaultdict(int)
        lengths: dict[str, int] = defaultdict(int)
        for link in store.links(prefix):
            statement = check_link(link, trust, findings)
            if link.chain.endswith(("/writers", "/leases")):
                links.claims[link.chain][link.number] = (
                    statement if isinstance(statement, Claim) else None
                )
                continue
            counts[link.chain] += 1
            lengths[link.chain] = max(lengths[link.chain], link.number + 1)
            if isinstance(statement, Head):
                links.heads.append(statement)
            elif isinstance(statement, NamedLink):
                on_named(statement)
        for chain, count in counts.items():
            if count < lengths[chain]:
                findings.add(
                    "missing_link", f"{lengths[chain] - count} links of {chain} are missing"
                )
        return links
