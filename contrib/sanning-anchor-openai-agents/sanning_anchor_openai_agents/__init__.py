"""Records the runs of the OpenAI Agents SDK that start inside `recording()` or a recorded step.

sanning-anchor imports this package when it makes its first handler. The SDK itself is not loaded
until the program imports it.
"""

from types import ModuleType

import wrapt


@wrapt.when_imported("agents")
def _attach(package: ModuleType) -> None:
    # Many programs have a module of their own with this name.
    if hasattr(package, "run_internal"):
        from sanning_anchor_openai_agents.attaching import attach

        attach()
