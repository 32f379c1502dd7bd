"""Step 5: claims are numbered without a break, so that a writer that was removed whole shows."""

from dataclasses import dataclass, field

from sanning_anchor.checks.findings import Findings
from sanning_anchor.formats.links import Claim


@dataclass
class ClaimChain:
    """The part of one chain of claims that was read."""

    name: str
    first: int = 0
    length: int = 0
    """How many claims the chain is known to have had, from 0 up to where it was read."""
    claims: dict[int, Claim | None] = field(default_factory=dict)
    """By number; None where the link is damaged."""

    def add(self, number: int, claim: Claim | None) -> None:
        self.claims[number] = claim
        self.length = max(self.length, number + 1)

    def check(self, unclaimed: set[str], findings: Findings) -> None:
        """`unclaimed` are this agent's writers that have batches and no claim.

        A missing number is a removed writer, unless one of those explains it.
        """
        spare, expected = len(unclaimed), self.first
        for number in (*sorted(self.claims), self.length):
            claim, before = self.claims.get(number), self.claims.get(expected - 1)
            named = claim.previous_writer if claim else None
            if number > expected:
                spare -= number - expected
                explained = spare >= 0 and (named is None or named in unclaimed)
                message = f"number {expected} of {self.name} is missing"
                findings.add_span(
                    "missing_link" if explained else "missing_writer",
                    f"{message} (writer {named})" if named else message,
                    named,
                    before.time if before else None,
                    claim.horizon if claim else None,
                )
            elif claim and not self._follows_on(number, claim):
                message = f"link {number} of {self.name} follows another writer"
                findings.add_span("broken_link", message, claim.writer, None, claim.horizon)
            elif claim and (replaced := self._replaced_before(number, claim)) is not None:
                message = f"number {replaced} of {self.name} was replaced by another writer's claim"
                findings.add_span("missing_writer", message, None, None, claim.horizon)
            expected = number + 1

    def _replaced_before(self, number: int, claim: Claim) -> int | None:
        """The place at which a parked claim stands in for the last numbered one before `claim`.

        A parked claim fits any place. But a numbered claim of format 2 names all the parked ones
        directly before it, so the one before those must have a number.
        """
        at = number - len(claim.parked_writers) - 1
        found = self.claims.get(at)
        return at if claim.horizon and found and found.number is None else None

    def _follows_on(self, number: int, claim: Claim) -> bool:
        named = claim.parked_writers or (claim.previous_writer,)
        for at, writer in enumerate(named, number - len(named)):
            if (before := self.claims.get(at)) and writer not in (None, before.writer):
                return False
        return True
