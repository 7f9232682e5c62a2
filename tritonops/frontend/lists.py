"""A fused function over lists whose members are known to be alike, so that it runs once a list."""

from collections.abc import Sequence

from torch import Tensor

from ..dispatch.foreach import members_of
from ..fusion.function import FinishedCall, FusedFunction
from ..fusion.regions.op import RegionOp
from ..runtime.plan import Values


def foreach_alike(
    function: FusedFunction, calls: Sequence[tuple[Values, Sequence[list[Tensor]]]]
) -> None:
    """Each call is its arguments and its `out=` lists. Calls that record one region share a launch.

    The last arguments are lists of tensors. The function must do with each member what it does with
    the first, as far as their dtypes are the same.
    """
    shared: dict[tuple[RegionOp, Values], list[Values]] = {}
    for args, outs in calls:
        lists = [x for x in args if type(x) is list and x and isinstance(x[0], Tensor)]
        fixed = args[: len(args) - len(lists)]
        call = function.capture((*fixed, *[column[0] for column in lists]))
        is_mixed = any(len({x.dtype for x in column}) > 1 for column in lists)
        if (
            isinstance(call, FinishedCall)
            or call.has_kept_result
            or call.captured.op.region.is_random
            or is_mixed
        ):
            members = members_of(function.name, (*lists, *outs))
            function.finish(call, members[0][len(lists) :])
            for member in members[1:]:
                function(*fixed, *member[: len(lists)], out=member[len(lists) :])
            continue
        first = sum(isinstance(x, Tensor) for x in fixed)
        columns = *call.values[:first], *lists, *call.values[first + len(lists) :], *outs
        op = call.captured.op
        shared.setdefault((op, op.options(call.values)), []).append(columns)
    for (op, options), each in shared.items():
        op.foreach(each[0] if len(each) == 1 else _joined(each), options)


def _joined(calls: Sequence[Values]) -> Values:
    counts = [len(columns[-1]) for columns in calls]
    return tuple(
        [
            x
            for own, n in zip(column, counts, strict=True)
            for x in (own if type(own) is list else [own] * n)
        ]
        for column in zip(*calls, strict=True)
    )
