"""A fused function's traces, and its plans forward and backward."""

import dis
import functools
import inspect
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from ..launcher.cache import Bounded, Plans
from ..launcher.call import Call, Unsupported, require
from ..launcher.context import autocast_state
from ..launcher.operands import Number, View, as_number
from ..launcher.outs import as_outs
from ..launcher.plan import Plan, Values
from ..launcher.pointwise import require_castable
from .planner import Planner, Target, pieces_of
from .program import Load
from .tracing import Example, Request, Trace, trace

_PLAIN = (bool, int, float, str, type(None), torch.dtype)


class FusedFunction:
    """`function` may take each argument in `pieces`, and give results that are `joined` in one."""

    def __init__(
        self, function: Callable[..., Any], name: str, pieces: Sequence[int] = (), joined: int = 1
    ) -> None:
        self.function, self.name, self.pieces, self.joined = function, name, pieces, joined
        self.forward, self.backward = Plans(name, self._plan), Plans(name, self._plan_backward)
        self.pinned: set[int] = set()  # the float arguments that have counted by value in any trace
        self.traces: Bounded[Trace | str] = Bounded()

    @functools.cached_property
    def _readers(self) -> list[Callable[[], Any]]:
        function = inspect.unwrap(self.function)
        if not inspect.isfunction(function):
            return []
        scope, cells = function.__globals__, function.__closure__ or ()
        names = {i.argval for i in dis.get_instructions(function) if i.opname == "LOAD_GLOBAL"}
        readers = [functools.partial(scope.get, name) for name in names]
        readers += [functools.partial(getattr, cell, "cell_contents") for cell in cells]
        return [read for read in readers if as_number(read()) is not None]

    def captured(self) -> list[str]:
        """The numbers that the function reads from its closure and its module."""
        return [repr(read()) for read in self._readers]

    def options(self, args: Values) -> tuple[Any, ...]:
        """What a trace depends on, and `describe` does not tell."""
        exact: list[Any] = [arg for arg in args if type(arg) is int]
        if self.pinned or self._readers:
            exact += [repr(a) for n, a in enumerate(args) if n in self.pinned and type(a) is float]
            exact += self.captured()
        return len(args), autocast_state(), *exact

    def eagerly(self, *args: Any) -> Any:
        if not self.pieces:
            return self.function(*args)
        pieces = [piece for n, arg in enumerate(args) for piece in arg.chunk(self.pieces[n], -1)]
        results = self.function(*pieces)
        return torch.cat(results, -1) if self.joined > 1 else results

    def _plan(self, call: Call, count: int, autocast: Any, *exact: str) -> Plan:
        planner, found = self._planner(call, (count, autocast, *exact), ())
        results = iter(found.program.results)
        targets = [planner.target(group) for group in zip(*[results] * self.joined, strict=True)]
        if outs := call.values[count:]:
            as_outs(self.name, outs, len(targets))
            require(len({target.shape for target in targets}) == 1, "results of several shapes")
            for target, out in zip(targets, outs, strict=True):
                require_castable(self.name, target.dtype, out.dtype)
        views = [
            call.out(count + n, shape, strides) if outs else call.allocate(dtype, shape, strides)
            for n, (_, dtype, shape, strides) in enumerate(targets)
        ]
        plan = call.plan(planner.works(targets, views), *views)
        structure = found.structure
        is_tuple = structure == pytree.tree_structure((*range(max(len(views), 2)),))
        if self.joined == 1 and not structure.is_leaf() and not is_tuple:
            positions = [view.position for view in views]
            plan.result = lambda made: structure.unflatten([made[n] for n in positions])
        return plan

    def _plan_backward(self, call: Call, wanted: tuple[int, ...], *options: Any) -> Plan:
        """Gives the gradients as broadcast, before their sums."""
        count = options[0]
        shapes = {grad.shape for grad in call.values[count:] if grad is not None}
        require(len(shapes) == 1, "results of several shapes")
        planner, found = self._planner(call, options, wanted)
        results: Any = iter(found.program.results)
        made, positions = dict[Target, View](), list[int | None]()
        for n in wanted:
            group = [next(results) for _ in range(self._pieces(n))]
            if not any(group):
                positions.append(None)
                continue
            target, arg = planner.target(group), call.values[n]
            target = target._replace(dtype=arg.dtype) if target.shape == arg.shape else target
            given = planner.values[target.steps[0]]
            is_given = len(group) == 1 and isinstance(found.program.steps[target.steps[0]], Load)
            if is_given and isinstance(given, View) and given.dtype == target.dtype:
                positions.append(given.position)
                continue
            if target not in made:
                made[target] = call.allocate(*target[1:])
            positions.append(made[target].position)
        plan = call.plan(planner.works([*made], [*made.values()]))
        plan.result = lambda values: [None if n is None else values[n] for n in positions]
        return plan

    def _pieces(self, position: int) -> int:
        if not self.pieces:
            return 1
        return self.pieces[position] if position < len(self.pieces) else self.joined

    def _planner(self, call: Call, options: Values, wanted: Sequence[int]) -> tuple[Planner, Trace]:
        count, autocast = options[:2]
        values = call.values if wanted else call.values[:count]
        require(any(isinstance(value, Tensor) for value in values), "no tensor")
        arguments: list[Any] = []
        examples: list[Any] = []
        for n, value in enumerate(values):
            if isinstance(value, Tensor):
                operand = call.operand(n, "argument")
                pieces: Any = (
                    pieces_of(operand, self._pieces(n)) if type(operand) is View else [operand]
                )
                arguments += pieces
                examples += [Example(value.dtype, value.device, p.shape, p.strides) for p in pieces]
            elif type(value) in _PLAIN:
                arguments.append(None)
                examples.append(value)
            elif as_number(value) is not None:
                raise Unsupported("a number that is complex, or not Python's own")
            else:
                raise TypeError(
                    f"{self.name}: argument {n} must be a tensor, a number, a string, a "
                    f"dtype or None, got {type(value).__name__}"
                )
        starts = [*itertools.accumulate(map(self._pieces, range(count)), initial=0)]
        pieces_wanted = tuple(n for arg in wanted for n in range(starts[arg], starts[arg + 1]))
        args, grads = (*examples[: starts[-1]],), (*examples[starts[-1] :],)
        found = self._trace(Request(self.function, args, autocast, grads, pieces_wanted))
        call.is_repeatable = options[2:] == self.options(values[:count])[2:]
        arguments += [Number(call.make(formula), torch.float64) for formula in found.formulas]
        return Planner(call, found.program, arguments), found

    def _trace(self, request: Request) -> Trace:
        values = (*request.args, *request.grads)

        def key(by_layout: bool) -> Hashable:
            facts = [_facts(value, by_layout) for value in values]
            exact = self.options(request.args)[2:]
            return torch.get_default_dtype(), request.autocast, request.wanted, *exact, *facts

        found = self.traces.get(key(False)) or self.traces.get(key(True))
        if found is None:
            try:
                found = trace(self.name, request, {*self.pinned})
            except Unsupported as refusal:
                found = str(refusal)
            else:
                self.pinned.update(found.pinned)
            self.traces.keep(key(isinstance(found, Trace) and found.reads_layout), found, 1)
        if isinstance(found, str):
            raise Unsupported(found)
        return found


def _facts(value: Any, by_layout: bool) -> Any:
    if isinstance(value, Example):
        return value if by_layout else (value.dtype, value.device, len(value.shape))
    return float if type(value) is float else (type(value), value)
