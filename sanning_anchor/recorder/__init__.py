"""Recording. A record passes through these stages, each on threads of its own:

caller -> signing -> writer -> LogStore (or spool) -> delivery -> control plane
                       `-> publisher -> ChainStore
"""
