"""Recording on a folder, beside the peers."""

from tests.benchmarks.harness import FASTEST, NEWEST, OURS, SIGNET, measure, table, times
from tests.benchmarks.workloads import WORKLOADS

RUNS = {"short": 200, "long": 20}
_GOALS = {
    "callbacks": ("µs inside callbacks", {"short": 20, "long": 30}),
    "cpu": ("µs of CPU", {"short": 10, "long": 20}),
    "wall": ("µs of wall time through `close()`", {"short": 4, "long": 15}),
    "bytes": ("bytes stored", {"long": 20}),
}


def _rows():
    figures = {
        (who, workload): measure(who, "subject.replayed", workload=workload, runs=runs)
        for workload, runs in RUNS.items()
        for who in (OURS, FASTEST, NEWEST)
    }

    def row(label, ours, name, workload, goal):
        fastest, newest = figures[FASTEST, workload][name], figures[NEWEST, workload][name]
        return label, ours, fastest, newest, times(fastest / ours), f"{goal}x"

    for name, (label, goals) in _GOALS.items():
        for workload, goal in goals.items():
            yield row(f"{label}, {workload}", figures[OURS, workload][name], name, workload, goal)
    flushed = measure(OURS, "subject.replayed", 1, workload="long", runs=5, flushed=True)
    yield row("bytes stored, long, flushed at each call", flushed["bytes"], "bytes", "long", 4)
    signet, ours = (
        measure(SIGNET, "signet.signed", records=1000)["cpu"],
        figures[OURS, "short"]["cpu"],
    )
    label = f"µs of CPU, short; `signet-auth` 0.11.0 takes {signet:.0f}"
    yield label, ours, "", "", times(signet / ours), "2x"


def recording():
    table("Recording, per record", ("", "ours", FASTEST, NEWEST, "ratio", "goal"), _rows())


def _inputs():
    for workload in [each for each in WORKLOADS if each not in RUNS]:
        # Some 700 records of each, or more where one run is longer, so that start-up weighs alike.
        runs = max(700 // (8 * WORKLOADS[workload][0] + 7), 1)
        ours = measure(OURS, "subject.replayed", workload=workload, runs=runs)
        peer = measure(FASTEST, "subject.replayed", 1, workload=workload, runs=runs)["cpu"]
        yield workload, ours["callbacks"], ours["cpu"], peer, times(peer / ours["cpu"])


def _interfaces():
    cases = {
        "handler, fail-closed, short": (
            "replayed",
            {"workload": "short", "runs": 30, "fail_closed": True},
        ),
        "handler, fail-closed, long": (
            "replayed",
            {"workload": "long", "runs": 4, "fail_closed": True},
        ),
        "`anchor()`, 1.2 kB": ("anchored", {"records": 1000}),
        "`anchor()`, 70 kB": ("anchored", {"records": 300, "size": 70_000}),
        "`anchor()`, 16 threads": ("anchored", {"records": 3000, "threads": 16}),
        "`anchor()`, named chain": ("anchored", {"records": 500, "chain": "ledger"}),
    }
    for label, (function, arguments) in cases.items():
        ours, peer = (measure(who, f"subject.{function}", **arguments) for who in (OURS, FASTEST))
        yield label, ours["wall"], peer["wall"], times(peer["wall"] / ours["wall"])


def width():
    header = ("", "ours, in callbacks", "ours, CPU", f"{FASTEST}, CPU", "ratio")
    table("Other inputs, µs per record", header, _inputs())
    table(
        "Calls that wait for the disk, µs of wall time",
        ("", "ours", FASTEST, "ratio"),
        _interfaces(),
    )


def _serving():
    bare = measure(OURS, "subject.served", waves=6, store=False)
    slow = {"store_delay": 0.05}
    closed, spooled = {"fail_closed": True, **slow}, {"spool": "spool", "spool_first": True}
    yield "not recorded", bare["rate"], "100%", bare["lag"]
    for label, who, arguments in (
        ("ours", OURS, {"waves": 6}),
        ("ours, 50 ms a write", OURS, {"waves": 6, **slow}),
        ("ours, fail-closed", OURS, {"waves": 3, "fail_closed": True}),
        ("ours, fail-closed, 50 ms a write (goal 8%)", OURS, {"waves": 2, **closed}),
        ("the same with `spool_first` (goal 25%)", OURS, {"waves": 3, **closed, **spooled}),
        (NEWEST, NEWEST, {"waves": 1, "repeats": 1}),
    ):
        figures = measure(who, "subject.served", **arguments)
        yield label, figures["rate"], f"{figures['rate'] / bare['rate']:.0%}", figures["lag"]


def serving():
    header = ("", "requests a second", "of unrecorded (goal 70%)", "longest turn of the loop, ms")
    table("50 concurrent `ainvoke` requests", header, _serving())
