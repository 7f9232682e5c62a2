"""`elementwise`: a user's scalar function as an op on tensors."""

import functools
import sys
from collections.abc import Callable
from typing import Any, overload

from torch.compiler import is_dynamo_compiling

from ... import registry
from ...dispatch.foreach import Foreach, by_output
from ...dispatch.outs import Out, as_out_lists, as_outs
from . import custom_op
from .gradients import as_tracers_need
from .planner import OutDtypes, UserFunction


class ElementwiseOp:
    """What `elementwise` returns. Call it with the function's arguments, and `out=` if wanted."""

    def __init__(
        self, function: Any, outputs: int, promotion: str, out_dtypes: OutDtypes, backward: Any
    ) -> None:
        self._recipe = (function, outputs, promotion, out_dtypes, backward)
        user = UserFunction.of(*self._recipe, as_tracers_need)
        self._arity = len(user.labels)
        self._name = custom_op.anonymous_name(user)  # by which traced graphs find it
        self._use(user)
        functools.update_wrapper(self, user.function.python, updated=())

    def __call__(self, *args: Any, out: Out = None, **kwargs: Any) -> Any:
        if self._reads_globals:
            self._follow_globals()
        if kwargs or len(args) != self._arity:
            args = self._user.bind(args, kwargs)
        outs = () if out is None else as_outs(self._user.name, out, self._user.function.results)
        return self._op(args + outs, self._options or self._user.options(args))

    def foreach(self, *args: Any, out: Any = None, **kwargs: Any) -> Any:
        """The op on each member of lists, in one launch for all that are laid out alike.

        A number or a 0-dim tensor may stand for all members. It returns a list for each output, and
        `out` takes the same.
        """
        if self._reads_globals:
            self._follow_globals()
        if kwargs or len(args) != self._arity:
            args = self._user.bind(args, kwargs)
        name, count = f"{self._user.name}.foreach", self._user.function.results
        outs = () if out is None else as_out_lists(name, out, count)
        if any(isinstance(args[n], (list, tuple)) for n in self._user.constants):
            raise TypeError(f"{name}: a constexpr must be the same for all members")
        return by_output(self._lists((*args, *outs), self._user.options(args)), count)

    def __repr__(self) -> str:
        return f"<tritonops.elementwise {self._user.name}{self._user.function.signature}>"

    def __reduce__(self) -> Any:
        name = self._user.function.python.__qualname__
        if getattr(sys.modules.get(self.__module__), name, None) is self:
            return name
        function, *settings = self._recipe
        options = dict(
            zip(["outputs", "promotion", "out_dtypes", "backward"], settings, strict=True)
        )
        return functools.partial(elementwise, **options), (function,)

    def _adopt(self, name: str) -> None:
        self._name = self._user.name = name
        self._use(self._user)

    def _use(self, user: UserFunction) -> None:
        user.op.name = user.name
        custom_op.enrol(user, self._name, self._latest)
        self._op = user.op
        self._options = None if user.constants else user.options(())
        self._lists = Foreach(user.op)
        self._reads_globals = bool(user.reads)
        self._user = user  # last, since another thread may take it as a sign that all is ready

    def _latest(self) -> UserFunction:
        """Globals are compiled in, so a change to one takes a new function, with its own plans."""
        old = self._user
        for read in old.reads:
            if read.has_changed():
                backward = old.backward and old.backward.source
                new = UserFunction.of(old.source, *self._recipe[1:4], backward, as_tracers_need)
                new.name = old.name
                self._use(new)
                return new
        return old

    def _follow_globals(self) -> None:
        if not is_dynamo_compiling():
            self._latest()
            return
        custom_op.bring_up_to_date(self._name)
        for read in self._user.reads:
            read.guard()


@overload
def elementwise(
    function: Callable[..., Any],
    /,
    *,
    outputs: int = 1,
    promotion: str = "default",
    out_dtypes: OutDtypes = None,
    name: str | None = None,
    backward: Callable[..., Any] | None = None,
) -> ElementwiseOp: ...
@overload
def elementwise(
    *,
    outputs: int = 1,
    promotion: str = "default",
    out_dtypes: OutDtypes = None,
    name: str | None = None,
    backward: Callable[..., Any] | None = None,
) -> Callable[[Callable[..., Any]], ElementwiseOp]: ...
def elementwise(
    function: Callable[..., Any] | None = None,
    /,
    *,
    outputs: int = 1,
    promotion: str = "default",
    out_dtypes: OutDtypes = None,
    name: str | None = None,
    backward: Callable[..., Any] | None = None,
) -> Any:
    """Turn a Triton function of scalars into an op on tensors of any layout, in one launch.

    Args:
        outputs: how many values the function returns.
        promotion: "default"; "int_to_float", to compute integers in the default float dtype;
            "bool", for comparisons; or "none", where each argument keeps its dtype.
        out_dtypes: a dtype for all outputs, or one for each. None leaves it to `promotion`.
        name: registers the op under this name, which `torch.export` needs.
        backward: `backward(*grad_outputs, *inputs)` returns a gradient, or None, for each input.
    """

    def decorate(function: Callable[..., Any]) -> ElementwiseOp:
        op = ElementwiseOp(function, outputs, promotion, out_dtypes, backward)
        if name is not None:
            registry.register(name, op)
            op._adopt(name)
        return op

    return decorate if function is None else decorate(function)
