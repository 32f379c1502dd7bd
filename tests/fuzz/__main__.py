"""Fuzzes a reader, outside CI. Needs atheris.

    python -m tests.fuzz TARGET [CORPUS_FOLDER] -max_total_time=180

TARGET is batch, pack, coded_batch, coded_pack or repeats.

Mend what it finds, and keep the input as a case in test_fuzz_targets.py.
"""

import sys

import atheris

with atheris.instrument_imports(include=["sanning_anchor", "zipfile"]):
    from tests.fuzz import targets

atheris.Setup(
    [sys.argv[0], "-max_len=96", "-len_control=0", *sys.argv[2:]], getattr(targets, sys.argv[1])
)
atheris.Fuzz()
