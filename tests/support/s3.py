"""S3 servers. Outside pytest:

with minio() as server:
    os.environ.update(server.environment)
    url = server.url(server.new_bucket())
"""

import base64
import os
import sys
import tempfile
import urllib.request
import uuid
from contextlib import ExitStack, contextmanager
from urllib.parse import urlencode

import boto3
import pytest

from tests.support.servers import eventually, find_program, free_port, program, running
from tests.support.session import session_server

USER, PASSWORD = "test-admin", "test-admin-password"
KMS_KEY = "evidence-key"


class S3Server:
    """`stop()` kills it, and `start()` brings it back on the same port."""

    def __init__(self, name, command, port, health, variables):
        self.name = name
        self.endpoint = f"http://127.0.0.1:{port}"
        self.environment = {"AWS_ACCESS_KEY_ID": USER, "AWS_SECRET_ACCESS_KEY": PASSWORD}
        self._launch = lambda: running(command, port, env={**os.environ, **variables})
        self._health = health
        self._process = ExitStack()
        self.admin = self.client()

    def client(self, service="s3", user=USER, password=PASSWORD, token=None):
        session = boto3.Session(user, password, token, "us-east-1")
        return session.client(service, endpoint_url=self.endpoint)

    def start(self):
        self._process.enter_context(self._launch())
        eventually(self._is_ready, 60)

    def stop(self):
        self._process.close()

    def _is_ready(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            direct.open(self.endpoint + self._health, timeout=5).close()
        except OSError:
            return False
        return True

    def new_bucket(self, locked=False):
        """A locked bucket has Object Lock, and so versioning."""
        name = f"test-{uuid.uuid4().hex}"
        self.admin.create_bucket(Bucket=name, ObjectLockEnabledForBucket=locked)
        return name

    def url(self, bucket, prefix="trail", **options):
        """Pass `endpoint_url=` to go through a proxy."""
        return f"s3://{bucket}/{prefix}?{urlencode({'endpoint_url': self.endpoint, **options})}"

    def __enter__(self):
        try:
            self.start()
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *exception):
        self.stop()


@contextmanager
def minio():
    port = free_port()
    variables = {
        "MINIO_ROOT_USER": USER,
        "MINIO_ROOT_PASSWORD": PASSWORD,
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
        "MINIO_KMS_SECRET_KEY": f"{KMS_KEY}:{base64.b64encode(os.urandom(32)).decode()}",
    }
    with tempfile.TemporaryDirectory(prefix="minio-") as folder:
        command = [program("minio"), "server", f"{folder}/data", "--certs-dir", f"{folder}/certs"]
        command += ["--address", f"127.0.0.1:{port}", "--quiet"]
        with S3Server("minio", command, port, "/minio/health/cluster", variables) as server:
            yield server


def moto():
    """Checks no credentials or policies, and forgets everything when stopped."""
    port = free_port()
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    return S3Server("moto", command, port, "/", {})


def best_server():
    """MinIO, or moto where that is not installed. CI must have MinIO."""
    return minio if find_program("minio") or os.environ.get("CI") else moto


def _signed_in(request, monkeypatch, start):
    server = session_server(request, start)
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    return server


@pytest.fixture
def s3_server(request, monkeypatch):
    return _signed_in(request, monkeypatch, best_server())


@pytest.fixture
def minio_server(request, monkeypatch):
    return _signed_in(request, monkeypatch, minio)


@pytest.fixture
def moto_server(request, monkeypatch):
    return _signed_in(request, monkeypatch, moto)


@pytest.fixture
def s3_url(request, monkeypatch):
    """An empty store in a versioned bucket. Child processes inherit the credentials."""
    server = _signed_in(request, monkeypatch, best_server())
    return server.url(server.new_bucket(locked=True))
