"""What someone can do who can write to a store, knows its formats, and has no trusted key."""

import re
from contextlib import suppress

import sanning_anchor as api
from tests.audit.forging import flipped, rewrite, signed_anew
from tests.audit.scenes import OTHER_SIGNER, keys_of, whole_run
from tests.support.trail import anchorer_on


def _batch(store, chance):
    ref = chance.choice(sorted(ref for ref in store.find(api.Selection()) if ref.writer))
    return ref.name, store.read(ref)


def _writer_keys(store, chance):
    """The objects of one writer: its batches, its heads and its claim."""
    writer = _batch(store, chance)[1].checkpoint.writer
    data, claim = store.objects.data, b'"writer":"%b"' % writer.encode()
    claims = [
        key for key in keys_of(store, "chains/") if b'"claim"' in data[key] and claim in data[key]
    ]
    batches = sorted(keys_of(store, f"/{writer}_"), key=lambda key: key.rpartition("/")[2])
    return batches, keys_of(store, f"/{writer}/"), claims


def _delete(store, keys):
    for key in keys:
        del store.objects.data[key]


def delete_an_object(store, chance):
    _delete(store, [chance.choice(keys_of(store, ""))])


def delete_a_run(store, chance):
    run = chance.choice(_batch(store, chance)[1].index.runs)
    _delete(store, [ref.name for ref in store.find(api.Selection(runs=(run,)))])


def cut_a_writer(store, chance):
    batches, heads, _ = _writer_keys(store, chance)
    _delete(
        store, batches[chance.randrange(len(batches)) :] + chance.choice([[], heads, heads[-1:]])
    )


def remove_a_writer(store, chance):
    _delete(store, [key for keys in _writer_keys(store, chance) for key in keys])


def remove_a_day(store, chance):
    _delete(store, keys_of(store, _batch(store, chance)[0][: len("batches/2027-01-02")]))


def rename(store, chance):
    """Gives a batch another's label, times or number."""
    key, other = _batch(store, chance)[0], _batch(store, chance)[0]
    folder, _, name = key.rpartition("/")
    words, others = name.split("_"), other.rpartition("/")[2].split("_")
    for at in chance.choice([[1], [2, 3], [4], [5], [4, 5]]):
        words[at] = others[at]
    store.objects.data[f"{folder}/{'_'.join(words)}"] = store.objects.data.pop(key)


def move(store, chance):
    """Files a batch under another day or agent, or as if it had expired."""
    key = _batch(store, chance)[0]
    moved = chance.choice(
        [
            re.sub(r"\d{4}-\d\d-\d\d", "2020-01-01", key),
            re.sub(r"\d{4}-\d\d-\d\d", "2099-01-01", key),
            f"{_batch(store, chance)[0].rpartition('/')[0]}/{key.rpartition('/')[2]}",
        ]
    )
    store.objects.data[moved] = store.objects.data.pop(key)


def swap(store, chance):
    data = store.objects.data
    one, other = chance.sample(keys_of(store, chance.choice(["batches/", "chains/"])), 2)
    data[one], data[other] = data[other], data[one]


def replay(store, chance):
    """Stores an object once more: over another of its kind, or under the next number."""
    keys = keys_of(store, chance.choice(["batches/", "chains/"]))
    key = chance.choice(keys)
    following = re.sub(
        r"(?<=[_/])\d{10,12}(?=[_.])", lambda n: f"{int(n[0]) + 1:0{len(n[0])}}", key
    )
    store.objects.data[chance.choice([chance.choice(keys), following])] = store.objects.data[key]


def plant(store, chance):
    batch = _batch(store, chance)[1]
    subject = {"type": "agent", "agent_id": batch.checkpoint.agent_id}
    with anchorer_on(store, signer=OTHER_SIGNER, subject=subject, timeout=1) as anchorer:
        whole_run(anchorer, "4471")


def sign_anew(store, chance):
    key, batch = _batch(store, chance)
    rewrite(store, key, batch, **signed_anew(batch, OTHER_SIGNER))


def flip_a_bit(store, chance):
    key = chance.choice(keys_of(store, "/"))
    data = store.objects.data[key]
    store.objects.data[key] = flipped(data, chance.randrange(len(data)))


def edit_a_batch(store, chance):
    """Changes records, contents or the index, and mends the checksum and the name."""
    key, batch = _batch(store, chance)
    old, new = chance.choice(
        [(b"4471", b"4472"), (b"5000", b"6000"), (b"pay", b"pry"), (b"xx", b"xy")]
    )
    entries = list(batch.entries)
    change = chance.choice(
        [
            {"entries": [each._replace(record=each.record.replace(old, new)) for each in entries]},
            {
                "entries": [
                    each._replace(content=each.content and each.content[:-1]) for each in entries
                ]
            },
            {"entries": [each._replace(content=None) for each in entries]},
            {"entries": entries[1:]},
            {"entries": entries[::-1]},
            {"index_bytes": batch.index_bytes.replace(old, new)},
        ]
    )
    rewrite(store, key, batch, **change)


EDITS = (
    *(delete_an_object, delete_a_run, cut_a_writer, remove_a_writer, remove_a_day, rename, move),
    *(swap, replay, plant, sign_anew, flip_a_bit, edit_a_batch, edit_a_batch),
)


def tamper(store, chance):
    """Makes one to three edits, and returns their names."""
    made = []
    for edit in chance.choices(EDITS, k=chance.choice([1, 1, 1, 2, 3])):
        # An earlier edit may have left nothing to edit, or nothing readable.
        with suppress(IndexError, KeyError, ValueError, api.AnchorError):
            edit(store, chance)
            made.append(edit.__name__)
    return made


def tamper_with_keys(keys, before_erasure, chance):
    """A key store's keys after one was deleted or replaced, or a backup was restored."""
    name = chance.choice([*sorted(keys), "none"])
    without = {other: key for other, key in keys.items() if other != name}
    return chance.choice([keys, without, keys | {name: bytes(32)}, before_erasure | keys])
