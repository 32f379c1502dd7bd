"""A stand-in for Cloud KMS's getPublicKey and asymmetricSign, over REST."""

from base64 import b64decode, b64encode
from contextlib import contextmanager

from cryptography.hazmat.primitives.serialization import Encoding
from google_crc32c import value as crc32c

from tests.support.kms import Key, KeyService, KeyServiceHandler, Refusal
from tests.support.servers import serving

ED25519 = "EC_SIGN_ED25519"
VERSION = "projects/acme/locations/global/keyRings/audit/cryptoKeys/agent/cryptoKeyVersions/1"
THROTTLED = Refusal(429, "RESOURCE_EXHAUSTED", "Quota exceeded for 'Cryptographic requests'")
GARBLED = Refusal(400, "INVALID_ARGUMENT", "The checksum in field data_crc32c did not match")


class _Handler(KeyServiceHandler):
    def refuse(self, status, code, message):
        return {"error": {"code": status, "status": code, "message": message}}

    def answer(self, service, request):
        path = self.path.partition("?")[0].removeprefix("/v1/")
        signing = path.endswith(":asymmetricSign")
        name = path.removesuffix(":asymmetricSign" if signing else "/publicKey")
        permission = "cloudkms.cryptoKeyVersions." + ("useToSign" if signing else "viewPublicKey")
        if permission in service.denied:
            raise Refusal(403, "PERMISSION_DENIED", f"Permission '{permission}' denied")
        if not (key := service.keys.get(name)):
            raise Refusal(404, "NOT_FOUND", f"CryptoKeyVersion {name} not found.")
        if not key.enabled:
            raise Refusal(400, "FAILED_PRECONDITION", f"{name} is not enabled: DISABLED.")
        said = _sign(service, key, request) if signing else _public_key(key)
        return {"name": name, **said, **service.overrides}


def _public_key(key):
    pem = key.public(Encoding.PEM)
    return {"pem": pem.decode(), "pemCrc32c": str(crc32c(pem)), "algorithm": key.kind}


def _sign(service, key, request):
    if "digest" in request or "data" not in request:
        raise Refusal(400, "INVALID_ARGUMENT", "Ed25519 signs data, not a digest")
    data, checksum = b64decode(request["data"]), request.get("dataCrc32c")
    if checksum not in (None, str(crc32c(data))):
        raise GARBLED
    signature = service.sign(key, data)
    return {
        "signature": b64encode(signature).decode(),
        "signatureCrc32c": str(crc32c(signature)),
        "verifiedDataCrc32c": checksum is not None,
    }


@contextmanager
def cloud_kms():
    """`overrides` replace fields of each answer."""
    service = KeyService({VERSION: Key(ED25519)})
    service.overrides = {}
    with serving(_Handler, service) as service.url:
        yield service
