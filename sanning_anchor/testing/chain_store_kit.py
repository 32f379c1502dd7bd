"""The promises of `ChainStore`, as tests."""

from functools import partial

from sanning_anchor.plugins.protocols import ChainStore, Drainable, Link, SeekableChainStore
from sanning_anchor.testing.samples import race

_RANGES = ((0, None), (1, 2), (2, 2), (3, None), (2, 9), (4, 4), (5, None))
"""Of a chain of four links: all, parts, and what reaches or lies past its end."""


def _offer(store: ChainStore, number: int, racer: int) -> bool:
    return store.create(Link("a/race", number, b"racer %d" % racer))


class ChainStoreConformance:
    """Needs a fixture `chain_store`: an empty store for each test, ready to be read."""

    many = 1050
    """More than one page of a listing."""

    def test_an_unknown_chain_is_empty(self, chain_store: ChainStore) -> None:
        assert chain_store.head("a/none") is None
        assert not list(chain_store.links())

    def test_links_come_back_byte_for_byte(self, chain_store: ChainStore) -> None:
        odd = (b"\0", b"\xff\xfe", b"\r\n", b'{"a":"\\ud83d"}', bytes(range(256)) * 200)
        links = [Link("a_1/odd-bytes", number, data) for number, data in enumerate(odd)]
        for link in links:
            assert chain_store.create(link)
            assert chain_store.head(link.chain) == link
        assert sorted(chain_store.links()) == links

    def test_a_link_is_never_replaced(self, chain_store: ChainStore) -> None:
        first = Link("a/chain", 0, b"first")
        assert chain_store.create(first)
        assert not chain_store.create(first._replace(data=b"second"))
        assert list(chain_store.links()) == [first]

    def test_a_retry_of_the_winner_wins(self, chain_store: ChainStore) -> None:
        link = Link("a/chain", 0, b"mine")
        assert chain_store.create(link)
        assert chain_store.create(link), "after a lost reply the winner would think it had lost"
        assert list(chain_store.links()) == [link]

    def test_exactly_one_racer_wins(self, chain_store: ChainStore) -> None:
        for number in range(10):
            won = race(8, partial(_offer, chain_store, number))
            assert won.count(True) == 1, f"{won.count(True)} racers won one link"
            assert chain_store.head("a/race") == Link(
                "a/race", number, b"racer %d" % won.index(True)
            )

    def test_chains_are_kept_apart(self, chain_store: ChainStore) -> None:
        names = ("a_b/c", "a_b/c/d", "a_b/cd", "axb/c")
        for length, name in enumerate(names, 1):
            for number in range(length):
                assert chain_store.create(Link(name, number, name.encode()))
        for last, name in enumerate(names):
            assert chain_store.head(name) == Link(name, last, name.encode())
        assert {link.chain for link in chain_store.links("a_b/")} == set(names[:3])
        assert {link.chain for link in chain_store.links("a_b/cd")} == {"a_b/cd"}

    def test_a_seekable_store_reads_parts_of_chains(self, chain_store: ChainStore) -> None:
        """A store need not be a `SeekableChainStore`."""
        if isinstance(chain_store, SeekableChainStore):
            assert not list(chain_store.first_words())
            names = ("a/leases", "a/leases/more", "a/leases-2", "a-b/c", "a0/c", "b/c/d")
            for name in names:
                for number in range(4):
                    assert chain_store.create(Link(name, number, name.encode()))
            assert sorted(chain_store.first_words()) == ["a", "a-b", "a0", "b"]
            for name in ("a/leases", "b/c/d"):
                links = [Link(name, number, name.encode()) for number in range(4)]
                for first, last in _RANGES:
                    wanted = links[first : None if last is None else last + 1]
                    assert sorted(chain_store.links_between(name, first, last)) == wanted

    def test_a_drainable_store_removes_only_that_link(self, chain_store: ChainStore) -> None:
        """A store need not be `Drainable`."""
        if isinstance(chain_store, Drainable):
            links = [Link("a/b", 0, b"x"), Link("a/c", 0, b"x"), Link("a/c", 1, b"x")]
            for link in links:
                assert chain_store.create(link)
            for link in (links[0], links[0], links[2]):
                chain_store.remove_link(link)
                chain_store.tidy()
            assert list(chain_store.links()) == [links[1]]
            assert chain_store.create(links[0])

    def test_a_chain_longer_than_a_page(self, chain_store: ChainStore) -> None:
        links = [Link("a/long", number, b"%d" % number) for number in range(self.many)]
        next_chain = Link("a/short", 0, b"on the last page")
        for link in (*links, next_chain):
            assert chain_store.create(link)
        assert sorted(chain_store.links("a/")) == [*links, next_chain]
        if isinstance(chain_store, SeekableChainStore):
            assert sorted(chain_store.links_between("a/long", 1, None)) == links[1:]
        for known in (0, 1, 10, self.many - 1, self.many):
            assert chain_store.head("a/long", known) == links[-1]
