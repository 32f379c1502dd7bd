from types import SimpleNamespace

import pytest
from langchain_core.runnables import RunnableLambda

from tests.audit.scenes import Run
from tests.support.agents import QUESTION, agent_with
from tests.support.trail import anchorer_on, record


@pytest.fixture(scope="session")
def office(tmp_path_factory):
    """A store, not to be changed, of three runs: an agent that writes a letter comes first."""
    folder = tmp_path_factory.mktemp("claims office")
    store, letter = folder / "the trail", folder / "letter.txt"
    letter.write_text("Approved.")
    agent = agent_with(lambda key: ("written", {"path": str(letter)}), artifact=True)
    with anchorer_on(store) as anchorer:
        thread = {"configurable": {"thread_id": "t-1"}}
        first = record(
            anchorer, agent, QUESTION, thread, case_id="4471", artifacts={"root": folder}
        )
        record(anchorer, RunnableLambda(str.upper), "x", case_id="4471")
        Run(anchorer, "5000").failing_tool(ValueError("no such policy"), "payout").end()
    return SimpleNamespace(store=store, letter=letter, run=first[0].run_id, records=len(first))
