"""A reference: a short text that names one record of a run, and commits to its hash."""

import re
from typing import NamedTuple
from urllib.parse import quote, unquote

from sanning_anchor.errors import UsageError

_REFERENCE = re.compile(
    r"sa1~([A-Za-z0-9_.:-]{1,128})~([\w.%-]{1,768})~(\d{4}-\d\d-\d\d)~([0-9a-f-]{36})~([0-9a-f]{64})",
    re.ASCII,
)


class Reference(NamedTuple):
    agent_id: str
    run_id: str
    day: str
    """The UTC date of the record, which narrows the search for it."""
    event_id: str
    payload_hash: str

    def __str__(self) -> str:
        run_id = quote(self.run_id, safe="").replace("~", "%7E")
        return "~".join(("sa1", *self._replace(run_id=run_id)))

    @classmethod
    def parse(cls, text: object) -> "Reference":
        """Raises `UsageError` unless `text` is what `current_reference()` gives."""
        match = _REFERENCE.fullmatch(text.strip()) if isinstance(text, str) else None
        if match is None:
            raise UsageError(f"{text!r:.80} is not a reference as current_reference() gives it")
        reference = cls(*match.groups())
        return reference._replace(run_id=unquote(reference.run_id))
