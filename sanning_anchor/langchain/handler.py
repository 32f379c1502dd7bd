"""The callback handler."""

import asyncio
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, Self

from langchain_core.callbacks import BaseCallbackHandler

from sanning_anchor._support.per_process import PerProcess
from sanning_anchor.capture.collector import is_collecting
from sanning_anchor.errors import ConfigurationError, IncompleteTrailError
from sanning_anchor.formats.record import check_identifier
from sanning_anchor.langchain.dispatch import Call, callback
from sanning_anchor.langchain.fail_closed import Guard
from sanning_anchor.langchain.files import FileReader
from sanning_anchor.langchain.promoted import text
from sanning_anchor.langchain.runs import Runs
from sanning_anchor.recorder.anchorer import Anchorer
from sanning_anchor.recorder.outcome import Outcome
from sanning_anchor.recorder.warning import logger

_Base = BaseCallbackHandler
if not TYPE_CHECKING:
    # LangGraph tells only its own kind of handler that a run has paused.
    with suppress(ImportError):
        _Base = import_module("langgraph.callbacks").GraphCallbackHandler


class AnchorCallbackHandler(_Base):
    """Records every step of the runs that it is passed to, as `config={"callbacks": [handler]}`.

    It answers only for its own records, so a server makes one for each request, all on one
    anchorer. Use it as a context manager, or call `close()`.
    """

    def __init__(
        self,
        anchorer: Anchorer,
        *,
        artifacts: Mapping[str, Any] | None = None,
        record_names: bool = True,
        agent_version: str | None = None,
        case_id: str | None = None,
    ) -> None:
        if not isinstance(anchorer, Anchorer):
            raise ConfigurationError(f"a handler needs an Anchorer, not {type(anchorer).__name__}")
        version = text(agent_version)
        if agent_version is not None and version is None:
            raise ConfigurationError(f"agent_version must be text, not {agent_version!r:.60}")
        if case_id is not None:
            check_identifier(case_id, "case_id", ConfigurationError)
        files = FileReader(artifacts)
        self.raise_error = anchorer.fail_closed
        self._anchorer = anchorer
        self._runs = PerProcess(
            lambda: Runs(anchorer._pipeline(), files, record_names, version, case_id)
        )
        self._guard = Guard() if anchorer.fail_closed else None

    @property
    def results(self) -> list[Outcome]:
        """An outcome for each slot, in order."""
        return list(self._runs.get().results)

    @property
    def gaps(self) -> list[Outcome]:
        """The outcomes that are not in the trail."""
        return [outcome for outcome in self.results if outcome.is_gap]

    @property
    def chain_gaps(self) -> list[Outcome]:
        """Those of the anchorer's gaps that are this handler's."""
        own = {outcome.event_id for outcome in self.gaps}
        return [gap for gap in self._anchorer.gaps if gap.event_id in own] if own else []

    @property
    def is_complete(self) -> bool:
        """Whether every record so far is in the trail. False while any is pending."""
        return all(outcome.status in ("delivered", "buffered") for outcome in self.results)

    def close(self, raise_on_gaps: bool = True) -> list[Outcome]:
        """Closes open runs, waits for this handler's records, and returns the results."""
        runs = self._runs.get()
        if is_collecting():
            # The block was in a generator that has been abandoned.
            runs.put_off.add(partial(self.close, raise_on_gaps=False))
            return self.results
        runs.close_all()
        runs.pipeline.settle(self.results)
        return self._report(raise_on_gaps)

    async def aclose(self, raise_on_gaps: bool = True) -> list[Outcome]:
        """`close()` that holds neither the event loop nor a thread."""
        runs = self._runs.get()
        runs.close_all()
        await runs.pipeline.asettle(self.results)
        return self._report(raise_on_gaps)

    def _report(self, raise_on_gaps: bool) -> list[Outcome]:
        results = self.results
        if gaps := [outcome for outcome in results if outcome.is_gap]:
            if self._guard:
                self._guard.note(gaps)
            message = f"{len(gaps)} of {len(results)} records are not in the trail: {gaps[0].error}"
            if raise_on_gaps:
                raise IncompleteTrailError(message, gaps)
            logger.warning("%s", message)
        return results

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self.close(raise_on_gaps=kind is None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        await self.aclose(raise_on_gaps=kind is None)

    def __deepcopy__(self, memo: object) -> Self:
        """A copied model or config reports to the same handler."""
        return self

    def _handle(self, call: Call) -> None:
        if call is None:
            return
        runs = self._runs.get()
        if is_collecting():
            runs.put_off.add(partial(self._handle, call))
            return
        runs.pipeline.make_room()
        if self._guard is None:
            runs.record(*call)
        elif attempt := self._guard.admit(runs, *call):
            runs.pipeline.settle(attempt.to_await(runs.record(*call)))
            attempt.conclude()

    async def _ahandle(self, call: Call) -> None:
        """Waits for a store without holding the event loop, and reads files on a thread."""
        if call is None:
            return
        runs = self._runs.get()
        await runs.pipeline.amake_room()
        attempt = self._guard and self._guard.admit(runs, *call)
        if self._guard and not attempt:
            return
        if runs.may_read_files(*call):
            outcomes = await asyncio.to_thread(runs.record, *call)
        else:
            outcomes = runs.record(*call)
        if attempt:
            await runs.pipeline.asettle(attempt.to_await(outcomes))
            attempt.conclude()

    @callback
    def on_chain_start(self, serialized: Any, inputs: Any, **given: Any) -> Call:
        return "chain_start", {"serialized": serialized, "inputs": inputs, **given}

    @callback
    def on_chain_end(self, outputs: Any, **given: Any) -> Call:
        return "chain_end", {"outputs": outputs, **given}

    @callback
    def on_chain_error(self, error: BaseException, **given: Any) -> Call:
        return "chain_error", {"error": error, **given}

    @callback
    def on_chat_model_start(self, serialized: Any, messages: Any, **given: Any) -> Call:
        return "chat_model_start", {"serialized": serialized, "messages": messages, **given}

    @callback
    def on_llm_start(self, serialized: Any, prompts: Any, **given: Any) -> Call:
        return "llm_start", {"serialized": serialized, "prompts": prompts, **given}

    @callback
    def on_llm_end(self, response: Any, **given: Any) -> Call:
        return "llm_end", {"outputs": response, **given}

    @callback
    def on_llm_error(self, error: BaseException, **given: Any) -> Call:
        return "llm_error", {"error": error, **given}

    @callback
    def on_tool_start(self, serialized: Any, input_str: str, **given: Any) -> Call:
        return "tool_start", {"serialized": serialized, "input": input_str, **given}

    @callback
    def on_tool_end(self, output: Any, **given: Any) -> Call:
        return "tool_end", {"outputs": output, **given}

    @callback
    def on_tool_error(self, error: BaseException, **given: Any) -> Call:
        return "tool_error", {"error": error, **given}

    @callback
    def on_retriever_start(self, serialized: Any, query: str, **given: Any) -> Call:
        return "retriever_start", {"serialized": serialized, "query": query, **given}

    @callback
    def on_retriever_end(self, documents: Any, **given: Any) -> Call:
        return "retriever_end", {"outputs": documents, **given}

    @callback
    def on_retriever_error(self, error: BaseException, **given: Any) -> Call:
        return "retriever_error", {"error": error, **given}

    @callback
    def on_agent_action(self, action: Any, **given: Any) -> Call:
        return "agent_action", {"action": action, **given}

    @callback
    def on_agent_finish(self, finish: Any, **given: Any) -> Call:
        return "agent_finish", {"finish": finish, **given}

    @callback
    def on_interrupt(self, event: Any) -> Call:
        self._runs.get().set_paused(event.run_id, True)
        return None

    @callback
    def on_resume(self, event: Any) -> Call:
        self._runs.get().set_paused(event.run_id, False)
        return None

    # Not recorded. The inherited ones would cost `astream` a trip to a thread for each token.
    on_llm_new_token = on_stream_event = callback(lambda *arguments, **given: None)
