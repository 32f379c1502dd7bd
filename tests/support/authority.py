"""An RFC 3161 authority: real `openssl ts -reply` behind loopback HTTP."""

import subprocess
import threading
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat

from tests.support.servers import Handler, program, serving

TIME_STAMPING = x509.ExtendedKeyUsage([x509.ExtendedKeyUsageOID.TIME_STAMPING])
_CA = x509.BasicConstraints(ca=True, path_length=None)
_CONFIG = """
[tsa]
default_tsa = this
[this]
serial = serial
signer_cert = signer.pem
signer_key = signer.key
certs = chain.pem
signer_digest = sha256
default_policy = 1.2.3.4
digests = sha256
ess_cert_id_alg = sha256
"""


def _certify(name, key, extension, issuer=None, issuer_key=None, days=(-30, 30)):
    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    start, end = (datetime.now(UTC) + timedelta(days=each) for each in days)
    builder = x509.CertificateBuilder(
        issuer.subject if issuer else subject,
        subject,
        key.public_key(),
        x509.random_serial_number(),
        start,
        end,
    )
    for identifier in (
        x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
        x509.AuthorityKeyIdentifier.from_issuer_public_key((issuer_key or key).public_key()),
    ):
        builder = builder.add_extension(identifier, critical=False)
    if extension:
        builder = builder.add_extension(extension, critical=True)
    return builder.sign(issuer_key or key, hashes.SHA256())


class Authority:
    """A root, an intermediate and a signer. `alter` rewrites each reply."""

    def __init__(self, folder, settings=""):
        self._openssl = program("openssl")
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.root = self.folder / "root.pem"
        self.url = None
        self.down = False
        self.requests = []
        self.alter = lambda reply: reply
        self._lock = threading.Lock()
        root_key, self._issuer_key, self._key = (
            ec.generate_private_key(ec.SECP256R1()) for _ in range(3)
        )
        root = _certify("Test root", root_key, _CA)
        # The long name makes it sort after the others, so tokens are never in DER order.
        self._issuer = _certify(
            "Test intermediate " + "x" * 40, self._issuer_key, _CA, root, root_key
        )
        self.root.write_bytes(root.public_bytes(Encoding.PEM))
        (self.folder / "chain.pem").write_bytes(
            self._issuer.public_bytes(Encoding.PEM) + self.root.read_bytes()
        )
        (self.folder / "signer.key").write_bytes(
            self._key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
        )
        (self.folder / "serial").write_text("01\n")
        (self.folder / "tsa.cnf").write_text(_CONFIG + settings)
        self.certify()

    def certify(self, usage=TIME_STAMPING, days=(-30, 30)):
        """Gives the signer a new certificate, valid between those days from now."""
        signer = _certify("Test signer", self._key, usage, self._issuer, self._issuer_key, days)
        (self.folder / "signer.pem").write_bytes(signer.public_bytes(Encoding.PEM))

    def openssl(self, arguments, given=None):
        command = [self._openssl, *arguments.split()]
        return subprocess.run(
            command, input=given, cwd=self.folder, capture_output=True, check=True
        ).stdout

    def reply(self, query):
        with self._lock:
            (self.folder / "query.tsq").write_bytes(query)
            return self.openssl("ts -reply -config tsa.cnf -queryfile query.tsq")


class _Handler(Handler):
    def do_POST(self):
        state, query = self.server.state, self.body()
        state.requests.append((self.path, self.headers, query))
        if state.down:
            self.reply(503)
        elif self.headers["Content-Type"] != "application/timestamp-query":
            self.reply(415)
        else:
            self.reply(200, state.alter(state.reply(query)), "application/timestamp-reply")


@contextmanager
def authority(folder, settings=""):
    """`settings` are more lines for openssl's configuration, such as `accuracy = secs:1`."""
    state = Authority(folder, settings)
    with serving(_Handler, state) as state.url:
        yield state
