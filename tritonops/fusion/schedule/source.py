"""A task's nodes as Triton source, with a call for each.

The source holds only numbers and names that are made here, never a user's text.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import triton.language as tl

from ...kernels.casts import cast
from ...planning.formats import format_of
from ...planning.operands import Constant
from ...planning.refusals import Unsupported
from ...planning.scalar_function import ScalarFunction, jit_source
from ...runtime.compiler import with_constexprs
from ...runtime.numbers import NUMBER_DTYPES
from ..compiler.program import Apply, Literal
from .sizing import Sized
from .tasks import Call, Given, Node, Task


class Source:
    def __init__(self, sized: Sized) -> None:
        self.sized, self.lines = sized, list[str]()
        self.constants: dict[Any, str] = {}
        self.callees: dict[ScalarFunction, str] = {}

    def constant(self, value: Any) -> str:
        return self.constants.setdefault((type(value), value), f"C{len(self.constants)}")

    def converted(self, text: str, rounded_to: Any, format: Any) -> str:
        return f"cast({text}, {self.constant(rounded_to)}, {self.constant(format)})"

    def arguments(self, call: Call, name: Callable[[int], str]) -> list[str]:
        step, nodes, found = self.step(call), iter(call.operands), []
        for x in step.inputs:
            if isinstance(x, Constant):
                found.append(self.constant(x.value))
            else:
                own = step.arithmetic.of_operand(x)
                found.append(self.converted(name(next(nodes)), own.rounding(x), own.format))
        return found

    def step(self, call: Call) -> Apply:
        return self.sized.steps[call.step]  # type: ignore[return-value]

    def expression(self, node: Node, name: Callable[[int], str]) -> str | None:
        """None for what the kernel has to read, or is given."""
        if isinstance(node, Call):
            step = self.step(node)
            callee = self.callees.setdefault(step.function, f"op{len(self.callees)}")
            chosen = f"[{step.result}]" if step.function.results > 1 else ""
            text, format = (
                f"{callee}({', '.join(self.arguments(node, name))}){chosen}",
                format_of(step.dtype),
            )
            return self.converted(text, format if step.is_rounded else None, format)
        if literal := inlined(self.sized, node):
            compute = format_of(NUMBER_DTYPES[type(literal.value)]).compute
            return f"tl.full((), {literal.text}, {self.constant(compute)})"
        return None

    def function(
        self, head: str, results: int = 1, helpers: Mapping[str, Any] = {}
    ) -> ScalarFunction:
        text = "\n    ".join([f"def {head}:", *self.lines]) + "\n"
        scope = (*self.constants,), (*self.callees.items(),), (*helpers.items(),)
        return _jitted(text, *scope, results)


def inlined(sized: Sized, node: Node) -> Literal | None:
    step = sized.steps[node.step] if isinstance(node, Given) and sized.program.inlines else None
    is_spelled = isinstance(step, Literal) and step.text not in ("", "-0.0")
    return step if is_spelled and math.isfinite(step.value) else None  # type: ignore[union-attr,return-value]


def scalar_function(sized: Sized, task: Task) -> tuple[ScalarFunction, Sequence[Node]]:
    """The function that gives a pointwise task's values, and the nodes that are its parameters."""
    source, parameters = Source(sized), {}
    for node, n in task.nodes.items():
        if text := source.expression(node, "v{}".format):
            source.lines.append(f"v{n} = {text}")
        else:
            parameters[f"v{n}"] = node
    source.lines.append(f"return {', '.join(f'v{store.node}' for store in task.stores)}")
    function = source.function(f"fused({', '.join(parameters)})", len(task.stores))
    return function, [*parameters.values()]


@functools.cache  # as the kernels that are compiled from it are kept
def _jitted(
    source: str, constants: tuple[Any, ...], callees: tuple[Any, ...], helpers: Any, results: int
) -> ScalarFunction:
    called = {jitted.fn for callee, _ in callees for jitted in callee.with_callees()}
    if len({(python.__module__, python.__qualname__) for python in called}) < len(called):
        raise Unsupported("two functions of one name, which Triton would take for one")
    scope = {
        f"C{n}": tl.constexpr(with_constexprs(value)) for n, (_, value) in enumerate(constants)
    }
    scope |= {"cast": cast, **{name: callee.jitted for callee, name in callees}, **dict(helpers)}
    function = ScalarFunction(jit_source(source, scope), results)
    # PyTorch rounds between its ops, and `x * s - x * s` is 0 only if both products are rounded.
    function.contracts = False
    function.fingerprint = repr((constants, [callee.fingerprint for callee, _ in callees]))
    return function
