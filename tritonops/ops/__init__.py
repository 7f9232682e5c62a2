"""PyTorch's pointwise ops, one file a family."""

from . import arithmetic, copies

__all__ = ["arithmetic", "copies"]
