"""All that a plugin's author needs: the protocols, the hook marker, the errors and some helpers.

`__init__.pyi` lists the names. Each loads on first use.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
