"""Fast, exact Triton kernels for PyTorch."""

from . import banded as banded
from . import fused, optim, registry, simulator, strides
from . import ops as ops
from . import packing as packing
from .dropin.switch import disable, enable, enabled
from .fusion.fuse import fuse
from .fusion.graphs.engine import Engine
from .fusion.graphs.report import backend_report
from .models.fuse_model import fuse_model
from .user_ops.decorator import elementwise

__version__ = "0.1.0"
__all__ = ["Engine", "backend_report", "disable", "elementwise", "enable", "enabled", "fuse"]
__all__ += ["fuse_model", "fused", "optim", "registry", "simulator", "strides"]

# The imports above have registered every built-in op. `__init__.pyi` lists them for editors.
__all__ += registry.names()
globals().update({name: registry.get(name) for name in registry.names()})
