"""Optimisers that pass over memory once, in one launch for a whole model."""

from .average import EMA
from .base import Optimizer
from .clipping import clip_grad_norm_
from .rules import LAMB, SGD, Adam, AdamW, RMSprop

__all__ = ["EMA", "LAMB", "SGD", "Adam", "AdamW", "Optimizer", "RMSprop", "clip_grad_norm_"]
