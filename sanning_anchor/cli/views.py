"""Results as people read them."""

from collections.abc import Iterator
from functools import singledispatch

from sanning_anchor.cli.terminal import COLOURS, counted, print_table, say, warn
from sanning_anchor.cli.verdict_view import print_findings, print_verification
from sanning_anchor.query.file_check import FileCheck
from sanning_anchor.query.queries import RunList, ShownRun
from sanning_anchor.query.summary import RunSummary
from sanning_anchor.query.tree import Step, duration, seconds_between
from sanning_anchor.verifier.verification import Verification

_MAX_LINES = 50
_MAX_NAMES = 40
_MAX_INDENT = 40


@singledispatch
def print_result(result: object) -> None:
    raise TypeError(type(result).__name__)


print_result.register(Verification)(print_verification)


def _print_standing(answer: RunList | ShownRun) -> None:
    for problem in answer.problems[:_MAX_LINES]:
        warn(f"could not read {problem}")
    say()
    if answer.verification:
        print_result(answer.verification)
    else:
        say("Not verified: this is only what the records say. Add --key to verify them.", "yellow")


def _status(run: RunSummary) -> str:
    status = f"{run.status} ({run.reason})" if run.reason else run.status
    return f"{status}, {run.holes} missing" if run.holes else status


def _short(*names: str | None) -> str:
    text = ", ".join(filter(None, names))
    return text if len(text) <= _MAX_NAMES else text[: _MAX_NAMES - 3] + "..."


@print_result.register
def _print_runs(found: RunList) -> None:
    if not found.runs:
        say("No run matches.")
    else:
        header = ("run", "started (UTC)", "took", "status", "records", "agent", "case", "thread")
        rows = [
            (
                run.run_id,
                run.start[:19].replace("T", " "),
                duration(seconds_between(run.start, run.end)),
                _status(run),
                str(run.records),
                *map(_short, (run.agent_id, run.case_id, run.thread_id)),
                _short(*run.models),
                _short(*run.tools),
            )
            for run in found.runs
        ]
        columns = [
            each for each in zip((*header, "models", "tools"), *rows, strict=True) if any(each[1:])
        ]
        kept_header, *kept_rows = zip(*columns, strict=True)
        print_table(kept_header, kept_rows)
    _print_standing(found)


def _step_lines(step: Step) -> Iterator[tuple[str, str | None]]:
    if step.kind == "hole":
        yield f"!! HOLE: {step.name}", "red"
        return
    details = [f"{step.kind} {step.name}".rstrip(), step.model, duration(step.seconds)]
    if step.input_tokens or step.output_tokens:
        details.append(f"{step.input_tokens:,} tokens in, {step.output_tokens:,} out")
    ending = {"open": "no end recorded", "error": f"error {step.error}", "control_flow": step.error}
    details.append(ending.get(step.status))
    yield "  ".join(filter(None, details)), "red" if step.status in ("open", "error") else None
    for file in step.files:
        if file.sha256:
            yield f"  file {file.name}  {file.byte_length:,} bytes  sha256 {file.sha256}", "cyan"
        else:
            yield f"  file {file.name}  unreadable: {file.unreadable}", "yellow"


@print_result.register
def _print_run(shown: ShownRun) -> None:
    run = shown.run.summary
    say(f"run {run.run_id}  {_status(run)}", bold=True)
    facts = {
        "agent": run.agent_id,
        "case": run.case_id,
        "thread": run.thread_id,
        "started": run.start,
    }
    known = [f"{name} {value}" for name, value in facts.items() if value]
    say("  ".join([*known, f"environment {run.environment}", counted(run.records, "record")]))
    for step in shown.run.steps:
        for line, colour in _step_lines(step):
            say("| " * min(step.depth, _MAX_INDENT) + line, colour)
    _print_standing(shown)


@print_result.register
def _print_file_check(result: FileCheck) -> None:
    for file in result.files:
        outcome = file.verdict if file.steps else "no record commits to these bytes"
        say(f"{file.path}: {outcome}", COLOURS[file.verdict], bold=True)
        say(f"  sha256 {file.sha256}")
        for step in file.steps[:_MAX_LINES]:
            facts = {
                "as": step.name,
                "from tool": step.tool,
                "in run": step.run_id,
                "case": step.case_id,
                "agent": f"{step.agent_id} ({step.environment})",
                "event": step.event_id,
            }
            known = ", ".join(f"{name} {value}" for name, value in facts.items() if value)
            say(f"  {step.verdict}: {step.time} {step.event_type} {known}")
        if len(file.steps) > _MAX_LINES:
            say(f"  and {len(file.steps) - _MAX_LINES:,} more steps, which --json lists")
    print_findings(result.verification)
