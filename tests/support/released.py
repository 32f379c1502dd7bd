"""Release 0.1, taken from the repository's history and run in a process of its own."""

import io
import os
import subprocess
import sys
import tarfile
import tomllib
from pathlib import Path

from tests.support.servers import missing, program

COMMIT = "d0b4c8f"


class Release:
    def __init__(self, folder):
        paths = ("sanning_anchor", "backends", "pyproject.toml")
        archived = subprocess.run(
            [program("git"), "archive", COMMIT, *paths],
            cwd=Path(__file__).parents[2],
            capture_output=True,
        )
        if archived.returncode:
            missing("the repository's history")
        with tarfile.open(fileobj=io.BytesIO(archived.stdout)) as archive:
            archive.extractall(folder, filter="data")
        project = tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        plugins = project["entry-points"]["sanning_anchor"]
        (info := folder / "sanning_anchor-0.1.dist-info").mkdir()
        (info / "METADATA").write_text("Name: sanning-anchor\nVersion: 0.1\n")
        (info / "entry_points.txt").write_text(
            "[sanning_anchor]\n" + "".join(f"{name} = {to}\n" for name, to in plugins.items())
        )
        self._folder = folder

    def start(self, *arguments):
        """Starts Python with these arguments, and pipes for its three streams."""
        return subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=self._folder,
            env={**os.environ, "PYTHONPATH": str(self._folder / "backends")},
            text=True,
            **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
        )
