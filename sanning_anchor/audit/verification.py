"""The result of `verify`."""

from dataclasses import dataclass, field
from typing import Any

from sanning_anchor.audit.findings import Finding, Verdict, worst

MEANINGS: dict[Verdict, str] = {
    "verified": "Intact, complete, and signed by the keys given.",
    "incomplete": "Intact as far as can be told, but not everything could be shown.",
    "failed": "Something was changed, removed, damaged, or signed by another key.",
}


@dataclass(frozen=True)
class Verification:
    findings: list[Finding]
    records: int = 0
    runs: int = 0
    start: str | None = None
    end: str | None = None
    environments: list[str] = field(default_factory=list)
    agents: list[str] = field(default_factory=list)
    keys: list[str] = field(default_factory=list)
    """The keys that signed the records."""
    trusted_keys: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What the verdict does and does not cover."""
    witnessed: dict[str, str | None] | None = None
    """By when each run provably existed. Only if a witness's root was given."""

    @property
    def verdict(self) -> Verdict:
        return worst(finding.verdict for finding in self.findings)

    def verdict_of(self, run_id: str | None) -> Verdict:
        """A finding that names no run counts against every run."""
        return worst(each.verdict for each in self.findings if each.run_id in (None, run_id))

    def as_json(self) -> dict[str, Any]:
        findings = [finding.as_json() for finding in self.findings]
        return {"verdict": self.verdict, **vars(self), "findings": findings}
