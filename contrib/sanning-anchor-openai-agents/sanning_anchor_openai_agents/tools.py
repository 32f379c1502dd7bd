"""Records the calls of tools that run in this process, and hand-offs."""

import base64
import json
from contextlib import suppress
from typing import Any

from agents import RunHooks, ToolOutputFileContent, ToolOutputImage
from agents.mcp._compat import result_is_error
from agents.run_internal.run_steps import NextStepHandoff

from sanning_anchor_openai_agents.calls import (
    Arguments,
    Call,
    Keywords,
    current_call,
    ending,
    is_recording,
    recorded,
)


async def function(wrapped: Any, _: None, args: Arguments, kwargs: Keywords) -> Any:
    """A function tool, which is also what an MCP tool and an agent's `as_tool()` are."""
    if not is_recording():
        return await wrapped(*args, **kwargs)
    tool, call_id = kwargs["function_tool"], kwargs["context"].tool_call_id
    call = Call(tool.name, kind="tool", inputs=_parsed(kwargs["arguments"]), call_id=call_id)
    call.is_an_agent = tool._is_agent_tool
    async with recorded(call):
        result = await wrapped(*args, **kwargs)
        call.outputs, call.files = result.output, _inline_files(result.output)
    return result


async def action(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    """A shell, computer, patch or custom tool."""
    if not is_recording():
        return await wrapped(*args, **kwargs)
    asked = dict((kwargs.get("call") or kwargs["action"]).tool_call)
    call = Call(kind="tool", inputs=asked, call_id=asked.get("call_id"))
    token = current_call.set(call)
    try:
        async with ending(call):
            return await wrapped(*args, **kwargs | {"hooks": _ActionHooks(call, kwargs["hooks"])})
    finally:
        current_call.reset(token)


class _ActionHooks(RunHooks[Any]):
    """An action calls these only if its tool really runs, which it does not without approval."""

    def __init__(self, call: Call, given: RunHooks[Any]) -> None:
        self._call, self._given = call, given

    async def on_tool_start(self, context: Any, agent: Any, tool: Any) -> None:
        self._call.name = tool.name
        await self._call.astart()
        await self._given.on_tool_start(context, agent, tool)

    async def on_tool_end(self, context: Any, agent: Any, tool: Any, result: object) -> None:
        self._call.outputs = result
        await self._given.on_tool_end(context, agent, tool, result)


async def handoff(wrapped: Any, _: None, args: Arguments, kwargs: Keywords) -> Any:
    """The model asks for a hand-off as for a tool. Of several, the SDK takes only the first."""
    if not is_recording():
        return await wrapped(*args, **kwargs)
    asked = kwargs["run_handoffs"][0].tool_call
    inputs = _parsed(asked.arguments)
    async with recorded(
        Call(asked.name, kind="tool", inputs=inputs, call_id=asked.call_id)
    ) as call:
        result = await wrapped(*args, **kwargs)
        if isinstance(result.next_step, NextStepHandoff):
            call.handover = result.next_step.new_agent.name
            call.outputs = {"from": kwargs["public_agent"].name, "to": call.handover}
        else:
            call.error, call.outputs = "HandoffError", result.new_step_items[-1].output
    return result


def _note_error(error: BaseException) -> None:
    call = current_call.get()
    if call is not None and call.kind == "tool":
        call.handled_error = error


def note_function_error(wrapped: Any, _: None, args: Arguments, kwargs: Keywords) -> Any:
    _note_error(kwargs["error"])
    return wrapped(*args, **kwargs)


def note_action_error(wrapped: Any, _: None, args: Arguments, kwargs: Keywords) -> Any:
    _note_error(args[1])
    return wrapped(*args, **kwargs)


def note_timeout(wrapped: Any, error: Exception, args: Arguments, kwargs: Keywords) -> None:
    """By default the SDK makes this error only to word its message for the model."""
    wrapped(*args, **kwargs)
    _note_error(error)


def note_mcp_result(wrapped: Any, _: object, args: Arguments, kwargs: Keywords) -> Any:
    if (call := current_call.get()) is not None and result_is_error(kwargs["result"]):
        call.error = "ToolError"
    return wrapped(*args, **kwargs)


def _parsed(arguments: str) -> object:
    """The model's JSON, or its text if that is none."""
    try:
        return json.loads(arguments or "{}")
    except (ValueError, RecursionError):
        return arguments


def _inline_files(output: object) -> list[bytes]:
    """The files and images that a result carries in base64."""
    files = []
    for item in output if isinstance(output, list | tuple) else [output]:
        fields = dict(item) if isinstance(item, ToolOutputFileContent | ToolOutputImage) else item
        if isinstance(fields, dict) and fields.get("type") in ("file", "image"):
            data = fields.get("file_data") or fields.get("image_url")
            if isinstance(data, str):
                with suppress(ValueError):
                    files.append(base64.b64decode(data.rpartition(",")[2], validate=True))
    return files
