"""The promises of `Witness` and of its plugin's `check_timestamp`, as tests."""

from datetime import UTC, datetime, timedelta

from sanning_anchor.errors import WitnessError
from sanning_anchor.plugins import loading
from sanning_anchor.plugins.protocols import Witness

_MESSAGE = b"a checkpoint, which must stay in this process"
_CLOCK_ERROR = timedelta(minutes=5)


class WitnessConformance:
    """Needs the fixtures `witness`, and `roots`: the bytes of an auditor's trust file for it."""

    check_timestamp = staticmethod(loading.check_timestamp)

    def _assert_refused(self, kind: str, token: bytes, message: bytes, roots: bytes) -> None:
        try:
            self.check_timestamp(kind, token, message, roots)
        except WitnessError:
            return
        except Exception as error:
            raise AssertionError(f"verify needs a WitnessError, and got {error!r}") from None
        raise AssertionError("a token that does not cover the message was accepted")

    def test_a_token_gives_the_time(self, witness: Witness, roots: bytes) -> None:
        token = witness.timestamp(_MESSAGE)
        assert isinstance(token, bytes), "a token is bytes"
        time = self.check_timestamp(witness.kind, token, _MESSAGE, roots)
        assert time.tzinfo, "the time has no zone"
        assert abs(time - datetime.now(UTC)) < _CLOCK_ERROR

    def test_a_token_covers_only_its_message(self, witness: Witness, roots: bytes) -> None:
        self._assert_refused(witness.kind, witness.timestamp(_MESSAGE), _MESSAGE + b".", roots)

    def test_a_changed_token_is_refused(self, witness: Witness, roots: bytes) -> None:
        token = witness.timestamp(_MESSAGE)
        for changed in (b"", b"\xff" * 100, token[: len(token) // 2], token[::-1]):
            self._assert_refused(witness.kind, changed, _MESSAGE, roots)

    def test_a_token_does_not_hold_its_message(self, witness: Witness, roots: bytes) -> None:
        assert _MESSAGE not in witness.timestamp(_MESSAGE), "only a hash may leave the process"
