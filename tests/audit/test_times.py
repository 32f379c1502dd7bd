"""Parsing refuses exactly the times that do not exist."""

from contextlib import suppress
from datetime import datetime
from itertools import product

import msgspec

from sanning_anchor.formats.times import Time


def accepted(texts, read):
    found = set()
    for text in texts:
        with suppress(ValueError, msgspec.ValidationError):
            read(text)
            found.add(text)
    return found


def test_the_time_type_agrees_with_the_calendar():
    days = product((0, 1, 1900, 2000, 2027, 2028, 9999), range(14), range(33))
    texts = [
        *(f"{year:04}-{month:02}-{day:02}T00:00:00.000Z" for year, month, day in days),
        *(f"{year:04}-02-29T23:59:59.999Z" for year in range(10_000)),
        *(
            f"2027-01-02T{h:02}:{m:02}:{s:02}.001Z"
            for h, m, s in product(range(26), *[(59, 60)] * 2)
        ),
    ]
    real = accepted(texts, datetime.fromisoformat)
    assert 0 < len(real) < len(texts)
    assert accepted(texts, lambda text: msgspec.convert(text, Time)) == real
