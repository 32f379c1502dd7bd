"""Signed, hash-chained records of what an AI agent did.

`__init__.pyi` lists the public names. Each loads on first use, so importing this package loads
neither LangChain nor a vendor's SDK.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
