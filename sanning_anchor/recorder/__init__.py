"""Recording. `pipeline.py` wires the stages that a record passes through:

caller -> batching -> writers -> LogStore (or spool) -> delivery -> control plane
                         `-> publisher -> ChainStore

No signal reaches the stages' threads, so they catch `BaseException`: a plugin's `CancelledError`
or `SystemExit` is one failed call, and must not end a stage.
"""
