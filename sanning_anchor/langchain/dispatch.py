"""Lets a callback be a plain function to LangChain's sync caller and a coroutine to the other.

Neither kind alone will do. A plain function would hold the loop or a thread while fail-closed
waits. A coroutine would have its errors swallowed under `invoke`.
"""

import asyncio
from collections.abc import Callable, Coroutine, Generator
from types import CodeType, MethodType
from typing import Any, Protocol

Call = tuple[str, dict[str, Any]]
"""An event and what came with it."""


class Handles(Protocol):
    def _handle(self, call: Call) -> None: ...

    def _ahandle(self, call: Call) -> Coroutine[Any, Any, None]: ...


async def _coroutine_function() -> None: ...


class _Done:
    """What a plain call returns on a loop, in case it is awaited after all."""

    def __await__(self) -> Generator[None, None, None]:
        yield from ()


class _OnALoop:
    """One look-up of a callback on a thread whose loop is running, where either caller may be.

    Only the async caller asks whether it is a coroutine function, which `inspect` answers from
    `__code__`. Having been told that it is, that caller awaits what the call returns.
    """

    __name__ = "callback"
    __defaults__ = __kwdefaults__ = None

    def __init__(self, handler: Handles, describe: Callable[..., Call]) -> None:
        self._handler = handler
        self._describe = describe
        self._will_be_awaited = False
        self.__annotations__ = {}

    @property
    def __code__(self) -> CodeType:
        self._will_be_awaited = True
        return _coroutine_function.__code__

    def __call__(self, *arguments: Any, **given: Any) -> Coroutine[Any, Any, None] | _Done:
        call = self._describe(self._handler, *arguments, **given)
        if self._will_be_awaited:
            return self._handler._ahandle(call)
        self._handler._handle(call)
        return _Done()


class _Callback:
    def __init__(self, describe: Callable[..., Call]) -> None:
        def plain(handler: Handles, *arguments: Any, **given: Any) -> None:
            handler._handle(describe(handler, *arguments, **given))

        self._describe, self._plain = describe, plain

    def __get__(self, handler: Handles | None, owner: type | None = None) -> Any:
        if handler is None:
            return self._plain
        if asyncio._get_running_loop() is None:
            return MethodType(self._plain, handler)
        return _OnALoop(handler, self._describe)


def callback(describe: Callable[..., Call]) -> Any:
    """Makes a callback of a method that only says what happened."""
    return _Callback(describe)
