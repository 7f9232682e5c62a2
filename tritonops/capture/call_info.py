"""Whether to defer an ATen call, and its results' layouts as a function of its inputs'."""

import contextlib
import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from ..compat.dispatcher import OpOverload, schema_of
from ..compat.tensors import storage_of
from ..compiler.ir.tensors import TensorSpec
from ..compiler.passes.fakes import faking
from ..compiler.passes.tape import Argument, State
from ..compiler.schedule.sized_builder import Traced
from ..dispatch.cache import Bounded
from ..runtime.device import device_type
from ..runtime.plan import Values
from ..sizes import SizeProgram
from ..sizes.symbols import Sizes, Symbols, expression_of
from .metadata import Call, OutputMetadata, layouts_of

_first_sizes: Bounded[Values] = Bounded(16_384)
_formulas: Bounded[list[Sizes]] = Bounded(16_384)


class Action(enum.IntEnum):
    NEVER = 0  # in a model, PyTorch makes every call of this op
    RUN = 1  # PyTorch makes this one
    QUERY = 2  # the same, and it needs no tensor's memory
    RETURN_INPUT = 3
    DECOMPOSE = 4  # its parts are recorded
    DEFER = 5


class Needs(enum.IntEnum):
    """What a call must read, to be worth deferring."""

    ANYTHING = 0
    LAZY_INPUT = 1
    LAZY_LOGITS = 2  # a graph with a head in it


class CallInfo(NamedTuple):
    """It holds for the calls that pass its program's guards. That gives the results' layouts."""

    action: Action
    sizes: SizeProgram
    label: int = 0  # for the report, if PyTorch makes the call
    metadata: OutputMetadata | None = None
    needs: Needs = Needs.ANYTHING
    always_needs_lazy_input: bool = (
        False  # every call of this op needs a graph, in its first argument
    )
    is_autocast: bool = False  # autocast narrows all its inputs, which may be done ahead of it
    label_if_state_changed: int = 0  # if it is made in other surroundings than its scope's
    label_if_recomputed: int = 0  # if it is left to PyTorch for a checkpoint's sake


def call_of(name: str, overload: str, given: Sequence[object], state: Values) -> Call:
    """From what C++ tells."""
    namespace, _, packet = name.partition("::")
    op = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")
    has_gradients, on_cpu, on_gpu, default_dtype = state
    autocast = on_cpu if device_type() == "cpu" else on_gpu
    if op.is_view and not has_gradients:  # it would require a gradient, and have no node
        given = [x.detached() if isinstance(x, TensorSpec) else x for x in given]
    return Call.of(op, given, State(has_gradients, autocast, default_dtype))


class TracedCall:
    """A call's values as a size program's inputs, in the order of its arguments."""

    def __init__(self, call: Call, more: Sequence[int]) -> None:
        scalars = iter(range(len(call.specs), len(call.specs) + len(call.scalars)))

        def places(argument: Argument) -> Iterator[int]:
            if not isinstance(argument, tuple):
                yield argument if isinstance(argument, int) else next(scalars)
            elif argument[0] is list:
                for item in argument[1:]:
                    yield from places(item)

        self.call, values = call, call.specs + call.scalars
        order = [n for argument in call.arguments for n in places(argument)]
        self._traced = Traced((*(values[n] for n in order), *more))
        self.sizes, self.more = self._traced.sizes, self._traced.values[len(order) :]
        self.values = tuple(self._traced.values[order.index(n)] for n in range(len(values)))

    @property
    def specs(self) -> Sequence[TensorSpec]:
        return self.values[: len(self.call.specs)]

    def exactly(self, action: Action, label: int = 0) -> CallInfo:
        """For these sizes and scalars alone."""
        self.sizes.pin_inputs()
        return CallInfo(action, self.sizes, label)

    def taking(
        self, metadata: OutputMetadata, layouts: list[int], needs: Needs = Needs.ANYTHING
    ) -> CallInfo:
        """Symbols cost more than sizes do, so they are for a call that is seen at two sizes."""
        own = self.call.specs, [x for x in self.call.scalars if type(x) is int]
        first = _first_sizes.get(metadata) or _first_sizes.keep(metadata, own)
        general = self._general(metadata, layouts) if own != first else None
        if general is None:
            self._traced.pin_integers()
        if "range" in self.call.name or "upsample" in self.call.name:  # whose floats give its size
            self.sizes.pin_inputs()
        for number in layouts if general is None else general:
            self.sizes.give(number)
        action = Action.DEFER if metadata.returned_input is None else Action.RETURN_INPUT
        return CallInfo(action, self.sizes, 0, metadata.interned(), needs)

    def _general(self, metadata: OutputMetadata, layouts: list[int]) -> Values | None:
        values, known = self.call.specs + self.call.scalars, _formulas.get(metadata, [])
        formula = next((x for x in known if x(values) is not None), None)
        if formula is None and (formula := self._formula(metadata)):
            _formulas.keep(metadata, [*known, formula])
        found = formula(values) if formula else None
        if not formula or found is None or not _are_alike(metadata, found, layouts):
            return None
        return formula(self.values)

    def _formula(self, metadata: OutputMetadata) -> Sizes | None:
        """None if the op takes no symbols, or does something else with them."""
        symbols, count = Symbols(self.call.specs + self.call.scalars), len(self.call.specs)
        with contextlib.suppress(Exception), faking(symbols.environment):
            fakes = [spec.empty() for spec in symbols.values[:count]]
            returned, results = self.call.played(fakes, symbols.values[count:])
            same = next((n for n, fake in enumerate(fakes) if fake is returned), None)
            is_view = bool(fakes) and storage_of(results[0]) == storage_of(fakes[0])
            if (same, is_view, len(results)) == (
                metadata.returned_input,
                metadata.is_view,
                len(metadata.results),
            ):
                return symbols.sizes(list(map(expression_of, layouts_of(results, is_view))))
        return None


def _are_alike(metadata: OutputMetadata, found: Sequence[int], expected: Sequence[int]) -> bool:
    """The stride of a dimension of size 1 means nothing."""
    ignored, first = set[int](), 0
    for result in metadata.results:
        dims = range(first, first + result.rank)
        ignored.update(n + result.rank for n in dims if expected[n] == 1)
        first += 2 * result.rank + 1
    pairs = enumerate(zip(found, expected, strict=True))
    return all(type(a) is int and (a == b or n in ignored) for n, (a, b) in pairs)


def is_question(op: OpOverload) -> bool:
    """Whether it only asks about a tensor's type or layout."""
    name = schema_of(op).name.removeprefix("aten::")
    return name in _QUESTIONS or name.startswith("sym_")


def has_wrong_index_dtypes(call: Call) -> bool:
    """PyTorch's kernels refuse these, and its fake kernels do not."""
    names = (argument.name for argument in schema_of(call.op).arguments)
    given = zip(names, call.arguments, strict=True)
    dtypes = {name: call.specs[place].dtype for name, place in given if isinstance(place, int)}
    if "index" in dtypes:
        sources = {dtypes[name] for name in ("self", "source", "src") if name in dtypes}
        return dtypes["index"] not in (torch.int32, torch.int64) or len(sources) > 1
    if call.name.startswith(("cross_entropy", "nll_loss")):
        target = dtypes["target"]
        has_probabilities = target.is_floating_point and call.name == "cross_entropy_loss"
        return target not in (torch.int64, torch.uint8) and not has_probabilities
    return False


def is_recordable(op: OpOverload) -> bool:
    """It returns tensors, and writes none but perhaps the elements of its first."""
    schema = schema_of(op)
    written = [n for n, x in enumerate(schema.arguments) if x.alias_info and x.alias_info.is_write]
    is_in_place = (
        written == [0] and len(schema.returns) == 1 and str(schema.arguments[0].type) == "Tensor"
    )
    gives_tensors = schema.returns and all("Tensor" in str(x.type) for x in schema.returns)
    has_hidden_alias = "unsafe" in schema.name or "lazy_clone" in schema.name
    is_plain = torch.Tag.inplace_view not in op.tags and not has_hidden_alias
    return bool(gives_tensors and is_plain and (is_in_place or not written))


_QUESTIONS = {"result_type", "can_cast", "promote_types", "is_same_size", "is_signed", "is_pinned"}
_QUESTIONS |= {
    "is_floating_point",
    "is_complex",
    "is_conj",
    "is_neg",
    "size",
    "stride",
    "lift_fresh",
}
_QUESTIONS |= {"_is_zerotensor", "is_contiguous"}
