"""Attaches a handler to every LangChain run in a block, with no `callbacks=`."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.runnables.config import merge_configs, var_child_runnable_config
from langchain_core.tracers.context import register_configure_hook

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
def attached(handler: BaseCallbackHandler) -> Iterator[None]:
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
