"""Contents as the page holds them: packed, and unpacked only when someone asks."""

import base64
import gzip
from collections import defaultdict

import orjson

from sanning_anchor.checks.records import CheckedRecord

MAX_BYTES = 64 * 2**20

# Each step repeats the conversation, so cutting at each message leaves few distinct pieces.
_MESSAGE = b'{"content":'


class _Shelf:
    def __init__(self) -> None:
        self.pieces: dict[bytes, int] = {}
        self.records: dict[str, list[int] | str] = {}


class Contents:
    """One shelf for each run, and one for the records outside any."""

    def __init__(self) -> None:
        self._shelves: dict[str | None, _Shelf] = defaultdict(_Shelf)
        self._room = MAX_BYTES

    def add(self, parsed: CheckedRecord) -> None:
        shelf = self._shelves[parsed.run_id]
        shelf.records[parsed.envelope.event_id] = self._place(shelf, parsed.content)

    def _place(self, shelf: _Shelf, content: bytes | None) -> list[int] | str:
        """The numbers of its pieces, or why it has none."""
        if content is None:
            return "Only the hash of these bytes was kept."
        pieces = content.split(_MESSAGE)
        new = [piece for piece in dict.fromkeys(pieces) if piece not in shelf.pieces]
        size = sum(map(len, new)) + 4 * len(pieces)
        if size > self._room:
            return "This content is in the trail, but left out here to keep the report small."
        try:
            for piece in new:
                piece.decode()
        except UnicodeError:
            return "This content is in the trail, but is not text."
        self._room -= size
        for piece in new:
            shelf.pieces[piece] = len(shelf.pieces)
        return [shelf.pieces[piece] for piece in pieces]

    def packed(self, run_id: str | None) -> str:
        shelf = self._shelves[run_id]
        pieces = [piece.decode() for piece in shelf.pieces]
        members = {"joint": _MESSAGE.decode(), "pieces": pieces, "records": shelf.records}
        return base64.b64encode(gzip.compress(orjson.dumps(members), 3, mtime=0)).decode()
