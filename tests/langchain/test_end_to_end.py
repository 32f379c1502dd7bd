import hashlib

import rfc8785
from langchain.agents import create_agent
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from sanning_proof import verify_envelope

from tests.support.cli import cli_json
from tests.support.trail import KEY, anchorer_on, record, stored_steps


def test_a_real_agent_is_recorded_and_verifies(provider, tmp_path, no_warnings):
    letter = tmp_path / "letter.txt"

    @tool
    def look_up(key: str) -> dict:
        """Looks a claim up."""
        return {"claim": key, "amount": 3200.5}

    @tool
    def write_letter(key: str) -> dict:
        """Writes the letter."""
        letter.write_text(f"Claim {key} is approved.")
        return {"name": "letter", "path": str(letter)}

    model = ChatOpenAI(
        model="gpt-x", base_url=provider, api_key="k", temperature=1.0, seed=2**60, top_p=1e-7
    )
    agent = create_agent(model, [look_up, write_letter])
    with anchorer_on(tmp_path / "trail") as anchorer:
        results = record(
            anchorer,
            agent,
            {"messages": [("user", "Triage 4471")]},
            {"run_name": "triage 😀"},
            artifacts={"root": tmp_path},
            case_id="4471",
        )

    code, report = cli_json("verify", tmp_path / "trail", "--key", KEY)
    assert (code, report["verdict"], report["records"], report["runs"]) == (
        0,
        "verified",
        len(results),
        1,
    )
    steps = stored_steps(tmp_path / "trail")
    assert [step.type for step in steps].count("tool_end") == 2
    (file,) = stored_steps(tmp_path / "trail", "artifact")
    assert file.metadata["artifact"]["sha256"] == hashlib.sha256(letter.read_bytes()).hexdigest()
    for outcome, step in zip(results, steps, strict=True):
        assert (outcome.status, outcome.content, outcome.error) == ("delivered", None, None)
        assert outcome.event_bytes == rfc8785.dumps(step.record)
        assert verify_envelope(outcome.envelope, payload_bytes=outcome.event_bytes).ok

    linkage = [step.metadata["run"] for step in steps]
    ids = [outcome.event_id for outcome in results]
    assert [run["seq"] for run in linkage] == list(range(len(steps)))
    assert [run["prev_event_id"] for run in linkage] == [None, *ids[:-1]]
    hashes = [outcome.payload_hash for outcome in results]
    assert [step.record["previous_hash"] for step in steps] == ["GENESIS", *hashes[:-1]]
    assert len({step.record["context"]["salt"] for step in steps}) == len(steps)
    assert (linkage[0]["name"], steps[0].metadata["closing"]) == ("triage 😀", {"promised": True})
    assert steps[-1].content == b"{}"
    assert steps[-1].metadata["closing"] == {
        "record_count": len(ids) - 1,
        "record_ids": ids[:-1],
        "lost": [],
        "outcome": {"observed": {"status": "completed"}},
    }
