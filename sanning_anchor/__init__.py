"""Signed, hash-chained records of what an AI agent did.

`__init__.pyi` lists the public names. Each loads on first use, so importing this package loads
neither LangChain nor a vendor's SDK.
"""

from importlib.util import find_spec

import lazy_loader

_load, _, _NAMES = lazy_loader.attach_stub(__name__, __file__)


def __dir__() -> list[str]:
    """The names that can be loaded, since `help` and `import *` load every name that is listed."""
    has_langchain = find_spec("langchain_core") is not None
    return [name for name in _NAMES if has_langchain or name != "AnchorCallbackHandler"]


def __getattr__(name: str) -> object:
    return __dir__() if name == "__all__" else _load(name)
