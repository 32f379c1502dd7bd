"""OpenAI's and Anthropic's APIs on loopback, enough for their real clients."""

import json
from contextlib import contextmanager

from tests.support.servers import Handler, serving

USAGE = {
    "prompt_tokens": 11,
    "completion_tokens": 7,
    "total_tokens": 18,
    "completion_tokens_details": {"reasoning_tokens": 3},
}
RESPONSE_COOKIE = "session=cookie-from-the-provider"


def _arguments(tool):
    return json.dumps(dict.fromkeys(tool["function"]["parameters"]["properties"], "4471"))


def _chat(request):
    """Calls every tool that it is offered, all at once; then answers."""
    tools = request.get("tools", []) if request["messages"][-1]["role"] != "tool" else []
    calls = [
        {
            "index": n,
            "id": f"call_{n}",
            "type": "function",
            "function": {"name": tool["function"]["name"], "arguments": _arguments(tool)},
        }
        for n, tool in enumerate(tools)
    ]
    message = {"role": "assistant", "content": None if calls else "Approved."}
    message |= {"tool_calls": calls} if calls else {}
    finish = "tool_calls" if calls else "stop"
    head = {"id": "chatcmpl-1", "created": 1, "model": "gpt-served", "system_fingerprint": "fp_1"}
    if not request.get("stream"):
        choices = [
            {"index": n, "message": message, "finish_reason": finish}
            for n in range(request.get("n", 1))
        ]
        return {**head, "object": "chat.completion", "choices": choices, "usage": USAGE}
    head["object"] = "chat.completion.chunk"
    return [
        {**head, "choices": [{"index": 0, "delta": message}]},
        {**head, "choices": [{"index": 0, "delta": {}, "finish_reason": finish}]},
        {**head, "choices": [], "usage": USAGE},
    ]


def _completion(request):
    choices = [{"index": 0, "text": "Approved.", "finish_reason": "stop"}]
    return {"id": "cmpl-1", "model": "gpt-served", "choices": choices, "usage": USAGE}


def _response(request):
    text = {"type": "output_text", "text": "Approved.", "annotations": []}
    item = {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed"}
    whole = {
        "id": "resp_1",
        "object": "response",
        "created_at": 1,
        "model": "gpt-served",
        "status": "completed",
        "output": [{**item, "content": [text]}],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
        "usage": {
            "input_tokens": 11,
            "output_tokens": 7,
            "total_tokens": 18,
            "input_tokens_details": {"cached_tokens": 0},
            "output_tokens_details": {"reasoning_tokens": 3},
        },
    }
    if not request.get("stream"):
        return whole
    place = {"item_id": "msg_1", "output_index": 0, "content_index": 0}
    return [
        {"type": "response.created", "response": {**whole, "status": "in_progress", "output": []}},
        {"type": "response.output_item.added", "output_index": 0, "item": {**item, "content": []}},
        {"type": "response.output_text.delta", **place, "delta": "Approved."},
        {"type": "response.completed", "response": whole},
    ]


def _message(request):
    usage = {"input_tokens": 11, "output_tokens": 7}
    head = {"id": "msg_1", "type": "message", "role": "assistant", "model": "claude-served"}
    if not request.get("stream"):
        content = [{"type": "text", "text": "Approved."}]
        return {**head, "content": content, "stop_reason": "end_turn", "usage": usage}
    delta = {"type": "text_delta", "text": "Approved."}
    return [
        {"type": "message_start", "message": {**head, "content": [], "usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": {"type": "text", "text": ""}},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": "end_turn"}, "usage": usage},
        {"type": "message_stop"},
    ]


_ENDPOINTS = {
    "chat/completions": _chat,
    "completions": _completion,
    "responses": _response,
    "messages": _message,
}


class _Provider(Handler):
    def do_POST(self):
        request, path = json.loads(self.body()), self.path.partition("?")[0]
        if request.get("model") == "refused":
            key = self.headers["Authorization"] or self.headers["X-Api-Key"]
            error = {"error": {"message": f"Incorrect API key: {key.removeprefix('Bearer ')}"}}
            return self.reply(
                401, json.dumps(error).encode(), headers={"Set-Cookie": RESPONSE_COOKIE}
            )
        answer = next(make for end, make in _ENDPOINTS.items() if path.endswith(end))(request)
        if isinstance(answer, dict):
            return self.reply(200, json.dumps(answer).encode())
        events = [
            (f"event: {each['type']}\n" if "type" in each else "") + f"data: {json.dumps(each)}\n\n"
            for each in answer
        ]
        return self.reply(200, "".join(events).encode(), "text/event-stream")


@contextmanager
def model_provider():
    with serving(_Provider) as url:
        yield url
