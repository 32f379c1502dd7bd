"""Lets a callback be a plain function to LangChain's sync caller and a coroutine to the other.

Neither kind alone will do. A plain function would hold the loop or a thread while fail-closed
waits. A coroutine would have its errors swallowed under `invoke`.
"""

import asyncio
from collections.abc import Coroutine, Generator
from types import CodeType, MethodType
from typing import Any, Protocol

from sanning_anchor.capture.fields import Fields

_MEMBERS = dict.fromkeys(("response", "output", "documents"), "outputs") | {"input_str": "input"}
"""The members of a content that are not called as LangChain calls their arguments."""


class Handles(Protocol):
    def _handle(self, event: str, given: Fields) -> None: ...

    def _ahandle(self, event: str, given: Fields) -> Coroutine[Any, Any, None]: ...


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

    def __init__(self, handler: Handles, callback: "Callback") -> None:
        self._handler = handler
        self._callback = callback
        self._will_be_awaited = False
        self.__annotations__ = {}

    @property
    def __code__(self) -> CodeType:
        self._will_be_awaited = True
        return _coroutine_function.__code__

    def __call__(self, *arguments: Any, **named: Any) -> Coroutine[Any, Any, None] | _Done:
        event, given = self._callback.event, self._callback.given(arguments, named)
        if self._will_be_awaited:
            return self._handler._ahandle(event, given)
        self._handler._handle(event, given)
        return _Done()


class Callback:
    """The handler's method for one event. `members` name its positional arguments."""

    def __init__(self, event: str, *members: str) -> None:
        def plain(handler: Handles, *arguments: Any, **named: Any) -> None:
            handler._handle(event, self.given(arguments, named))

        self.event, self._members, self._plain = event, members, plain

    def given(self, arguments: tuple[Any, ...], named: Fields) -> Fields:
        """All that one call was given, by name."""
        if len(arguments) < len(self._members):
            for name in named.keys() & _MEMBERS:
                if _MEMBERS[name] in self._members:
                    named[_MEMBERS[name]] = named.pop(name)
        return dict(zip(self._members, arguments), **named)  # noqa: B905

    def __get__(self, handler: Handles | None, owner: type | None = None) -> Any:
        if handler is None:
            return self._plain
        if asyncio._get_running_loop() is None:
            return MethodType(self._plain, handler)
        return _OnALoop(handler, self)


def callback(event: str, *members: str) -> Any:
    """A `Callback` that a type checker lets stand for a method."""
    return Callback(event, *members)
