"""Large contents that repeat earlier ones."""

import io
import random

import pytest

from sanning_anchor.formats.repeats import Sources


def shortened(contents):
    """The stored length of each content, once it has been shown to come back."""
    encoder, decoder, lengths = Sources(), Sources(), []
    for content in contents:
        stored = io.BytesIO(b"".join(encoder.shorten(content)))
        assert decoder.restore(len(content), stored.read) == content
        assert stored.read() == b""
        lengths.append(stored.tell())
    return lengths


@pytest.mark.parametrize("seed", range(10))
def test_any_mix_of_old_and_new_bytes_comes_back(seed):
    rng = random.Random(seed)
    contents = [rng.randbytes(200_000), b"a" * 100_000, b"ab" * 32_768]
    for _ in range(40):
        parts = []
        for _ in range(rng.randrange(1, 5)):
            old = rng.choice(contents[-12:])
            start = rng.choice([0, rng.randrange(len(old) + 1)])
            parts += old[start : start + 300_000], rng.randbytes(rng.choice([0, 1, 70_000]))
        contents.append(b"".join(parts))
    assert sum(shortened(contents)) < 0.8 * sum(map(len, contents))


@pytest.mark.parametrize(
    "shape",
    [
        pytest.param(lambda messages, n: messages, id="it grows"),
        pytest.param(lambda messages, n: messages[n:], id="old messages are trimmed"),
        pytest.param(lambda messages, n: [*messages, *messages], id="it is there twice"),
        pytest.param(
            lambda messages, n: [*messages[:150], b"%d" % n, *messages[150:]],
            id="its middle varies",
        ),
    ],
)
def test_a_conversation_is_not_stored_again_when(shape):
    rng = random.Random(0)
    messages, contents = [rng.randbytes(4000) for _ in range(300)], []
    for n in range(10):
        messages.append(rng.randbytes(4000))
        contents.append(rng.randbytes(rng.randrange(99)) + b"".join(shape(messages, n)))
        contents += [rng.randbytes(70_000) for _ in range(9)]
    assert max(shortened(contents)[10::10]) < 10_000
