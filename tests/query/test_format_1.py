"""What release 0.1 signed wrongly, or left to the contents, is read rightly."""

import shutil
from pathlib import Path

import pytest

from sanning_anchor import Filters, runs, show, steps
from tests.support.released import Release
from tests.support.trail import KEY, SEED

RECORD = """
import sys
from langchain_core.caches import InMemoryCache
from langchain_core.tools import ToolException, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt
from agents_of_tests import QUESTION, Scripted
from sanning_anchor import AnchorCallbackHandler, Anchorer, LocalEd25519Signer, recording

@tool
def charge():
    "Declines."
    raise ToolException("card declined")

def graph_of(**nodes):
    graph = StateGraph(MessagesState)
    for name, node in nodes.items():
        graph.add_node(name, node)
    return graph.add_edge(START, next(iter(nodes)))

charge.handle_tool_error = True
subject = {"type": "agent", "agent_id": "old"}
signer = LocalEd25519Signer.from_seed_hex(sys.argv[2])
with Anchorer(environment="dev", signer=signer, subject=subject, log_store=sys.argv[1]) as anchorer:
    with recording(anchorer, case_id="declined"):
        charge.invoke({"type": "tool_call", "name": "charge", "args": {}, "id": "1"})
    with recording(anchorer, case_id="cached"):
        model = Scripted(cache=InMemoryCache())
        model.invoke("q"), model.invoke("q")
    with AnchorCallbackHandler(anchorer, case_id="twice") as handler:
        Scripted().with_config(callbacks=[handler]).invoke("q", {"callbacks": [handler]})
    with recording(anchorer, case_id="paused"):
        asking = graph_of(ask=lambda state: interrupt("Pay?")).compile(InMemorySaver())
        for _ in asking.stream(QUESTION, {"configurable": {"thread_id": "t"}}):
            break
    with recording(anchorer, case_id="handover"):
        front = graph_of(go=lambda state: Command(goto="billing", graph=Command.PARENT)).compile()
        graph_of(front=front, billing=lambda state: {}).compile().invoke(QUESTION)
"""


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    release = Release(folder := tmp_path_factory.mktemp("release"))
    shutil.copy(Path(__file__).parents[1] / "support/agents.py", folder / "agents_of_tests.py")
    recording = release.start("-c", RECORD, folder / "store", SEED)
    _, errors = recording.communicate()
    assert recording.returncode == 0, errors
    return folder / "store"


@pytest.mark.parametrize("keys", [(), KEY])
def test_the_list_of_runs(store, keys):
    listed = [(r.case_id, r.ending, r.errors, r.input_tokens) for r in runs(store, keys=keys).runs]
    assert sorted(listed) == [
        ("cached", "completed", 0, 0),
        ("cached", "completed", 0, 120),
        ("declined", "completed", 1, 0),
        ("handover", "completed", 0, 0),
        ("paused", "paused", 0, 0),
        ("twice", "completed", 0, 120),
    ]


def test_the_steps(store):
    (declined,) = show(store, case="declined").run.steps
    assert (declined.status, declined.error) == ("error", "ToolError: card declined")
    assert {each.target for each in show(store, case="handover").run.steps} == {None, "billing"}
    assert [each.status for each in show(store, case="paused").run.steps] == ["paused", "paused"]
    assert {row.status for row in steps(store, KEY, Filters(case="paused"))} == {"paused"}
    assert [row.input_tokens for row in steps(store, KEY, Filters(case="twice"))] == [120]
    assert sorted(row.cached for row in steps(store, KEY, Filters(case="cached"))) == [False, True]
