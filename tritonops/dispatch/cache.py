"""A cache of bounded size."""

from collections.abc import Hashable
from typing import TypeVar

Kept = TypeVar("Kept")
PLAN_LIMIT = 2048  # entries in one cache, unless it has a limit of its own
VALUE_LIMIT = 200_000  # of their weights together. A plan for a long list weighs much


class Bounded(dict[Hashable, Kept]):
    """A dict that drops every fourth entry when it is full.

    A loop over more keys than fit then still finds most of them, and a hit costs nothing extra.
    Dropping the least recently used entry would do neither.
    """

    def __init__(self, limit: int | None = None) -> None:
        self.limit = limit
        self.weight = 0
        self._weights: dict[Hashable, int] = {}

    def keep(self, key: Hashable, value: Kept, weight: int = 1) -> Kept:
        if len(self) >= (self.limit or PLAN_LIMIT) or self.weight >= VALUE_LIMIT:
            for old in list(self)[::4]:
                self.pop(old, None)
                self.weight -= self._weights.pop(old, 0)
        self.weight += weight - self._weights.get(key, 0)
        self._weights[key] = weight
        self[key] = value
        return value
