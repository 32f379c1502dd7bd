"""What a record says of a model call, through each provider's real client."""

import asyncio
from contextlib import nullcontext

import pytest
from langchain_core.caches import InMemoryCache
from langchain_core.callbacks import BaseCallbackHandler
from langchain_core.language_models import GenericFakeChatModel
from langchain_core.messages import AIMessage
from pydantic import BaseModel

from sanning_anchor import AnchorCallbackHandler
from tests.support import clients
from tests.support.clients import ANSWERS, answering, chat_chunk, client, server_sent
from tests.support.trail import stored_steps

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*in beta")
both_ways = pytest.mark.parametrize("streamed", [False, True], ids=["invoked", "streamed"])

COUNTS = {"input_tokens": 100, "output_tokens": 30}
READ = {"cache_read": {"input_tokens": 60}}
WRITTEN = {**COUNTS, **READ, "cache_creation": {"input_tokens": 10}}
REASONED = {**COUNTS, **READ, "reasoning": {"output_tokens": 20}}
REQUEST = {"model": "asked", "temperature": 0.5, "max_tokens": 50, "top_p": 0.9}
SEEDED = {**REQUEST, "seed": 7}


@pytest.fixture
def called(anchorer, store, no_warnings):
    """Makes one call, and returns the `gen_ai` of the record that ends it."""

    def call(name, answer, streamed=False, adapt=lambda model: model, fails=(), **options):
        with answering(answer) as url, AnchorCallbackHandler(anchorer) as handler:
            model, config = adapt(client(name, url, **options)), {"callbacks": [handler]}
            with pytest.raises(fails) if fails else nullcontext():
                list(model.stream("q", config)) if streamed else model.invoke("q", config)
        return stored_steps(store, "llm_error" if fails else "llm_end")[-1].metadata["gen_ai"]

    return call


def response(finish, **more):
    return {"finish_reasons": [finish], **more}


# The request, the response, and the usage. A client that drops a fact leaves it absent.
FACTS = {
    "chat": (SEEDED, response("length", model="served", id="id-1"), REASONED),
    "responses": (REQUEST, response("max_output_tokens", model="served", id="id-1"), REASONED),
    "anthropic": (REQUEST, response("max_tokens", model="served", id="id-1"), WRITTEN),
    "converse": (REQUEST, response("max_tokens"), WRITTEN),
    "bedrock": (REQUEST, response("max_tokens"), WRITTEN),
    "gemini": (SEEDED, response("MAX_TOKENS", model="served"), REASONED),
    "mistral": (SEEDED, response("length"), REASONED),
    "groq": (SEEDED, response("length"), REASONED),
    "ollama": (SEEDED, response("length", model="served"), COUNTS),
    "ollama completion": (SEEDED, response("length", model="served"), COUNTS),
}
STREAMED_FACTS = FACTS | {
    "chat": (SEEDED, response("length", model="served"), REASONED),
    "anthropic": (REQUEST, response("max_tokens", model="served"), WRITTEN),
    "mistral": (SEEDED, response("length", model="served"), COUNTS),
}


@both_ways
@pytest.mark.parametrize("name", ANSWERS)
def test_each_client(name, streamed, called):
    said = called(name, ANSWERS[name](streamed), streamed)
    expected = (STREAMED_FACTS if streamed else FACTS)[name]
    assert (said["request"], said["response"], said["usage"]) == expected


@both_ways
@pytest.mark.parametrize("tier", ["default", "priority", "flex", "scale"])
@pytest.mark.parametrize("name", ["chat", "responses"])
def test_each_service_tier(name, tier, streamed, called):
    answer = ANSWERS[name](streamed, service_tier=tier)
    assert called(name, answer, streamed, service_tier=tier)["usage"] == REASONED


@pytest.mark.parametrize(
    ("name", "bound", "changed"),
    [
        ("chat", {"max_tokens": 9, "seed": None}, {"max_tokens": 9, "seed": None}),
        ("chat", {"extra_body": {"top_p": 0.1}}, {"top_p": 0.1}),
        ("converse", {"model_id": "b", "maxTokens": 9}, {"model": "b", "max_tokens": 9}),
        ("gemini", {"generation_config": {"temperature": 1.5}}, {"temperature": 1.5}),
        ("groq", {"model": "b", "top_p": 0.1}, {"model": "b", "top_p": 0.1}),
        ("mistral", {"random_seed": 1}, {"seed": 1}),
        (
            "ollama",
            {"options": {"seed": 1, "num_predict": -1}},
            {"seed": 1, "temperature": None, "top_p": None, "max_tokens": None},
        ),
    ],
)
def test_bound_settings_override_the_clients(name, bound, changed, called):
    said = called(name, ANSWERS[name](False), adapt=lambda model: model.bind(**bound))
    expected = FACTS[name][0] | changed
    assert said["request"] == {key: value for key, value in expected.items() if value is not None}


def counted(read, written):
    usage = {"prompt_tokens": read, "completion_tokens": written}
    return {"usage": {key: count for key, count in usage.items() if count is not None}}


STREAMS = {
    "running totals": ([(100, 1), (100, 2), (100, 30)], COUNTS),
    "the totals twice": ([(100, 30), (100, 30)], COUNTS),
    "zeros until the end": ([(0, 0), (0, 0), (100, 30)], COUNTS),
    "input only at the end": ([(None, 1), (None, 2), (100, 30)], COUNTS),
    "input first, output last": ([(100, 0), (None, 30)], COUNTS),
    "totals or increments": ([(100, 1), (None, 2), (None, 3)], {"input_tokens": 100}),
    "output that falls": ([(100, 5), (100, 1)], {"input_tokens": 100}),
}


@pytest.mark.parametrize("name", ["chat", "mistral"])
@pytest.mark.parametrize("stream", STREAMS)
def test_a_stream_is_counted_as_its_provider_meant(stream, name, called):
    counts, usage = STREAMS[stream]
    chunks = [chat_chunk("a", "stop", **counted(*each)) for each in counts]
    said = called(name, server_sent(*chunks), streamed=True)
    assert (said["response"], said["usage"]) == (response("stop", model="served"), usage)


def test_the_last_of_two_finish_reasons_counts(called):
    chunks = [chat_chunk("a", each, system_fingerprint="fp") for each in ("tool_calls", "stop")]
    said = called("chat", server_sent(*chunks), streaming=True)
    assert said["response"] == response("stop", model="served")
    assert "usage" not in said


@pytest.mark.parametrize("version", ["v2", "v3"])
def test_running_totals_under_events(version, anchorer, store):
    async def run(model, config):
        events = model.astream_events("q", config, version=version)
        return await (await events) if version == "v3" else [each async for each in events]

    chunks = [chat_chunk("a", **counted(100, 1)), chat_chunk("b", "stop", **counted(100, 30))]
    with answering(server_sent(*chunks)) as url, AnchorCallbackHandler(anchorer) as handler:
        asyncio.run(run(client("chat", url), {"callbacks": [handler]}))
    assert stored_steps(store, "llm_end")[0].metadata["gen_ai"]["usage"] == COUNTS


@pytest.mark.parametrize("name", [each for each in ANSWERS if "ollama" not in each])
def test_each_client_passes_on_its_chunks_under_events(name, anchorer, store):
    class Chunks(BaseCallbackHandler):
        def on_llm_new_token(self, token, *, chunk=None, **options):
            usages.append(chunk.message.usage_metadata)

    usages = []
    with answering(ANSWERS[name](True)) as url, AnchorCallbackHandler(anchorer) as handler:
        config = {"callbacks": [handler, Chunks()]}
        assert client(name, url).stream_events("q", config, version="v3").output
    assert any(usages)
    assert stored_steps(store, "llm_end")[0].metadata["gen_ai"]["usage"] == STREAMED_FACTS[name][2]


@pytest.mark.parametrize(
    ("read", "total", "signed"), [(30, 60, 100), (200, 300, 270), (200, 230, 200)]
)
def test_the_input_includes_cached_tokens(read, total, signed, anchorer, store):
    usage = {"input_tokens": read, "output_tokens": 30, "total_tokens": total}
    usage["input_token_details"] = {"cache_read": 60, "cache_creation": 10}
    model = GenericFakeChatModel(messages=iter([AIMessage("a", usage_metadata=usage)]))
    with AnchorCallbackHandler(anchorer) as handler:
        model.invoke("q", {"callbacks": [handler]})
    assert stored_steps(store, "llm_end")[0].metadata["gen_ai"]["usage"]["input_tokens"] == signed


@both_ways
@pytest.mark.parametrize(
    ("given", "usage"),
    [
        (None, None),
        ({"total_tokens": 130}, None),
        ({"prompt_tokens": 100, "total_tokens": 130}, {"input_tokens": 100}),
        ({"prompt_tokens": 100, "completion_tokens": 0}, {**COUNTS, "output_tokens": 0}),
    ],
)
def test_a_missing_count_is_not_zero(given, usage, streamed, called):
    assert called("chat", clients.chat(streamed, usage=given), streamed).get("usage") == usage


def test_anthropics_input_that_the_client_dropped_is_not_zero(called):
    answer = clients.anthropic(True, last_usage={"output_tokens": 30})
    assert called("anthropic", answer, streamed=True)["usage"] == {"output_tokens": 30}


class Claim(BaseModel):
    amount: int


@pytest.mark.parametrize(
    ("name", "streamed"), [("chat", False), ("chat", True), ("responses", False)]
)
def test_a_reply_that_the_client_refused_is_counted(name, streamed, called):
    def structured(model):
        return model.with_structured_output(Claim)

    answer = ANSWERS[name](streamed)
    said = called(name, answer, streamed, structured, fails=Exception)
    assert said["response"] == FACTS[name][1]
    # The client leaves a stream at its finish reason, before it has read the usage.
    assert said.get("usage") == (None if streamed else REASONED)


def test_a_stream_that_was_cut_has_no_output_count(called):
    answer = server_sent(chat_chunk("a", **counted(100, 1)), {"error": {"message": "overloaded"}})
    said = called("chat", answer, streamed=True, fails=Exception)
    assert (said.get("response"), said["usage"]) == (None, {"input_tokens": 100})


def test_a_refused_call_states_no_reply(called):
    body = {"id": "request-1", "model": "asked", "status": "failed", "error": {"message": "no"}}
    assert called("chat", clients.whole(body, 400), fails=Exception).keys() == {"request"}


SEARCH = {"type": "web_search_call", "id": "ws", "status": "completed"}
SEARCH |= {"action": {"type": "search", "query": "q"}}
OPENAI_ITEMS = [
    {"type": "mcp_list_tools", "id": "l", "server_label": "crm", "tools": []},
    {"type": "mcp_call", "id": "m", "server_label": "crm", "name": "delete", "arguments": "{}"},
    {"type": "mcp_approval_request", "id": "a", "server_label": "crm", "name": "not_yet"},
    SEARCH,
    {**SEARCH, "id": "ws2"},
    {"type": "function_call", "id": "f", "call_id": "c", "name": "ours", "arguments": "{}"},
    {"type": "computer_call", "id": "k", "call_id": "d", "status": "completed"},
]
ANTHROPIC_BLOCKS = [
    {"type": "mcp_tool_use", "id": "m", "name": "delete", "server_name": "crm", "input": {}},
    {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {}},
    {"type": "tool_use", "id": "t", "name": "ours", "input": {}},
]
NOVA = {"toolUseId": "s", "name": "nova_grounding", "input": {}, "type": "server_tool_use"}
CODE = {"executableCode": {"language": "PYTHON", "code": "1"}}
GROUNDING = {"groundingMetadata": {"webSearchQueries": ["q"]}}
EXECUTED = {"executed_tools": [{"index": 0, "type": "search", "arguments": "{}"}]}
HOSTED = {
    "responses": (lambda way: clients.responses(way, OPENAI_ITEMS), ["delete", "web_search"]),
    "anthropic": (lambda way: clients.anthropic(way, ANTHROPIC_BLOCKS), ["delete", "web_search"]),
    "converse": (lambda way: clients.converse(way, [{"toolUse": NOVA}]), ["nova_grounding"]),
    "groq": (lambda way: clients.groq(way, EXECUTED), ["web_search"]),
    "gemini": (
        lambda way: clients.gemini(way, [CODE], **GROUNDING),
        ["code_interpreter", "google_search"],
    ),
}


@both_ways
@pytest.mark.parametrize("output_version", [None, "v0", "v1"])
@pytest.mark.parametrize("name", HOSTED)
def test_tools_that_the_provider_ran(name, output_version, streamed, called):
    answer, tools = HOSTED[name]
    said = called(name, answer(streamed), streamed, output_version=output_version)
    assert said["response"]["hosted_tools"] == tools


def test_a_hit_in_the_cache_is_marked_and_has_no_tokens_or_tools(anchorer, store):
    answer = clients.responses(False, [SEARCH])
    with answering(answer) as url, AnchorCallbackHandler(anchorer) as handler:
        model = client("responses", url, cache=InMemoryCache())
        for _ in range(2):
            model.invoke("q", {"callbacks": [handler]})
    paid, hit = (step.metadata["gen_ai"] for step in stored_steps(store, "llm_end"))
    reply = FACTS["responses"][1]
    assert (paid["response"], paid["usage"]) == (
        {**reply, "hosted_tools": ["web_search"]},
        REASONED,
    )
    assert (hit["response"], hit.get("usage")) == ({**reply, "cached": True}, None)


def test_a_garbled_reply_from_the_cache_is_mended(called):
    answer = server_sent(chat_chunk("a", "stop"), chat_chunk("", "stop"))

    def warmed(model):
        model.invoke("q")
        return model

    said = called("chat", answer, adapt=warmed, streaming=True, cache=InMemoryCache())
    assert said["response"] == response("stop", model="served", cached=True)


def test_a_batch_that_repeats_a_prompt_pays_once(anchorer, store):
    with answering(clients.chat(False)) as url, AnchorCallbackHandler(anchorer) as handler:
        model = client("chat", url, cache=InMemoryCache())
        model.generate([model._convert_input("q").to_messages()] * 2, callbacks=[handler])
    ends = [step.metadata["gen_ai"] for step in stored_steps(store, "llm_end")]
    assert [each.get("usage") for each in ends] == [REASONED, None]
