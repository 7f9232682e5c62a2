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

    def __init__(self, checked_results: Collection[int]) -> None:
        self.checked_results = checked_results  # whose dtype the user has left to the arguments
        self.has_only_integers = False
        self.first_float_place: str | None = None

    def begin(self, *arguments: object) -> None:
        self.has_only_integers = not any(map(is_float, arguments))
        self.first_float_place = None

    def note_float_call(self, place: str) -> None:
        """The call at `place` gave floats."""
        self.first_float_place = self.first_float_place or place

    def check_return(self, returned: object) -> object:
        values = returned.values if isinstance(returned, tl.tuple) else [returned]
        floats = [n for n, x in enumerate(values) if n in self.checked_results and is_float(x)]
        if self.first_float_place and self.has_only_integers and floats:
            raise SourceError(
                f"{self.first_float_place} gives floats, and result {floats[0]} is a float that "
                "would be truncated, as all arguments are integers. "
                'Pass promotion="int_to_float", or choose its dtype with out_dtypes='
            )
        return returned


def is_float(value: object) -> bool:
    return isinstance(value, tl.tensor) and bool(value.dtype.is_floating())
