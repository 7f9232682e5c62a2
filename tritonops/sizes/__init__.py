"""One plan for many sizes.

A planner is run once, on `Size`s in place of integers. Their arithmetic becomes a *size program*,
and each comparison becomes one of its *guards*. For other sizes, the program either fails a guard
or gives the integers that the planner would have found.

program.py records such a program, template.py runs it in Python, and the C++ module runs it too.

PyTorch's fake kernels need `SymInt`s instead. symbols.py gives them some, and algebra.py records
what they do with those as a *size formula* (formula.py), which can be computed on `Size`s later.
"""

from .program import Size, SizeProgram, gcd, pinned

__all__ = ["Size", "SizeProgram", "gcd", "pinned"]
