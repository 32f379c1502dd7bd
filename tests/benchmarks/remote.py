"""Recording to servers: stores, signers and the control plane."""

import os

from tests.benchmarks.harness import FASTEST, NEWEST, OURS, measure, measure_once, table, times
from tests.support.fault_proxy import proxy_process
from tests.support.gcs import gcs
from tests.support.plane import API_KEY, control_plane
from tests.support.postgres import running_postgres
from tests.support.s3 import minio

RUNS = {"short": 100, "long": 15}
PEER_RUNS = {"short": 10, "long": 2}


def rate(who, workload, runs, **arguments):
    return 1e6 / measure(who, "subject.replayed", workload=workload, runs=runs, **arguments)["wall"]


def _s3(server):
    def bucket(**options):
        return lambda: server.url(server.new_bucket(locked=True), **options)

    for workload, goal in (("short", "50x"), ("long", "100x")):
        with proxy_process(server.endpoint) as proxy:
            counts = []
            for who, runs in ((OURS, RUNS), (NEWEST, PEER_RUNS)):
                before, store = proxy.count(), bucket(endpoint_url=proxy.url)
                done = measure_once(
                    who, "subject.replayed", store, workload=workload, runs=runs[workload]
                )
                counts.append((proxy.count() - before) / done["all_records"])
        yield (
            f"S3 requests a record, {workload}",
            *counts,
            NEWEST,
            times(counts[1] / counts[0]),
            goal,
        )
    for workload in RUNS:
        ours = rate(OURS, workload, RUNS[workload], store=bucket())
        peer = rate(FASTEST, workload, PEER_RUNS[workload], store=bucket(), repeats=1)
        yield f"MinIO, records a second, {workload}", ours, peer, FASTEST, times(ours / peer), "20x"
    fleet = []
    for delay in (0.03, 0):
        with proxy_process(server.endpoint, delay) as proxy:
            fleet.append(
                rate(OURS, "short", 1000, handlers=50, store=bucket(endpoint_url=proxy.url))
            )
    label = "MinIO 30 ms away, 50 handlers, records a second"
    yield label, *fleet, "no delay", f"{fleet[0] / fleet[1]:.0%}", "50%"


def _beside_the_folder(name, store, goal):
    for workload, runs in RUNS.items():
        ours, folder = rate(OURS, workload, runs, store=store), rate(OURS, workload, runs)
        yield (
            f"{name}, records a second, {workload}",
            ours,
            folder,
            "folder",
            f"{ours / folder:.0%}",
            goal,
        )


def _stores():
    with minio() as server:
        os.environ.update(server.environment)
        yield from _s3(server)
    with running_postgres() as server:
        yield from _beside_the_folder("PostgreSQL", server.new_database, "50%")
    with gcs() as server:
        os.environ.update(server.environment)
        yield from _beside_the_folder("GCS stand-in", lambda: server.url(server.new_bucket()), "")


def stores():
    table("Stores", ("", "ours", "against", "which is", "ratio", "goal"), _stores())


def _signers():
    for workload, runs, handlers in (("short", 50, 1), ("short", 300, 10), ("long", 15, 1)):
        arguments = {"workload": workload, "runs": runs, "handlers": handlers}
        local = measure(OURS, "subject.replayed", **arguments)
        slow = measure(OURS, "subject.replayed", signer_delay=0.02, **arguments)
        label = f"{workload}, {handlers} at a time"
        yield label, local["callbacks"], slow["callbacks"], 1e6 / slow["wall"]


def signers():
    header = (
        "runs",
        "µs in callbacks, local key",
        "slow signer (goal: under 2x)",
        "records a second (goal 1,000)",
    )
    table("A signer that takes 20 ms", header, _signers())


def _plane():
    alone = measure(OURS, "subject.replayed", workload="short", runs=50)
    yield "ours, no plane", 1e6 / alone["wall"], alone["callbacks"], ""
    rows = {}
    for who, runs in ((FASTEST, 4), (NEWEST, 4), (OURS, 50)):
        with control_plane(delay=0.03) as plane:
            hosted = {"api_key": API_KEY, "base_url": plane.url}
            rows[who] = measure_once(who, "subject.replayed", workload="short", runs=runs, **hosted)
            assert plane.keys, f"{who} did not enrol"
            assert len(plane.accepted) == rows[who]["all_records"], f"{who} did not deliver"
        ratio = times(rows[FASTEST]["wall"] / rows[who]["wall"])
        yield who, 1e6 / rows[who]["wall"], rows[who]["callbacks"], ratio


def plane():
    header = ("", "records a second", "µs in callbacks", "ratio (goal 10x)")
    table("A control plane 30 ms away, short runs one at a time", header, _plane())
