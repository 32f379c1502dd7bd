"""The public face of recording."""

import os
import time
import weakref
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from typing import Any, Self

from sanning_anchor._support.per_process import PerProcess
from sanning_anchor._support.retrying import remaining
from sanning_anchor.errors import IncompleteTrailError, UsageError
from sanning_anchor.formats import record
from sanning_anchor.formats.canonical import MAX_DEPTH, canonical
from sanning_anchor.formats.steps import is_step
from sanning_anchor.plugins.loading import Location
from sanning_anchor.plugins.protocols import ChainStore, LogStore, Signer, Witness
from sanning_anchor.recorder.named_chains import NamedChains
from sanning_anchor.recorder.outcome import Content, Outcome
from sanning_anchor.recorder.pipeline import Pipeline
from sanning_anchor.recorder.run_chain import INTERRUPTED
from sanning_anchor.recorder.settings import Settings, open_settings
from sanning_anchor.recorder.spool import Leftovers
from sanning_anchor.recorder.warning import logger
from sanning_anchor.recorder.workers import spawn

_MAX_CHAIN_NAME = 256


class _Resources:
    """All that closing needs, apart from the anchorer, so that a dropped one can be closed."""

    def __init__(self, settings: Settings, opened: ExitStack) -> None:
        self.settings = settings
        self.closed = False
        self.pipeline = PerProcess(self._new_pipeline)
        self.named_chains = PerProcess(self._new_named_chains)
        self._opened = opened
        self._pid = os.getpid()
        self._leftovers = None
        if settings.spool is not None and settings.log_store is not None:
            warnings = self.pipeline.get().warnings
            self._leftovers = Leftovers(
                settings.log_store, settings.spool, settings.agent_id, warnings
            )

    def _new_pipeline(self) -> Pipeline:
        pipeline = Pipeline(self.settings)
        pipeline.closed = self.closed
        return pipeline

    def _new_named_chains(self) -> NamedChains:
        if self.settings.chain_store is None:
            raise UsageError("a named chain needs a chain_store, and this anchorer has none")
        return NamedChains(self.pipeline.get(), self.settings.chain_store)

    def close(self) -> None:
        deadline = time.monotonic() + self.settings.timeout
        self.closed = True
        self.pipeline.get().close()
        if named_chains := self.named_chains.discard():
            named_chains.stop()
        if os.getpid() == self._pid:
            if self._leftovers:
                self._leftovers.close(deadline)
            with suppress(RuntimeError):
                # A pool may wait for a connection that hangs.
                spawn("close", self._opened.close).join(max(remaining(deadline), 0.1))

    def close_in_background(self) -> None:
        if not self.closed:
            spawn("close", self.close)


class Anchorer:
    """Signs records and stores them in the background. One serves a whole process.

    A store, signer or witness is an object or a URL; a plain path is a folder or a key file.
    Anything that cannot work raises `ConfigurationError` here. With no `api_key`, nothing is sent
    to a control plane. `timeout` bounds every wait, in seconds.
    """

    def __init__(
        self,
        *,
        environment: str,
        signer: Signer | Location,
        subject: Mapping[str, str],
        log_store: LogStore | Location | None = None,
        chain_store: ChainStore | Location | None = None,
        api_key: str | None = None,
        base_url: str | None = None,
        fail_closed: bool = False,
        timeout: float = 30,
        spool: LogStore | Location | None = None,
        witness: Witness | str | None = None,
        previous_signer: Signer | Location | None = None,
    ) -> None:
        with ExitStack() as opened:
            self._settings = open_settings(
                opened,
                environment=environment,
                signer=signer,
                subject=subject,
                log_store=log_store,
                chain_store=chain_store,
                api_key=api_key,
                base_url=base_url,
                fail_closed=fail_closed,
                timeout=timeout,
                spool=spool,
                witness=witness,
                previous_signer=previous_signer,
            )
            self._resources = _Resources(self._settings, opened.pop_all())
        weakref.finalize(self, self._resources.close_in_background).atexit = False

    @property
    def public_key(self) -> str:
        """The key to give to `verify`, in hex."""
        return self._settings.key.public_key

    @property
    def fail_closed(self) -> bool:
        return self._settings.fail_closed

    @property
    def gaps(self) -> list[Outcome]:
        """Every outcome of this process that is not in the trail."""
        return self._pipeline().ledger.gaps()

    def _pipeline(self) -> Pipeline:
        return self._resources.pipeline.get()

    def anchor(
        self,
        content: bytes,
        *,
        event_type: str = "event",
        metadata: Mapping[str, Any] | None = None,
        chain: str | None = None,
        case_id: str | None = None,
    ) -> Outcome:
        """Records `content`, waits for it, and returns its outcome, which may be a gap.

        `chain` names a chain that goes on across processes and never forks. Raises `UsageError`
        on bad arguments, and under `fail_closed` `IncompleteTrailError` on a gap.
        """
        if not isinstance(content, bytes | bytearray | memoryview):
            raise UsageError(f"content must be bytes, not {type(content).__name__}")
        encoded = _checked_metadata(event_type, metadata)
        if case_id is not None:
            record.check_identifier(case_id, "case_id")
        if chain is not None and not (
            isinstance(chain, str) and 0 < len(chain) <= _MAX_CHAIN_NAME and chain.isprintable()
        ):
            raise UsageError(f"chain must be a name of 1 to {_MAX_CHAIN_NAME} printable characters")
        hashed = Content.of(bytes(content))

        pipeline = self._pipeline()
        named_chains = self._resources.named_chains.get() if chain else None
        pipeline.make_room()
        deadline = time.monotonic() + self._settings.timeout
        outcome = Outcome(event_type, None, case_id)
        outcome.build(self._settings.agent_id, hashed, encoded, record.GENESIS, None)
        error = None
        try:
            if chain and named_chains and pipeline.expect(outcome):
                error = named_chains.link(outcome, hashed, encoded, chain, deadline)
            pipeline.submit(outcome, error)
        except BaseException:
            pipeline.submit(outcome, INTERRUPTED)
            raise
        pipeline.settle([outcome], remaining(deadline))
        if outcome.is_gap and self.fail_closed:
            raise IncompleteTrailError(
                f"the record is not in the trail: {outcome.error}", [outcome]
            )
        return outcome

    def flush(self) -> bool:
        """Writes what is pending now. False if some of it still is after `timeout` seconds."""
        pipeline = self._pipeline()
        return pipeline.wait(pipeline.ledger.pending(), self._settings.timeout)

    def close(self) -> list[Outcome]:
        """Settles what is pending, ends this writer, and returns the gaps. Close handlers first."""
        first_time = not self._resources.closed
        self._resources.close()
        gaps = self.gaps
        if gaps and first_time:
            logger.warning("closed with %d gaps; the last: %s", len(gaps), gaps[-1].error)
        return gaps

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return (
            f"Anchorer({self._settings.agent_id}, {self._settings.environment}, {self.public_key})"
        )


def _checked_metadata(event_type: str, metadata: Mapping[str, Any] | None) -> bytes:
    record.check_event_type(event_type)
    if metadata is None:
        return b"{}"
    if not isinstance(metadata, Mapping):
        raise UsageError(f"metadata must be a mapping, not {type(metadata).__name__}")
    if is_step(event_type, metadata):
        raise UsageError(
            "a langchain.* record with 'run' metadata is a step, which only a handler writes"
        )
    try:
        encoded = canonical(metadata, MAX_DEPTH)
    except UsageError as error:
        raise UsageError(f"metadata has {error}") from None
    record.check_metadata_length(encoded)
    return encoded
