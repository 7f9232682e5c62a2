"""One ATen call with its sizes and scalars, as C++ describes it when it first meets the call."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..compat.dispatcher import OpOverload, op_named, schema_of
from ..compat.tensors import suggest_memory_format
from ..compiler.ir.tensors import TensorSpec
from ..runtime.device import device_type
from ..runtime.plan import Values
from .forms import without_writes
from .operation import (
    Argument,
    CallState,
    ConstantArgument,
    Leaf,
    Operation,
    ScalarArgument,
    TensorArgument,
    tensors_of,
)

_QUERIES = {"result_type", "can_cast", "promote_types", "is_same_size", "is_signed", "is_pinned"}
_QUERIES |= {"is_floating_point", "is_complex", "is_conj", "is_neg", "_is_zerotensor"}
_QUERIES |= {"size", "stride", "is_contiguous", "lift_fresh"}
_STATISTICS = "running_mean", "running_var"


class ConcreteCall(NamedTuple):
    operation: Operation
    specs: tuple[TensorSpec, ...]
    scalars: tuple[float, ...]

    @classmethod
    def of(cls, op: OpOverload, given: Sequence[object], state: CallState) -> "ConcreteCall":
        """`given` has a spec for each tensor. An integer that is a constant comes in a tuple."""
        specs, scalars = list[TensorSpec](), list[float]()

        def leaf(value: object) -> Leaf:
            if isinstance(value, TensorSpec):
                specs.append(value)
                return TensorArgument(len(specs) - 1)
            if type(value) is int or type(value) is float:
                scalars.append(value)
                return ScalarArgument(len(scalars) - 1, type(value))
            return ConstantArgument(value[0] if isinstance(value, tuple) else value)

        arguments = list[tuple[str, Argument]]()
        for declared, value in zip(schema_of(op).arguments, given, strict=True):
            argument = tuple(map(leaf, value)) if isinstance(value, list) else leaf(value)
            arguments.append((declared.name, argument))
        operation = Operation(op, without_writes(op, op), tuple(arguments), state)
        return cls(operation, tuple(specs), tuple(scalars))

    @classmethod
    def from_cpp(cls, name: str, overload: str, given: Values, state: Values) -> "ConcreteCall":
        op = op_named(name, overload)
        is_grad_enabled, cpu_autocast, gpu_autocast, default_dtype = state
        autocast = cpu_autocast if device_type() == "cpu" else gpu_autocast
        if op.is_view and not is_grad_enabled:  # its result would require grad, and have no node
            given = tuple(x.detached() if isinstance(x, TensorSpec) else x for x in given)
        return cls.of(op, given, CallState(is_grad_enabled, autocast, default_dtype))

    @property
    def name(self) -> str:
        return self.operation.name

    @property
    def values(self) -> Values:
        return self.specs + self.scalars

    @property
    def has_float_sizes(self) -> bool:
        """Whether a float among its scalars may decide its result's size."""
        return "range" in self.name or "upsample" in self.name

    @property
    def writes(self) -> bool:
        return bool(schema_of(self.operation.op).is_mutable)

    @property
    def is_random(self) -> bool:
        return torch.Tag.nondeterministic_seeded in self.operation.op.tags

    @property
    def is_query(self) -> bool:
        """Whether it only asks about a tensor's type or layout."""
        return self.name in _QUERIES or self.name.startswith("sym_")

    @property
    def updates(self) -> tuple[int, ...]:
        """The tensors that it writes with no mention in its schema, and no change of version."""
        flags = self.operation.constants("training") + self.operation.constants("use_input_stats")
        if self.name not in ("batch_norm", "instance_norm") or True not in flags:
            return ()
        return tuple(index for name, index in self._tensors.items() if name in _STATISTICS)

    @property
    def is_recordable(self) -> bool:
        """Whether it returns tensors, and writes none but perhaps the elements of its first."""
        op, schema = self.operation.op, schema_of(self.operation.op)
        if torch.Tag.inplace_view in op.tags or "unsafe" in self.name or "lazy_clone" in self.name:
            return False  # these change a layout, or make an alias that the schema does not show
        if not schema.returns or not all("Tensor" in str(x.type) for x in schema.returns):
            return False
        written = [x for x in schema.arguments if x.alias_info and x.alias_info.is_write]
        if len(written) == 1 and len(schema.returns) == 1:
            return written[0].name == schema.arguments[0].name and str(written[0].type) == "Tensor"
        return not written

    @property
    def has_wrong_index_dtypes(self) -> bool:
        """PyTorch's kernels refuse these, and its fake kernels do not."""
        dtypes = {name: self.specs[index].dtype for name, index in self._tensors.items()}
        if "index" in dtypes:
            sources = {dtypes[name] for name in ("self", "source", "src") if name in dtypes}
            takes_int32 = not self.name.startswith(("index_copy", "index_fill"))
            is_index = dtypes["index"] == torch.int64 or (
                takes_int32 and dtypes["index"] == torch.int32
            )
            return not is_index or len(sources) > 1
        if self.name.startswith(("cross_entropy", "nll_loss")):
            target = dtypes["target"]
            has_probabilities = target.is_floating_point and self.name == "cross_entropy_loss"
            return target not in (torch.int64, torch.uint8) and not has_probabilities
        return False

    @property
    def _tensors(self) -> dict[str, int]:
        """By name, the index of each argument that is one tensor."""
        arguments = self.operation.arguments
        return {name: x.index for name, x in arguments if isinstance(x, TensorArgument)}

    def with_values(self, values: Values) -> "ConcreteCall":
        count = len(self.specs)
        return ConcreteCall(self.operation, values[:count], values[count:])

    def on_fakes(self, fakes: Sequence[Tensor]) -> tuple[object, list[Tensor]]:
        """What the op returns, and the call's results: those tensors, and then its `updates`."""
        returned = self.operation(fakes, self.scalars)
        if "upsample" in self.name and isinstance(returned, Tensor):
            # The fake kernels drop channels last for one channel, and on CUDA for up to three.
            # With symbolic sizes the op is decomposed, so `real_strides` does not see it.
            returned = returned.clone(memory_format=suggest_memory_format(fakes[0]))
        return returned, tensors_of(returned) + [fakes[n].detach().clone() for n in self.updates]
