"""Which contents `bundle` leaves out of a pack."""

import re
from collections.abc import Iterable

from sanning_anchor.checks.records import CheckedRecord
from sanning_anchor.errors import UsageError
from sanning_anchor.formats.steps import event_of
from sanning_anchor.query.step import kind_of

KINDS = ("chain", "model", "tool", "retriever", "file", "record")

_EVENT_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Withholding:
    """Takes `all`, kinds and event ids. Anything else is a `UsageError`, as a typo would leak."""

    def __init__(self, given: str | Iterable[str]) -> None:
        texts = [given] if isinstance(given, str) else given
        self._wanted = {word.strip().lower() for text in texts for word in str(text).split(",")}
        self._not_found = self._wanted - {"all", *KINDS}
        for word in sorted(self._not_found):
            if not _EVENT_ID.fullmatch(word):
                raise UsageError(
                    f"cannot withhold {word!r:.80}: give all, an event id, "
                    f"or one of {', '.join(KINDS)}"
                )

    def covers(self, checked: CheckedRecord) -> bool:
        event_id = checked.envelope.event_id
        self._not_found.discard(event_id)
        is_file = checked.linkage and (event_of(checked.record) or "").startswith("artifact")
        kind = "file" if is_file else kind_of(checked)
        return not self._wanted.isdisjoint(("all", kind, event_id))

    def require_all_found(self) -> None:
        if self._not_found:
            raise UsageError(
                f"cannot withhold {min(self._not_found)}: no record in the pack has that event id"
            )
