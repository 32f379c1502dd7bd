"""One way to build and run an agent, for each framework. None of them mentions recording."""

import asyncio
import ssl
from functools import cache

import agents
import openai
import pydantic_ai
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, ModelRetryMiddleware
from langchain_core.tools import tool as langchain_tool
from langchain_openai import ChatOpenAI
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.types import Command
from pydantic_ai.capabilities import RetryOnModelErrors
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.frameworks.model_server import API_KEY

PROMPT = "Settle claim 4471."
INSTRUCTIONS = "You settle claims."
HEADERS = {"X-Gateway": "gateway-pass-4471"}
PATH_TOKEN = "Tenant0Token0In0The0Path"

# Tracing is on, as users have it, but without the SDK's own processor, which uploads.
agents.set_trace_processors([])
agents.set_tracing_disabled(False)

_one_tls_context = cache(ssl.create_default_context)
"""Each client would load the system's certificates anew."""


class Driver:
    def __init__(self, url):
        self.url = f"{url}/{PATH_TOKEN}/v1"
        self._http = openai.DefaultAsyncHttpxClient(verify=_one_tls_context())
        self.client = openai.AsyncOpenAI(
            base_url=self.url, api_key=API_KEY, max_retries=0, http_client=self._http
        )

    def run(self, agent, way):
        """The agent's answer."""
        if way == "sync":
            return self.run_sync(agent)
        return asyncio.run(self.in_a_loop(agent, way))

    async def in_a_loop(self, agent, way):
        return await (self.run_async if way == "async" else self.run_streamed)(agent)


class LangChain(Driver):
    thread = {"configurable": {"thread_id": "t"}}  # noqa: RUF012
    question = {"messages": [("user", PROMPT)]}  # noqa: RUF012

    def agent(self, *tools, name="clerk", model="asked", retries=False, needs_approval=False):
        chat = ChatOpenAI(
            model=model,
            base_url=self.url,
            api_key=API_KEY,
            max_retries=0,
            temperature=0.5,
            stream_usage=True,
            model_kwargs={"extra_headers": HEADERS},
            http_client=openai.DefaultHttpxClient(verify=_one_tls_context()),
            http_async_client=self._http,
        )
        middleware = [ModelRetryMiddleware(initial_delay=0)] if retries else []
        if needs_approval:
            middleware.append(HumanInTheLoopMiddleware({each.__name__: True for each in tools}))
        return create_agent(
            chat,
            tools,
            system_prompt=INSTRUCTIONS,
            name=name,
            middleware=middleware,
            checkpointer=InMemorySaver(),
        )

    def as_tool(self, agent):
        @langchain_tool
        def consult(input: str) -> str:
            """Asks an expert."""
            return agent.invoke({"messages": [("user", input)]})["messages"][-1].content

        consult.coroutine = lambda input: self.run_async(agent)
        return consult

    def run_sync(self, agent):
        return agent.invoke(self.question, self.thread)["messages"][-1].content

    async def run_async(self, agent, given=question):
        return (await agent.ainvoke(given, self.thread))["messages"][-1].content

    async def run_streamed(self, agent, given=question):
        events = agent.astream(given, self.thread, stream_mode=["messages", "values"])
        states = [state async for mode, state in events if mode == "values"]
        return states[-1]["messages"][-1].content

    async def pause(self, agent, way):
        await self.in_a_loop(agent, way)

    async def resume(self, agent, way, paused, approved):
        answer = Command(resume={"decisions": [{"type": "approve" if approved else "reject"}]})
        return await (self.run_async if way == "async" else self.run_streamed)(agent, answer)


class AgentsSdk(Driver):
    """With the Responses API."""

    model_class = agents.OpenAIResponsesModel

    def agent(
        self, *tools, name="clerk", model="asked", retries=False, needs_approval=False, **options
    ):
        retry = agents.ModelRetrySettings(
            max_retries=2, policy=lambda context: True, backoff={"initial_delay": 0}
        )
        settings = agents.ModelSettings(
            temperature=0.5,
            include_usage=True,
            extra_headers=HEADERS,
            retry=retry if retries else None,
        )
        return agents.Agent(
            name,
            instructions=INSTRUCTIONS,
            model=self.model_class(model, self.client),
            model_settings=settings,
            tools=[
                agents.function_tool(each, needs_approval=needs_approval)
                if hasattr(each, "__code__")
                else each
                for each in tools
            ],
            **options,
        )

    def as_tool(self, agent):
        return agent.as_tool("consult", "Asks an expert.")

    def run_sync(self, agent):
        return agents.Runner.run_sync(agent, PROMPT).final_output

    async def result(self, agent, way, given=PROMPT, **options):
        if way == "async":
            return await agents.Runner.run(agent, given, **options)
        result = agents.Runner.run_streamed(agent, given, **options)
        async for _ in result.stream_events():
            pass
        return result

    async def in_a_loop(self, agent, way):
        return (await self.result(agent, way)).final_output

    async def pause(self, agent, way):
        return (await self.result(agent, way)).to_state().to_string()

    async def resume(self, agent, way, paused, approved):
        state = await agents.RunState.from_string(agent, paused)
        for item in state.get_interruptions():
            (state.approve if approved else state.reject)(item)
        return (await self.result(agent, way, state)).final_output


class AgentsSdkChat(AgentsSdk):
    model_class = agents.OpenAIChatCompletionsModel


class PydanticAi(Driver):
    def model(self, name="asked"):
        return OpenAIChatModel(name, provider=OpenAIProvider(openai_client=self.client))

    def agent(
        self, *tools, name="clerk", model="asked", retries=False, needs_approval=False, **options
    ):
        defaults = {
            "capabilities": [RetryOnModelErrors(initial_delay=0)] if retries else [],
            "output_type": [str, pydantic_ai.DeferredToolRequests],
        }
        return pydantic_ai.Agent(
            self.model(model) if isinstance(model, str) else model,
            name=name,
            instructions=INSTRUCTIONS,
            model_settings={"temperature": 0.5, "extra_headers": HEADERS},
            tools=[pydantic_ai.Tool(each, requires_approval=needs_approval) for each in tools],
            **defaults | options,
        )

    def as_tool(self, agent):
        async def consult(input: str) -> str:
            """Asks an expert."""
            return (await agent.run(input)).output

        return consult

    def run_sync(self, agent):
        return agent.run_sync(PROMPT).output

    async def result(self, agent, way, prompt=PROMPT, **options):
        """The output and the messages."""
        if way == "async":
            result = await agent.run(prompt, **options)
            return result.output, result.all_messages_json()
        async with agent.run_stream(prompt, **options) as stream:
            return await stream.get_output(), stream.all_messages_json()

    async def in_a_loop(self, agent, way):
        return (await self.result(agent, way))[0]

    pause = result

    async def resume(self, agent, way, paused, approved):
        requests, messages = paused
        answers = {call.tool_call_id: approved for call in requests.approvals}
        output, _ = await self.result(
            agent,
            way,
            None,
            message_history=pydantic_ai.ModelMessagesTypeAdapter.validate_json(messages),
            deferred_tool_results=pydantic_ai.DeferredToolResults(approvals=answers),
        )
        return output
