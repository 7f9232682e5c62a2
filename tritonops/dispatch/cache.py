"""A cache of bounded size."""

from collections.abc import Hashable
from typing import TypeVar

Kept = TypeVar("Kept")
PLAN_LIMIT = 2048  # for each op
VALUE_LIMIT = 200_000  # of all its plans together, which counts for long lists


class Bounded(dict[Hashable, Kept]):
    """When it is full it drops every fourth entry, so that a cycle of more keys finds most of them.

    That is cheaper on every hit than keeping an order of use.
    """

    def __init__(self, limit: int | None = None) -> None:
        self.limit, self.weight, self._weights = limit, 0, dict[Hashable, int]()

    def keep(self, key: Hashable, value: Kept, weight: int = 1) -> Kept:
        if len(self) >= (self.limit or PLAN_LIMIT) or self.weight >= VALUE_LIMIT:
            for old in list(self)[::4]:
                self.pop(old, None)
                self.weight -= self._weights.pop(old, 0)
        self.weight += weight - self._weights.get(key, 0)
        self[key], self._weights[key] = value, weight
        return value
