"""Real SoftHSM2 tokens in a folder."""

import glob
import subprocess

from tests.support.servers import missing, program

PIN = "pin&4471"


def module_path():
    places = ("/usr/lib*", "/usr/local/lib", "/opt/homebrew/lib")
    found = [path for place in places for path in glob.glob(f"{place}/softhsm/libsofthsm2.so")]
    return found[0] if found else missing("SoftHSM2")


def configure(folder):
    """The value for `SOFTHSM2_CONF`."""
    (folder / "tokens").mkdir()
    (folder / "softhsm2.conf").write_text(f"directories.tokendir = {folder / 'tokens'}\n")
    return str(folder / "softhsm2.conf")


def _util(*arguments):
    subprocess.run([program("softhsm2-util"), *arguments], check=True, capture_output=True)


def add_token(label):
    _util("--init-token", "--free", "--label", label, "--pin", PIN, "--so-pin", "officer")


def import_key(token, label, key_id, pem_path):
    _util("--import", pem_path, "--token", token, "--label", label, "--id", key_id, "--pin", PIN)
