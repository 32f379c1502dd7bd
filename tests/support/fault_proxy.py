"""An HTTP proxy between two loopback ports that counts, delays and breaks requests.

As a process of its own it prints its URL, and `GET /_proxy/count` gives the requests so far:

    python -m tests.support.fault_proxy http://127.0.0.1:9000 --delay 0.03
"""

import argparse
import math
import subprocess
import sys
import threading
import time
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from http.client import HTTPConnection, HTTPException
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from tests.support.servers import Handler, serving

_COUNT_PATH = "/_proxy/count"
_NOT_FORWARDED = {"connection", "content-length", "expect", "transfer-encoding"}
_REFUSALS = {
    "throttle": (503, "SlowDown"),
    "too_many": (429, "TooManyRequests"),
    "conflict": (409, "ConditionalRequestConflict"),
}
FAULTS = (*_REFUSALS, "drop", "lose_reply", "cut_reply")
"""`drop` hangs up before the server has the request; the last two, after it has done the work."""


class Request(NamedTuple):
    method: str
    path: str
    headers: dict
    fault: str | None


@dataclass
class _Rule:
    fault: str
    times: float
    methods: tuple
    containing: str


class FaultProxy:
    def __init__(self, upstream, delay):
        self.upstream = urlsplit(upstream)
        if self.upstream.hostname != "127.0.0.1":
            raise ValueError("the proxy forwards only to 127.0.0.1")
        self.url = None
        self.delay = delay
        self.requests = []
        self._rules = []
        self._lock = threading.Lock()

    def count(self):
        return len(self.requests)

    def faults(self):
        """Those that really struck."""
        return [request.fault for request in self.requests if request.fault]

    def fail(self, fault, times=math.inf, methods=(), containing=""):
        """Breaks the next requests that have one of `methods`, and `containing` in their path."""
        assert fault in FAULTS
        with self._lock:
            self._rules.append(_Rule(fault, times, methods, containing))

    def heal(self):
        with self._lock:
            self._rules.clear()

    def admit(self, method, path, headers):
        with self._lock:
            fault = None
            for rule in self._rules:
                if rule.times and method in (rule.methods or [method]) and rule.containing in path:
                    rule.times -= 1
                    fault = rule.fault
                    break
            self.requests.append(Request(method, path, headers, fault))
            return fault


def _forwarded(headers):
    return {name: value for name, value in headers.items() if name.lower() not in _NOT_FORWARDED}


class _Forwarder(Handler):
    def handle(self):
        upstream = self.server.state.upstream
        self.upstream = HTTPConnection(upstream.hostname, upstream.port)
        # When one side is gone, the other sees a dropped connection.
        with closing(self.upstream), suppress(OSError, HTTPException):
            super().handle()

    def forward(self):
        proxy, body = self.server.state, self.body()
        if self.path == _COUNT_PATH:
            return self.reply(200, b"%d" % proxy.count())
        fault = proxy.admit(self.command, self.path, dict(self.headers))
        time.sleep(proxy.delay)
        if fault in _REFUSALS:
            status, code = _REFUSALS[fault]
            error = f"<Error><Code>{code}</Code><Message>Try again</Message></Error>"
            return self.reply(status, error.encode(), "application/xml")
        self.close_connection |= fault is not None
        if fault == "drop":
            return None
        # The Host header goes on unchanged, since the client signed it.
        self.upstream.request(self.command, self.path, body or None, _forwarded(self.headers))
        response = self.upstream.getresponse()
        data = response.read()
        if fault == "lose_reply":
            return None
        self.send_response_only(response.status)
        for name, value in _forwarded(response.headers).items():
            self.send_header(name, value)
        self.send_header("Content-Length", response.getheader("Content-Length", len(data)))
        self.end_headers()
        return self.wfile.write(data[: len(data) // 2] if fault == "cut_reply" else data)

    do_DELETE = do_GET = do_HEAD = do_POST = do_PUT = forward


@contextmanager
def fault_proxy(upstream, delay=0.0):
    """A `FaultProxy` on threads of this process. `delay` is seconds added to each request."""
    proxy = FaultProxy(upstream, delay)
    with serving(_Forwarder, proxy) as proxy.url:
        yield proxy


class ProxyProcess(NamedTuple):
    url: str

    def count(self):
        with closing(HTTPConnection(urlsplit(self.url).netloc)) as connection:
            connection.request("GET", _COUNT_PATH)
            return int(connection.getresponse().read())


@contextmanager
def proxy_process(upstream, delay=0.0):
    """Counts and delays in a process of its own, whose CPU a benchmark does not pay for."""
    command = [sys.executable, "-m", __spec__.name, upstream, "--delay", str(delay)]
    root = Path(__file__).parents[2]
    with subprocess.Popen(command, cwd=root, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            assert url, "the proxy did not start"
            yield ProxyProcess(url)
        finally:
            process.kill()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("upstream")
    parser.add_argument("--delay", type=float, default=0.0)
    with fault_proxy(**vars(parser.parse_args())) as started:
        print(started.url, flush=True)
        threading.Event().wait()
