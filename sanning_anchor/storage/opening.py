"""Opens a store that is expected to exist."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from sanning_anchor._support.redaction import redact
from sanning_anchor.errors import UsageError
from sanning_anchor.plugins import loading
from sanning_anchor.plugins.protocols import BatchRef, ChainStore, LogStore, Selection
from sanning_anchor.storage.layout import BATCH_LAYOUT
from sanning_anchor.storage.object_backed import ObjectBackedStore
from sanning_anchor.storage.plain import PlainLayout

Progress = Callable[[int, int], object]
"""Called with how much is done, and how much there is."""

StoreLike = loading.Location | LogStore


@dataclass(frozen=True)
class OpenStore:
    """All that one location holds."""

    logs: LogStore
    chains: ChainStore | None
    plain: PlainLayout | None
    marker: bytes | None


@contextmanager
def open_existing(target: StoreLike, may_be_empty: bool = False) -> Iterator[OpenStore]:
    """Raises `UsageError` if there is no store there."""
    with ExitStack() as opened:
        logs = opened.enter_context(
            loading.closing_if_opened(loading.open_log_store(target), target)
        )
        chains = loading.chain_store_beside(logs, target)
        if chains is not None:
            opened.enter_context(loading.closing_if_opened(chains, logs))
        marker = plain = None
        if isinstance(logs, ObjectBackedStore):
            marker, plain = BATCH_LAYOUT.read_marker(logs.objects), PlainLayout.find(logs.objects)
            if not (may_be_empty or marker is not None or plain or any(logs.find(Selection()))):
                raise UsageError(f"there is no store at {redact(str(logs.objects))}")
        yield OpenStore(logs, chains, plain, marker)


def overlooked(logs: LogStore, selection: Selection, listed: Iterable[BatchRef]) -> list[BatchRef]:
    """What a listing missed: one made during writing can show a batch, yet not the one before."""
    seen = set(listed)
    last = dict(sorted((ref.writer, ref.number) for ref in seen))
    earlier = (ref for ref in logs.find(selection) if ref.number < last.get(ref.writer, 0))
    return [ref for ref in earlier if ref not in seen]
