"""Records the runs of the OpenAI Agents SDK that start inside `recording()` or a recorded step.

sanning-anchor imports this package when it makes its first handler. The SDK itself is not loaded
until the program imports it.
"""

from types import ModuleType

import wrapt

from sanning_anchor import ConfigurationError


@wrapt.when_imported("agents")
def _attach(package: ModuleType) -> None:
    # Many programs have a module of their own with this name.
    if not hasattr(package, "set_default_openai_client"):
        return
    try:
        from sanning_anchor_openai_agents.attaching import attach

        attach()
    except (ImportError, AttributeError) as error:
        raise ConfigurationError(
            f"openai-agents {package.__version__} cannot be recorded ({error}): install the "
            "version that sanning-anchor-openai-agents requires, as `pip check` shows"
        ) from error
