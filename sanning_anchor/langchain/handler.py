"""The callback handler."""

import asyncio
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from typing import TYPE_CHECKING, Any, Self

from langchain_core.callbacks import BaseCallbackHandler

from sanning_anchor.errors import ConfigurationError, IncompleteTrailError
from sanning_anchor.formats.record import check_identifier
from sanning_anchor.formats.steps import PREFIX
from sanning_anchor.langchain.files import FileReader
from sanning_anchor.langchain.promoted import Fields, text
from sanning_anchor.langchain.runs import Runs
from sanning_anchor.per_process import PerProcess
from sanning_anchor.recorder.anchorer import Anchorer
from sanning_anchor.recorder.outcome import Outcome
from sanning_anchor.recorder.trouble import logger
from sanning_anchor.redaction import describe

_Base = BaseCallbackHandler
if not TYPE_CHECKING:
    # LangGraph tells only its own kind of handler that a run has paused.
    with suppress(ImportError):
        _Base = import_module("langgraph.callbacks").GraphCallbackHandler

_Record = Callable[[Runs, str, object, object, Fields], list[Outcome]]


class AnchorCallbackHandler(_Base):
    """Records every step of the runs that it is passed to, as `config={"callbacks": [handler]}`.

    It answers only for its own records, so a server makes one for each request, all on one
    anchorer. Use it as a context manager, or call `close()`.
    """

    # LangChain calls a plain handler from its executor under `ainvoke`, so the loop never waits
    # for us. An async handler's errors would be swallowed, and an inline one disturbs the others.
    run_inline = False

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
            check_identifier(case_id, "case_id")
        files = FileReader(artifacts)
        self.raise_error = anchorer.fail_closed
        self._anchorer = anchorer
        self._runs = PerProcess(
            lambda: Runs(anchorer._pipeline(), files, record_names, version, case_id)
        )
        self._stop: IncompleteTrailError | None = None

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
        runs.close_all()
        runs.pipeline.settle(self.results)
        return self._report(raise_on_gaps)

    async def aclose(self, raise_on_gaps: bool = True) -> list[Outcome]:
        """`close()` that holds neither the event loop nor a thread."""
        runs, loop, settled = self._runs.get(), asyncio.get_running_loop(), asyncio.Event()
        runs.close_all()
        results = self.results

        def wake() -> None:
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(settled.set)

        if runs.pipeline.watch(results, wake):
            try:
                async with asyncio.timeout(runs.pipeline.settings.timeout):
                    await settled.wait()
            except TimeoutError:
                runs.pipeline.expire(results)
        return self._report(raise_on_gaps)

    def _report(self, raise_on_gaps: bool) -> list[Outcome]:
        results = self.results
        if gaps := [outcome for outcome in results if outcome.is_gap]:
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

    def _record(self, record: _Record, event: str, given: Fields) -> None:
        """Never raises. Under fail-closed it waits, and stops the handler on a loss."""
        runs = self._runs.get()
        try:
            runs.pipeline.make_room()
            outcomes = record(
                runs, event, given.pop("run_id"), given.pop("parent_run_id", None), given
            )
        except Exception as error:
            outcomes = [Outcome(PREFIX + event, None, runs.case_id)]
            runs.results += outcomes
            runs.pipeline.submit(outcomes[0], f"the callback failed: {describe(error)}")
        if self.raise_error and self._stop is None:
            runs.pipeline.settle(outcomes)
            gaps = [outcome for outcome in outcomes if outcome.is_gap]
            if gaps and self._stop is None:
                self._stop = IncompleteTrailError(
                    f"{gaps[0].event_type} is not in the trail, so no further step may start: "
                    f"{gaps[0].error}. This handler stays stopped; "
                    "construct a new handler for a new run",
                    gaps,
                )

    def _start(self, event: str, given: Fields) -> None:
        """Raises at every start once stopped, since LangChain's retries swallow a single error."""
        if self._stop is None:
            run_id = given.get("run_id")
            self._record(Runs.start, event, given)
            if self._stop is None:
                return
            self._runs.get().abandon(run_id, self._stop)
        raise self._stop.with_traceback(None)

    def _end(self, event: str, given: Fields, record: _Record = Runs.end) -> None:
        """Raises only at a root's end: a tool that worked must not look failed and be run again."""
        if not self.raise_error:
            return self._record(record, event, given)
        step = self._runs.get().steps.get(given.get("run_id"))
        if step is not None or self._stop is None:
            self._record(record, event, given)
        ends_root = step is not None and step.is_root and event.endswith("_end")
        if self._stop is not None and ends_root:
            raise self._stop.with_traceback(None)
        return None

    def on_chain_start(self, serialized: Fields | None, inputs: Any, **given: Any) -> None:
        self._start("chain_start", {"serialized": serialized, "inputs": inputs, **given})

    def on_chain_end(self, outputs: Any, **given: Any) -> None:
        self._end("chain_end", {"outputs": outputs, **given})

    def on_chain_error(self, error: BaseException, **given: Any) -> None:
        self._end("chain_error", {"error": error, **given})

    def on_chat_model_start(self, serialized: Fields | None, messages: Any, **given: Any) -> None:
        self._start("chat_model_start", {"serialized": serialized, "messages": messages, **given})

    def on_llm_start(self, serialized: Fields | None, prompts: list[str], **given: Any) -> None:
        self._start("llm_start", {"serialized": serialized, "prompts": prompts, **given})

    def on_llm_end(self, response: Any, **given: Any) -> None:
        self._end("llm_end", {"outputs": response, **given})

    def on_llm_error(self, error: BaseException, **given: Any) -> None:
        self._end("llm_error", {"error": error, **given})

    def on_tool_start(self, serialized: Fields | None, input_str: str, **given: Any) -> None:
        self._start("tool_start", {"serialized": serialized, "input": input_str, **given})

    def on_tool_end(self, output: Any, **given: Any) -> None:
        self._end("tool_end", {"outputs": output, **given})

    def on_tool_error(self, error: BaseException, **given: Any) -> None:
        self._end("tool_error", {"error": error, **given})

    def on_retriever_start(self, serialized: Fields | None, query: str, **given: Any) -> None:
        self._start("retriever_start", {"serialized": serialized, "query": query, **given})

    def on_retriever_end(self, documents: Any, **given: Any) -> None:
        self._end("retriever_end", {"outputs": documents, **given})

    def on_retriever_error(self, error: BaseException, **given: Any) -> None:
        self._end("retriever_error", {"error": error, **given})

    def on_agent_action(self, action: Any, **given: Any) -> None:
        self._end("agent_action", {"action": action, **given}, Runs.note)

    def on_agent_finish(self, finish: Any, **given: Any) -> None:
        self._end("agent_finish", {"finish": finish, **given}, Runs.note)

    def on_interrupt(self, event: Any) -> None:
        self._runs.get().set_paused(event.run_id, True)

    def on_resume(self, event: Any) -> None:
        self._runs.get().set_paused(event.run_id, False)
