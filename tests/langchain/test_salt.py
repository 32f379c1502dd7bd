import re

from tests.support.agents import QUESTION, agent_with
from tests.support.trail import record, stored_steps


def test_every_step_has_a_salt_that_only_its_content_holds(anchorer, store):
    for _ in range(2):
        record(anchorer, agent_with(), QUESTION)
    steps = [step for step in stored_steps(store) if step.type != "run_closed"]
    salts = {step.value["salt"] for step in steps}
    assert len(salts) == len(steps) > 10
    assert all(re.fullmatch("[0-9a-f]{32}", salt) for salt in salts)
    records = str([step.record for step in steps])
    assert not any(salt in records for salt in salts)
