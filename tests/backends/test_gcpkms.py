import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from sanning_anchor import SignerUnavailableError, open_signer
from tests.support.kms import Key, Refusal
from tests.support.kms_google import GARBLED, THROTTLED, VERSION, cloud_kms
from tests.support.signer_cases import KeyServiceCases, refusal

SECRET = "private-key-4471"


@pytest.fixture
def kms():
    with cloud_kms() as service:
        yield service


@pytest.fixture
def url(kms):
    return f"gcpkms://{VERSION}?endpoint={kms.url}"


class TestCloudKms(KeyServiceCases):
    throttled = THROTTLED


def test_a_url_as_typed(kms):
    signer = open_signer(f" GCPKMS:///{VERSION}/?endpoint={kms.url}/ ")
    assert signer.public_key() == kms.keys[VERSION].raw()


def test_a_key_of_another_type_fails_at_start(kms, url):
    kms.keys[VERSION] = Key("EC_SIGN_P256_SHA256", ec.generate_private_key(ec.SECP256R1()))
    assert "is EC_SIGN_P256_SHA256, and must be EC_SIGN_ED25519" in refusal(url)


@pytest.mark.parametrize("permission", ["viewPublicKey", "useToSign"])
def test_a_denied_call_fails_at_start(kms, url, permission):
    kms.denied = {f"cloudkms.cryptoKeyVersions.{permission}"}
    assert f"{permission}' denied" in refusal(url)


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        ({"name": VERSION + "0"}, "another key"),
        ({"signatureCrc32c": "1"}, "does not match its checksum"),
        ({"verifiedDataCrc32c": False}, "did not get the message's checksum"),
    ],
)
def test_a_signature_damaged_on_the_way_is_asked_for_again(kms, url, overrides, cause):
    kms.overrides = overrides
    with pytest.raises(SignerUnavailableError, match=cause):
        open_signer(url).sign(b"message")


@pytest.mark.parametrize("overrides", [{"name": VERSION + "0"}, {"pemCrc32c": "1"}])
def test_a_public_key_damaged_on_the_way_is_asked_for_again(kms, url, overrides):
    signer, kms.overrides = open_signer(url), overrides
    with pytest.raises(SignerUnavailableError):
        signer.public_key()
    kms.overrides = {}
    assert signer.public_key() == kms.keys[VERSION].raw()


@pytest.mark.parametrize("fault", [THROTTLED, GARBLED, Refusal(503, "UNAVAILABLE", "Try later")])
def test_retrying_is_left_to_the_anchorer(kms, url, fault):
    kms.faults = [fault]
    with pytest.raises(SignerUnavailableError, match=fault.args[2]):
        open_signer(url).sign(b"message")


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("/cryptoKeyVersions/1", "", "named with its version"),
        ("Versions/1", "Versions/2", "not found"),
        ("?", f"?key={SECRET}&", "unknown URL option 'key'"),
        ("http://", "", "endpoint is https://"),
        ("http://", f"http://me:{SECRET}@", "endpoint is https://"),
    ],
)
def test_a_bad_url_names_its_cause(url, old, new, cause):
    assert cause in refusal(url.replace(old, new), SECRET)


def test_only_an_https_endpoint_uses_credentials(kms, monkeypatch, url):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", f'{{"private_key": "{SECRET}"}}')
    assert "no Application Default Credentials" in refusal(url.replace("http:", "https:"), SECRET)
    open_signer(url).public_key()
    assert "Authorization" not in kms.requests[0][1]
