"""The promises of `KeyStore`, as tests."""

import os

from sanning_anchor.plugins.loading import prepare
from sanning_anchor.plugins.protocols import KeyStore
from sanning_anchor.testing.samples import race


def _fill(store: KeyStore, *names: str) -> dict[str, bytes]:
    prepare(store)
    keys = {name: os.urandom(32) for name in names}
    for name, key in keys.items():
        store.put(name, key)
    return keys


class KeyStoreConformance:
    """Needs a fixture `key_store`: an empty store for each test, with every right."""

    many = 1050
    """More than one page of a listing."""

    def test_an_empty_store_has_no_keys(self, key_store: KeyStore) -> None:
        prepare(key_store)
        assert key_store.get("a/none") is None
        assert not list(key_store.names(""))

    def test_keys_come_back_byte_for_byte(self, key_store: KeyStore) -> None:
        prepare(key_store)
        odd = (bytes(32), b"\xff" * 32, b"\r\n" * 16, b" " * 32, bytes(range(64)))
        for number, key in enumerate(odd):
            name = f"case_1/{'long-' * 36}{number}"
            key_store.put(name, key)
            assert key_store.get(name) == key

    def test_a_key_is_never_replaced(self, key_store: KeyStore) -> None:
        key = _fill(key_store, "a/b")["a/b"]
        key_store.put("a/b", key)
        key_store.put("a/b", os.urandom(32))
        assert key_store.get("a/b") == key

    def test_names_are_found_by_any_prefix(self, key_store: KeyStore) -> None:
        names = sorted(_fill(key_store, "a_b/c", "a_b/c/d", "a_b/cd", "a_b/e", "axb/c"))
        for prefix in ("", "a_b/", "a_b/c", "a_b/cd", "a_", "none/"):
            wanted = [name for name in names if name.startswith(prefix)]
            assert sorted(key_store.names(prefix)) == wanted, f"the prefix {prefix!r}"

    def test_a_deleted_key_leaves_nothing(self, key_store: KeyStore) -> None:
        keys = _fill(key_store, "a/b", "a/b/c", "a/bc")
        del keys["a/b"]
        for name in ("a/b", "a/b", "never/there"):
            key_store.delete(name)
        assert key_store.get("a/b") is None
        assert {name: key_store.get(name) for name in key_store.names("")} == keys

    def test_racing_writers_keys_all_arrive_past_a_page(self, key_store: KeyStore) -> None:
        prepare(key_store)
        names = sorted(f"case/{number}" for number in range(self.many))

        def write(racer: int) -> None:
            for name in names[racer::6]:
                key_store.put(name, name.encode())

        race(6, write)
        assert sorted(key_store.names("case/")) == names
        assert key_store.get(names[-1]) == names[-1].encode()
