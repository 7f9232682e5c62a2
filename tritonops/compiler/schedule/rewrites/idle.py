"""A kernel that a scalar on the device can turn off, as in `x.copy_(where(skip, x, x * scale))`.

The host could decide that only by waiting for the device.
"""

from collections.abc import Mapping, Sequence

import torch

from ...ir.body import BodyInstruction
from ...ir.kernel import Compute, Immediate, name_of
from ...ir.tensors import LinearIndex, Scalar, View

_Steps = Sequence[View | Scalar | LinearIndex | BodyInstruction]


def idle_condition(steps: _Steps, stores: Mapping[View, int]) -> int | None:
    """A step that is the same for all elements, and if true leaves each stored view as it was."""
    conditions = {_keeping_condition(steps, view, n) for view, n in stores.items()}
    condition, *others = conditions
    if others or condition is None or not _is_uniform(steps, condition):
        return None
    return condition


def _keeping_condition(steps: _Steps, view: View, stored: int) -> int | None:
    choice = steps[_before_copies(steps, stored, view.dtype)]
    if not isinstance(choice, Compute) or name_of(choice) != "where":
        return None
    condition, if_true, _ = choice.operands
    is_kept = steps[_before_copies(steps, if_true, view.dtype)] == view
    return condition if is_kept and choice.operation.dtype == view.dtype else None


def _before_copies(steps: _Steps, n: int, dtype: torch.dtype) -> int:
    step = steps[n]
    if isinstance(step, Compute) and name_of(step) == "identity" and step.operation.dtype == dtype:
        return _before_copies(steps, step.operands[0], dtype)
    return n


def _is_uniform(steps: _Steps, condition: int) -> bool:
    uniform = set[int]()
    for n, step in enumerate(steps[: condition + 1]):
        is_one_element = isinstance(step, View) and not step.start and not any(step.strides)
        is_derived = isinstance(step, Compute) and uniform.issuperset(step.operands)
        if is_one_element or is_derived or isinstance(step, Scalar | Immediate):
            uniform.add(n)
    return condition in uniform
