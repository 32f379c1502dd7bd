"""A verification as people read it."""

from collections.abc import Sequence

from sanning_anchor._support.plurals import counted
from sanning_anchor.cli.terminal import COLOURS, say
from sanning_anchor.verifier.verification import (
    OutsideReference,
    Signatory,
    SignedErasure,
    Verification,
)

_MAX_LINES = 50


def _print_lines(lines: Sequence[tuple[str, str | None]]) -> None:
    for line, colour in lines[:_MAX_LINES]:
        say(f"  {line}", colour)
    if len(lines) > _MAX_LINES:
        say(f"  and {len(lines) - _MAX_LINES:,} more, which --json lists")


def print_findings(result: Verification) -> None:
    _print_lines(
        [
            (
                f"{each.kind}: {each.message}" + (f" (run {each.run_id})" if each.run_id else ""),
                COLOURS[each.verdict],
            )
            for each in result.findings
        ]
    )


def _signed(signer: Signatory) -> str:
    key = f"{signer.name} ({signer.key})" if signer.name else signer.key
    return f"signed for {signer.agent_id} by: {key}"


def _erased(erasure: SignedErasure) -> str:
    runs = erasure.runs
    what = runs[0] if len(runs) == 1 else f"{len(runs):,} runs and records"
    what += f" of case {erasure.case_id}" if erasure.case_id else ""
    verb = "erased" if erasure.done else "began to erase"
    signed = f"for {erasure.agent_id} at {erasure.time}, by {erasure.key}"
    return f"{verb} {what} {signed}: {erasure.reason}"


def _outside(link: OutsideReference) -> str:
    subject = f"run {link.run_id}" if link.run_id else f"event {link.event_id}"
    if link.follows_run_id is None:
        return f"{subject} resumes a pause that is not among the runs that were read"
    target = f"run {link.follows_run_id} of {link.follows_agent_id}"
    return f"{subject} follows {target}, which is outside what was given"


def print_verification(result: Verification) -> None:
    say(f"{result.verdict}: {result.summary}", COLOURS[result.verdict], bold=True)
    period = f", from {result.start} to {result.end}" if result.start else ""
    say(f"  {counted(result.records, 'record')} in {counted(result.runs, 'run')}{period}")
    if result.environments:
        say(f"  environment: {', '.join(result.environments)}")
    _print_lines([(line, None) for line in dict.fromkeys(map(_signed, result.signers))])
    print_findings(result)
    _print_lines(
        [
            (
                f"writer {each.writer} of {each.agent_id} was acknowledged at {each.time} "
                f"by {each.key}: {each.reason}",
                None,
            )
            for each in result.acknowledged
        ]
    )
    _print_lines([(_erased(each), None) for each in result.erasures])
    if result.checked_references:
        say(f"  {counted(result.checked_references, 'link')} to earlier runs checked")
    _print_lines([(_outside(each), None) for each in result.outside_references])
    _print_lines(
        [
            (
                f"run {run_id} " + (f"existed by {time}" if time else "is covered by no timestamp"),
                None,
            )
            for run_id, time in (result.witnessed or {}).items()
        ]
    )
    for note in result.notes:
        say(f"  note: {note}")
