"""Recording. A record passes through these stages, each on threads of its own:

caller -> signing -> writer -> LogStore (or spool) -> delivery -> control plane
                       `-> publisher -> ChainStore

No signal reaches those threads, so they catch `BaseException`: a plugin's `CancelledError` or
`SystemExit` is one failed call, and must not end a stage.
"""
