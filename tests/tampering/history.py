"""A random honest history: agents, keys, both formats, crashes, losses, spools and bad clocks."""

import random
import shutil
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import sanning_anchor as api
from tests.tampering import acting

KEYS_OF = {"triage": (0x11, 0x12), "billing": (0x21,)}
OPERATOR = 0x31
CASES = ("4471", "5000", "6000")
TOOLS = ("lookup", "pay")
DAY = 86_400


def iso(epoch):
    return datetime.fromtimestamp(epoch, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"


def public_key(seed):
    return acting.signer_of(seed).public_key().hex()


@dataclass
class History:
    folder: Path
    runs: dict = field(default_factory=dict)
    """The agent and case of each run."""
    times: list = field(default_factory=list)
    flaws: set = field(default_factory=set)
    """Why it may be less than verified."""
    expired_before: str | None = None
    keys_before_erasure: dict = field(default_factory=dict)
    is_encrypted: bool = False
    has_jumped: bool = False

    @property
    def store(self):
        return self.folder / "store"

    @property
    def state(self):
        return self.folder / "state.json"

    @property
    def key_store(self):
        return self.folder / "keys"

    def content_keys(self):
        store = api.open_key_store(self.key_store)
        return {name: store.get(name) for name in store.names("")} if self.is_encrypted else {}

    keys = (
        api.TrustedKey(public_key(OPERATOR)),
        *(
            api.TrustedKey(public_key(seed), agents=[agent])
            for agent, seeds in KEYS_OF.items()
            for seed in seeds
        ),
    )


def _actions(chance, history, agent, spools):
    actions, open_runs = [], []
    mishaps = ["pause", "lease", "step back", "jump"] + ["loss"] * (not spools)
    for _ in range(chance.randint(4, 14)):
        kind = chance.choice(["start", "start", "tool", "tool", "tool", "end", "anchor", "mishap"])
        if kind == "start":
            open_runs.append(str(uuid.UUID(int=chance.getrandbits(128))))
            history.runs[open_runs[-1]] = agent, chance.choice(CASES)
            actions.append(["start", open_runs[-1], history.runs[open_runs[-1]][1]])
        elif kind == "anchor":
            actions.append(["anchor", chance.choice(CASES), chance.choice([None, "ledger"])])
        elif kind == "mishap":
            actions += _mishap(chance, chance.choice(mishaps), open_runs, history)
        elif open_runs and kind == "tool":
            # A long input makes the run's contents continue from batch to batch.
            length = chance.choice([5, 30_000])
            actions.append(["tool", chance.choice(open_runs), chance.choice(TOOLS), length])
        elif open_runs:
            actions.append(["end", open_runs.pop(chance.randrange(len(open_runs)))])
        if chance.random() < 0.7:
            actions.append(["flush"])
    return [*actions, ["anchor", None, None], *(["end", run] for run in open_runs)]


def _mishap(chance, kind, open_runs, history):
    something = ["tool", open_runs[0], "lookup", 5] if open_runs else ["anchor", CASES[0], None]
    if kind == "loss":
        history.flaws.add("loss")
        return [["store", "refusing"], something, ["store", "open"]]
    if kind == "jump":
        history.has_jumped = True
        seconds = chance.choice([DAY, -DAY, 400 * DAY])
        return [["flush"], ["clock", seconds], something, ["flush"], ["clock", -seconds]]
    return {"pause": [["pause"]], "lease": [["clock", 4000]], "step back": [["clock", -2]]}[kind]


def _session(chance, history, version, moment):
    agent = chance.choice(list(KEYS_OF))
    ending = chance.choice(["close"] * 6 + ["crash", "spool"])
    actions, options = _actions(chance, history, agent, ending == "spool"), {}
    if version == 2:
        options["delegate"] = chance.random() < 0.3
        if history.is_encrypted:
            options["key_store"] = str(history.key_store)
    if ending != "close":
        at = chance.randrange(1, len(actions))
        rest = [each for each in actions[at:] if each[0] != "store"]
        if ending == "spool":
            options["spool"] = str(history.folder / f"spool {moment}")
            rest = [each for each in rest if each[0] != "anchor"]
        actions[at:] = [["store", "dead" if ending == "crash" else "down"], *rest]
        history.flaws.add(ending)
    key = chance.choice(KEYS_OF[agent])
    return {"agent": agent, "key": key, "time": moment, "options": options, "actions": actions}


def make_history(seed, folder, release, versions=None):
    """`release(function, *arguments)` runs a function of `acting` under release 0.1."""
    chance, history = random.Random(seed), History(folder)
    only_format_1, versions = versions == [1], versions or chance.choice([[2], [2], [1, 2]])
    history.is_encrypted = versions == [2] and chance.random() < 0.4
    if 1 in versions:
        history.store.mkdir(parents=True)
        (history.store / "sanning-anchor.json").write_text('{"layout":"sanning-anchor.store/v1"}\n')

    def nightly_pass():
        verdict, _ = acting.ask(history.store, history.keys, nightly(history), folder)
        assert verdict != "failed", api.verify(history.store, history.keys, state=history.state)

    # It starts seconds before a midnight, a month ago.
    moment = (time.time() // DAY - 30) * DAY - 1
    for _ in range(chance.randint(3, 6)):
        version = chance.choice(versions)
        session = _session(chance, history, version, moment)
        if version == 1:
            release("record", str(history.store), session)
        else:
            acting.record(history.store, session, nightly_pass)
        history.times.append(moment)
        moment += chance.choice([1, 600, 5000, DAY, 3 * DAY])
    history.times.append(moment)
    _aftermath(chance, history, only_format_1)
    return history


def nightly(history):
    start = {"start": history.expired_before} if history.expired_before else {}
    return {"command": "verify", "filters": start, "options": {"state": history.state}}


def _aftermath(chance, history, only_format_1):
    """What an operator may do later: drain spools, acknowledge crashes, erase, expire."""
    for spool in sorted(history.folder.glob("spool *")):
        if chance.random() < 0.6 and not only_format_1:
            assert api.copy(spool, history.store).problems == []
        shutil.rmtree(spool)
    for agent, seeds in () if only_format_1 else KEYS_OF.items():
        signer = acting.signer_of(seeds[0])
        if chance.random() < 0.5:
            done = api.acknowledge(history.store, signer=signer, reason="crash", agent=agent)
            assert done.refused == []
    if history.is_encrypted and chance.random() < 0.7:
        history.keys_before_erasure = history.content_keys()
        options = {"key_store": history.key_store, "signer": acting.signer_of(OPERATOR)}
        with suppress(api.NoMatchError):
            api.erase(history.store, chance.choice(CASES), reason="request", **options)
    if chance.random() < 0.3:
        history.expired_before = iso(
            chance.choice(history.times[:-1]) + chance.choice([0.01, 2000])
        )
        if history.has_jumped:
            history.flaws.add("expiry of part of a run that a clock tore apart")
        store = api.open_log_store(history.store)
        for ref in list(store.find(api.Selection())):
            if store.read(ref, api.Depth.INDEX).mark.time < history.expired_before:
                (history.store / ref.name).unlink()
