"""Asks every command about an honest store and about tampered copies, and compares the answers."""

import json
import random
import re
import shutil
import time
from functools import partial

import sanning_anchor as api
from sanning_anchor.testing import MemoryKeyStore, MemoryStore
from sanning_anchor.testing.memory import MemoryObjects
from tests.audit.scenes import clone
from tests.tampering import acting
from tests.tampering.edits import tamper, tamper_with_keys
from tests.tampering.history import CASES, DAY, KEYS_OF, OPERATOR, TOOLS, iso, nightly

COMMANDS = ("verify", "verify", "verify", "runs", "runs", "show", "check", "bundle", "table")


def in_memory(*folders):
    """One store with all that is in these folders, so that an edit can reach any of it."""
    store = MemoryStore()
    for folder in filter(None, folders):
        for path in folder.rglob("*"):
            if path.is_file():
                store.objects.data[path.relative_to(folder).as_posix()] = path.read_bytes()
    return store


def _split(store, history, kept=None):
    """The log store, and the separate chain store if there is one.

    With `kept`, the chain store is as in that store, and edited links land in the log store.
    """
    if not history.has_chain_store:
        return store, None
    logs, chains = clone(store), MemoryStore()
    for key, data in (kept or store).objects.data.items():
        if not key.startswith("batches/"):
            chains.objects.data[key] = data
        if key.startswith("chains/") and logs.objects.data.get(key) == data:
            del logs.objects.data[key]
    return logs, chains


def _being_written(store, history, chance):
    """The stores, which get the history's upcoming objects while they are read.

    A listing may miss an object that is stored meanwhile, and yet show a later one.
    """
    logs, chains = _split(clone(store), history)
    upcoming, pace = list(history.upcoming), chance.choice([0.03, 0.1, 0.3])

    def write_some():
        missed = set()
        while upcoming and chance.random() < pace:
            for key, data in [upcoming.pop(0) for _ in upcoming[: chance.randint(1, 4)]]:
                ((key.startswith("chains/") and chains) or logs).objects.data[key] = data
                missed.update([key] * chance.randint(0, 1))
        return missed

    def get(objects, *arguments):
        write_some()
        return MemoryObjects.get(objects, *arguments)

    def list_(objects, *arguments):
        missed = write_some()
        return [each for each in MemoryObjects.list(objects, *arguments) if each.key not in missed]

    for each in filter(None, (logs, chains)):
        each.objects.get, each.objects.list = (partial(f, each.objects) for f in (get, list_))
    return logs, chains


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
    # Only a declaration can show that a run began in a writer that has expired.
    question["signer"] = OPERATOR if history.expired_before else None
    question["lacks_chain_store"] = history.has_chain_store and chance.random() < 0.15
    return question


def _is_named_by_the_threat_model(honest, tampered, links, question):
    """Whether the threat model says that this goes unnoticed. `links` has the links now.

    That is: an erasure was removed and there is no key store to show it; the newest writer was
    removed with its claim; one with no claim was removed; or one still at work was cut short.
    """
    before, after = honest.objects.data, links.objects.data
    if "key_store" not in question["options"] and any(
        after.get(key) != before[key] for key in before if "/erasures/" in key
    ):
        return True
    if "expect" in question["options"]:
        return False
    last_claims, claimed = {}, set()
    for key in sorted(key for key in before if b'"kind":"claim"' in before[key][:2000]):
        claim = json.loads(before[key])["body"]
        last_claims[key.split("/")[1], "lease" in claim] = key
        claimed.add(claim["writer"])
    if any(key not in after for key in last_claims.values()):
        return True
    writers, left = (
        {ref.writer for ref in each.find(api.Selection())} for each in (honest, tampered)
    )
    if writers - left - claimed:
        return True
    at_work = {ref.writer: [] for ref in honest.find(api.Selection(start=iso(time.time())))}
    for ref in honest.find(api.Selection()):
        if ref.writer in at_work and ref.name not in tampered.objects.data:
            at_work[ref.writer].append(ref.number)
    return any(cut and min(cut) > _newest_head(after, writer) for writer, cut in at_work.items())


def _newest_head(objects, writer):
    """The newest batch of the writer that one of its heads names."""
    heads = b"".join(data for key, data in objects.items() if f"/heads/{writer}/" in key)
    return max(map(int, re.findall(rb'"batch":(\d+)', heads)), default=-1)


def _expired(honest, tampered, question):
    """The honest store without the batches from before the period that were tampered with."""
    expired, start = clone(honest), api.Filters(**question["filters"]).selection().start or ""
    for ref in honest.find(api.Selection()):
        if ref.end < start and tampered.objects.data.get(ref.name) != honest.objects.data[ref.name]:
            del expired.objects.data[ref.name]
    return expired


def violations(history, seed, ask=acting.ask, commands=COMMANDS, questions=10, forgeries=6):
    """Yields each answer that breaks a promise."""
    chance, honest = random.Random(seed), in_memory(history.chain_store, history.store)
    heads = api.heads(honest) if any(honest.find(api.Selection())) else None
    asked = [question_about(history, chance, heads, commands) for _ in range(questions)]
    if ask is acting.ask:
        asked.append(nightly(history))
    honest_keys = history.content_keys()
    saved = history.state.read_bytes() if history.state.exists() else b""

    def answer(stores, question, keys=honest_keys, state=saved):
        history.state.write_bytes(state)
        options = question["options"]
        if "key_store" in options:
            options["key_store"] = MemoryKeyStore()
            options["key_store"].keys.update(keys)
        if stores[1] and not question.get("lacks_chain_store"):
            options["chain_store"] = stores[1]
        return ask(stores[0], history.keys, question, history.folder)

    answers = [answer(_split(honest, history), question) for question in asked]
    for question, each in zip(asked, answers, strict=True):
        if fault := _fault_of_honest(history, question, *each, is_ours=ask is acting.ask):
            yield fault, question, []
    for question in asked if history.upcoming else ():
        stores = _being_written(honest, history, chance)
        if fault := _fault_of_honest(history, question, *answer(stores, question)):
            yield f"while it is written, {fault}", question, []
        elif "state" in question["options"]:
            finished, state = clone(honest), history.state.read_bytes()
            finished.objects.data.update(history.upcoming)
            verdict, shown = answer(_split(finished, history), question, state=state)
            if fault := _fault_of_honest(history, question, verdict, shown):
                yield f"in the pass after it was written, {fault}", question, []
    for _ in range(forgeries):
        tampered, keys, kept = clone(honest), honest_keys, None
        if history.is_encrypted and chance.random() < 0.3:
            edits, keys = ["keys"], tamper_with_keys(keys, history.keys_before_erasure, chance)
        else:
            edits = tamper(tampered, chance)
        if history.has_chain_store and chance.random() < 0.7:
            edits, kept = [*edits, "the chain store is out of reach"], honest
        for question, truth in zip(asked, answers, strict=True):
            verdict, shown = answer(_split(tampered, history, kept), question, keys)
            if verdict != "verified" or (verdict, shown) == tuple(truth):
                continue
            if _is_named_by_the_threat_model(honest, tampered, kept or tampered, question):
                continue
            expired = _split(_expired(honest, tampered, question), history)
            if (verdict, shown) != tuple(answer(expired, question)):
                yield f"a changed answer is verified: {truth} became {shown}", question, edits


def _fault_of_honest(history, question, verdict, shown, is_ours=True):
    """What is wrong with an answer about a store that nobody tampered with."""
    waits = "state" in question["options"] and not history.has_jumped
    flaws = history.flaws - ({"at work"} if waits else set())
    if verdict == "failed" and not (question["command"] == "check" and not shown):
        return "an honest history failed"
    if verdict == "incomplete" and is_ours and not (flaws or question.get("lacks_chain_store")):
        return "a flawless history is incomplete"
    if verdict == "verified" and not _lists_every_run(history, question, shown):
        return "a verified list lacks a run"
    return None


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
        # An edit that plants a run of format 2 leaves this, and the release would refuse to answer.
        (folder / "sanning-logstore.json").unlink(missing_ok=True)
        return release("ask", str(folder), [each.key for each in keys], question, str(scratch))

    return ask
