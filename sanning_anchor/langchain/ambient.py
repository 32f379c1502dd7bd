"""Recording with no `callbacks=`."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables.config import merge_configs, var_child_runnable_config
from langchain_core.tracers.context import register_configure_hook

from sanning_anchor.langchain.handler import AnchorCallbackHandler
from sanning_anchor.recorder.anchorer import Anchorer

_hooks: list[ContextVar[BaseCallbackHandler | None]] = []


def _free_hook() -> ContextVar[BaseCallbackHandler | None]:
    """A hook holds one handler, so nested blocks take one each."""
    for hook in _hooks:
        if hook.get() is None:
            return hook
    hook = ContextVar("sanning_anchor_handler", default=None)
    register_configure_hook(hook, inheritable=True)
    _hooks.append(hook)
    return hook


@contextmanager
def _attached(handler: AnchorCallbackHandler) -> Iterator[None]:
    """LangChain finds it by the hook; LangGraph reports a pause only to those in the config."""
    hook = _free_hook()
    ambient = var_child_runnable_config.get()
    hooked = hook.set(handler)
    callbacks = merge_configs(ambient, {"callbacks": [handler]})["callbacks"]
    configured = var_child_runnable_config.set({**(ambient or {}), "callbacks": callbacks})
    try:
        yield
    finally:
        # An abandoned generator leaves its block in another context, with nothing to undo there.
        with suppress(ValueError):
            var_child_runnable_config.reset(configured)
            hook.reset(hooked)


class recording:
    """Records every LangChain run inside a `with` or `async with` block, and yields the handler.

    It follows the context into tasks and LangChain's threads, but not into a thread of your own.
    """

    def __init__(self, anchorer: Anchorer, **handler_options: Any) -> None:
        self._handler = AnchorCallbackHandler(anchorer, **handler_options)
        self._attachment = _attached(self._handler)

    def __enter__(self) -> AnchorCallbackHandler:
        self._attachment.__enter__()
        return self._handler

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._attachment.__exit__(None, None, None)
        self._handler.__exit__(kind)

    async def __aenter__(self) -> AnchorCallbackHandler:
        return self.__enter__()

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._attachment.__exit__(None, None, None)
        await self._handler.__aexit__(kind)
