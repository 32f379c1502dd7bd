import uuid

import pytest
from langchain_anthropic import ChatAnthropic
from langchain_openai import AzureChatOpenAI, ChatOpenAI, OpenAI
from opentelemetry.sdk.trace import TracerProvider

from sanning_anchor import AnchorCallbackHandler, ConfigurationError, __version__
from tests.support.agents import QUESTION, Scripted, agent_with
from tests.support.trail import record, stored_steps

SETTINGS = {"api_key": "k", "temperature": 0.5, "max_tokens": 50, "top_p": 0.9}
REQUEST = {"model": "asked", "temperature": 0.5, "max_tokens": 50, "top_p": 0.9}
USAGE = {"input_tokens": 11, "output_tokens": 7}
REASONED = {**USAGE, "reasoning": {"output_tokens": 3}}
CHAT = {"model": "gpt-served", "id": "chatcmpl-1", "finish_reasons": ["stop"]}

CLIENTS = {
    "chat": (
        lambda url: ChatOpenAI(model="asked", base_url=url, stream_usage=True, **SETTINGS),
        CHAT,
        REASONED,
    ),
    "responses": (
        lambda url: ChatOpenAI(model="asked", base_url=url, use_responses_api=True, **SETTINGS),
        {"model": "gpt-served", "id": "resp_1", "finish_reasons": ["completed"]},
        {**REASONED, "cache_read": {"input_tokens": 0}},
    ),
    "azure": (
        lambda url: AzureChatOpenAI(
            azure_deployment="asked", azure_endpoint=url, api_version="1", **SETTINGS
        ),
        CHAT,
        REASONED,
    ),
    "anthropic": (
        lambda url: ChatAnthropic(model="asked", base_url=url, **SETTINGS),
        {"model": "claude-served", "id": "msg_1", "finish_reasons": ["end_turn"]},
        USAGE,
    ),
}


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("client", CLIENTS)
def test_real_clients(client, streamed, provider, anchorer, store, no_warnings):
    make, response, usage = CLIENTS[client]
    model = make(provider)
    with AnchorCallbackHandler(anchorer, agent_version="7") as handler:
        config = {"callbacks": [handler], "metadata": {"gen_ai.prompt.name": "triage-v2"}}
        list(model.stream("hello", config)) if streamed else model.invoke("hello", config)
    start, end, closing = (step.metadata for step in stored_steps(store))
    asked = {"agent": {"version": "7"}, "prompt": {"name": "triage-v2"}, "request": REQUEST}
    assert start["gen_ai"] == asked
    if streamed and "id" not in end["gen_ai"]["response"]:
        # The client drops the id of a stream, and the one that LangChain makes up is none.
        assert response["id"].encode() not in stored_steps(store)[1].content
        response = {name: value for name, value in response.items() if name != "id"}
    assert end["gen_ai"] == {**asked, "response": response, "usage": usage}
    assert start["run"]["client"] == end["run"]["client"] == type(model).__name__
    fingerprint = (
        {"response": {"system_fingerprint": "fp_1"}} if response["model"] == "gpt-served" else None
    )
    assert end.get("openai") == (None if client == "responses" else fingerprint)
    assert closing["gen_ai"] == {"agent": {"version": "7"}}


def test_bind_decides_the_model_and_usage_counts_once(provider, anchorer, store):
    model = ChatOpenAI(model="stale", base_url=provider, api_key="k", n=2, seed=2**60)
    record(anchorer, model.bind(model="bound", temperature=0), "hello")
    said = stored_steps(store, "llm_end")[0].metadata["gen_ai"]
    assert said["request"] == {"model": "bound", "temperature": 0, "seed": str(2**60)}
    assert (said["usage"], said["response"]["finish_reasons"]) == (REASONED, ["stop", "stop"])


def test_a_completion_model(provider, anchorer, store):
    record(anchorer, OpenAI(model="asked", base_url=provider, api_key="k"), "hello")
    start, end, _ = stored_steps(store)
    assert (start.type, start.value["prompts"]) == ("llm_start", ["hello"])
    assert end.metadata["gen_ai"]["usage"] == USAGE
    assert "model" not in end.metadata["gen_ai"]["response"]


class Stop(BaseException):
    """Ends a call after its start is recorded and before anything is sent."""


def provider_of(model, anchorer, store, monkeypatch):
    def refuse(*arguments, **options):
        raise Stop

    monkeypatch.setattr(type(model), "_generate", refuse)
    with pytest.raises(Stop):
        record(anchorer, model, "hello")
    return stored_steps(store)[0].metadata["gen_ai"].get("provider", {}).get("name")


@pytest.mark.parametrize(
    ("url", "name"),
    [
        (None, "openai"),
        ("https://OpenRouter.ai/api/v1", "openrouter"),
        ("https://user:pw@api.groq.com:443/openai/v1", "groq"),
        ("https://bedrock-runtime.eu-west-1.amazonaws.com/openai/v1", "aws.bedrock"),
        ("https://europe-west4-aiplatform.googleapis.com/v1", "gcp.vertex_ai"),
        ("https://generativelanguage.googleapis.com/v1beta/openai", "gcp.gemini"),
        ("https://api.x.ai/v1", "x_ai"),
        ("https://api.openai.com.example.test/v1", None),
        ("https://example.test/api.openai.com", None),
    ],
)
@pytest.mark.parametrize("given_by", ["argument", "OPENAI_BASE_URL", "OPENAI_API_BASE"])
def test_the_provider_is_the_endpoint(url, name, given_by, anchorer, store, monkeypatch):
    if url and given_by != "argument":
        monkeypatch.setenv(given_by, url)
    model = ChatOpenAI(api_key="k", **({"base_url": url} if given_by == "argument" else {}))
    assert provider_of(model, anchorer, store, monkeypatch) == name


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: ChatAnthropic(model="x", api_key="k"), "anthropic"),
        (
            lambda: AzureChatOpenAI(
                azure_endpoint="https://a.openai.azure.com", api_version="1", api_key="k"
            ),
            "azure.ai.openai",
        ),
        (Scripted, None),
    ],
)
def test_other_clients_providers(make, name, anchorer, store, monkeypatch):
    assert provider_of(make(), anchorer, store, monkeypatch) == name


@pytest.mark.parametrize(
    ("path", "variable", "name"),
    [
        ("langchain_groq.chat_models.ChatGroq", "GROQ_BASE_URL", "groq"),
        ("langchain_aws.chat_models.ChatBedrockConverse", "AWS_ENDPOINT_URL", "aws.bedrock"),
        ("langchain.chat_models.bedrock.ChatBedrock", "AWS_ENDPOINT_URL", "aws.bedrock"),
    ],
)
def test_the_default_endpoints_of_other_packages(
    path, variable, name, anchorer, store, monkeypatch
):
    serialized = {"id": path.split("."), "kwargs": {}}
    with AnchorCallbackHandler(anchorer) as handler:
        for endpoint in ("", "http://127.0.0.1:9"):
            monkeypatch.setenv(variable, endpoint)
            handler.on_chat_model_start(serialized, [], run_id=uuid.uuid4())
    found = [step.metadata.get("gen_ai") for step in stored_steps(store, "chat_model_start")]
    assert found == [{"provider": {"name": name}}, None]


@pytest.mark.parametrize("record_names", [True, False])
def test_names_case_and_thread(record_names, anchorer, store):
    thread = uuid.uuid4()
    config = {"configurable": {"thread_id": thread}}
    record(anchorer, agent_with(), QUESTION, config, record_names=record_names, case_id="c-1")
    steps = stored_steps(store)
    assert {step.record["context"]["case_id"] for step in steps} == {"c-1"}
    assert {step.metadata["run"]["thread_id"] for step in steps} == {str(thread)}
    assert any("name" in step.metadata["run"] for step in steps) == record_names
    name = {"name": "lookup"} if record_names else {}
    for step in steps:
        if step.type.startswith("tool_"):
            assert step.metadata["gen_ai"] == {"tool": {"call": {"id": "call_0_0"}, **name}}


def test_trace_ids_come_from_a_real_span_only(anchorer, store):
    record(anchorer, Scripted(), "outside")
    with TracerProvider().get_tracer("test").start_as_current_span("request") as span:
        record(anchorer, Scripted(), "inside")
    scope = {
        "name": "sanning_anchor.langchain",
        "version": __version__,
        "schema_url": "https://opentelemetry.io/schemas/1.41.0",
    }
    ids = {"trace_id": f"{span.context.trace_id:032x}", "span_id": f"{span.context.span_id:016x}"}
    found = [step.metadata["otel"] for step in stored_steps(store)]
    assert found == [{"scope": scope}] * 3 + [{"scope": scope, **ids}] * 3


def test_odd_fields_never_cost_a_record(anchorer, store, no_warnings):
    model = Scripted().bind(temperature=float("nan"), seed="x", top_p=True, max_tokens=[1])
    record(anchorer, model, "hello", {"run_name": "\ud83d", "metadata": {"thread_id": object()}})
    record(anchorer, model, "hello", {"run_name": "x" * 2**21})
    first, second = (step.metadata for step in stored_steps(store, "chat_model_start"))
    assert (first["run"]["name"], first["gen_ai"]) == (
        "\\ud83d",
        {"request": {"model": "scripted"}},
    )
    assert "thread_id" not in first["run"]
    assert "name" not in second["run"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"case_id": "two\nlines"}, "case_id"),
        ({"agent_version": 7}, "agent_version"),
        ({"artifacts": {"rot": "."}}, "rot"),
        ({"artifacts": {"max_bytes": "1MB"}}, "max_bytes"),
        ({"artifacts": {"store": "no"}}, "store"),
        ({"artifacts": {"root": ""}}, "root"),
    ],
)
def test_bad_options_fail_at_construction(options, cause, anchorer):
    with pytest.raises(ConfigurationError, match=cause):
        AnchorCallbackHandler(anchorer, **options)
