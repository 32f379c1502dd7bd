import os
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial, wraps
from importlib import import_module
from importlib.util import find_spec
from urllib.parse import quote

import pytest

from sanning_anchor import LocalEd25519Signer, SignerError, SignerUnavailableError, open_signer
from sanning_anchor.testing import MemoryStore
from sanning_anchor.testing.samples import race
from tests.support import softhsm
from tests.support.servers import missing
from tests.support.signer_cases import RemoteSignerCases, forked, records, refusal, signs
from tests.support.softhsm import PIN
from tests.support.trail import anchorer_on

KEYS = {"agent": LocalEd25519Signer.generate(), "second key": LocalEd25519Signer.generate()}
WITH_PIN = f"&pin-value={quote(PIN)}"


@pytest.fixture(scope="module", autouse=True)
def library(tmp_path_factory):
    if not find_spec("sanning_anchor_pkcs11"):
        missing("contrib/sanning-anchor-pkcs11")
    import pkcs11

    folder, module = tmp_path_factory.mktemp("softhsm"), softhsm.module_path()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SOFTHSM2_CONF", softhsm.configure(folder))
        for token in ("audit", "rekeyed", "shared", "spare"):
            softhsm.add_token(token)
            for number, (label, key) in enumerate(KEYS.items()):
                key.save(folder / f"{token}{number}.pem")
                softhsm.import_key(token, label, f"f{number}", folder / f"{token}{number}.pem")
        loaded = pkcs11.lib(os.path.realpath(module))
        with loaded.get_token(token_label="audit").open(rw=True, user_pin=PIN) as session:
            _add_unfit_keys(session)
        assert signs(open_signer(uri()))
        yield loaded


def _add_unfit_keys(session):
    from pkcs11 import Attribute, KeyType, Mechanism

    def edwards(label, oid, private=None):
        session.generate_keypair(
            KeyType.EC_EDWARDS,
            mechanism=Mechanism.EC_EDWARDS_KEY_PAIR_GEN,
            label=label,
            store=True,
            public_template={Attribute.EC_PARAMS: bytes.fromhex(oid)},
            private_template=private,
        )

    session.generate_keypair(KeyType.RSA, 1024, label="rsa", store=True)
    edwards("ed448", "06032b6571")
    edwards("disabled", "06032b6570", {Attribute.SIGN: False})
    edwards("twin", "06032b6570")
    edwards("twin", "06032b6570")


def uri(path="token=audit;object=agent", query=WITH_PIN):
    return f"pkcs11:{path}?module-path={softhsm.module_path()}{query}"


@pytest.fixture
def url():
    return uri()


class TestPkcs11(RemoteSignerCases):
    pass


@pytest.mark.parametrize(
    "path",
    [
        "token=audit;object=second%20key",
        "token=audit;id=%F1",
        "model=SoftHSM%20v2;manufacturer=SoftHSM%20project;token=audit;id=%f1;type=private;",
    ],
)
def test_ways_to_name_a_key(path):
    signer = open_signer(f" PKCS11{uri(path)[6:]}\n")
    assert signer.public_key() == KEYS["second key"].public_key()
    assert signer.sign(b"message") == KEYS["second key"].sign(b"message")


@pytest.mark.parametrize("prefix", ["", "file:", "file://"])
def test_a_pin_from_a_file(tmp_path, prefix):
    (tmp_path / "pin").write_bytes(f"{PIN}\r\n".encode())
    assert signs(open_signer(uri(query=f"&pin-source={prefix}{tmp_path}/pin")))


def test_two_signers_on_one_token(url):
    first, second = open_signer(url), open_signer(uri("token=audit;id=%f1"))
    assert all(race(16, lambda racer: signs((first, second)[racer % 2])))
    with anchorer_on(MemoryStore(), signer=url) as anchorer:
        assert anchorer.anchor(b"step").status == "delivered"
    assert signs(second)


def test_a_token_that_the_application_has_logged_in_to(library):
    with library.get_token(token_label="shared").open(user_pin=PIN):
        assert signs(open_signer(uri("token=shared;object=agent")))


def test_forking_while_another_thread_signs(url):
    done = threading.Event()

    def keep_recording():
        while not done.is_set():
            assert records(anchorer)

    with anchorer_on(MemoryStore(), signer=url) as anchorer, ThreadPoolExecutor(1) as executor:
        busy = executor.submit(keep_recording)
        try:
            for _ in range(5):
                with forked(lambda: records(anchorer)):
                    pass
        finally:
            done.set()
        busy.result()


def in_a_child(test):
    """Initializing the module again ends every session of a process, so spare the others."""

    @wraps(test)
    def run(**fixtures):
        with forked(partial(test, **fixtures)):
            pass

    return run


@in_a_child
def test_a_lost_session_leaves_no_gap(library, url):
    signer = open_signer(url)
    assert signs(signer)
    library.reinitialize()
    with pytest.raises(SignerUnavailableError):
        signer.sign(b"message")
    with anchorer_on(MemoryStore(), signer=signer) as anchorer:
        anchorer.anchor(b"before")
        with import_module("sanning_anchor_pkcs11.sessions").lock:
            library.reinitialize()
        assert anchorer.anchor(b"after").status == "delivered"
    assert not anchorer.gaps


@in_a_child
def test_a_token_that_appears_later_is_found(tmp_path):
    signer = open_signer(uri("token=late;object=agent"))
    os.environ["SOFTHSM2_CONF"] = softhsm.configure(tmp_path)
    with pytest.raises(SignerUnavailableError, match="no token matches"):
        signer.public_key()
    softhsm.add_token("late")
    KEYS["agent"].save(tmp_path / "key.pem")
    softhsm.import_key("late", "agent", "01", tmp_path / "key.pem")
    assert signs(signer)


def test_a_wrong_pin_fails_even_beside_a_right_one_and_is_tried_once(url):
    right = open_signer(url)
    assert signs(right)
    assert refusal(uri(query="&pin-value=hunter2"), "hunter2").endswith("refused the PIN")
    assert "not tried again" in refusal(uri(query="&pin-value=hunter2"), "hunter2")
    assert signs(right)


@in_a_child
def test_a_changed_pin_is_read_from_its_file(library, tmp_path):
    (tmp_path / "pin").write_text(PIN)
    signer = open_signer(uri("token=rekeyed;object=agent", f"&pin-source={tmp_path}/pin"))
    assert signs(signer)
    library.get_token(token_label="rekeyed").open(rw=True).set_pin(PIN, "changed")
    library.reinitialize()
    for cause in ("the token answered", "refused the PIN", "not tried again"):
        with pytest.raises(SignerError, match=cause):
            signer.sign(b"message")
    (tmp_path / "pin").write_text("changed")
    assert signs(signer)


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("token=audit;object=rsa", "it is RSA, and must be Ed25519"),
        ("token=audit;object=ed448", "another curve"),
        ("token=audit;object=disabled", "not allowed to sign"),
        ("token=audit;object=twin", "several keys match"),
        ("token=audit;object=none", "no such PUBLIC_KEY"),
        ("token=none;object=agent", "no token matches"),
        ("object=agent", "4 tokens match"),
        ("token=audit", "needs object= or id="),
        ("token=audit;object=agent;type=cert", "must name a key"),
        ("token=audit;token=audit;object=agent", "given twice"),
        ("token=audit;object=agent;colour=red", "unknown URI attribute 'colour'"),
    ],
)
def test_a_bad_key_fails_at_start(path, cause):
    assert cause in refusal(uri(path), "4471")


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("", "no pin-source or pin-value"),
        (f"&pin-value={PIN}", "percent-encode"),
        (";pin-value=4471", "; between parts"),
        ("&pin-source=4471", "cannot read the pin-source file"),
        (f"{WITH_PIN}&pin-source=pin", "not both"),
        (f".absent{WITH_PIN}", "cannot load the PKCS#11 module"),
    ],
)
def test_a_bad_query_fails_at_start_and_never_shows_the_pin(query, cause):
    assert cause in refusal(uri("token=spare;object=agent", query), "4471")


def test_a_uri_needs_a_module():
    assert "needs ?module-path=" in refusal("pkcs11:object=agent?pin-value=4471", "4471")


def test_no_repr_shows_the_pin(url):
    signer = open_signer(url)
    assert signs(signer)
    assert "4471" not in f"{signer!r} {signer._uri!r}"
