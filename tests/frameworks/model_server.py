"""OpenAI's two APIs on loopback, with replies that a test has scripted."""

import itertools
import json
import threading
from collections import defaultdict
from contextlib import contextmanager
from typing import NamedTuple

from tests.support.providers import USAGE
from tests.support.servers import Handler, serving

API_KEY = "an0ddlyShapedSecret"
HANG = object()
"""A reply that does not come."""

_RESPONSES_USAGE = {
    "input_tokens": 11,
    "output_tokens": 7,
    "total_tokens": 18,
    "input_tokens_details": {"cached_tokens": 0},
    "output_tokens_details": {"reasoning_tokens": 3},
}


class Call(NamedTuple):
    tool: str
    args: dict
    id: str = "call_1"


class Script:
    """A reply is text, a `Call`, a list of calls or of raw items, an HTTP status, or `HANG`."""

    def __init__(self):
        self.url = None
        self.replies = defaultdict(list)
        self.requests = []
        self.gives_usage = True
        self.numbers = itertools.count(1)
        self.is_hanging = threading.Event()
        self.is_over = threading.Event()

    def say(self, *replies, model="asked"):
        self.replies[model] += replies


def _chat(request, reply, head, has_usage):
    message = {"role": "assistant", "content": reply}
    if not isinstance(reply, str):
        message["content"] = None
        message["tool_calls"] = [
            {"index": n, "id": call.id, "type": "function"}
            | {"function": {"name": call.tool, "arguments": json.dumps(call.args)}}
            for n, call in enumerate(reply)
        ]
    finish = {"index": 0, "finish_reason": "stop" if isinstance(reply, str) else "tool_calls"}
    usage = {"usage": USAGE} if has_usage else {}
    head |= {"created": 1, "object": "chat.completion"}
    if not request.get("stream"):
        return head | {"choices": [finish | {"message": message}]} | usage
    head["object"] += ".chunk"
    return [
        head | {"choices": [{"index": 0, "delta": message}]},
        head | {"choices": [finish | {"delta": {}}]},
        head | {"choices": []} | usage,
    ]


def _item(call):
    if not isinstance(call, Call):
        return call
    named = {"type": "function_call", "id": f"fc_{call.id}", "call_id": call.id, "name": call.tool}
    return named | {"arguments": json.dumps(call.args)}


def _responses(request, reply, head, has_usage):
    if isinstance(reply, str):
        content = [{"type": "output_text", "text": reply, "annotations": []}]
        reply = [{"type": "message", "id": "msg_1", "role": "assistant", "content": content}]
    whole = head | {
        "object": "response",
        "created_at": 1,
        "status": "completed",
        "output": [{"status": "completed"} | _item(each) for each in reply],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": request.get("tools", []),
        "usage": _RESPONSES_USAGE if has_usage else None,
    }
    if not request.get("stream"):
        return whole
    return [
        {"type": "response.created", "response": whole | {"status": "in_progress", "output": []}},
        {"type": "response.completed", "response": whole},
    ]


class _Model(Handler):
    def do_POST(self):
        script, request = self.server.state, json.loads(self.body())
        script.requests.append(request)
        reply = script.replies[request["model"]].pop(0)
        if reply is HANG:
            script.is_hanging.set()
            script.is_over.wait()
            self.close_connection = True
            return None
        if isinstance(reply, int):
            key = self.headers["Authorization"].removeprefix("Bearer ")
            return self.reply(reply, json.dumps({"error": {"message": f"No, {key}."}}).encode())
        if self.path.endswith("/compact"):
            summary = {"type": "compaction", "id": "cmp_1", "encrypted_content": reply}
            reply = [summary]
        answer = (_responses if "/responses" in self.path else _chat)(
            request,
            [reply] if isinstance(reply, Call) else reply,
            {"id": f"reply-{next(script.numbers)}", "model": "served"},
            script.gives_usage,
        )
        if isinstance(answer, dict):
            return self.reply(200, json.dumps(answer).encode())
        events = "".join(f"data: {json.dumps(each)}\n\n" for each in answer)
        return self.reply(200, events.encode(), "text/event-stream")


@contextmanager
def scripted_model():
    script = Script()
    with serving(_Model, script) as script.url:
        try:
            yield script
        finally:
            script.is_over.set()
