"""A compact transformer for studying positional schemes and long context.

`__init__.pyi` lists the public names, and docs/reference.md describes them. Each is imported on first use, so
that `--help` does not wait for torch. Every submodule is private.
"""

import lazy_loader

__version__ = "0.1.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
