"""Optimisers that pass over memory once, in one launch for a whole model."""

from .base import Optimizer
from .clipping import clip_grad_norm_
from .rules import SGD, Adam, AdamW

__all__ = ["SGD", "Adam", "AdamW", "Optimizer", "clip_grad_norm_"]
