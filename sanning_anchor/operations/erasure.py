"""Erases contents by deleting their keys: signs the intent, deletes, then signs that it is done."""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

from sanning_anchor._support.prefetch import prefetch
from sanning_anchor._support.retrying import retried
from sanning_anchor._support.user_input import checked_reason
from sanning_anchor.checks.trust import KeyLike
from sanning_anchor.errors import StoreError, UsageError
from sanning_anchor.formats.canonical import sha256
from sanning_anchor.formats.keys import KeyName, keys_prefix
from sanning_anchor.formats.links import Erasure, Hold, slug
from sanning_anchor.operations.case_survey import Names, Survey, names_from
from sanning_anchor.operations.erasure_chain import (
    RETRY_SECONDS,
    Operator,
    agent_named,
    operating,
)
from sanning_anchor.plugins import loading
from sanning_anchor.plugins.loading import Location
from sanning_anchor.plugins.protocols import ChainStore, KeyStore, Signer
from sanning_anchor.storage.opening import StoreLike, open_existing

_KEYS_IN_A_LINK = 2000
_MIN_PREFIX = 8


@dataclass
class Erased:
    """What `erase` did or, in a dry run, would do. Ids are of runs and of loose records."""

    dry_run: bool
    public_key: str
    """The signer's. Auditors must trust it for each of `agents`."""
    agents: list[str] = field(default_factory=list)
    erased: list[str] = field(default_factory=list)
    """Those whose keys were deleted now."""
    already_erased: list[str] = field(default_factory=list)
    never_encrypted: list[str] = field(default_factory=list)
    """Those with contents in clear, which stay readable."""
    still_open: list[str] = field(default_factory=list)
    """Runs that may record more, under a new key. Erase them again once they have ended."""
    held: dict[str, str] = field(default_factory=dict)
    """The cases that were left alone, each with its hold."""
    problems: list[str] = field(default_factory=list)

    @property
    def complete(self) -> bool:
        """Whether nothing that was asked for stays readable."""
        return not (self.never_encrypted or self.still_open or self.held or self.problems)


def erase(
    store: StoreLike,
    cases: Names = (),
    *,
    runs: Names = (),
    key_store: Location | KeyStore,
    signer: Location | Signer,
    reason: str,
    dry_run: bool = False,
    keys: KeyLike | Iterable[KeyLike] = (),
    chain_store: Location | ChainStore | None = None,
) -> Erased:
    """Makes the contents of cases or runs unreadable for good. Run it again to finish it.

    Args:
        store: The log store. None of its batches changes.
        cases: One case id, or several.
        runs: Run ids, or prefixes that fit one run each, or event ids of loose records.
        key_store: The key store that the contents were recorded with.
        signer: Signs the erasure. Auditors must trust its key for the agents concerned.
        reason: Why. It is kept for ever, and cannot be erased.
        dry_run: Only reports what would happen.
        keys: The auditors' keys. If given, a signer that they would not trust is refused, and
            releases and erasures under these keys count.
        chain_store: The chain store, if it is kept elsewhere.

    Returns:
        What was erased, and what stays readable. See `Erased.complete`.

    Raises:
        UsageError: Nothing matches, or the signer is not trusted. Nothing was changed.
        StoreError: A store failed. The trail then says that the erasure is not finished.
    """
    cases, reason = names_from(cases, "a case id"), checked_reason(reason)
    runs = [run.lower() for run in names_from(runs, "a run id")]
    if not cases and not runs:
        raise UsageError("name a case or a run to erase")
    if any(len(run) < _MIN_PREFIX for run in runs):
        raise UsageError(f"give at least {_MIN_PREFIX} characters of the id of a run to erase")
    with (
        open_existing(store) as opened,
        loading.closing_if_opened(loading.open_key_store(key_store), key_store) as key_holder,
    ):
        loading.require_apart(key_holder, opened.logs)
        survey = Survey(opened, cases, runs)
        with operating(opened, survey, signer, keys, chain_store) as operator:
            eraser = _Eraser(operator, key_holder, survey, cases, list(map(survey.run_id, runs)))
            return eraser.run(reason, dry_run)


class _Eraser:
    def __init__(
        self, operator: Operator, keys: KeyStore, survey: Survey, cases: list[str], runs: list[str]
    ) -> None:
        self._operator, self._keys, self._survey = operator, keys, survey
        self._cases, self._runs = cases, runs
        self._location = sha256((loading.location_of(keys) or type(keys).__name__).encode())
        every_case = {*cases, *(case for each in survey.owners.values() for case in each.cases)}
        self._case_ids = {slug(case): case for case in every_case if case is not None}
        self._owner_ids = {slug(owner): owner for owner in (*survey.owners, *runs)}
        self._asked = {*map(slug, cases)}, {*map(slug, runs)}

    def run(self, reason: str, dry_run: bool) -> Erased:
        survey, operator = self._survey, self._operator
        result = Erased(dry_run, operator.public_key, problems=list(survey.problems))
        present, done, begun = self._present(), set[KeyName](), set[KeyName]()
        for erasure in operator.erasures():
            names = self._asked_among(erasure.keys)
            if erasure.done:
                done |= names
                begun -= names
            elif erasure.key_store == self._location or names & present:
                begun |= names
        due = present | begun
        recorded = self._asked_among(key for each in survey.owners.values() for key in each.keys)
        self._report_unknown(due | done, result)
        if missing := self._owners(recorded - due - done):
            result.problems.append(
                f"this key store lacks keys of {', '.join(missing)}, and no erasure under this "
                "signer or a given key explains it: check --key-store and --key"
            )

        erased: set[KeyName] = set()
        for (agent_id, case), names_due in self._by_agent_and_case(due, result).items():
            for at in range(0, len(names_due), _KEYS_IN_A_LINK):
                part = names_due[at : at + _KEYS_IN_A_LINK]
                if self._erase(agent_id, case, part, reason, result):
                    erased.update(part)
                    result.agents = sorted({*result.agents, agent_id})
        result.erased, result.already_erased = self._owners(erased), self._owners(done - due)
        result.never_encrypted = [owner for owner, each in survey.owners.items() if each.in_clear]
        result.still_open = [owner for owner, each in survey.owners.items() if each.may_go_on]
        return result

    def _present(self) -> set[KeyName]:
        """The keys asked for that the key store has, whether or not their batches have arrived."""
        prefixes = {keys_prefix(case) for case in self._cases}
        for run in self._runs:
            stored = self._survey.owners.get(run)
            prefixes |= {keys_prefix(case, run) for case in stored.cases} if stored else {""}
        return self._asked_among(name for each in prefixes for name in self._keys.names(each))

    def _asked_among(self, names: Iterable[str]) -> set[KeyName]:
        cases, runs = self._asked
        parsed = filter(None, map(KeyName.parse, names))
        return {name for name in parsed if name.case in cases or name.owner in runs}

    def _owners(self, names: Iterable[KeyName]) -> list[str]:
        return sorted({self._owner_ids.get(name.owner, _readable(name.owner)) for name in names})

    def _report_unknown(self, names: set[KeyName], result: Erased) -> None:
        owners = self._survey.owners
        known = {word for name in names for word in (name.case, name.owner)}
        known |= {slug(case) for each in owners.values() for case in each.cases if case}
        known |= set(map(slug, owners))
        unknown = [
            f"no record and no key of case {case}"
            for case in self._cases
            if slug(case) not in known
        ]
        unknown += [
            f"no run and no key with the id {run}" for run in self._runs if slug(run) not in known
        ]
        if len(unknown) == len(self._cases) + len(self._runs) and not result.problems:
            raise UsageError(f"there is {'; '.join(unknown)}")
        result.problems += [f"there is {each}" for each in unknown]

    def _by_agent_and_case(
        self, names: set[KeyName], result: Erased
    ) -> dict[tuple[str, str], list[KeyName]]:
        """An erasure names one case only, so that a pack that carries it tells of no other."""
        agents: dict[str, str | None] = {slug(agent): agent for agent in self._survey.agents}
        for agent in sorted({name.agent for name in names} - agents.keys()):
            agents[agent] = agent_named(self._operator.store, agent)
            if agents[agent] is None:
                result.problems.append(
                    f"keys of the agent {_readable(agent)} were left, as this store has nothing of "
                    "that agent: drain its spool, or erase in the store that it writes to"
                )
        groups = defaultdict(list)
        for name in sorted(names):
            if agent_id := agents[name.agent]:
                groups[agent_id, name.case].append(name)
        for agent_id, _ in groups:
            self._operator.require_trusted(agent_id)
        return groups

    def _erase(
        self, agent_id: str, case: str, names: list[KeyName], reason: str, result: Erased
    ) -> bool:
        """False if the case is held."""
        keys = tuple(map(str, names))
        members = {
            "case_id": self._case_ids.get(case),
            "keys": keys,
            "key_store": self._location,
            "reason": reason,
        }
        while not self._is_held(case, result):
            if result.dry_run:
                return True
            if self._operator.try_sign(Erasure, agent_id, done=False, **members):
                self._delete(keys)
                self._operator.sign(Erasure, agent_id, done=True, **members)
                return True
        return False

    def _is_held(self, case: str, result: Erased) -> bool:
        holds = [each for chain in self._operator.holds_on(case).values() for each in chain]
        if holds:
            last = holds[-1]
            result.held[self._case_ids.get(case, _readable(case))] = (
                f"held since {last.time} by the key {last.public_key}: {last.reason}"
                if isinstance(last, Hold)
                else f"link {last.number} of {last.chain} is missing or damaged, and may have been "
                "a hold; `hold --release` overrules it"
            )
        return bool(holds)

    def _delete(self, keys: tuple[str, ...]) -> None:
        def delete(name: str) -> None:
            retried(partial(self._keys.delete, name), RETRY_SECONDS)

        for _ in prefetch(delete, keys):
            pass
        shared = os.path.commonprefix(keys)  # noqa: RUF071
        if left := set(keys).intersection(self._keys.names(shared)):
            raise StoreError(f"the key store still has {min(left)} after deleting it")


def _readable(slugged: str) -> str:
    """The readable part of a slug. For a UUID it is the whole id."""
    return slugged.partition("_")[0] or slugged
