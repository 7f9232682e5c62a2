"""From a graph of ATen's ops to the IR."""

from .builder import NotFusable
from .walk import Lowering

__all__ = ["Lowering", "NotFusable"]
