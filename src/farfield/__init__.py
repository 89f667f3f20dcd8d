"""Farfield trains image models that keep working at a site they have never seen."""

import lazy_loader

__version__ = "0.4.0"

# The names in `__init__.pyi` are imported on first use, so that `farfield --help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
