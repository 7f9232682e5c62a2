"""Triton kernels for the memory-bound part of a PyTorch model."""

from . import fused, optim, registry, simulator, stored, strides
from .capture.safety import intercepts
from .capture.safety.thread_state import fuse_under
from .frontend.backend_report import backend_report
from .frontend.compare.comparison import Comparison
from .frontend.compare.in_process import compare
from .frontend.engine import Engine
from .frontend.fuse import fuse
from .frontend.fuse_model import fuse_model
from .frontend.fusing import fusing
from .frontend.pause import paused
from .frontend.switch import disable, enable, enabled
from .ops.elementwise.decorator import elementwise
from .report import Report
from .runtime.torch_state import IS_DISABLED

__version__ = "0.1.0"
__all__ = ["Engine", "Report", "backend_report", "disable", "elementwise", "enable", "enabled"]
__all__ += [
    "Comparison",
    "compare",
    "fuse",
    "fuse_model",
    "fuse_under",
    "fused",
    "fusing",
    "optim",
    "paused",
    "registry",
    "simulator",
    "stored",
    "strides",
]

# A pickle names a function or class by its `__module__`, and must name only what is public.
for _value in (
    Comparison,
    Engine,
    Report,
    backend_report,
    compare,
    disable,
    elementwise,
    enable,
    enabled,
    fuse,
    fuse_model,
    fuse_under,
    fusing,
    paused,
):
    _value.__module__ = __name__
for _module in (fused, optim):
    for _name in _module.__all__:
        getattr(_module, _name).__module__ = _module.__name__

if not IS_DISABLED:
    intercepts.install()
del intercepts, IS_DISABLED

# The imports above have registered every built-in op. `__init__.pyi` lists them for editors.
__all__ += registry.names()
globals().update({name: registry.get(name) for name in registry.names()})
