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
from sanning_anchor.capture.fields import Fields
from sanning_anchor.capture.handler import Handler
from sanning_anchor.capture.runs import Step
from sanning_anchor.capture.submission import asubmit, submit
from sanning_anchor.formats.steps import LANGCHAIN
from sanning_anchor.langchain import ambient, conversions, pauses
from sanning_anchor.langchain.dispatch import callback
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

    def _handle(self, event: str, given: Fields) -> None:
        translator = self._translator.get()
        submit(translator.runs, LANGCHAIN + event, partial(translator.draft, self, event, given))

    def _ahandle(self, event: str, given: Fields) -> Coroutine[Any, Any, None]:
        translator = self._translator.get()
        drafting = partial(translator.draft, self, event, given)
        return asubmit(translator.runs, LANGCHAIN + event, drafting)

    on_chain_start = callback("chain_start", "serialized", "inputs")
    on_chain_end = callback("chain_end", "outputs")
    on_chain_error = callback("chain_error", "error")
    on_chat_model_start = callback("chat_model_start", "serialized", "messages")
    on_llm_start = callback("llm_start", "serialized", "prompts")
    on_llm_end = callback("llm_end", "outputs")
    on_llm_error = callback("llm_error", "error")
    on_tool_start = callback("tool_start", "serialized", "input")
    on_tool_end = callback("tool_end", "outputs")
    on_tool_error = callback("tool_error", "error")
    on_retriever_start = callback("retriever_start", "serialized", "query")
    on_retriever_end = callback("retriever_end", "outputs")
    on_retriever_error = callback("retriever_error", "error")
    on_agent_action = callback("agent_action", "action")
    on_agent_finish = callback("agent_finish", "finish")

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
