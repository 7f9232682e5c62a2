"""The C++ objects through which code is recorded. See csrc/scope.h."""

from collections.abc import Callable, Collection
from typing import Any, NewType, Protocol

from ..runtime import router
from ..runtime.device import device_type
from ..runtime.native.module import extension, recorder
from ..runtime.plan import Values
from .teacher import Teacher

Caller = Callable[[Callable[..., Any], Values, dict[str, Any]], Any]  # function, args and kwargs
Policy = NewType("Policy", object)  # what C++ remembers of a teacher's answers


class Place(Protocol):
    """A module, a block or a function, whose calls are recorded and counted."""

    def module_caller(self) -> Caller: ...
    def backward_caller(self) -> Caller: ...
    def function_caller(self) -> Caller: ...
    def counts(self) -> tuple[list[tuple[int, int]], int]: ...
    def capture(
        self,
        function: Callable[..., Any],
        args: Values,
        kwargs: dict[str, Any],
        flatten: Callable[[object], object],
    ) -> Values: ...


def new_policy(teacher: Teacher, is_greedy: bool) -> Policy | None:
    """None if nothing can be fused here. It waits for the C++ module's build."""
    if (module := recorder()) is None:
        return None
    module.set_capture_test(router.capture_test())
    return Policy(module.Policy(teacher, is_greedy, device_type()))


def new_place(
    policy: Policy, is_excluded: bool = False, vocabularies: Collection[int] = ()
) -> Place:
    assert extension.module
    return extension.module.Place(policy, is_excluded, sorted(vocabularies))  # type: ignore[no-any-return]
