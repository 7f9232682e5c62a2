"""Pickles of users' ops name the class by this module."""

from ..user_ops.decorator import ElementwiseOp

__all__ = ["ElementwiseOp"]
