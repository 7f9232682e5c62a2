"""Whether anyone looks at a gradient that a fused backward kernel would keep to itself."""

import warnings

from .extensions import Extension

_extension = Extension("observers")


def prepare(waits: bool = False) -> None:
    """Start the build, so that it is done by the time of the first backward pass."""
    _extension.get(waits)


def is_observed(*edges: int) -> bool:
    """For a backward node: is a node along this path hooked, asked for, or not due to run?

    It waits for the build, so that a cold run rounds as a warm one does.
    """
    if module := _extension.get(waits=True):
        return bool(module.is_path_observed(edges))
    warnings.warn(
        "tritonops cannot tell which gradients are read, and so stores them all, which is slower. "
        f"It needs a small C++ module for that, but {_extension.failure}",
        stacklevel=1,
    )
    return True
