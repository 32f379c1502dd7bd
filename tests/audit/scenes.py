"""Small trails whose batches fall where a test wants them."""

import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

from sanning_anchor import AnchorCallbackHandler, Filters, LocalEd25519Signer, verify
from sanning_anchor.formats.times import now
from sanning_anchor.testing import MemoryStore
from tests.support.trail import KEY, anchorer_on, kinds

VECTORS = Path(__file__).parents[1] / "vectors"
OTHER_SIGNER = LocalEd25519Signer.from_seed_hex("22" * 32)
OTHER_KEY = OTHER_SIGNER.public_key().hex()


class Run:
    """Calls handlers as LangChain does, one step at a time."""

    def __init__(self, anchorer, case=None, also=(), name="triage", **options):
        self.anchorer = anchorer
        self.handler = AnchorCallbackHandler(anchorer, case_id=case, **options)
        self._handlers = [self.handler, *also]
        self._root = uuid4()
        self.id = str(self._root)
        self._call("on_chain_start", {}, {"claim": f"claim of {case}"}, name=name)

    def _call(self, callback, *arguments, run_id=None, **options):
        place = {"run_id": run_id or self._root, "parent_run_id": run_id and self._root}
        for handler in self._handlers:
            getattr(handler, callback)(*arguments, **place, **options)
        return self

    def start_tool(self, name="lookup"):
        step = uuid4()
        self._call("on_tool_start", {"name": name}, "policy", run_id=step)
        return step

    def end_tool(self, step, result="found"):
        return self._call("on_tool_end", result, run_id=step)

    def tool(self, result="found", name="lookup"):
        return self.end_tool(self.start_tool(name), result)

    def failing_tool(self, error, name="lookup"):
        return self._call("on_tool_error", error, run_id=self.start_tool(name))

    def cut(self):
        """Ends the batch here."""
        self.anchorer.flush()
        return self

    def end(self):
        return self._call("on_chain_end", {"decision": "approved"}).cut()


def whole_run(anchorer, case=None, **options):
    """Seven records in three batches."""
    return Run(anchorer, case, **options).cut().tool().tool().cut().end()


def a_moment():
    """A time after all that is recorded so far, and before all that follows."""
    time.sleep(0.003)
    moment = now()
    time.sleep(0.003)
    return moment


@contextmanager
def failing(store, anchorer, fault="refuse"):
    """What is recorded inside the block meets the fault."""
    anchorer.flush()
    store.fault = fault
    yield
    anchorer.flush()
    store.fault = None


@dataclass
class Scene:
    store: object
    runs: list[str]


def busy_scene(store):
    """Three writers, each with a run and a link of one named chain. The first keeps a file."""
    runs = []
    for case in ("4471", "5000", "6000"):
        with anchorer_on(store) as anchorer:
            run = Run(anchorer, case, artifacts={"store": True}).cut()
            run.tool(b"%PDF the letter" if case == "4471" else "found").tool().cut().end()
            anchorer.anchor(f"payout {case}".encode(), chain="ledger")
            runs.append(run.id)
    return Scene(store, runs)


def clone(store):
    twin = MemoryStore()
    twin.objects.data.update(store.objects.data)
    return twin


def keys_of(store, part):
    return sorted(key for key in store.objects.data if part in key)


def judged(trail, keys=KEY, **given):
    """The verdict and the kinds of finding. Names of `Filters` select, the rest are options."""
    chosen = {name: given.pop(name) for name in list(given) if name in vars(Filters())}
    result = verify(trail, keys, Filters(**chosen), **given)
    return result.verdict, kinds(result)


VERIFIED = ("verified", set())


def messages(result):
    return "\n".join(finding.message for finding in result.findings)
