"""A stand-in for AWS KMS's GetPublicKey and Sign, since moto has no Ed25519 keys."""

import re
from base64 import b64decode, b64encode
from contextlib import contextmanager

from cryptography.hazmat.primitives.serialization import Encoding

from tests.support.kms import Key, KeyService, KeyServiceHandler, Refusal
from tests.support.servers import serving

ED25519 = "ECC_NIST_EDWARDS25519"
KEY_ID = "1234abcd-12ab-34cd-56ef-1234567890ab"
ACCOUNT = "arn:aws:kms:us-east-1:111122223333:"
ARN = f"{ACCOUNT}key/{KEY_ID}"
THROTTLED = Refusal(400, "ThrottlingException", "Rate exceeded")


class _Handler(KeyServiceHandler):
    def refuse(self, status, code, message):
        return {"__type": code, "message": message}

    def answer(self, service, request):
        action = self.headers["X-Amz-Target"].replace("TrentService.", "kms:")
        arn = self._arn(service, request["KeyId"])
        key = service.keys[arn]
        if action in service.denied:
            raise Refusal(400, "AccessDeniedException", f"not authorized to perform: {action}")
        if not key.enabled:
            raise Refusal(400, "DisabledException", f"{arn} is disabled.")
        if action == "kms:Sign":
            return {"KeyId": arn, "Signature": b64encode(_sign(service, key, request)).decode()}
        if key.kind == "SYMMETRIC_DEFAULT":
            raise Refusal(400, "UnsupportedOperationException", None)
        public = b64encode(key.public(Encoding.DER)).decode()
        return {"KeyId": arn, "KeySpec": key.kind, "PublicKey": public}

    def _arn(self, service, name):
        """A key is found only from its own region."""
        region = re.search(r"/([\w-]+)/kms/aws4_request", self.headers["Authorization"])[1]
        if not name.startswith("arn:"):
            name = ACCOUNT + (name if name.startswith("alias/") else f"key/{name}")
        arn = service.aliases.get(name, name)
        if arn not in service.keys or f":{region}:" not in arn:
            raise Refusal(400, "NotFoundException", f"Key '{name}' does not exist")
        return arn


def _sign(service, key, request):
    message = b64decode(request["Message"])
    how = request["SigningAlgorithm"], request.get("MessageType", "RAW")
    if not 1 <= len(message) <= 4096:
        raise Refusal(400, "ValidationException", "a message has 1 to 4096 bytes")
    if key.kind != ED25519 or how != ("ED25519_SHA_512", "RAW"):
        raise Refusal(400, "InvalidKeyUsageException", f"{how} is not plain Ed25519")
    return service.sign(key, message)


@contextmanager
def aws_kms():
    service = KeyService({ARN: Key(ED25519)})
    service.aliases = {f"{ACCOUNT}alias/agent": ARN}
    with serving(_Handler, service) as service.url:
        yield service
