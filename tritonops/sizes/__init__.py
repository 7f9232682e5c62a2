"""One plan for many sizes.

A planner is run once, on `Size`s in place of integers. Their arithmetic becomes a *size program*,
and each comparison becomes one of its *guards*. For other sizes, the program either fails a guard
or gives the integers that the planner would have found.

program.py records such a program, template.py runs it in Python, and the C++ module runs it too.
symbols.py takes sizes through PyTorch's fake kernels, which need `SymInt`s.
"""

from .program import Size, SizeProgram, gcd, pinned

__all__ = ["Size", "SizeProgram", "gcd", "pinned"]
