"""The CPU that recording adds to a real run, beside the tracers that users already have."""

import statistics
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.request import urlopen

from tests.benchmarks.workloads import WORKLOADS
from tests.support.agents import QUESTION, agent_with

RUNS = {"short": 40, "long": 4}
LANGFUSE = "langfuse"

# What LangSmith's service answers, so that its client takes its fastest path.
_INFO = b"""{"version": "0.13.0", "instance_flags": {"zstd_compression_enabled": true},
"batch_ingest_config": {"use_multipart_endpoint": true, "scale_up_qsize_trigger": 1000,
"scale_up_nthreads_limit": 16, "scale_down_nempty_trigger": 4, "size_limit": 100,
"size_limit_bytes": 20971520}}"""


class _Sink(BaseHTTPRequestHandler):
    """Accepts every upload, and says at /received how many bytes came."""

    protocol_version = "HTTP/1.1"
    received = 0

    def do_GET(self):
        self._answer(str(_Sink.received).encode() if self.path == "/received" else _INFO)

    def do_POST(self):
        if self.headers.get("transfer-encoding") == "chunked":
            while size := int(self.rfile.readline(), 16):
                _Sink.received += len(self.rfile.read(size + 2))
            self.rfile.readline()
        else:
            _Sink.received += len(self.rfile.read(int(self.headers["content-length"])))
        self._answer(b"" if "otel" in self.path else b"{}")

    def _answer(self, body):
        self.send_response(200)
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


def _serve():
    server = ThreadingHTTPServer(("127.0.0.1", 0), _Sink)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(f"http://127.0.0.1:{server.server_port}", flush=True)
    sys.stdin.read()


@contextmanager
def sink():
    """The URL of a sink in another process, whose CPU is not counted."""
    script = f"import sys; sys.path[:0] = {sys.path}; import {__name__} as t; t._serve()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as server:
        yield server.stdout.readline().strip()


# Each of these returns what makes one run, and what waits until all runs have been sent.


def _bare(url, store):
    return lambda invoke: invoke([]), lambda: None


def _ours(url, store):
    from tests.benchmarks.subject import new_anchorer, sdk

    handler = sdk.AnchorCallbackHandler(new_anchorer(store), shared=True)
    return lambda invoke: invoke([handler]), handler.close


def _ours_waiting(url, store):
    from tests.benchmarks.subject import new_anchorer, sdk

    anchorer = new_anchorer(store)

    def run(invoke):
        with sdk.AnchorCallbackHandler(anchorer) as handler:
            invoke([handler])

    return run, lambda: None


def _langsmith(url, store):
    from langchain_core.tracers import LangChainTracer
    from langsmith import Client

    client = Client(api_url=url, api_key="benchmark")
    return lambda invoke: invoke([LangChainTracer(client=client)]), client.flush


def _langfuse(url, store):
    from langfuse import Langfuse
    from langfuse.langchain import CallbackHandler

    client = Langfuse(public_key="pk", secret_key="sk", base_url=url)
    return lambda invoke: invoke([CallbackHandler()]), client.flush


_TRACERS = {
    "bare": _bare,
    "ours": _ours,
    "ours, waiting": _ours_waiting,
    "langsmith": _langsmith,
    LANGFUSE: _langfuse,
}


def _received(url):
    with urlopen(f"{url}/received") as answer:
        return int(answer.read())


def added(tracers, workload, url, store, turns=9):
    """Milliseconds of CPU for a bare run, and what each tracer adds. They take turns."""
    rounds, result, _ = WORKLOADS[workload]
    texts = [result(seed) for seed in range(RUNS[workload] * rounds)]
    unused = []
    agent = agent_with(lambda key: unused.pop(), rounds)
    opened = {name: _TRACERS[name](url, f"{store}{n}") for n, name in enumerate(["bare", *tracers])}
    spent = {name: [] for name in opened}
    for _ in range(turns + 1):
        for name, (run, flush) in opened.items():
            unused[:] = texts
            before, started = _received(url), time.process_time()
            for _ in range(RUNS[workload]):
                run(lambda callbacks: agent.invoke(QUESTION, {"callbacks": callbacks}))
            flush()
            spent[name].append(1000 * (time.process_time() - started) / RUNS[workload])
            assert not name.startswith("lang") or _received(url) > before + 1000
    bare = spent.pop("bare")[1:]
    return {"bare": statistics.median(bare)} | {
        name: statistics.median(a - b for a, b in zip(each[1:], bare, strict=True))
        for name, each in spent.items()
    }


def _rows(url):
    from tests.benchmarks.harness import OURS, measure, times

    for workload in RUNS:
        given = {"repeats": 1, "workload": workload, "url": url}
        names = ["ours", "ours, waiting", "langsmith"]
        ours = measure(OURS, "tracers.added", tracers=names, **given)
        langfuse = measure(LANGFUSE, "tracers.added", tracers=[LANGFUSE], turns=3, **given)[
            LANGFUSE
        ]
        for name, label in zip(names, ("a shared handler", "a handler that waits"), strict=False):
            ratios = (times(peer / ours[name]) for peer in (ours["langsmith"], langfuse))
            yield (
                f"{workload}, {label}",
                ours["bare"],
                ours[name],
                ours["langsmith"],
                langfuse,
                *ratios,
            )


def tracers():
    from tests.benchmarks.harness import table

    header = ("", "bare run", "ours", "LangSmith", "Langfuse")
    with sink() as url:
        ratios = ("LangSmith / ours (goal 3x)", "Langfuse / ours")
        table("CPU added to a real run, ms", (*header, *ratios), _rows(url))
