"""Keeps track of the run, model call or tool call that the SDK is in."""

from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from typing import Any

from sanning_anchor import step

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


class Call(step):
    """A step, with what the wrappers inside it have learnt."""

    handled_error: BaseException | None = None
    """An exception that the SDK caught, and turned into a message for the model."""
    is_an_agent = False
    """True of a tool that `as_tool()` made."""


current_call: ContextVar[Call | None] = ContextVar("sanning_anchor_agents_call", default=None)


def is_recording() -> bool:
    return step().is_recorded


@contextmanager
def inside(call: Call) -> Iterator[None]:
    """Makes a started call the current one."""
    token = current_call.set(call)
    try:
        with call.inside():
            yield
    finally:
        current_call.reset(token)


@asynccontextmanager
async def started(call: Call) -> AsyncIterator[None]:
    """Starts the call, and ends it with the block. It does not become the current one."""
    await call.astart()
    try:
        yield
    except BaseException as error:
        await call.aend(error)
        raise
    await call.aend(call.handled_error)


@asynccontextmanager
async def recorded(call: Call) -> AsyncIterator[Call]:
    async with started(call):
        with inside(call):
            yield call
