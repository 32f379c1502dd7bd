"""Records a planned session, or asks a question. Release 0.1 runs this file too, as a server."""

import json
import sys
import time
import uuid
from contextlib import contextmanager
from pathlib import Path

import sanning_anchor as api

_real_time = time.time


class Clock:
    def __init__(self, moment):
        self.ahead = moment - _real_time()

    def __call__(self):
        return _real_time() + self.ahead


@contextmanager
def clock_at(moment):
    before, time.time = time.time, Clock(moment)
    try:
        yield time.time
    finally:
        time.time = before


class Gate(api.FsLogStore):
    """A folder that can refuse writes, or swallow them as if the process had died."""

    state = "open"

    def append(self, batch):
        if self.state in ("refusing", "down"):
            raise api.StoreError("refused")
        if self.state != "dead":
            super().append(batch)

    def create(self, link):
        if self.state in ("down", "refusing claims"):
            raise api.StoreError("refused")
        return self.state == "dead" or super().create(link)


def signer_of(seed):
    return api.LocalEd25519Signer.from_seed_hex(f"{seed:02x}" * 32)


def file_of(run):
    return f"%PDF of {run}".encode()


def record(folder, session, on_pause=lambda: None, on_open=lambda gate: None):
    """Does a session's actions: each is a list of a name and its arguments."""
    subject = {"type": "agent", "agent_id": session["agent"]}
    options = {"environment": "dev", "signer": signer_of(session["key"]), "subject": subject}
    gates = {"log_store": Gate(folder)}
    if session.get("chain_store"):
        gates["chain_store"] = Gate(session["chain_store"])
    for gate in gates.values():
        gate.state = session.get("state", "open")
        on_open(gate)
    handlers = {}
    with (
        clock_at(session["time"]) as clock,
        api.Anchorer(timeout=20, **gates, **options, **session["options"]) as anchorer,
    ):
        for name, *given in session["actions"]:
            if name == "start":
                run, case = given
                handlers[run] = api.AnchorCallbackHandler(anchorer, case_id=case)
                thread = {"thread_id": f"thread-{case}"}
                handlers[run].on_chain_start({}, {}, run_id=uuid.UUID(run), metadata=thread)
            elif name == "tool":
                run, tool, length = given
                place = {"run_id": uuid.uuid4(), "parent_run_id": uuid.UUID(run)}
                handlers[run].on_tool_start({"name": tool}, "x" * length, **place)
                handlers[run].on_tool_end(file_of(run), **place)
            elif name == "end":
                handlers[given[0]].on_chain_end({}, run_id=uuid.UUID(given[0]))
            elif name == "anchor":
                anchorer.anchor(b"approved", case_id=given[0], chain=given[1])
            elif name == "clock":
                clock.ahead += given[0]
            else:
                anchorer.flush()
                if name == "store":
                    for gate in gates.values():
                        gate.state = given[0]
                elif name == "pause":
                    on_pause()


def _rows(runs):
    return sorted([run.run_id, run.records] for run in runs)


def ask(trail, keys, question, scratch):
    """The verdict, and all that the command shows under it. The verdict None is a refusal."""
    command, options = question["command"], dict(question["options"])
    filters = api.Filters(**question["filters"])
    try:
        if command == "verify":
            result = api.verify(trail, keys, filters, **options)
            return result.verdict, [result.records, result.runs]
        if command == "runs":
            listed = api.runs(trail, filters, keys=keys, **options)
            return listed.verification and listed.verification.verdict, _rows(listed.runs)
        if command == "show":
            if not filters.run or question["filters"].keys() - {"run"}:
                options |= {"filters": filters, "contents": True}
            shown = api.show(trail, filters.run, keys=keys, **options)
            story = {name: each for name, each in shown.as_json().items() if name != "verification"}
            return shown.verification.verdict, repr(story)
        if command == "check":
            (file := Path(scratch, "letter")).write_bytes(file_of(question["file"]))
            checked = api.check(trail, [file], keys, filters, **options)
            return checked.verdict, sorted(step.event_id for step in checked.files[0].steps)
        if command == "table":
            result = api.table(trail, out := Path(scratch, "rows.jsonl"), keys, filters, **options)
            return result.verdict, sorted(out.read_text().splitlines())
        options["signer"] = question["signer"] and signer_of(question["signer"])
        result = api.bundle(trail, Path(scratch, "pack.zip"), filters, keys=keys, **options)
        return result.verdict, [result.records, result.runs]
    except api.DamagedError:
        return "failed", None
    except api.UsageError:
        return None, None


if __name__ == "__main__":
    for line in sys.stdin:
        function, *arguments = json.loads(line)
        print(json.dumps(globals()[function](*arguments)), flush=True)
