"""Records the runs of Pydantic AI that start inside `recording()` or a recorded step.

sanning-anchor imports this package when it makes its first handler. Pydantic AI itself is not
loaded until the program imports it.
"""

from types import ModuleType

import wrapt


@wrapt.when_imported("pydantic_ai")
def _attach(package: ModuleType) -> None:
    from sanning_anchor_pydantic_ai.attaching import attach

    attach()
