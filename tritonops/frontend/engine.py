"""`Engine`: inference on an exported program, fused as a model would be."""

import contextlib
import copy
import functools
import os
import threading
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from ..compat.tracers import unshare_state
from ..report import Report, Tally
from ..runtime.plan import Values
from .graphs import FusedGraph, remove_tracer_ops
from .signature import Checker, output_names, require_known


class _Slot(NamedTuple):
    """Where a placeholder's value comes from."""

    name: str
    is_input: bool
    example: Any


class _FetchGraph(NamedTuple):
    fused: FusedGraph
    slots: list[_Slot]


class Engine:
    """Runs an `ExportedProgram`, or a `.pt2` file, without gradients. Threads may share it.

    `params` replaces the program's parameters, and any of its buffers. It is read on each call and
    never copied. `device` moves the program there; `params` must be there already.
    """

    def __init__(
        self,
        program: ExportedProgram | str | os.PathLike[str],
        params: Mapping[str, Tensor] | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        program = _prepared(program, device)
        self._program, self._params = program, {} if params is None else params
        self._own = {**program.state_dict, **program.constants}
        specs, nodes = (
            program.graph_signature.input_specs,
            program.graph.find_nodes(op="placeholder"),
        )
        self._slots = [
            _Slot(spec.target or node.name, spec.kind == InputKind.USER_INPUT, node.meta.get("val"))
            for spec, node in zip(specs, nodes, strict=True)
        ]
        self.input_names = [slot.name for slot in self._slots if slot.is_input]
        self._fixed = [
            s
            for s in self._slots
            if s.is_input and not isinstance(s.example, Tensor | torch.SymInt)
        ]
        self.output_names = output_names(program)
        self._needs_params = {
            s.target for s in specs if s.kind == InputKind.PARAMETER and params is not None
        }
        self._tied: dict[Any, list[str]] = {}
        for name, value in self._own.items():
            self._tied.setdefault(_identity(value), []).append(name)
        outputs = program.graph_signature.output_specs
        self._updated = [spec.target for spec in outputs if spec.kind != OutputKind.USER_OUTPUT]
        self._updating = threading.Lock() if self._updated else contextlib.nullcontext()
        self._tally = Tally()
        self._building = threading.Lock()
        self._graph = functools.lru_cache(maxsize=64)(self._build)
        require_known("parameter", self._params, self._own)
        self._gather(
            [slot for slot in self._graph(tuple(self.output_names)).slots if not slot.is_input], {}
        )

    def __call__(self, /, *inputs: Any, **named_inputs: Any) -> dict[str, Any]:
        """All outputs, by name."""
        by_name = self._by_name(inputs)
        if twice := by_name.keys() & named_inputs.keys():
            raise TypeError(f"Engine: input {twice.pop()!r} is given twice")
        return self.run(by_name | named_inputs)

    def run(
        self, inputs: Mapping[str, Any] | Sequence[Any], fetch: Iterable[str] | None = None
    ) -> dict[str, Any]:
        """The outputs in `fetch`. Nothing else is computed, and only their inputs are needed."""
        if isinstance(fetch, str) or isinstance(inputs, Tensor):
            raise TypeError(
                "Engine.run: inputs must be a dict or a list, and fetch a list of names"
            )
        inputs = inputs if isinstance(inputs, Mapping) else self._by_name(inputs)
        names = tuple(self.output_names if fetch is None else fetch)
        require_known("input", inputs, self.input_names)
        graph = self._graph(names)
        values = self._gather(graph.slots, inputs)
        for slot in self._fixed:  # the graph has their exported values built in
            Checker({}).check(
                f"input {slot.name!r}", inputs.get(slot.name, slot.example), slot.example
            )
        with torch.no_grad(), self._updating:
            results = cast(Values, graph.fused.run(graph.fused.module, *values))
            for name, result in zip(self._updated, results, strict=False):
                values[[slot.name for slot in graph.slots].index(name)].copy_(result)
        return dict(zip(names, results[len(self._updated) :], strict=True))

    def __str__(self) -> str:
        head = f"Engine({', '.join(self.input_names)}) -> {', '.join(self.output_names)}"
        return f"{head}\n{Report(self._tally.up_to_date)}"

    def _by_name(self, inputs: Sequence[Any]) -> dict[str, Any]:
        if len(inputs) > len(self.input_names):
            raise TypeError(f"Engine: the inputs are {self.input_names}, got {len(inputs)} values")
        return dict(zip(self.input_names, inputs, strict=False))

    def _gather(self, slots: Sequence[_Slot], inputs: Mapping[str, Any]) -> list[Any]:
        values, checker = [], Checker(self._program.range_constraints)
        for name, is_input, example in slots:
            if is_input and name not in inputs:
                raise KeyError(f"Engine: input {name!r} is missing")
            values.append(inputs[name] if is_input else self._state(name))
            checker.check(f"{'input' if is_input else 'parameter'} {name!r}", values[-1], example)
        checker.finish()
        return values

    def _state(self, name: str) -> Any:
        for alias in (name, *self._tied[_identity(self._own[name])]):
            if alias in self._params:
                return self._params[alias]
        if name in self._needs_params:
            raise KeyError(f"Engine: parameter {name!r} is missing")
        return self._own[name]

    def _build(self, fetch: tuple[str, ...]) -> _FetchGraph:
        require_known("output", fetch, self.output_names)
        with self._building:
            source = self._program.graph_module
            module = fx.GraphModule(source, copy.deepcopy(source.graph))
            graph, count = module.graph, len(self._updated)
            every: Any = graph.output_node().args[0]
            chosen = [every[count + self.output_names.index(name)] for name in fetch]
            graph.output_node().args = ((*every[:count], *chosen),)
            remove_tracer_ops(graph)
            graph.eliminate_dead_code()
            slots = []
            for slot, node in zip(self._slots, graph.find_nodes(op="placeholder"), strict=True):
                if node.users or slot.name in self._updated:
                    slots.append(slot)
                else:
                    graph.erase_node(node)
            module.recompile()
            return _FetchGraph(FusedGraph(module, self._tally), slots)


def _identity(value: Any) -> Any:
    """Equal for tied weights."""
    if not isinstance(value, Tensor) or value.is_meta:
        return id(value)
    return value.data_ptr(), value.shape, value.stride(), value.dtype, value.device


def _prepared(program: Any, device: torch.device | str | None) -> ExportedProgram:
    from torch.export.passes import move_to_device_pass

    if isinstance(program, str | os.PathLike):
        with open(program, "rb") as file:
            program = torch.export.load(file)
    if not isinstance(program, ExportedProgram):
        got = type(program).__name__
        raise TypeError(f"Engine: program must be an ExportedProgram or a .pt2 path, got {got}")
    program = program.run_decompositions({})  # which only makes the graph functional
    if device is None:
        return program  # type: ignore[no-any-return]
    unshare_state(program)
    return move_to_device_pass(program, torch.empty(0, device=device).device)
