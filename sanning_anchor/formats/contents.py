"""Turns the contents that a batch stores back into the contents that its records commit to."""

from collections.abc import Container, Iterator
from typing import Literal, NamedTuple

from sanning_anchor.formats.batch import Batch


class Hidden(NamedTuple):
    """Stands for a content that the batch holds but that was not decoded."""

    reason: Literal["skipped", "base_missing", "damaged"]
    """`base_missing`: it builds on an earlier batch that was not decoded."""
    detail: str = ""


class Decoder:
    """Decodes the batches of one writer, given in order."""

    def contents(
        self, batch: Batch, runs: Container[str] | None = None
    ) -> Iterator[bytes | Hidden | None]:
        """The content of each entry, or None if none was kept.

        With `runs`, which holds run ids and the event ids of loose records, others may be skipped.
        """
        return (entry.content for entry in batch.entries)
