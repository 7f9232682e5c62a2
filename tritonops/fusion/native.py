"""The recorder's half of the C++ module, with types."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NewType, Protocol, TypeVar, cast

from torch import Tensor

from ..dispatch.sized import Kernels, SizedOp
from ..report import Counts
from ..runtime.native.module import extension
from ..runtime.plan import Values

Caller = Callable[[Callable[..., Any], Values, dict[str, Any]], Any]  # function, args and kwargs
NativePolicy = NewType("NativePolicy", object)  # C++'s cache of a policy's answers
_Yielded = TypeVar("_Yielded")


class Site(Protocol):
    """A module, a block or a function, whose calls are recorded and counted."""

    counts: Counts
    capture: Callable[..., Values]  # see `FusedFunction.capture`

    def module_caller(self) -> Caller: ...
    def backward_caller(self) -> Caller: ...
    def function_caller(self) -> Caller: ...


class RecomputedValues(Protocol):
    """A second derivative is made from recomputed results, and must depend on the user's own."""

    def add(self, recomputed: Tensor, original: Tensor, /) -> None: ...
    def redirect(self, gradients: Sequence[Tensor | None], /) -> None: ...


class Recorder(Protocol):
    current_site: Callable[[], Site | None]  # the innermost module or block that is being recorded
    Policy: Callable[[object, bool, str | None], NativePolicy]  # `is_function`, and the device
    Site: Callable[[NativePolicy, bool, list[int]], Site]  # whether excluded, and vocabulary sizes
    Kernels: Callable[[SizedOp], Kernels]
    RecomputedValues: Callable[[], RecomputedValues]
    # Gives results that have no history the nodes of a `RegionBackward`, over these inputs.
    attach_backward: Callable[[object, Sequence[Tensor], Sequence[Tensor]], list[Tensor]]
    is_observed: Callable[[Tensor, bool], bool]  # its gradient, other than by Python hooks
    is_capturing: Callable[[Tensor], bool]  # a CUDA graph, on the tensor's current stream
    # See chunks/loop.py. These take a `ChunkLoop`, and a `LogitsBuffer` with its rows of input.
    run_chunk_loop: Callable[[object], Values]
    compute_logits: Callable[[object, Tensor], None]

    def Block(
        self, site: object, yielded: _Yielded, in_any_state: bool, /
    ) -> AbstractContextManager[_Yielded]: ...


def native() -> Recorder:
    """For code that runs only once the module is loaded."""
    assert extension.module is not None
    return cast(Recorder, extension.module)
