"""Fast, exact Triton kernels for PyTorch."""

from . import banded as banded
from . import ops as ops
from . import packing as packing
from . import registry, strides
from .dropin.switch import disable, enable, enabled
from .launcher.decorator import elementwise

__version__ = "0.1.0"
__all__ = ["disable", "elementwise", "enable", "enabled", "registry", "strides"]

# Importing `banded`, `ops` and `packing` has registered every built-in op. `__init__.pyi` lists them.
__all__ += registry.names()
globals().update({name: registry.get(name) for name in registry.names()})
