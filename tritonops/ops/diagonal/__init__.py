"""The diagonal family."""

from . import ops, torch_ops

__all__ = ["ops", "torch_ops"]
