"""A stand-in for Sanning's control plane. It checks signatures with code that is not ours."""

import json
import secrets
import threading
import time
from collections import defaultdict
from contextlib import contextmanager

import rfc8785
from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

from tests.support.servers import Handler, serving

API_KEY = "sanning_test_0123456789abcdefghij"
INDEX_FIELDS = ("event_type", "case_id_hash")


def _is_signed(key, signature, message):
    try:
        Ed25519PublicKey.from_public_bytes(bytes.fromhex(key)).verify(
            bytes.fromhex(signature), message
        )
    except (InvalidSignature, ValueError, TypeError):
        return False
    return True


def refusal(status, code, message="refused", **headers):
    return status, {"error": {"code": code, "message": message}}, headers


class Plane:
    """`scripted[name]` holds answers, or functions that may give one, to use before its own."""

    def __init__(self, delay):
        self.url = None
        self.delay = delay
        self.keys = {}
        self.accepted = {}
        self.traffic = []
        self.ports = set()
        self.scripted = defaultdict(list)
        self._challenges = set()
        self._lock = threading.Lock()

    def bodies(self, name):
        return [json.loads(body) for path, _, body in self.traffic if path.endswith(name)]

    def answer(self, name, authorization, body):
        with self._lock:
            scripted = self.scripted[name].pop(0) if self.scripted[name] else None
        if answer := scripted(body) if callable(scripted) else scripted:
            return answer
        if authorization != f"Bearer {API_KEY}":
            return refusal(401, "UNAUTHORIZED", f"no such key: {authorization}")
        return getattr(self, name)(body)

    def challenge(self, body):
        challenge = secrets.token_urlsafe(24)
        self._challenges.add(challenge)
        return 200, {"challenge": challenge}, {}

    def enroll(self, body):
        key, challenge = body["public_key"], body["challenge"]
        if challenge not in self._challenges:
            return refusal(400, "AGENT_CHALLENGE_INVALID")
        self._challenges.remove(challenge)
        if not _is_signed(key, body["signature"], challenge.encode()):
            return refusal(400, "BAD_SIGNATURE")
        known = self.keys.get(body["agent_id"], key)
        if known != key and not _is_signed(
            known, body.get("previous_signature"), challenge.encode()
        ):
            return refusal(403, "AGENT_ROTATION_UNAUTHORIZED")
        self.keys[body["agent_id"]] = key
        return 200, {"agent_id": body["agent_id"], "public_key": key}, {}

    def envelopes(self, body):
        signed = {name: body[name] for name in body.keys() - {*INDEX_FIELDS, "signature"}}
        if body["public_key"] not in self.keys.values():
            return refusal(403, "SIGNING_KEY_NOT_ENROLLED")
        if not _is_signed(body["public_key"], body["signature"], rfc8785.dumps(signed)):
            return refusal(400, "BAD_SIGNATURE")
        self.accepted[body["event_id"]] = body
        return 202, {"event_id": body["event_id"], "status": "accepted"}, {}


class _Handler(Handler):
    def do_POST(self):
        plane, body = self.server.state, self.body()
        plane.traffic.append((self.path, dict(self.headers), body))
        plane.ports.add(self.client_address[1])
        time.sleep(plane.delay)
        if self.path not in (
            "/api/v1/agent/challenge",
            "/api/v1/agent/enroll",
            "/api/v1/envelopes",
        ):
            return self.reply(404)
        name = self.path.rpartition("/")[2]
        status, answer, headers = plane.answer(
            name, self.headers["Authorization"], json.loads(body)
        )
        if status is None:
            self.close_connection = True
            return None
        if isinstance(answer, bytes):
            return self.reply(status, answer, "text/html", headers)
        return self.reply(status, json.dumps(answer).encode(), headers=headers)


@contextmanager
def control_plane(delay=0):
    plane = Plane(delay)
    with serving(_Handler, plane) as plane.url:
        yield plane
