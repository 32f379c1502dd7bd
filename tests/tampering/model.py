"""Asks every command about an honest store and about tampered copies, and compares the answers."""

import json
import random
import shutil
import time

import sanning_anchor as api
from sanning_anchor.testing import MemoryKeyStore, MemoryStore
from tests.audit.scenes import clone
from tests.tampering import acting
from tests.tampering.edits import tamper, tamper_with_keys
from tests.tampering.history import CASES, DAY, KEYS_OF, TOOLS, iso, nightly

COMMANDS = ("verify", "verify", "verify", "runs", "runs", "show", "check", "bundle", "table")


def in_memory(folder):
    store = MemoryStore()
    for path in folder.rglob("*"):
        if path.is_file():
            store.objects.data[path.relative_to(folder).as_posix()] = path.read_bytes()
    return store


def _period(chance, history):
    start, end = sorted(
        chance.choice(history.times) + chance.choice([-1, 0.02, 2, 2000]) for _ in "ab"
    )
    whole_days = {"start": iso(start)[:10], "end": iso(end)[:10]}
    period = chance.choice([{}, {}, {"start": iso(start)}, {"end": iso(end + DAY)}, whole_days])
    if cut := history.expired_before:
        period["start"] = max(period.get("start", ""), cut)
        period = {name: at for name, at in period.items() if name == "start" or at > cut}
    return period


def question_about(history, chance, heads, commands=COMMANDS):
    command, run = chance.choice(commands), chance.choice([*history.runs] or ["0" * 8])
    case = chance.choice(CASES)
    picks = [
        {},
        {},
        {"case": case},
        {"case": case},
        {"tool": chance.choice(TOOLS)},
        {"thread": f"thread-{case}"},
        {"run": run},
    ]
    filters = _period(chance, history) | chance.choice([{}, {"agent": chance.choice([*KEYS_OF])}])
    question = {"command": command, "filters": filters, "options": {}, "file": run}
    if command == "show":
        filters |= chance.choice([{"run": run}, {"case": case}])
    elif command != "check":
        filters |= chance.choice(picks)
    if (
        command == "verify"
        and heads
        and not filters.keys() - {"start", "end", "agent"}
        and chance.random() < 0.4
    ):
        question["options"]["expect"] = heads
    if history.is_encrypted and (command == "bundle" or chance.random() < 0.7):
        question["options"]["key_store"] = None
    return question


def _is_named_by_the_threat_model(honest, tampered, question):
    """Whether the newest writer was removed with its claim, one still at work was cut short, or an
    erasure was removed where there is no key store to show it."""
    before, after = honest.objects.data, tampered.objects.data
    if "key_store" not in question["options"] and any(
        after.get(key) != before[key] for key in before if "/erasures/" in key
    ):
        return True
    if "expect" in question["options"]:
        return False
    last_claims, at_work = {}, set()
    for key in sorted(key for key in before if b'"kind":"claim"' in before[key][:2000]):
        claim = json.loads(before[key])["body"]
        last_claims[key.split("/")[1], "lease" in claim] = key, claim["writer"]
        if "lease" in claim and claim["lease"]["end"] > iso(time.time()):
            at_work.add(claim["writer"])
    gone = {key for key in before if key not in after}
    cut = {key.rpartition("/")[2][:16] for key in gone if key.startswith("batches/")}
    if any(key in gone for key, _ in last_claims.values()):
        return True
    ahead = {ref.writer for ref in honest.find(api.Selection(start=iso(time.time())))}
    return any(key.split("/")[-2] in cut & (at_work | ahead) for key in gone if "/heads/" in key)


def _expired(honest, tampered, question):
    """The honest store without the batches from before the period that were tampered with."""
    expired, start = clone(honest), api.Filters(**question["filters"]).selection().start or ""
    for ref in honest.find(api.Selection()):
        if ref.end < start and tampered.objects.data.get(ref.name) != honest.objects.data[ref.name]:
            del expired.objects.data[ref.name]
    return expired


def violations(history, seed, ask=acting.ask, commands=COMMANDS, questions=10, forgeries=6):
    """Yields each answer that breaks a promise."""
    chance, honest = random.Random(seed), in_memory(history.store)
    heads = api.heads(honest) if any(honest.find(api.Selection())) else None
    asked = [question_about(history, chance, heads, commands) for _ in range(questions)]
    if ask is acting.ask:
        asked.append(nightly(history))
    honest_keys = history.content_keys()
    saved = history.state.read_bytes() if history.state.exists() else b""

    def answer(store, question, keys=honest_keys):
        history.state.write_bytes(saved)
        if "key_store" in question["options"]:
            question["options"]["key_store"] = MemoryKeyStore()
            question["options"]["key_store"].keys.update(keys)
        return ask(store, history.keys, question, history.folder)

    answers = [answer(honest, question) for question in asked]
    for question, (verdict, shown) in zip(asked, answers, strict=True):
        if verdict == "failed" and not (question["command"] == "check" and not shown):
            yield "an honest history failed", question, []
        elif verdict == "incomplete" and not history.flaws and ask is acting.ask:
            yield "a flawless history is incomplete", question, []
        elif verdict == "verified" and not _lists_every_run(history, question, shown):
            yield "a verified list lacks a run", question, []
    for _ in range(forgeries):
        tampered, keys = clone(honest), honest_keys
        if history.is_encrypted and chance.random() < 0.3:
            edits, keys = ["keys"], tamper_with_keys(keys, history.keys_before_erasure, chance)
        else:
            edits = tamper(tampered, chance)
        for question, truth in zip(asked, answers, strict=True):
            verdict, shown = answer(tampered, question, keys)
            is_wrong = verdict == "verified" and (verdict, shown) != tuple(truth)
            if not is_wrong or _is_named_by_the_threat_model(honest, tampered, question):
                continue
            if (verdict, shown) != tuple(answer(_expired(honest, tampered, question), question)):
                yield f"a changed answer is verified: {truth} became {shown}", question, edits


def _lists_every_run(history, question, shown):
    filters = question["filters"]
    if question["command"] != "runs" or history.flaws or filters.keys() - {"agent", "case"}:
        return True
    wanted = [
        run
        for run, (agent, case) in history.runs.items()
        if filters.get("agent", agent) == agent and filters.get("case", case) == case
    ]
    return [run for run, _ in shown] == sorted(wanted)


def asking_the_release(release, folder):
    def ask(store, keys, question, scratch):
        shutil.rmtree(folder, ignore_errors=True)
        for key, data in store.objects.data.items():
            (folder / key).parent.mkdir(parents=True, exist_ok=True)
            (folder / key).write_bytes(data)
        return release("ask", str(folder), [each.key for each in keys], question, str(scratch))

    return ask
