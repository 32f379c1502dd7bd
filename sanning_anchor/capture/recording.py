"""Recording with no `callbacks=`."""

from sanning_anchor.langchain.ambient import recording

__all__ = ["recording"]
