"""Every place where the SDK is wrapped. Check each one before allowing a newer SDK.

The SDK's `RunHooks` cannot do this job. They hear of no error, no retry and no call inside
`as_tool()`, and they run in tasks of their own, so a tool's step could not be the current one.
"""

from collections.abc import Callable
from typing import Any

from wrapt import FunctionWrapper, wrap_object

from sanning_anchor_openai_agents import models, runs, tools
from sanning_anchor_openai_agents.calls import is_recording

_ACTIONS = ("Computer", "LocalShell", "Shell", "CustomTool", "ApplyPatch")
_WRAPPERS: dict[str, Callable[..., Any]] = {
    "run:AgentRunner.run": runs.run,
    "run:start_streaming": runs.streamed_run,
    "models.openai_responses:OpenAIResponsesModel._fetch_response": models.note_response,
    "models.openai_chatcompletions:OpenAIChatCompletionsModel._fetch_response": (
        models.note_response
    ),
    "run_internal.tool_execution:_invoke_function_tool_with_metadata": tools.function,
    "tool:maybe_invoke_function_tool_failure_error_function": tools.note_function_error,
    "exceptions:ToolTimeoutError.__init__": tools.note_timeout,
    "mcp.util:MCPUtil._extract_custom_data": tools.note_mcp_result,
    **{f"run_internal.tool_actions:{each}Action.execute": tools.action for each in _ACTIONS},
    "run_internal.tool_actions:run_tool_start_hooks": tools.start_action,
    "run_internal.tool_actions:log_tool_action_error": tools.note_action_error,
    "run_internal.turn_resolution:execute_handoffs": tools.handoff,
}


def attach() -> None:
    """Each wrapper is called only where a step would be recorded."""
    places = {f"agents.{place}": wrapper for place, wrapper in _WRAPPERS.items()}
    places["openai.resources.responses:AsyncResponses.compact"] = models.compaction
    for place, wrapper in places.items():
        module, name = place.split(":")
        wrap_object(module, name, FunctionWrapper, (wrapper, is_recording))
    models.record_every_model()
