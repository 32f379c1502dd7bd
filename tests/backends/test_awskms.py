import pytest
from cryptography.hazmat.primitives.asymmetric import ec

from sanning_anchor import SignerUnavailableError, open_signer
from tests.support.kms import Key, Refusal
from tests.support.kms_aws import ACCOUNT, ARN, ED25519, KEY_ID, THROTTLED, aws_kms
from tests.support.signer_cases import KeyServiceCases, refusal, signs

SECRET = "session-token-4471"


@pytest.fixture(autouse=True)
def kms(monkeypatch):
    with aws_kms() as service:
        monkeypatch.setenv("AWS_ENDPOINT_URL", service.url)
        yield service


@pytest.fixture
def url():
    return "awskms://alias/agent"


class TestAwsKms(KeyServiceCases):
    throttled = THROTTLED


@pytest.mark.parametrize(
    "typed",
    [
        f"awskms://{KEY_ID}",
        f"awskms://{ARN}",
        f"awskms:///{ARN}",
        f"awskms://{ACCOUNT}alias/agent",
        " AWSKMS://alias/agent/ \n",
    ],
)
def test_ways_to_name_a_key(kms, typed):
    assert open_signer(typed).public_key() == kms.keys[ARN].raw()


@pytest.mark.parametrize("key", [ARN, "alias/agent?region=us-east-1"])
def test_the_urls_region_wins(monkeypatch, url, key):
    monkeypatch.setenv("AWS_DEFAULT_REGION", "eu-north-1")
    assert "NotFoundException" in refusal(url)
    assert signs(open_signer(f"awskms://{key}"))


def test_a_moved_alias_does_not_change_the_key(kms, url):
    signer = open_signer(url)
    signer.public_key()
    kms.keys[f"{ACCOUNT}key/next"] = Key(ED25519)
    kms.aliases[f"{ACCOUNT}alias/agent"] = f"{ACCOUNT}key/next"
    assert signs(signer)
    assert signer.public_key() == kms.keys[ARN].raw() != open_signer(url).public_key()


@pytest.mark.parametrize("spec", ["ECC_NIST_P256", "SYMMETRIC_DEFAULT"])
def test_a_key_of_another_type_fails_at_start(kms, url, spec):
    kms.keys[ARN] = Key(spec, ec.generate_private_key(ec.SECP256R1()))
    assert f"must be {ED25519}" in refusal(url)


@pytest.mark.parametrize("action", ["kms:GetPublicKey", "kms:Sign"])
def test_a_denied_call_fails_at_start(kms, url, action):
    kms.denied = {action}
    assert f"{action} on alias/agent failed: AccessDeniedException" in refusal(url)


@pytest.mark.parametrize("fault", [THROTTLED, Refusal(500, "KeyUnavailableException", "")])
def test_retrying_is_left_to_the_anchorer(kms, url, fault):
    kms.faults = [fault]
    with pytest.raises(SignerUnavailableError, match=fault.args[1]):
        open_signer(url).public_key()


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("", "its id, alias/NAME or ARN"),
        ("agent", "its id, alias/NAME or ARN"),
        (f"AKIA:{SECRET}@alias/agent", "its id, alias/NAME or ARN"),
        ("alias/other", "NotFoundException"),
        (f"alias/agent?token={SECRET}", "unknown URL option 'token'"),
        ("alias/agent?region=", "exactly one value"),
        (f"{ARN}?region=eu-north-1", "is in us-east-1"),
    ],
)
def test_a_bad_url_names_its_cause(key, cause):
    assert cause in refusal(f"awskms://{key}", SECRET)


@pytest.mark.parametrize(
    ("variable", "cause"),
    [("AWS_DEFAULT_REGION", "no region"), ("AWS_ACCESS_KEY_ID", "Unable to locate credentials")],
)
def test_a_missing_setting_is_named(monkeypatch, url, variable, cause):
    monkeypatch.delenv(variable)
    assert cause in refusal(url)


def test_no_error_shows_the_session_token(kms, monkeypatch, url):
    kms.faults = [Refusal(400, "InvalidSignatureException", f"No match.\n\ntoken:{SECRET}")]
    assert "InvalidSignatureException" in refusal(url, SECRET)
    monkeypatch.setenv("AWS_SESSION_TOKEN", f"{SECRET}\nx")
    assert "no header can carry" in refusal(url, SECRET)
