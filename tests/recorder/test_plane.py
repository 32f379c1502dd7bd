import hashlib
import os
import threading
import time

import pytest

from sanning_anchor import AnchorCallbackHandler, ConfigurationError, FsLogStore, LocalEd25519Signer
from tests.support.agents import QUESTION, Scripted, agent_with
from tests.support.cli import cli, cli_json
from tests.support.plane import API_KEY, INDEX_FIELDS, control_plane, refusal
from tests.support.servers import Handler, eventually, serving
from tests.support.trail import KEY, SIGNER, anchorer_on, assert_verified, record, stored_steps


@pytest.fixture
def plane(monkeypatch):
    with control_plane() as started:
        monkeypatch.setenv("SANNING_BASE_URL", started.url)
        yield started


def hosted(store, **options):
    return anchorer_on(store, **{"api_key": API_KEY, **options})


def test_only_envelopes_and_two_index_fields_leave(plane, tmp_path, no_warnings):
    with hosted(FsLogStore(tmp_path), api_key=f" {API_KEY}\n") as anchorer:
        results = [
            each
            for _ in range(6)
            for each in record(anchorer, agent_with(), QUESTION, case_id="c-4471")
        ]
    index = {"case_id_hash": hashlib.sha256(b"c-4471").hexdigest()}
    assert plane.accepted == {
        each.event_id: {**each.envelope, "event_type": each.event_type, **index} for each in results
    }
    assert [path.rpartition("/")[2] for path, _, _ in plane.traffic] == ["challenge", "enroll"] + [
        "envelopes"
    ] * 90
    assert plane.bodies("challenge") == [{"agent_id": "claims-triage"}]
    assert plane.bodies("enroll")[0].keys() == {"agent_id", "public_key", "challenge", "signature"}
    headers = {name.lower() for _, sent, _ in plane.traffic for name in sent}
    assert headers == {
        "host",
        "accept-encoding",
        "content-length",
        "content-type",
        "authorization",
        "user-agent",
    }
    assert len(plane.ports) <= 32
    assert_verified(tmp_path)


def test_with_no_api_key_the_plane_hears_nothing(plane, store):
    with anchorer_on(store, base_url=plane.url) as anchorer:
        record(anchorer, agent_with(), QUESTION)
    assert plane.ports == set()


def test_the_store_comes_first_and_never_waits_for_the_plane(plane, store):
    release = threading.Event()
    plane.scripted["challenge"].append(lambda body: release.wait(20) and None)
    with hosted(store) as anchorer:
        store.fault = "refuse"
        assert anchorer.anchor(content=b"x").status == "undelivered"
        assert plane.traffic == []
        store.fault = None
        handler = AnchorCallbackHandler(anchorer)
        for expected in (3, 6):
            Scripted().invoke("hello", {"callbacks": [handler]})
            eventually(lambda expected=expected: len(stored_steps(store)) == expected)
        assert {each.status for each in handler.results} == {"pending"}
        release.set()
        handler.close()


@pytest.mark.parametrize("name", ["challenge", "enroll", "envelopes"])
def test_passing_faults_leave_no_gap(name, plane, store):
    plane.scripted[name] += [
        refusal(503, "BUSY"),
        (None, None, None),
        (502, b"<html>", {}),
        refusal(429, "SLOW"),
    ]
    with hosted(store) as anchorer:
        assert anchorer.anchor(content=b"x").status == "delivered"
    assert len({body for path, _, body in plane.traffic if path.endswith("envelopes")}) == 1


def test_retry_after_is_honoured(plane, store):
    times = []
    plane.scripted["envelopes"] += [
        lambda body: times.append(time.monotonic()) or refusal(429, "SLOW", **{"Retry-After": "1"}),
        lambda body: times.append(time.monotonic()),
    ]
    with hosted(store) as anchorer:
        assert anchorer.anchor(content=b"x").status == "delivered"
    assert times[1] - times[0] >= 1


def test_it_enrols_again_once_when_the_plane_forgets(plane, store):
    plane.scripted["enroll"].append(refusal(400, "AGENT_CHALLENGE_INVALID"))
    with hosted(store) as anchorer:
        record(anchorer, agent_with(), QUESTION)
        plane.keys.clear()
        record(anchorer, agent_with(), QUESTION)
    assert len(plane.bodies("enroll")) == 3


def test_a_key_change_needs_the_previous_signer(plane, store):
    plane.keys["claims-triage"] = KEY
    new = LocalEd25519Signer.generate()
    with hosted(store, signer=new) as anchorer:
        assert "previous_signer=" in anchorer.anchor(content=b"x").error
    with hosted(store, signer=new, previous_signer=SIGNER) as anchorer:
        assert anchorer.anchor(content=b"x").status == "delivered"
    assert plane.keys == {"claims-triage": new.public_key().hex()}


@pytest.mark.parametrize(
    ("name", "answer", "cause"),
    [
        ("challenge", None, "refused the API key: 401"),
        ("challenge", (307, {}, {"Location": "/elsewhere"}), "never followed"),
        ("envelopes", (302, b"", {"Location": "/elsewhere"}), "never followed"),
        ("challenge", (200, b"<html>Sign in</html>", {}), "other than JSON"),
        ("enroll", (200, b"<html>Sign in</html>", {}), "other than JSON"),
        ("envelopes", (200, b"<html>Sign in</html>", {}), "other than JSON"),
        (
            "challenge",
            (200, {"challenge": '{"environment":"dev","event_id":"x"}'}, {}),
            "wrong form",
        ),
        ("challenge", (200, {"challenge": "a" * 20 + "\n"}, {}), "wrong form"),
        ("envelopes", (422, {"code": "NO", "message": "\x1b[2Jbad"}, {}), "422 NO [2Jbad"),
    ],
)
def test_each_refusal_is_one_clear_message(name, answer, cause, plane, store, caplog):
    api_key = API_KEY if answer else "sanning_test_wrong-key"
    plane.scripted[name] += [answer] * 100
    with hosted(store, api_key=api_key) as anchorer:
        handler = AnchorCallbackHandler(anchorer)
        Scripted().invoke("hello", {"callbacks": [handler]})
        anchorer.flush()
        (warning,) = eventually(lambda: caplog.messages)
    (error,) = {gap.error for gap in handler.results}
    assert cause in error
    assert error in warning
    assert api_key not in f"{caplog.text} {anchorer!r}"
    assert all(
        gap.status == "undelivered" and gap.event_bytes and gap.envelope for gap in handler.results
    )
    assert "/elsewhere" not in [path for path, _, _ in plane.traffic]
    assert "wrong form" not in cause or plane.bodies("enroll") == []
    assert_verified(store)


def test_with_no_log_store_the_outcome_keeps_everything(plane):
    with hosted(None) as anchorer:
        results = record(anchorer, Scripted(), "hello")
    assert len(plane.accepted) == 3
    for outcome in results:
        assert outcome.status == "delivered"
        assert hashlib.sha256(outcome.content).hexdigest() == outcome.content_hash
        assert hashlib.sha256(outcome.event_bytes).hexdigest() == outcome.payload_hash


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"api_key": ""}, "api_key is empty"),
        ({"api_key": " \n"}, "api_key is empty"),
        ({"api_key": "sanning_test_a\nb"}, "no key has"),
        ({"api_key": "sanning_prod_secret"}, "production key, but environment is dev"),
        ({"environment": "production"}, "dev key, but environment is production"),
        ({"base_url": "http://plane.test"}, "must be https"),
        ({"base_url": "http://127.0.0.1.plane.test"}, "must be https"),
        ({"base_url": "plane.test"}, "like https://host"),
        ({"base_url": "https://user:secret@plane.test"}, "like https://host"),
    ],
)
def test_bad_settings(options, cause, store):
    with pytest.raises(ConfigurationError, match=cause) as raised:
        hosted(store, **options)
    assert "secret" not in str(raised.value)


def test_redeliver_sends_what_an_outage_kept_back(plane, tmp_path):
    trail = tmp_path / "trail"
    plane.scripted["challenge"] += [refusal(503, "DOWN")] * 1000
    with hosted(trail, timeout=0.3) as anchorer:
        handler = AnchorCallbackHandler(anchorer, case_id="4471")
        Scripted().invoke("hello", {"callbacks": [handler]})
        gaps = [*handler.close(raise_on_gaps=False), anchorer.anchor(content=b"x")]
    assert "503 DOWN" in gaps[0].error
    plane.scripted.clear()

    environment = {**os.environ, "SANNING_API_KEY": API_KEY}
    refused = cli("redeliver", trail, env=environment)
    assert (refused.returncode, "SIGNING_KEY_NOT_ENROLLED" in refused.stdout) == (1, True)
    other = cli("redeliver", trail, "--api-key", "sanning_prod_x")
    assert (other.returncode, "the API key is production" in other.stdout) == (1, True)
    SIGNER.save(tmp_path / "agent.key")
    code, report = cli_json("redeliver", trail, "--signer", tmp_path / "agent.key", env=environment)
    assert (code, report) == (0, {"accepted": 4, "failures": {}, "problems": []})
    for gap in gaps:
        sent = plane.accepted[gap.event_id]
        assert {name: sent[name] for name in sent.keys() - set(INDEX_FIELDS)} == gap.envelope
        assert ("case_id_hash" in sent) == (gap.case_id is not None)


@pytest.mark.parametrize("start", ["http://user:pw@", "user:pw@", "http://user:%70w@"])
def test_the_environments_proxy_is_used(start, store, monkeypatch):
    class Proxy(Handler):
        def do_CONNECT(self):
            self.server.state.append((self.path, self.headers["Proxy-Authorization"]))
            self.reply(403)

    asked = []
    with serving(Proxy, asked) as proxy:
        monkeypatch.setenv("https_proxy", proxy.replace("http://", start))
        monkeypatch.setenv("no_proxy", "")
        with hosted(store, base_url="https://plane.invalid", timeout=0.3) as anchorer:
            assert anchorer.anchor(content=b"x").status == "undelivered"
    assert asked[0] == ("plane.invalid:443", "Basic dXNlcjpwdw==")


def test_a_proxy_that_cannot_be_read_is_not_quoted(store, monkeypatch):
    monkeypatch.setenv("https_proxy", "user:hunter2/x@127.0.0.1:9")
    monkeypatch.setenv("no_proxy", "")
    with hosted(store, base_url="https://127.0.0.1.invalid", timeout=0.3) as anchorer:
        error = anchorer.anchor(content=b"x").error
    assert "https_proxy must be" in error
    assert "hunter2" not in error
