"""An error where a user's function would truncate the floats that `torch.exp(x)` or the like gives.

An op's results have its arguments' common dtype, which is known only once the function is compiled
for a call. So the translated function calls the methods below, which run while Triton compiles it.
"""

import threading
from collections.abc import Collection

import triton.language as tl

from ...runtime.compiler import SourceError


class TruncationCheck(threading.local):
    """Each thread has its own state, since several may compile one function at once."""

    def __init__(self, results: Collection[int]) -> None:
        self.results = results  # those whose dtype the user has left to the arguments
        self.has_only_integers = False
        self.float_call: str | None = None

    def begin(self, *arguments: object) -> None:
        self.has_only_integers = not any(map(is_float, arguments))
        self.float_call = None

    def note_float_call(self, place: str) -> None:
        """The call at `place` gave floats for integers."""
        self.float_call = self.float_call or place

    def checked(self, returned: object) -> object:
        values = returned.values if isinstance(returned, tl.tuple) else [returned]
        has_floats = any(is_float(x) for n, x in enumerate(values) if n in self.results)
        if self.float_call and self.has_only_integers and has_floats:
            raise SourceError(
                f"{self.float_call} gives floats, but the result is an integer. "
                'Pass promotion="int_to_float", or out_dtypes= to have it truncated'
            )
        return returned


def is_float(value: object) -> bool:
    return isinstance(value, tl.tensor) and bool(value.dtype.is_floating())
