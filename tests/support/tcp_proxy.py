"""A loopback proxy that breaks connections on purpose."""

import socket
import socketserver
import threading
from contextlib import contextmanager, suppress


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        self.loses_reply = False
        with suppress(OSError), socket.create_connection(self.server.target) as self.upstream:
            for end in (self.request, self.upstream):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.server.relays.add(self)
            replies = threading.Thread(
                target=self._pump, args=(self.upstream, self._reply), daemon=True
            )
            replies.start()
            self._pump(self.request, self._request)
            replies.join()
        self.server.relays.discard(self)

    def _pump(self, source, forward):
        with suppress(OSError):
            while data := source.recv(65_536):
                forward(data)
        self.cut()

    def _request(self, data):
        self.server.requests += 1
        if self.server.take_fault("request", data):
            self.upstream.sendall(data[: len(data) // 2])
            self.cut()
        elif not self.server.silent:
            self.loses_reply |= self.server.take_fault("reply", data)
            self.upstream.sendall(data)

    def _reply(self, data):
        if self.loses_reply:
            self.cut()
        else:
            self.request.sendall(data)

    def cut(self):
        for end in (self.request, self.upstream):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


class TcpProxy(socketserver.ThreadingTCPServer):
    """`faults` are those still to happen. While `silent`, requests go nowhere."""

    daemon_threads = True
    request_queue_size = 64

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), _Relay)
        self.target = ("127.0.0.1", target_port)
        self.port = self.server_address[1]
        self.relays = set()
        self.faults = []
        self.requests = 0
        self.silent = False
        self._lock = threading.Lock()

    def cut_request(self, marker):
        """The server gets only half of the next request that holds `marker`."""
        self.faults.append(("request", marker))

    def lose_reply(self, marker):
        """The server gets the next request that holds `marker`, and its reply goes nowhere."""
        self.faults.append(("reply", marker))

    def take_fault(self, kind, data):
        with self._lock:
            due = [fault for fault in self.faults if fault[0] == kind and fault[1] in data]
            if due:
                self.faults.remove(due[0])
            return bool(due)

    def cut_all(self):
        for relay in list(self.relays):
            relay.cut()


@contextmanager
def proxying(target_port):
    with TcpProxy(target_port) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
            proxy.cut_all()
