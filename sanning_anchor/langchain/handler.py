"""The callback handler. Each callback only names its event; `translation` does the rest."""

import sys
from collections.abc import Coroutine, Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables.config import var_child_runnable_config

from sanning_anchor._support.per_process import PerProcess
from sanning_anchor.capture import flow, scope
from sanning_anchor.capture.handler import Handler
from sanning_anchor.capture.runs import Step
from sanning_anchor.capture.submission import asubmit, submit
from sanning_anchor.formats.steps import LANGCHAIN
from sanning_anchor.langchain import ambient, conversions, pauses
from sanning_anchor.langchain.dispatch import Call, callback
from sanning_anchor.langchain.translation import Translator

_Base = BaseCallbackHandler
if not TYPE_CHECKING:
    # LangGraph tells only its own kind of handler that a run has paused.
    with suppress(ImportError):
        _Base = import_module("langgraph.callbacks").GraphCallbackHandler

_HEARS_OF_PAUSES = _Base is not BaseCallbackHandler


class AnchorCallbackHandler(Handler, _Base):
    """Records every step of the runs that it is passed to, as `config={"callbacks": [handler]}`.

    It takes the options of `Handler`. A server makes one for each request, all on one anchorer,
    or one for all requests with `shared=True`.
    """

    def _prepare(self) -> None:
        self.raise_error = self._anchorer.fail_closed
        runs = self._runs
        self._translator = PerProcess(lambda: Translator(runs.get(), _HEARS_OF_PAUSES))

    @property
    def run_inline(self) -> bool:  # type: ignore[override]
        """True, so that async callbacks run in the caller's context and cost no task each.

        But where any handler is inline, LangChain's async `on_llm_start` skips all the others.
        """
        caller = sys._getframe(1).f_code.co_qualname
        return not caller.startswith("AsyncCallbackManager.on_llm_start")

    def _attached(self) -> AbstractContextManager[None]:
        return ambient.attached(self)

    def _handle(self, call: Call) -> None:
        translator = self._translator.get()
        submit(translator.runs, LANGCHAIN + call[0], partial(translator.draft, self, *call))

    def _ahandle(self, call: Call) -> Coroutine[Any, Any, None]:
        translator = self._translator.get()
        return asubmit(translator.runs, LANGCHAIN + call[0], partial(translator.draft, self, *call))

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

    # These record nothing and never wait, so plain methods serve both kinds of caller.

    def on_interrupt(self, event: Any) -> None:
        self._translator.get().graph_paused(event)

    def on_resume(self, event: Any) -> None:
        self._translator.get().graph_resumed(event)

    def on_llm_new_token(self, token: Any, **given: Any) -> None:
        if stream := self._translator.get().stream_of(given.get("run_id")):
            stream.add_chunk(given.get("chunk"))


def _current_steps() -> Iterator[tuple[Handler, Step | None]]:
    """Our handlers of the LangChain step that is running, each with that step."""
    callbacks = (var_child_runnable_config.get() or {}).get("callbacks")
    run_id = getattr(callbacks, "parent_run_id", None)
    for handler in getattr(callbacks, "handlers", ()):
        if isinstance(handler, AnchorCallbackHandler):
            yield handler, handler._translator.get().steps.find(run_id)


conversions.register()
flow.readers.append(pauses.flow_of)
scope.frameworks.append(_current_steps)
