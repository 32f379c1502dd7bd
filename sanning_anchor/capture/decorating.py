"""Wraps a function of any of Python's four kinds so that each call is a step."""

import inspect
from collections.abc import AsyncGenerator, Callable, Generator
from functools import wraps
from typing import TYPE_CHECKING, Any

from sanning_anchor.capture.fields import Fields

if TYPE_CHECKING:
    from sanning_anchor.capture.step import step

_RECEIVERS = ("self", "cls")


def decorated(
    function: Callable[..., Any], step_for: Callable[[Fields], "step"]
) -> Callable[..., Any]:
    """`step_for` makes the step of one call from its arguments, by name.

    A generator's outputs are the list of what it yielded. Its step is the current one only while
    its own code runs, so that its consumer's steps do not lie within it.
    """
    signature = inspect.signature(function)

    def step_of(positional: tuple[Any, ...], named: Fields) -> "step":
        try:
            bound = signature.bind(*positional, **named)
        except TypeError:
            # The call itself will raise the same, with the function's name.
            return step_for({"args": positional, **named})
        bound.apply_defaults()
        return step_for({k: v for k, v in bound.arguments.items() if k not in _RECEIVERS})

    def plain(*positional: Any, **named: Any) -> Any:
        with step_of(positional, named) as call:
            call.outputs = function(*positional, **named)
        return call.outputs

    async def coroutine(*positional: Any, **named: Any) -> Any:
        async with step_of(positional, named) as call:
            call.outputs = await function(*positional, **named)
        return call.outputs

    def generator(*positional: Any, **named: Any) -> Generator[Any, Any, Any]:
        call = step_of(positional, named).start()
        call.outputs = []
        try:
            items = function(*positional, **named)
            advance, sent = items.send, None
            while True:
                with call.inside():
                    item = advance(sent)
                if call.is_recorded:
                    call.outputs.append(item)
                try:
                    advance, sent = items.send, (yield item)
                except BaseException as thrown:
                    advance, sent = items.throw, thrown
        except StopIteration as stop:
            call.end()
            return stop.value
        except BaseException as error:
            call.end(error)
            raise

    async def async_generator(*positional: Any, **named: Any) -> AsyncGenerator[Any, Any]:
        call = await step_of(positional, named).astart()
        call.outputs = []
        try:
            items = function(*positional, **named)
            advance, sent = items.asend, None
            while True:
                with call.inside():
                    item = await advance(sent)
                if call.is_recorded:
                    call.outputs.append(item)
                try:
                    advance, sent = items.asend, (yield item)
                except BaseException as thrown:
                    advance, sent = items.athrow, thrown
        except StopAsyncIteration:
            await call.aend()
        except BaseException as error:
            await call.aend(error)
            raise

    wrapper: Callable[..., Any] = plain
    if inspect.iscoroutinefunction(function):
        wrapper = coroutine
    elif inspect.isgeneratorfunction(function):
        wrapper = generator
    elif inspect.isasyncgenfunction(function):
        wrapper = async_generator
    return wraps(function)(wrapper)
