"""A server for a whole test session, started when a test first needs it."""

from contextlib import ExitStack

_servers = {}


def session_server(request, start):
    """What the context manager `start()` gives, entered once and left when pytest ends."""
    if start not in _servers:
        stack = ExitStack()
        _servers[start] = stack.enter_context(start())
        request.config.add_cleanup(stack.close)
    return _servers[start]
