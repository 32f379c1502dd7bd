"""Copying one writer's batches to a bucket that is far away."""

import os
import time

from sanning_anchor import Selection, copy, open_log_store
from tests.benchmarks.harness import scratch, table, times
from tests.support.fault_proxy import proxy_process
from tests.support.s3 import minio
from tests.support.trail import anchorer_on, assert_verified

BATCHES = 2000
BATCHES_ONE_AT_A_TIME = 300
DELAY = 0.03


def _rate(server, proxy, batches, **options):
    bucket = server.new_bucket(locked=True)
    with scratch() as folder:
        with anchorer_on(folder) as anchorer:
            for number in range(batches):
                anchorer.anchor(b"%d" % number)
        count = len(list(open_log_store(folder).find(Selection())))
        started, computing = time.perf_counter(), time.process_time()
        copy(folder, server.url(bucket, endpoint_url=proxy.url), **options)
        wall, cpu = time.perf_counter() - started, time.process_time() - computing
    assert assert_verified(server.url(bucket)).records == batches
    return count, count / wall, 1e3 * cpu / count


def _rows():
    with minio() as server, proxy_process(server.endpoint, DELAY) as proxy:
        os.environ.update(server.environment)
        serial = _rate(server, proxy, BATCHES_ONE_AT_A_TIME, jobs=1)
        yield "one at a time", *serial, ""
        ours = _rate(server, proxy, BATCHES)
        yield "by default", *ours, times(ours[1] / serial[1])


def copying():
    header = ("writes", "batches", "batches a second", "ms of CPU a batch", "ratio (goal 10x)")
    table("copy of one writer to MinIO 30 ms away", header, _rows())
