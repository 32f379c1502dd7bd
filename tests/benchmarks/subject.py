"""Measures whichever `sanning_anchor` is installed: ours, or Sanning's in its own environment."""

import asyncio
import gc
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import sanning_anchor as sdk
from tests.benchmarks.workloads import capture, replay
from tests.support.agents import QUESTION, agent_with, prose

IS_OURS = hasattr(sdk, "open_log_store")
SEED = "11" * 32


class _NoPlane:
    def submit(self, envelope, index=None):
        return {}


class _SlowSigner:
    def __init__(self, signer, delay):
        self.public_key, self._sign, self._delay = signer.public_key, signer.sign, delay

    def sign(self, message):
        time.sleep(self._delay)
        return self._sign(message)


def _peer_store(store):
    url = urlsplit(store)
    if url.scheme != "s3":
        return sdk.FsLogStore(store)
    from sanning_anchor.s3 import S3ObjectStore

    (endpoint,) = parse_qs(url.query)["endpoint_url"]
    return sdk.ObjectLogStore(S3ObjectStore(bucket=url.netloc, endpoint=endpoint))


def new_anchorer(store, signer=None, signer_delay=0, **options):
    signer = signer or sdk.LocalEd25519Signer.from_seed_hex(SEED)
    if not IS_OURS:
        store = _peer_store(store)
        options = (
            options if "api_key" in options else {"api_key": "x", "client": _NoPlane(), **options}
        )
    return sdk.Anchorer(
        environment="dev",
        signer=_SlowSigner(signer, signer_delay) if signer_delay else signer,
        subject={"type": "agent", "agent_id": "benchmark"},
        log_store=store,
        **options,
    )


def _close(anchorer):
    getattr(anchorer, "close", lambda: None)()


def _delivered(handler):
    results = handler.close()
    assert {str(getattr(each.status, "value", each.status)) for each in results} == {"delivered"}
    return len(results)


def _per_record(records, started, **totals):
    wall, cpu = time.perf_counter() - started[0], time.process_time() - started[1]
    seconds = {"wall": wall, "cpu": cpu, **totals}
    return {"records": records, **{name: 1e6 * total / records for name, total in seconds.items()}}


def _start():
    # The captured runs are the benchmark's own, and not for either side to sweep again and again.
    gc.collect()
    gc.freeze()
    return time.perf_counter(), time.process_time()


def replayed(workload, runs, store, flushed=False, handlers=1, **options):
    """Microseconds a record, with a handler for each run, from after one run that warms up."""
    first, *captured = capture(workload, runs + 1)
    anchorer = new_anchorer(store, **options)

    def record(calls):
        handler = sdk.AnchorCallbackHandler(anchorer)
        inside = replay(calls, handler, anchorer.flush if flushed else None)
        return inside, _delivered(handler)

    warm_up = record(first)[1]
    started = _start()
    if handlers == 1:
        done = list(map(record, captured))
    else:
        with ThreadPoolExecutor(handlers) as executor:
            done = list(executor.map(record, captured))
    _close(anchorer)
    inside, records = map(sum, zip(*done, strict=True))
    figures = _per_record(records, started, callbacks=inside)
    stored = sum(path.stat().st_size for path in Path(store).rglob("*") if path.is_file())
    return {**figures, "all_records": records + warm_up, "bytes": stored / (records + warm_up)}


def anchored(records, store, size=1200, chain=None, threads=1):
    """`anchor()`, which waits for each record."""
    contents = [prose(size, n).encode() for n in range(records + 1)]
    anchorer = new_anchorer(store)
    options = {"chain": chain} if chain else {}
    anchorer.anchor(content=contents.pop(), **options)
    started = _start()
    with ThreadPoolExecutor(threads) as executor:
        list(executor.map(lambda content: anchorer.anchor(content=content, **options), contents))
    _close(anchorer)
    return _per_record(records, started)


def served(waves, store=None, store_delay=0, **options):
    """Requests a second, 50 at a time, and the longest that the event loop was held, in ms."""
    result = prose(600, 0)
    agent = agent_with(lambda key: result, rounds=2, parallel=3)
    if store_delay:
        store = sdk.FsLogStore(store)
        append = store.append
        store.append = lambda batch: (time.sleep(store_delay), append(batch))
    anchorer = store and new_anchorer(store, **options)
    lags = []

    async def request():
        if not anchorer:
            return await agent.ainvoke(QUESTION)
        handler = sdk.AnchorCallbackHandler(anchorer)
        await agent.ainvoke(QUESTION, {"callbacks": [handler]})
        return await handler.aclose() if IS_OURS else handler.close()

    async def watch_loop():
        while True:
            before = time.perf_counter()
            await asyncio.sleep(0.005)
            lags.append(time.perf_counter() - before - 0.005)

    async def client():
        for _ in range(waves):
            await request()

    async def main():
        await request()
        watcher = asyncio.create_task(watch_loop())
        started = _start()[0]
        await asyncio.gather(*(client() for _ in range(50)))
        watcher.cancel()
        return 50 * waves / (time.perf_counter() - started)

    rate = asyncio.run(main())
    _close(anchorer)
    return {"rate": rate, "lag": 1000 * max(lags)}
