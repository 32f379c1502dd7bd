"""What the stand-ins for AWS KMS and Cloud KMS share: keys, and ways to fail."""

import json
import threading
from dataclasses import dataclass, field

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from cryptography.hazmat.primitives.serialization import PublicFormat

from tests.support.servers import Handler


@dataclass
class Key:
    kind: str
    private: object = field(default_factory=Ed25519PrivateKey.generate)
    enabled: bool = True

    def public(self, encoding):
        return self.private.public_key().public_bytes(encoding, PublicFormat.SubjectPublicKeyInfo)

    def raw(self):
        return self.private.public_key().public_bytes_raw()


class Refusal(Exception):
    """Its arguments are an HTTP status, the vendor's code, and a message."""


class KeyService:
    """`faults` are refusals for the next requests. `together` is a barrier for requests."""

    def __init__(self, keys):
        self.keys = keys
        self.url = None
        self.denied = set()
        self.faults = []
        self.down = False
        self.signs_wrongly = False
        self.together = None
        self.requests = []
        self._lock = threading.Lock()

    def admit(self, handler):
        with self._lock:
            self.requests.append((handler.client_address[1], handler.headers))
            if self.faults:
                raise self.faults.pop()
        if self.together:
            self.together.wait(20)

    def sign(self, key, message):
        return key.private.sign(message + b"!" * self.signs_wrongly)

    def ports(self):
        return {port for port, _ in self.requests}


class KeyServiceHandler(Handler):
    """A subclass has `answer(service, request)` and `refuse(status, code, message)`."""

    def do_POST(self):
        service, request = self.server.state, json.loads(self.body() or "{}")
        if service.down:
            self.close_connection = True
            return
        try:
            service.admit(self)
            status, said = 200, self.answer(service, request)
        except Refusal as refusal:
            status, said = refusal.args[0], self.refuse(*refusal.args)
        self.reply(status, json.dumps(said).encode())

    do_GET = do_POST
