"""The diagonal family."""

from . import ops, torch_ops, triangles

__all__ = ["ops", "torch_ops", "triangles"]
