"""A stand-in for the JSON API of GCS. Outside pytest:

with gcs() as server:
    os.environ.update(server.environment)
    url = server.url(server.new_bucket())
"""

import json
import re
import threading
import uuid
from contextlib import contextmanager
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

import pytest

from tests.support.gcs_bucket import Bucket, Refusal, crc32c
from tests.support.servers import Handler, serving
from tests.support.session import session_server

_ROUTE = re.compile(r"(/upload|/download)?/storage/v1/b/([^/]+)(?:/(o|iam)(?:/(.+))?)?")


class GcsServer:
    def __init__(self):
        self.endpoint = None
        self.buckets = {}
        self.uploads = {}
        self.lock = threading.Lock()

    @property
    def environment(self):
        return {"STORAGE_EMULATOR_HOST": self.endpoint}

    def new_bucket(self, **settings):
        """Versioned unless told otherwise. `settings` are members of the bucket resource."""
        name = f"test-{uuid.uuid4().hex}"
        self.buckets[name] = Bucket(name, {"versioning": {"enabled": True}, **settings})
        return name

    def url(self, bucket, prefix="trail", **options):
        return f"gs://{bucket}/{prefix}?{urlencode(options)}".removesuffix("?")


def _json(resource, status=200):
    return status, json.dumps(resource).encode()


class _Api(Handler):
    def answer(self):
        url, body = urlsplit(self.path), self.body()
        service, name, collection, item = _ROUTE.fullmatch(url.path).groups()
        query = dict(parse_qsl(url.query))
        try:
            with self.server.state.lock:
                bucket = self.server.state.buckets.get(name)
                if bucket is None:
                    raise Refusal(404, "The specified bucket does not exist.")
                if service == "/upload":
                    reply = self.upload(bucket, query, body)
                elif service == "/download":
                    reply = self.download(bucket.read(unquote(item), query.get("generation")))
                elif collection == "iam":
                    asked = [value for key, value in parse_qsl(url.query) if key == "permissions"]
                    reply = _json({"permissions": sorted(bucket.permissions & set(asked))})
                elif self.command == "DELETE":
                    bucket.delete_generation(unquote(item), query["generation"])
                    reply = 204, b""
                elif item:
                    reply = _json(bucket.read(unquote(item), query.get("generation")).resource())
                else:
                    reply = _json(bucket.page(query) if collection else bucket.resource())
        except Refusal as refusal:
            status, message = refusal.args
            reply = _json({"error": {"code": status, "message": message}}, status)
            if service == "/download":
                reply = status, message.encode(), "text/html"
        self.reply(*reply)

    do_DELETE = do_GET = do_POST = do_PUT = answer

    def upload(self, bucket, query, body):
        uploads = self.server.state.uploads
        if "upload_id" in query:
            if query["upload_id"] not in uploads:
                raise Refusal(404, "No such upload.")
            query, metadata, received = uploads[query["upload_id"]]
            received += body
            if self.headers["Content-Range"].rpartition("/")[2] != str(len(received)):
                return 308, b"", "text/plain", {"Range": f"bytes=0-{len(received) - 1}"}
            data = bytes(received)
        elif query["uploadType"] == "resumable":
            upload = uuid.uuid4().hex
            uploads[upload] = query, json.loads(body), bytearray()
            location = f"http://{self.headers['Host']}{self.path}&upload_id={upload}"
            return 200, b"", "text/plain", {"Location": location}
        else:
            boundary = b"--" + self.headers.get_boundary().encode()
            described, data = (
                part.split(b"\r\n\r\n", 1)[1][:-2] for part in body.split(boundary)[1:3]
            )
            metadata = json.loads(described)
        return _json(bucket.create(metadata, data, query).resource())

    def download(self, stored):
        data = stored.data
        headers = {"x-goog-generation": stored.generation, "x-goog-hash": f"crc32c={crc32c(data)}"}
        if "Range" not in self.headers:
            return 200, data, "application/octet-stream", headers
        first, last = self.headers["Range"].removeprefix("bytes=").split("-")
        part = data[int(first) : int(last or len(data)) + 1]
        if not part:
            raise Refusal(416, "The requested range cannot be satisfied.")
        headers["Content-Range"] = f"bytes {first}-{int(first) + len(part) - 1}/{len(data)}"
        return 206, part, "application/octet-stream", headers


@contextmanager
def gcs():
    """A `GcsServer` on threads of this process. Other processes reach it over loopback."""
    server = GcsServer()
    with serving(_Api, server) as server.endpoint:
        yield server


def _pointed_at(request, monkeypatch):
    server = session_server(request, gcs)
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", server.endpoint)
    return server


@pytest.fixture
def gcs_server(request, monkeypatch):
    return _pointed_at(request, monkeypatch)


@pytest.fixture
def gcs_url(request, monkeypatch):
    """An empty store in a versioned bucket. Child processes inherit the emulator's address."""
    server = _pointed_at(request, monkeypatch)
    return server.url(server.new_bucket())
