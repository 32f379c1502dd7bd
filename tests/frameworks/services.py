"""The three services of one case. Each is a process with a key of its own, in one folder.

Run as: python -m tests.frameworks.services NAME MODEL_URL PAYER_URL. It prints its port.
"""

import asyncio
import json
import pickle
import sys
import urllib.request
from http.server import HTTPServer
from pathlib import Path

from sanning_anchor import Anchorer, current_reference, recording
from tests.support.servers import Handler

CHECKPOINTS = Path("checkpoints")
"""Stands for the database that LangGraph's processes share."""


def post(url, body, headers=None):
    request = urllib.request.Request(url, json.dumps(body).encode(), headers or {})
    with urllib.request.urlopen(request, timeout=120) as response:
        return json.load(response)


def claims_agent(model_url, payer_url):
    from langchain.agents import create_agent
    from langchain.agents.middleware import HumanInTheLoopMiddleware
    from langchain_openai import ChatOpenAI
    from langgraph.checkpoint.memory import InMemorySaver

    def pay(claim: str, amount: int) -> str:
        """Has the payments service pay a claim."""
        body = {"claim": claim, "amount": amount}
        return post(payer_url, body, {"X-Follows": current_reference()})

    saver = InMemorySaver()
    if CHECKPOINTS.exists():
        for name, saved in pickle.loads(CHECKPOINTS.read_bytes()).items():
            getattr(saver, name).update(saved)
    model = ChatOpenAI(model="claims", base_url=model_url, api_key="k")
    review = HumanInTheLoopMiddleware({"pay": True})
    return create_agent(model, [pay], middleware=[review], checkpointer=saver)


def proposer(anchorer, body, headers, model_url, payer_url):
    agent, thread = claims_agent(model_url, payer_url), {"thread_id": body["claim"]}
    with recording(anchorer, case_id=body["claim"]):
        state = agent.invoke({"messages": [("user", "Settle it.")]}, {"configurable": thread})
    saved = {
        name: dict(getattr(agent.checkpointer, name)) for name in ("storage", "writes", "blobs")
    }
    CHECKPOINTS.write_bytes(pickle.dumps(saved))
    return state["__interrupt__"][0].value["action_requests"][0]["args"]


def approvals(anchorer, body, headers, model_url, payer_url):
    from langgraph.types import Command

    agent, thread = claims_agent(model_url, payer_url), {"thread_id": body["claim"]}
    edit = {"type": "edit", "edited_action": {"name": "pay", "args": body}}
    with recording(anchorer, case_id=body["claim"], actor=headers["X-User"]):
        state = agent.invoke(Command(resume={"decisions": [edit]}), {"configurable": thread})
    return state["messages"][-1].content


def payer(anchorer, body, headers, model_url, payer_url):
    def transfer(amount: int) -> str:
        """Moves the money."""
        Path("ledger").write_text(str(amount))
        return "done"

    with recording(anchorer, case_id=body["claim"], follows=headers["X-Follows"]):
        # Imported only now, as some programs do.
        from pydantic_ai import Agent
        from pydantic_ai.models.openai import OpenAIChatModel
        from pydantic_ai.providers.openai import OpenAIProvider

        model = OpenAIChatModel("payments", provider=OpenAIProvider(model_url, api_key="k"))
        agent = Agent(model, name="cashier", tools=[transfer])
        return asyncio.run(agent.run(f"Pay {body['amount']}.")).output


def serve_one_request(name, *urls):
    subject = {"type": "agent", "agent_id": name}
    anchorer = Anchorer(environment="dev", signer=f"{name}.key", subject=subject, log_store="trail")

    class Service(Handler):
        def do_POST(self):
            answer = globals()[name](anchorer, json.loads(self.body()), self.headers, *urls)
            self.reply(200, json.dumps(answer).encode())

    with anchorer, HTTPServer(("127.0.0.1", 0), Service) as server:
        print(server.server_port, flush=True)
        server.handle_request()


if __name__ == "__main__":
    serve_one_request(*sys.argv[1:])
