"""What a plugin implements. All calls are synchronous and may come from several threads.

`sanning_anchor.testing` checks each promise made here. A store or signer may also have:

- `prepare()`: called once before anything is written; raises if writing cannot work.
- `protections() -> Iterable[Protection]`: what `doctor` shows. Writes nothing.
- `close()`: called on one that the library opened from a URL, once it is done with it.

A store that can be pickled is read by several processes at once.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple, Protocol, runtime_checkable

from sanning_anchor.formats.batch import Batch


@runtime_checkable
class Signer(Protocol):
    """Plain Ed25519. May be slow. Raises `SignerUnavailableError` for what a retry may cure."""

    def public_key(self) -> bytes:
        """The 32 raw bytes of the key. Never changes."""

    def sign(self, message: bytes) -> bytes:
        """The 64-byte signature of `message`, which is 1 to 4,095 bytes long."""


@dataclass(frozen=True, slots=True)
class Selection:
    """Which batches to find. Times are as `2027-01-02T04:46:36.775Z`, and both ends count."""

    agent: str | None = None
    runs: tuple[str, ...] = ()
    """Root run ids or prefixes of them; a batch needs only one."""
    case: str | None = None
    start: str | None = None
    end: str | None = None

    def overlaps(self, start: str, end: str) -> bool:
        return (self.start is None or end >= self.start) and (self.end is None or start <= self.end)


class BatchRef(NamedTuple):
    """Where a batch is, and what a listing tells of it. Nothing here is trusted."""

    name: str
    """What findings call it, and what the store needs to read it."""
    writer: str
    number: int
    start: str
    end: str
    version: str | None = None
    problem: str | None = None
    """Why the store itself suspects it, such as a delete marker."""
    label: str | None = None
    """`Batch.label`, if the store can list it. Without it, selecting a case reads every index."""


class Depth(IntEnum):
    """How much of a batch to read."""

    INDEX = 0
    RECORDS = 1
    CONTENTS = 2


@runtime_checkable
class LogStore(Protocol):
    """Keeps batches, and never changes or deletes one."""

    def append(self, batch: Batch) -> None:
        """Stores all of `batch` or none, durably. Appending it again changes nothing.

        Raises `StoreError` if another batch has its name.
        """

    def find(self, selection: Selection) -> Iterable[BatchRef]:
        """Every batch whose checkpoint and index match, in any order, reading no content.

        The period is applied exactly. For the rest a store may yield more than was asked for.
        """

    def read(self, ref: BatchRef, depth: Depth = Depth.CONTENTS) -> Batch:
        """The bytes that were appended, to `depth`. Raises `DamagedError` if they are not there."""


class Link(NamedTuple):
    """One place on a chain. A chain's name is words of `[a-z0-9_-]` joined by `/`."""

    chain: str
    number: int
    data: bytes
    problem: str | None = None
    """Why the store itself suspects it."""


@runtime_checkable
class ChainStore(Protocol):
    """Keeps create-only chains whose links are numbered from 0."""

    def create(self, link: Link) -> bool:
        """Stores `link` durably if its place is free. Of any racers exactly one gets True.

        Also True if the place holds these very bytes, so a retry after a lost reply is safe.
        """

    def head(self, chain: str, known: int = 0) -> Link | None:
        """The last link. `known` is a hint: the chain has at least that many."""

    def links(self, prefix: str = "") -> Iterable[Link]:
        """Every link of every chain whose name starts with `prefix`, in any order."""


@runtime_checkable
class SeekableChainStore(Protocol):
    """An optional ability of a chain store. With it, checking a period ignores older links."""

    def first_words(self) -> Iterable[str]:
        """The distinct first words of the chains' names."""

    def links_between(self, chain: str, first: int, last: int | None) -> Iterable[Link]:
        """The links of `chain` numbered from `first` to `last`, or to its end, in any order."""


@runtime_checkable
class KeyStore(Protocol):
    """Keeps the keys that encrypt contents. It is the only store that deletes.

    A name is words of `[a-z0-9_-]` joined by `/`. A writer calls only `put`.
    """

    def put(self, name: str, key: bytes) -> None:
        """Stores `key` durably under a new name. Storing the same key again changes nothing."""

    def get(self, name: str) -> bytes | None:
        """The key, or None if there is none."""

    def names(self, prefix: str) -> Iterable[str]:
        """The names that start with `prefix` and of which any version is left, in any order."""

    def delete(self, name: str) -> None:
        """Destroys the key and its old versions, durably. Does nothing if there is none."""


class StoredObject(NamedTuple):
    key: str
    version: str | None = None
    """On a store that keeps versions, the first one."""
    problem: str | None = None
    """Set if the object was since deleted or overwritten."""


class ObjectStore(Protocol):
    """Create-only bytes under keys. `ObjectBackedStore` makes a log and chain store of one."""

    def put_if_absent(self, key: str, data: bytes) -> bool:
        """Stores all of `data` or none, durably. False if the key exists, whoever wrote it."""

    def get(self, key: str, version: str | None = None, length: int | None = None) -> bytes | None:
        """The object, or at most its first `length` bytes. None if there is none."""

    def list(self, prefix: str, start: str = "", stop: str = "") -> Iterable[StoredObject]:
        """The objects whose keys start with `prefix`, in any order.

        Keys that sort before `start`, or after a `stop` that is not empty, may be left out.
        """


@runtime_checkable
class ListsFolders(Protocol):
    """An optional ability of an object store: listing one level, as with a delimiter."""

    def folders(self, prefix: str) -> Iterable[str]:
        """The distinct words that follow `prefix`, which ends in `/`, and come before a `/`."""


@runtime_checkable
class Witness(Protocol):
    """An outside party that attests to when something existed."""

    kind: str
    """The scheme of the plugin whose `check_timestamp` reads its tokens."""

    def timestamp(self, message: bytes) -> bytes:
        """A token that covers `message`. Only a hash of the message may leave the process."""


class Protection(NamedTuple):
    """One line of `doctor`. `unknown` means that it could not be asked, which is not `off`."""

    name: str
    state: Literal["on", "off", "unknown"]
    detail: str = ""
