"""Quicker arithmetic, where its errors are lost when a result is rounded to 16 bits."""

from collections import Counter
from collections.abc import Sequence

import torch

from ...codegen import scalars
from ...ir.graph import EXTREMES
from ...ir.kernel import Compute, Fold, Instruction, Kernel, Store, name_of, operands_of
from ...ir.operations import Cast, operation
from ...ir.promotion import is_narrow
from ...ir.scalar_function import QUICK, ScalarFunction
from ...ir.tensors import Constant

# A small error in what these take stays small, except in a condition, whose place is given here.
_CONDITIONS = {"where": 0, "masked_fill": 1}
_SMOOTH = {"identity", "add", "sub", "rsub", "mul", "div", "neg", "reciprocal", "log", *_CONDITIONS}
_BY_RECIPROCAL = ScalarFunction(scalars.by_reciprocal)
_PLUS_PRODUCT = ScalarFunction(scalars.plus_product)
_MINUS_PRODUCT = ScalarFunction(scalars.minus_product)


def takes_extremes(kernel: Kernel) -> bool:
    steps = *kernel.instructions, *(store.partial for store in kernel.stores)
    return any(isinstance(x, Fold) and x.op in EXTREMES for x in steps)


def with_quick_math(kernel: Kernel, is_repeated: bool) -> Kernel:
    """It `is_repeated` if another kernel may compute its values again, to take their maximum.

    That must equal one of them, so such a kernel may change only what the other changes too.
    """
    wide = [store for store in kernel.stores if not _is_rounded_in_the_end(store)]
    free = set[int]() if is_repeated else _free_steps(kernel, wide)
    # The last bit of a sum's terms is lost in any case, since their order is ours to choose.
    ordered = [store for store in wide if not (store.partial and store.partial.op == "sum")]
    loose = set[int]() if is_repeated else _free_steps(kernel, ordered) & _after_a_reduction(kernel)
    calls = (x for x in kernel.instructions if isinstance(x, Compute))
    if not loose and not any(call.operation.function in QUICK for call in calls):
        return kernel
    return kernel.rewritten(_Rewrite(kernel, free, loose).instead)


class _Rewrite:
    """`free` steps may take an approximate function, and `loose` ones may also be rearranged."""

    def __init__(self, kernel: Kernel, free: set[int], loose: set[int]) -> None:
        self.numbers, self.steps = kernel.instructions, list(kernel.instructions)
        self.free, self.loose, self.by_col = free, loose, kernel.variation()[1]
        self.uses = Counter(n for step in self.steps for n in operands_of(step))
        self.uses.update(n for store in kernel.stores for n in store.operands)

    def instead(self, step: Instruction, new: Kernel, operands: tuple[int, ...]) -> int | None:
        if not isinstance(step, Compute):
            return None
        n, old = self.numbers[step], step.operation
        if old.function in QUICK and (is_narrow(old.dtype) or n in self.free):  # eager rounds too
            return new.add(_like(step, QUICK[old.function], old.parameters, operands))
        if n not in self.loose or not self.by_col[n] or not _is_plain(step):
            return None
        if name_of(step) == "div" and not self.by_col[step.operands[1]]:
            return new.add(_like(step, _BY_RECIPROCAL, old.casts, operands))
        if (side := self._side_of_a_product(step)) is None:
            return None
        product = list(new.instructions)[operands[side]]
        if not isinstance(product, Compute) or not _is_plain(product):
            return None
        function = _PLUS_PRODUCT if name_of(step) == "add" else _MINUS_PRODUCT
        casts = old.casts[1 - side], *product.operation.casts
        return new.add(_like(step, function, casts, (operands[1 - side], *product.operands)))

    def _side_of_a_product(self, step: Compute) -> int | None:
        """In `a + b * c`, `b * c + a` or `a - b * c`, if nothing else needs that product.

        Of two products neither is taken in, so that `a * s - b * s` is 0 where a is b.
        """
        sides = [side for side, n in enumerate(step.operands) if name_of(self.steps[n]) == "mul"]
        if len(sides) != 1 or (name_of(step), sides[0]) not in (("add", 0), ("add", 1), ("sub", 1)):
            return None
        product = step.operands[sides[0]]
        return sides[0] if self.uses[product] == 1 and self.by_col[product] else None


def _like(
    step: Compute,
    function: ScalarFunction,
    parameters: Sequence[Cast | Constant],
    operands: tuple[int, ...],
) -> Compute:
    """Another call, whose result has this one's dtype and rounding."""
    old = step.operation
    return Compute(operation(function, parameters, old.dtype, old.result, old.is_rounded), operands)


def _after_a_reduction(kernel: Kernel) -> set[int]:
    found = set[int]()
    for n, step in enumerate(kernel.instructions):
        if isinstance(step, Fold) or not found.isdisjoint(operands_of(step)):
            found.add(n)
    return found


def _is_rounded_in_the_end(store: Store) -> bool:
    """The partial results of a 16-bit sum are stored in float32."""
    return is_narrow(store.partial.dtypes[0] if store.partial else store.dtype)


def _free_steps(kernel: Kernel, exact_stores: Sequence[Store]) -> set[int]:
    """Those in float32 or less, whose errors reach none of these stores."""
    if not any(is_narrow(store.dtype) for store in kernel.stores):
        return set()
    steps = list(kernel.instructions)
    exact = {n for store in exact_stores for n in store.operands}
    for n, step in reversed(list(enumerate(steps))):
        if isinstance(step, Fold) and _is_sum_below_a_peak(steps, step):
            continue
        is_gradient = name_of(step).endswith("_backward")  # which is linear in its first operand
        is_smooth = name_of(step) in _SMOOTH or (isinstance(step, Fold) and step.op == "sum")
        if isinstance(step, Compute):
            is_smooth &= step.operation.dtype.is_floating_point and not _has_settings(step)
        if is_gradient and n not in exact:
            exact.update(operands_of(step)[1:])
        elif n in exact or not is_smooth:
            exact.update(operands_of(step))
        elif name_of(step) in _CONDITIONS:
            exact.add(operands_of(step)[_CONDITIONS[name_of(step)]])
    calls = ((n, x.operation.dtype) for n, x in enumerate(steps) if isinstance(x, Compute))
    return {n for n, dtype in calls if dtype == torch.float32 or is_narrow(dtype)} - exact


def _has_settings(step: Compute) -> bool:
    """Such as a division's rounding mode."""
    parameters = step.operation.parameters
    return any(isinstance(x, Constant) and x.value is not None for x in parameters)


def _is_plain(step: Instruction) -> bool:
    """Whether it takes two floats as they are, and gives one in float32."""
    if not isinstance(step, Compute) or len(step.operands) != 2 or _has_settings(step):
        return False
    own = step.operation
    is_float = own.dtype == torch.float32 or is_narrow(own.dtype)
    return is_float and not own.is_rounded and not any(cast.rounded_to for cast in own.casts)


def _is_sum_below_a_peak(steps: Sequence[Instruction], fold: Fold) -> bool:
    """Of `exp(x - max(x))`, whose terms are the less exact only as they cease to matter."""
    if fold.op != "sum" or name_of(exp := steps[fold.operands[0]]) != "exp":
        return False
    if name_of(difference := steps[operands_of(exp)[0]]) != "sub":
        return False
    x, *rest = operands_of(difference)
    return [steps[n] for n in rest] == [Fold("max", (x,), fold.dtypes)]
