"""Names the tools that a provider ran itself during a model call."""

from sanning_anchor.formats.replies.shapes import Members, items, members, name

_NAMED_BLOCKS = (
    *("mcp_call", "mcp_tool_use", "server_tool_use"),
    *("server_tool_call", "server_tool_call_chunk"),
)
_RUN_BY_THE_CALLER = ("tool_call", "invalid_tool_call", "function_call", "custom_tool_call")
_GROQ_NAMES = {"search": "web_search", "python": "code_interpreter"}


def _tool_in(block: Members) -> object:
    kind = name(block.get("type")) or ""
    if kind == "non_standard":
        block = members(block.get("value"))
        kind = name(block.get("type")) or ""
    if kind in _NAMED_BLOCKS:
        tool = members(block.get("extras")).get("tool_name") or block.get("name")
        return None if tool == "mcp_list_tools" else tool
    if kind == "executable_code":
        return "code_interpreter"
    # OpenAI gives a call that the caller must run a `call_id` to answer to.
    is_hosted = block.get("call_id") is None or block.get("execution") == "server"
    if kind.endswith("_call") and is_hosted and kind not in _RUN_BY_THE_CALLER:
        return kind.removesuffix("_call")
    return None


def hosted_tools(messages: list[Members]) -> list[str]:
    """Each tool once, in the order of its first use."""
    found: list[object] = []
    for message in messages:
        if type(content := message.get("content")) is not str:
            found += (_tool_in(members(block)) for block in items(content))
        if extra := members(message.get("additional_kwargs")):
            for block in items(extra.get("tool_outputs")):
                found.append(_tool_in(members(block)))
            for tool in map(members, items(extra.get("executed_tools"))):
                kind = name(tool.get("type")) or ""
                found.append(tool.get("name") or _GROQ_NAMES.get(kind, kind))
        grounding = members(message.get("response_metadata")).get("grounding_metadata")
        if grounding and members(grounding).get("web_search_queries"):
            found.append("google_search")
    return list(dict.fromkeys(filter(None, map(name, found)))) if found else []
