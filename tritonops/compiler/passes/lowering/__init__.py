"""From a graph of ATen's ops to the IR."""

from .builder import NotFusable
from .walk import ALIASES, VIEWS, Lowering

__all__ = ["ALIASES", "VIEWS", "Lowering", "NotFusable"]
