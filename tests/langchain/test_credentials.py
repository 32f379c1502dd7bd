import contextlib
import logging
import re

import pytest
from langchain_anthropic import ChatAnthropic
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langchain_openai import AzureChatOpenAI, ChatOpenAI

from sanning_anchor import AnchorCallbackHandler
from tests.support.agents import Scripted
from tests.support.providers import RESPONSE_COOKIE
from tests.support.trail import record, stored_steps

SECRET = "Zq7-not-for-the-trail"


class Unserializable(Scripted):
    connection: str = SECRET


def openai(url, **options):
    return ChatOpenAI(
        **{"model": "gpt-x", "base_url": url, "api_key": "k", "max_retries": 0, **options}
    )


def anthropic(url, **options):
    return ChatAnthropic(**{"model": "claude-x", "base_url": url, "api_key": "k", **options})


def mcp(**server):
    return [{"type": "mcp", "server_label": "x", "server_url": "https://mcp.test/", **server}]


MODELS = {
    "api key": lambda url: openai(url, api_key=SECRET),
    "default headers": lambda url: openai(url, default_headers={"X-Anything": SECRET}),
    "default query": lambda url: openai(url, default_query={"anything": SECRET}),
    "extra headers": lambda url: openai(url).bind(extra_headers={"X-Anything": SECRET}),
    "extra query": lambda url: openai(url).bind(extra_query={"anything": SECRET}),
    "extra body": lambda url: openai(url, extra_body={"vendor": [{"apiKey": SECRET, 1: 2}]}),
    "model kwargs": lambda url: openai(url, model_kwargs={"aws_secret_access_key": SECRET}),
    "pairs": lambda url: openai(url, extra_body={"vendor": [("api_key", SECRET)]}),
    "label": lambda url: openai(url, metadata={"url": f"https://h/?token={SECRET}"}),
    "environment": lambda url: openai(url, metadata={"env": {"ANYTHING": SECRET}}),
    "unnamed key": lambda url: openai(url, model_kwargs={"user": f"sk-{SECRET}"}),
    "url password": lambda url: openai(url.replace("://", f"://user:{SECRET}@")),
    "url user token": lambda url: openai(url.replace("://", f"://{SECRET}@")),
    "url query": lambda url: openai(f"{url}/v1?t={SECRET}"),
    "url path": lambda url: openai(f"{url}/{SECRET}/v1"),
    "mcp url": lambda url: openai(url).bind(
        tools=mcp(server_url=f"https://m.test/s/{SECRET}/mcp?k={SECRET}")
    ),
    "mcp headers": lambda url: openai(url).bind(
        tools=mcp(headers={"X": SECRET}, authorization=SECRET)
    ),
    "mcp token": lambda url: anthropic(url).bind(
        mcp_servers=[
            {"type": "url", "name": "x", "url": "https://m.test", "authorization_token": SECRET}
        ]
    ),
    "azure token": lambda url: AzureChatOpenAI(
        azure_endpoint=url, api_version="1", azure_ad_token=SECRET
    ),
    "repr": lambda url: Unserializable(),
    "metadata": lambda url: openai(
        url, metadata={"db": f"postgresql://u:{SECRET}@h/d", "auth": SECRET}
    ),
    "quoted by openai": lambda url: openai(url, model="refused", api_key=SECRET),
    "quoted by anthropic": lambda url: anthropic(url, model="refused", api_key=SECRET),
    "model as a value": lambda url: RunnableLambda(
        lambda _: openai(url, default_headers={"X": SECRET})
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_no_credential_is_kept(name, provider, anchorer, store, caplog):
    caplog.set_level(logging.DEBUG, "sanning_anchor")
    model = MODELS[name](provider)
    chain = RunnableLambda(lambda _: {"model": model, "reply": model.invoke("hello")}["reply"])
    with AnchorCallbackHandler(anchorer) as handler, contextlib.suppress(Exception):
        chain.invoke({"model": model}, {"callbacks": [handler]})
    steps = stored_steps(store)
    assert len(steps) >= 5
    everything = f"{steps} {handler.results} {caplog.text}"
    assert (
        re.findall(f".{{80}}(?:{SECRET}|{RESPONSE_COOKIE})", "." * 80 + everything, re.DOTALL) == []
    )


def test_what_is_no_credential_stays(provider, anchorer, store):
    @tool
    def redeem(token: str = "default", password: str = "none") -> str:
        """See https://docs.test/page?section=2."""
        return token

    model = openai(provider, max_tokens=50, default_headers={"X-Team": SECRET}).bind_tools([redeem])
    metadata = {"source": "https://docs.test/a?page=2", "query": "flood", "cache_key": "c1"}
    metadata |= {"env": "production", "url": "https://a.test/CLM-2027-000004471?page=2"}
    metadata |= {"columns": ["key", "question"]}
    record(anchorer, model, f"my token is sk-{SECRET}", {"metadata": metadata})
    start = stored_steps(store, "chat_model_start")[0].value
    assert start["invocation_params"]["max_completion_tokens"] == 50
    assert start["invocation_params"]["tools"] == model.kwargs["tools"]
    assert start["serialized"]["kwargs"]["default_headers"] == {"X-Team": {"$py": "masked"}}
    assert start["serialized"]["kwargs"]["openai_api_base"] == provider
    assert metadata.items() <= start["metadata"].items()
    assert start["messages"][0][0]["content"] == f"my token is sk-{SECRET}"
