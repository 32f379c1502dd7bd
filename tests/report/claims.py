"""A claims office in LangGraph: middleware, a sub-agent, an approval, a hand-over, failures."""

from contextlib import suppress
from decimal import Decimal

from langchain.agents import create_agent
from langchain.agents.middleware import (
    HumanInTheLoopMiddleware,
    ModelCallLimitMiddleware,
    ToolCallLimitMiddleware,
)
from langchain_core.documents import Document
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.retrievers import BaseRetriever
from langchain_core.tools import ToolException, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command

from sanning_anchor import TrustedKey, current_reference, recording, step
from tests.audit.scenes import OTHER_KEY, OTHER_SIGNER
from tests.support.agents import Scripted
from tests.support.trail import KEY, anchorer_on

KEYS = [TrustedKey(KEY, name="Claims production"), TrustedKey(OTHER_KEY, name="Payments team")]
LONG_ERROR = (
    "The fraud registry at registry.example did not answer within 30 seconds, after three "
    "attempts, so the claimant's history could not be checked and the claim needs a person"
)


class Playing(Scripted):
    """Each turn is a text, or a list of (tool, arguments)."""

    turns: list

    def _generate(self, messages, *arguments, **options):
        number = sum(message.type == "ai" for message in messages)
        turn = self.turns[number]
        calls = [
            {"name": name, "args": args, "id": f"{name}-{number}{at}"}
            for at, (name, args) in enumerate([] if isinstance(turn, str) else turn)
        ]
        usage = {"input_tokens": 400 + 150 * number, "output_tokens": 32, "total_tokens": 0}
        reply = AIMessage("" if calls else turn, tool_calls=calls, usage_metadata=usage)
        return ChatResult(generations=[ChatGeneration(message=reply)])


class Clauses(BaseRetriever):
    def _get_relevant_documents(self, query, **options):
        return [
            Document(f"Clause ranked {rank} on {query}.", metadata={"score": 1 - rank / 50})
            for rank in range(1, 26)
        ]


@tool
def search_policy(query: str):
    """Finds clauses."""
    return Clauses().invoke(query)[0].page_content


@tool
def lookup(policy: str):
    """Finds a policy."""
    return {"policy": policy, "holder": "Åsa Müller", "excess": 250, "lapsed": None}


@tool
def ask_adjuster(question: str):
    """Asks a sub-agent."""
    turns = [[("search_policy", {"query": "burst pipe"})], "Covered, less the excess of 250 EUR."]
    adjuster = create_agent(Playing(turns=turns), [search_policy], name="adjuster")
    return adjuster.invoke({"messages": [("user", question)]})["messages"][-1].text


@tool
def weather(place: str):
    """Fails, and tells the model."""
    raise ToolException(f"no station near {place}")


weather.handle_tool_error = True


@tool
def check_fraud(claimant: str):
    """Fails."""
    raise TimeoutError(LONG_ERROR)


@tool
def transfer(reason: str):
    """Hands over."""
    return Command(graph=Command.PARENT, goto="legal")


def _ask(agent, question, config=None):
    return agent.invoke({"messages": [("user", question)]}, config)


def approved_claim(triage, payments):
    """Case 4471: a pause, an edited payment, another agent's run and a loose record."""
    orders = []

    @tool(response_format="content_and_artifact")
    def pay(amount: int):
        """Orders a payment."""
        orders.append((amount, current_reference()))
        return f"Ordered {amount} EUR.", b"%PDF-1.7 \xff the letter"

    turns = [
        [("lookup", {"policy": "HO-1182"}), ("lookup", {"policy": "HO-2093"})],
        [("ask_adjuster", {"question": "Is a burst pipe covered?"})],
        [("pay", {"amount": 3200})],
        "Claim 4471 is approved, and 2,950 EUR is on its way.",
    ]
    middleware = [
        HumanInTheLoopMiddleware({"pay": True}),
        ModelCallLimitMiddleware(run_limit=9),
        ToolCallLimitMiddleware(run_limit=9),
    ]
    agent = create_agent(
        Playing(turns=turns),
        [lookup, ask_adjuster, pay],
        system_prompt="You triage insurance claims.",
        middleware=middleware,
        checkpointer=InMemorySaver(),
        name="Claims triage",
    )
    thread = {"configurable": {"thread_id": "4471"}}
    with recording(triage, case_id="4471"):
        _ask(agent, "A burst pipe flooded the kitchen. The repair costs 3,200 EUR.", thread)
    edit = {"type": "edit", "edited_action": {"name": "pay", "args": {"amount": 2950}}}
    with recording(triage, case_id="4471", actor="J. Doe", artifacts={"store": True}):
        agent.invoke(Command(resume={"decisions": [edit]}), thread)
    with (
        recording(payments, case_id="4471", follows=orders[0][1]),
        step("Payout", inputs={"claim": 4471}) as payout,
    ):
        with step("bank_transfer", kind="tool", inputs={"amount": Decimal("2950.10")}) as bank:
            bank.outputs = {"reference": 12345678901234567891}
        payout.outputs = "Paid."
    payments.anchor(
        {"action": "approve", "amount": 2950, "approver": "J. Doe", "error": None},
        event_type="payment.confirmed",
        metadata={"ledger": "EU-7"},
        case_id="4471",
    )


def failed_claim(triage):
    """Case 5120: an error that the model is told of, then one that ends the run."""
    turns = [[("weather", {"place": "Kiruna"})], [("check_fraud", {"claimant": "B. Berg"})]]
    agent = create_agent(Playing(turns=turns), [weather, check_fraud], name="Claims triage")
    with recording(triage, case_id="5120"), suppress(TimeoutError):
        _ask(agent, "A storm took the roof off the shed.")


def disputed_claim(triage):
    """Case 6034: a hand-over."""
    first = create_agent(Playing(turns=[[("transfer", {"reason": "a dispute"})]]), [transfer])
    legal = create_agent(Playing(turns=["We will answer your lawyer within ten days."]), [])
    swarm = StateGraph(MessagesState).add_node("triage", first).add_node("legal", legal)
    with recording(triage, case_id="6034"):
        _ask(swarm.add_edge(START, "triage").compile(name="Front desk"), "I dispute your decision.")


def claims_office(store, **options):
    of_payments = {"signer": OTHER_SIGNER, "subject": {"type": "agent", "agent_id": "payments"}}
    with (
        anchorer_on(store, **options) as triage,
        anchorer_on(store, **of_payments, **options) as payments,
    ):
        approved_claim(triage, payments)
        triage.flush()
        failed_claim(triage)
        triage.flush()
        disputed_claim(triage)
    return store
