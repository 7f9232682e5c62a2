"""Quicker arithmetic, where its errors are lost when a result is rounded to 16 bits."""

from collections import Counter
from collections.abc import Sequence

import torch

from ...codegen import scalars
from ...ir.kernel import Call, Fold, Instruction, Kernel, name_of, operands_of
from ...ir.operations import Cast, operation
from ...ir.promotion import is_narrow
from ...ir.scalar_function import QUICK, ScalarFunction
from ...ir.tensors import Constant

# A small error in what these take stays small. For `where`, that is after its condition.
_SMOOTH = {"identity", "add", "sub", "rsub", "mul", "div", "neg", "reciprocal", "log", "where"}
_BY_RECIPROCAL = ScalarFunction(scalars.by_reciprocal)
_PLUS_PRODUCT = ScalarFunction(scalars.plus_product)
_MINUS_PRODUCT = ScalarFunction(scalars.minus_product)


def takes_extremes(kernel: Kernel) -> bool:
    steps = *kernel.instructions, *(store.partial for store in kernel.stores)
    return any(isinstance(x, Fold) and x.op.endswith(("max", "min")) for x in steps)


def with_quick_math(kernel: Kernel, is_repeated: bool) -> Kernel:
    """It `is_repeated` if another kernel may compute its values again, to take their maximum.

    That must equal one of them, so such a kernel may change only what the other changes too.
    """
    steps, free = list(kernel.instructions), set[int]() if is_repeated else _free_steps(kernel)
    uses = Counter(n for step in steps for n in operands_of(step))
    uses.update(n for store in kernel.stores for n in store.operands)
    by_col, reduced = kernel.variation()[1], set[int]()  # what comes of a reduction
    for n, step in enumerate(steps):
        if isinstance(step, Fold) or not reduced.isdisjoint(operands_of(step)):
            reduced.add(n)

    def quick(step: Instruction, new: Kernel, operands: tuple[int, ...]) -> int | None:
        if not isinstance(step, Call):
            return None
        n, old = kernel.instructions[step], step.operation

        def call(
            function: ScalarFunction, parameters: Sequence[Cast | Constant], *given: int
        ) -> int:
            made = operation(function, parameters, old.dtype, old.result, old.is_rounded)
            return new.add(Call(made, given))

        if old.function in QUICK and (is_narrow(old.dtype) or n in free):  # as eager rounds too
            return call(QUICK[old.function], old.parameters, *operands)
        if n not in free or n not in reduced or not by_col[n] or not _is_plain(step):
            return None
        if name_of(step) == "div" and not by_col[step.operands[1]]:
            return call(_BY_RECIPROCAL, old.casts, *operands)
        # Of two products neither is taken in, so that `a * s - b * s` is 0 where a is b.
        products = [k for k, m in enumerate(step.operands) if name_of(steps[m]) == "mul"]
        if len(products) != 1 or name_of(step) not in ("add", "sub")[: products[0] + 1]:
            return None
        product = list(new.instructions)[operands[products[0]]]
        own = step.operands[products[0]]
        if uses[own] > 1 or not by_col[own] or not _is_plain(product):
            return None
        assert isinstance(product, Call)
        function = _PLUS_PRODUCT if name_of(step) == "add" else _MINUS_PRODUCT
        casts = old.casts[1 - products[0]], *product.operation.casts
        return call(function, casts, operands[1 - products[0]], *product.operands)

    has_any = any(isinstance(x, Call) and x.operation.function in QUICK for x in steps)
    return kernel.rewritten(quick) if has_any or free & reduced else kernel


def _free_steps(kernel: Kernel) -> set[int]:
    """Those in float32 or less, whose errors reach nothing but stores of 16 bits."""
    if not any(is_narrow(store.dtype) for store in kernel.stores):
        return set()
    steps = list(kernel.instructions)
    exact = {n for store in kernel.stores if not is_narrow(store.dtype) for n in store.operands}
    for n, step in reversed(list(enumerate(steps))):
        if isinstance(step, Fold) and _is_sum_below_a_peak(steps, step):
            continue
        is_smooth = name_of(step) in _SMOOTH or (isinstance(step, Fold) and step.op == "sum")
        if isinstance(step, Call):
            is_smooth &= step.operation.dtype.is_floating_point and not _has_settings(step)
        if n in exact or not is_smooth:
            exact.update(operands_of(step))
        elif name_of(step) == "where":
            exact.add(operands_of(step)[0])
    calls = ((n, x.operation.dtype) for n, x in enumerate(steps) if isinstance(x, Call))
    return {n for n, dtype in calls if dtype == torch.float32 or is_narrow(dtype)} - exact


def _has_settings(step: Call) -> bool:
    """Such as a division's rounding mode."""
    parameters = step.operation.parameters
    return any(isinstance(x, Constant) and x.value is not None for x in parameters)


def _is_plain(step: Instruction) -> bool:
    """Whether it takes two floats as they are, and gives one in float32."""
    if not isinstance(step, Call) or len(step.operands) != 2 or _has_settings(step):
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
