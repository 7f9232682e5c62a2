"""A cache of bounded size."""

from collections.abc import Hashable
from typing import TypeVar

Kept = TypeVar("Kept")
PLAN_LIMIT = 1024  # for each op
VALUE_LIMIT = 200_000  # of all its plans together, which counts for long lists


class Bounded(dict[Hashable, Kept]):
    """Starts afresh when it is full. That is cheaper on every hit than keeping an order of use."""

    def __init__(self, limit: int | None = None) -> None:
        self.limit, self.weight = limit, 0

    def keep(self, key: Hashable, value: Kept, weight: int = 1) -> Kept:
        if len(self) >= (self.limit or PLAN_LIMIT) or self.weight >= VALUE_LIMIT:
            self.clear()
            self.weight = 0
        self.weight += weight
        self[key] = value
        return value
