import re
import time
import uuid
from base64 import b64decode
from contextlib import closing, contextmanager
from importlib.util import find_spec
from pathlib import Path

import pytest

from sanning_anchor import SignerError, SignerUnavailableError, open_signer
from sanning_anchor.testing import MemoryStore
from tests.support.servers import Handler, free_port, missing, serving
from tests.support.signer_cases import RemoteSignerCases, gap_then_recovery, refusal, signs
from tests.support.trail import anchorer_on
from tests.support.vault import MOUNT, vault

README = Path(__file__).parents[2] / "contrib/sanning-anchor-vault/README.md"


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    if not find_spec("sanning_anchor_vault"):
        missing("contrib/sanning-anchor-vault")
    with vault(tmp_path_factory.mktemp("vault")) as client:
        yield client


@pytest.fixture
def key():
    return uuid.uuid4().hex


def token_with(root, policy):
    name = uuid.uuid4().hex
    root.sys.create_or_update_policy(name, policy)
    return root.auth.token.create(policies=[name], no_default_policy=True)["auth"]["client_token"]


@pytest.fixture
def policy(key):
    """The README's."""
    text = re.search(r"```hcl\n(.*?)```", README.read_text(), re.DOTALL)[1]
    return text.replace("transit/", f"{MOUNT}/").replace("/agent", f"/{key}")


@pytest.fixture
def url(root, key, policy, monkeypatch, request):
    root.write_data(f"{MOUNT}/keys/{key}", data=getattr(request, "param", {"type": "ed25519"}))
    monkeypatch.setenv("VAULT_ADDR", root.url)
    monkeypatch.setenv("VAULT_TOKEN", token_with(root, policy) + "\n")
    return f"vault://{MOUNT}/{key}"


class TestVault(RemoteSignerCases):
    pass


def test_a_url_as_typed(root, key, url):
    held = root.read(f"{MOUNT}/keys/{key}")["data"]["keys"]["1"]["public_key"]
    assert open_signer(f" VAULT://{MOUNT}/{key}/ ").public_key() == b64decode(held)


def test_rotation_changes_no_running_signer(root, key, url):
    running = open_signer(url)
    first = running.public_key()
    root.write_data(f"{MOUNT}/keys/{key}/rotate")
    pinned, latest = open_signer(f"{url}?key_version=1"), open_signer(url)
    assert all(map(signs, (running, pinned, latest)))
    assert running.public_key() == pinned.public_key() == first != latest.public_key()


def test_a_token_is_renewed_while_its_signer_is_idle(root, url, policy, monkeypatch):
    root.sys.create_or_update_policy("idle", policy)
    token = root.auth.token.create(policies=["idle"], ttl="4s")["auth"]["client_token"]
    monkeypatch.setenv("VAULT_TOKEN", token)
    with closing(open_signer(url)) as signer:
        signer.public_key()
        time.sleep(4.5)
        assert signs(signer)


def test_a_token_that_is_replaced_in_its_file(root, url, policy, monkeypatch, tmp_path):
    monkeypatch.delenv("VAULT_TOKEN")
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / ".vault-token").write_text(first := token_with(root, policy))
    with anchorer_on(MemoryStore(), signer=url) as anchorer:
        (tmp_path / ".vault-token").write_text(token_with(root, policy))
        root.auth.token.revoke(first)
        assert anchorer.anchor(b"step").status == "delivered"
    assert not anchorer.gaps


def test_a_retired_version_is_refused_for_good(root, key, url):
    root.write_data(f"{MOUNT}/keys/{key}/rotate")
    root.write_data(f"{MOUNT}/keys/{key}/config", data={"min_encryption_version": 2})
    assert "minimum encryption key" in refusal(f"{url}?key_version=1")
    with pytest.raises(SignerError) as caught:
        open_signer(f"{url}?key_version=1").sign(b"message")
    assert caught.type is SignerError


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ({"type": "ecdsa-p256"}, "is ecdsa-p256, and must be ed25519"),
        ({"type": "aes256-gcm96"}, "is aes256-gcm96, and must be ed25519"),
        ({"type": "ed25519", "derived": True}, "is derived"),
    ],
    indirect=["url"],
)
def test_a_key_of_another_type_fails_at_start(url, cause):
    assert cause in refusal(url)


@pytest.mark.parametrize(("capability", "action"), [("read", "keys"), ("update", "sign")])
def test_a_denied_call_fails_at_start(root, key, url, policy, monkeypatch, capability, action):
    token = token_with(root, policy.replace(capability, "deny"))
    monkeypatch.setenv("VAULT_TOKEN", token)
    assert re.search(f"{action}/{key}: .*permission denied", refusal(url, token))


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        ("x", "no such key"),
        ("?key_version=7", "has no version 7; it has 1"),
        ("?key_version=0", "one whole number"),
        ("?token=hunter2", "unknown URL option 'token'"),
        ("/../hunter2", "vault://MOUNT/KEY"),
    ],
)
def test_a_bad_url_names_its_cause(url, monkeypatch, rest, cause):
    monkeypatch.setenv("VAULT_TOKEN", "root")
    assert cause in refusal(url + rest, "hunter2")


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("VAULT_ADDR", "", "VAULT_ADDR must be set"),
        ("VAULT_TOKEN", "hunter2", "check VAULT_TOKEN"),
        ("VAULT_TOKEN", "hunter2\nx", "VAULT_TOKEN holds a character"),
    ],
)
def test_a_bad_variable_is_named(url, monkeypatch, variable, value, cause):
    monkeypatch.setenv(variable, value)
    assert cause in refusal(url, "hunter2")


def test_a_server_that_is_not_there_or_not_vault(url, monkeypatch):
    class Portal(Handler):
        def do_GET(self):
            self.reply(200, b"<html>", "text/html")

    with serving(Portal) as address:
        monkeypatch.setenv("VAULT_ADDR", address)
        assert "not Vault's" in refusal(url)
    monkeypatch.setenv("VAULT_ADDR", f"http://127.0.0.1:{free_port()}")
    with pytest.raises(SignerUnavailableError, match="did not answer"):
        open_signer(url).public_key()


def test_a_rate_limit_leaves_no_gap(root, url, signer_quota):
    signer = open_signer(url)
    with anchorer_on(MemoryStore(), signer=signer) as anchorer:
        root.write_data(signer_quota, data={"path": MOUNT, "rate": 4, "interval": "1s"})
        with pytest.raises(SignerUnavailableError, match="429"):
            all(signer.sign(b"spend the quota") for _ in range(1000))
        assert anchorer.anchor(b"step").status == "delivered"
    assert not anchorer.gaps


@pytest.fixture
def signer_quota(root):
    yield "sys/quotas/rate-limit/signer"
    root.delete("sys/quotas/rate-limit/signer")


def test_a_sealed_vault_is_a_gap_and_recording_resumes(root, url):
    @contextmanager
    def sealed():
        root.sys.seal()
        try:
            yield
        finally:
            root.sys.submit_unseal_key(root.unseal_key)

    assert "sealed" in gap_then_recovery(url, sealed())
