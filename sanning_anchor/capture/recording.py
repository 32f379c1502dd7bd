"""`recording`: a block in which every run is recorded."""

from contextlib import ExitStack
from functools import cache
from importlib.util import find_spec
from typing import Any, cast

import sanning_anchor
from sanning_anchor.capture.handler import Handler
from sanning_anchor.capture.scope import entering
from sanning_anchor.recorder.anchorer import Anchorer


@cache
def _handler_class() -> type[Handler]:
    return sanning_anchor.AnchorCallbackHandler if find_spec("langchain_core") else Handler


class recording:
    """Records every `step` and LangChain run inside a `with` or `async with` block.

    It takes the options of `AnchorCallbackHandler`, yields the handler, and closes it at the end.
    It follows the context into tasks and LangChain's threads, but not into a thread of your own.
    """

    def __init__(self, anchorer: Anchorer, **handler_options: Any) -> None:
        self._handler = _handler_class()(anchorer, **handler_options)
        self._block = ExitStack()

    def __enter__(self) -> "sanning_anchor.AnchorCallbackHandler":
        self._block.enter_context(entering({self._handler: None}))
        self._block.enter_context(self._handler._attached())
        return cast("sanning_anchor.AnchorCallbackHandler", self._handler)

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._block.close()
        self._handler.__exit__(kind)

    async def __aenter__(self) -> "sanning_anchor.AnchorCallbackHandler":
        return self.__enter__()

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._block.close()
        await self._handler.__aexit__(kind)
