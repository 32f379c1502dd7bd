"""An anchorer's arguments, checked and opened."""

import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from sanning_anchor._support.redaction import describe
from sanning_anchor._support.retrying import Dependency, is_lasting, until
from sanning_anchor.errors import ConfigurationError
from sanning_anchor.formats.checkpoint import ChainStorePlace
from sanning_anchor.formats.envelope import Environment
from sanning_anchor.formats.record import check_identifier
from sanning_anchor.plugins import loading
from sanning_anchor.plugins.protocols import ChainStore, LogStore, Witness
from sanning_anchor.recorder.key import Key
from sanning_anchor.recorder.warning import logger

if TYPE_CHECKING:
    from sanning_anchor.plane.client import Plane

T = TypeVar("T")

_START_SECONDS = 1.0
_LONGEST_TIMEOUT = 86_400


@dataclass(frozen=True)
class Settings:
    environment: Environment
    agent_id: str
    key: Key
    previous_key: Key | None
    log_store: LogStore | None
    chain_store: ChainStore | None
    chain_store_place: ChainStorePlace
    spool: LogStore | None
    witness: Witness | None
    plane: "Plane | None"
    fail_closed: bool
    timeout: float


def _environment(value: object) -> Environment:
    if value == "dev":
        return "dev"
    if value == "production":
        return "production"
    raise ConfigurationError(f"environment must be 'dev' or 'production', and is {value!r:.60}")


def _agent_id(subject: object) -> str:
    if not isinstance(subject, Mapping) or dict(subject, agent_id=0) != {
        "type": "agent",
        "agent_id": 0,
    }:
        raise ConfigurationError("subject must be {'type': 'agent', 'agent_id': ...}, and no more")
    return check_identifier(subject.get("agent_id"), "the subject's agent_id", ConfigurationError)


def _timeout(value: object) -> float:
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float)
        or not 0 < value <= _LONGEST_TIMEOUT
    ):
        raise ConfigurationError(
            f"timeout must be seconds, above 0 and up to a day, and is {value!r}"
        )
    return float(value)


def _prepare(store: object, role: str, may_be_down: bool = False) -> None:
    try:
        Dependency(role).call(
            lambda: loading.call_optional(store, "prepare"),
            until(time.monotonic() + _START_SECONDS),
        )
    except Exception as error:
        if is_lasting(error) or not may_be_down:
            raise ConfigurationError(f"the {role} cannot be used: {describe(error)}") from None
        logger.warning("starting on the spool, as the %s is down: %s", role, describe(error))


def open_settings(
    opened: ExitStack,
    *,
    environment: object,
    signer: Any,
    subject: object,
    log_store: Any,
    chain_store: Any,
    api_key: object,
    base_url: str | None,
    fail_closed: bool,
    timeout: object,
    spool: Any,
    witness: Any,
    previous_signer: Any,
) -> Settings:
    """Checks what is cheap first, so that a typo creates nothing. `opened` gets what to close."""

    def open_given(opener: Callable[[Any], T], target: object) -> T | None:
        if target is None:
            return None
        return opened.enter_context(loading.closing_if_opened(opener(target), target))

    known_environment, agent_id = _environment(environment), _agent_id(subject)
    seconds = _timeout(timeout)
    plane = None
    if api_key is not None:
        from sanning_anchor.plane.client import Plane, check_api_key

        plane = Plane(check_api_key(api_key, known_environment), base_url, seconds)
        opened.callback(plane.close)
    elif log_store is None:
        raise ConfigurationError("records would go nowhere: give a log_store, an api_key or both")
    if log_store is None and (spool is not None or witness is not None):
        raise ConfigurationError("spool and witness need a log_store")
    if spool is not None and spool == log_store:
        raise ConfigurationError("the spool must be another store than the log_store")

    current = open_given(loading.open_signer, signer)
    if current is None:
        raise ConfigurationError("a signer is needed; make a key with: sanning-anchor keygen FILE")
    key = Key(current)
    previous = open_given(loading.open_signer, previous_signer)
    previous_key = None if previous is None else Key(previous)

    logs = open_given(loading.open_log_store, log_store)
    place: ChainStorePlace = "separate"
    if logs is not None and chain_store in (None, log_store):
        chains = loading.chain_store_beside(logs, log_store)
        place = "none" if chains is None else "own"
        if chains is not None:
            opened.enter_context(loading.closing_if_opened(chains, logs))
    else:
        chains = open_given(loading.open_chain_store, chain_store)
    if witness is not None and chains is None:
        raise ConfigurationError("a witness needs a chain_store, which keeps its timestamps")
    second = open_given(loading.open_log_store, spool)
    attester = open_given(loading.open_witness, witness)

    _prepare(second, "spool")
    _prepare(logs, "log store", may_be_down=second is not None)
    if id(chains) != id(logs):
        _prepare(chains, "chain store", may_be_down=second is not None)
    return Settings(
        environment=known_environment,
        agent_id=agent_id,
        key=key,
        previous_key=previous_key,
        log_store=logs,
        chain_store=chains,
        chain_store_place=place,
        spool=second,
        witness=attester,
        plane=plane,
        fail_closed=bool(fail_closed),
        timeout=seconds,
    )
