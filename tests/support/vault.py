"""A real Vault, in dev mode, with the transit engine mounted."""

import os
import re
import socket
from contextlib import contextmanager, suppress

from tests.support.servers import eventually, free_port, program, running

MOUNT = "team/transit"


def _free_pair():
    """Vault also listens on the port after its own."""
    return next(port for port in iter(free_port, None) if _can_bind(port + 1))


def _can_bind(port):
    with suppress(OSError, OverflowError), socket.create_server(("127.0.0.1", port)):
        return True
    return False


@contextmanager
def vault(folder):
    """Yields a root client, which also has the `unseal_key`."""
    import hvac

    port, log = _free_pair(), folder / "vault.log"
    command = [
        *(program("vault"), "server", "-dev", "-dev-root-token-id=root", "-dev-no-store-token"),
        f"-dev-listen-address=127.0.0.1:{port}",
    ]
    environment = {**os.environ, "HOME": str(folder)}
    with log.open("w") as output, running(command, port, stdout=output, env=environment):
        printed = eventually(lambda: re.search(r"Unseal Key: (\S+)\n", log.read_text()), 60)
        client = hvac.Client(f"http://127.0.0.1:{port}", token="root")
        client.unseal_key = printed[1]
        client.sys.enable_secrets_engine("transit", path=MOUNT)
        yield client
