"""Which runs the user means."""

from dataclasses import dataclass, replace
from datetime import date
from uuid import UUID

from sanning_anchor._support.user_input import moment
from sanning_anchor.errors import UsageError
from sanning_anchor.plugins.protocols import Selection


@dataclass(frozen=True, kw_only=True)
class Filters:
    """All must hold. A date as `end` includes that day, and a time with no offset is UTC."""

    run: str | None = None
    """A root run id, or a prefix of only one."""
    case: str | None = None
    agent: str | None = None
    start: str | date | None = None
    end: str | date | None = None
    thread: str | None = None
    model: str | None = None
    tool: str | None = None
    actor: str | None = None

    def cleaned(self) -> "Filters":
        """Trims each text. An empty one is an error, so an unset variable never selects all."""
        texts = {
            name: str(value).strip()
            for name, value in vars(self).items()
            if isinstance(value, str | int | UUID)
        }
        for name, value in texts.items():
            if not value or not value.isprintable():
                raise UsageError(f"the {name} to select by is empty, or not printable text")
        if "run" in texts and not texts["run"].lower().strip("0123456789abcdef-"):
            texts["run"] = texts["run"].lower()
        return replace(self, **texts)

    def selection(self) -> Selection:
        """The part of these filters that a store can apply."""
        start = None if self.start is None else moment(self.start)
        end = None if self.end is None else moment(self.end, end_of_day=True)
        if start and end and end < start:
            raise UsageError(f"the period ends ({end}) before it starts ({start})")
        return Selection(self.agent, (self.run,) if self.run else (), self.case, start, end)

    @property
    def picks_runs(self) -> bool:
        """Whether it picks runs out, rather than whole writers."""
        return any((self.run, self.case, self.thread, self.model, self.tool, self.actor))


EVERYTHING = Filters()
