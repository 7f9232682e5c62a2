"""What stands in for a module's `forward`."""

import contextlib
import copy
import functools
import inspect
import operator
import weakref
from collections.abc import Collection, Iterator
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from ..capture.safety.checkpoints import around_recomputations
from ..compat.tensors import REPLICATE, replica_of, with_own_children
from ..fusion.native import Caller
from ..fusion.policies.model import model_site
from ..report import Tally
from .chunked.module import ChunkedModule

_UNDONE = "undone"  # the `reason` of a `Forward` that has been removed. Pickles may hold it
_STORED = "name", "reason", "vocabularies", "tally", "inner", "is_chunked"
_UNSTORED = "__getstate__", "__prepare_scriptable__"  # of the module's own attributes
STEPS = "training_step", "validation_step", "test_step", "predict_step"  # as Lightning has them


class Forward:
    """A module with a `reason` runs as it is, though what it does to tensors is still watched.

    It refers to its module weakly, so that a model is freed when it is dropped. For what pickles
    hold, see `stored`.
    """

    _call: Caller | None = None
    # As a method has them. With `__getattr__`, Python would look up all attributes more slowly.
    __name__ = property(operator.attrgetter("_bound.__name__"))
    __code__ = property(operator.attrgetter("_bound.__code__"))
    __self__ = property(operator.attrgetter("_bound.__self__"))
    __globals__ = property(operator.attrgetter("_bound.__globals__"))

    def __init__(
        self,
        module: nn.Module,
        name: str,
        reason: str | None,
        vocabularies: Collection[int],
        tally: Tally,
        is_chunked: bool,
    ) -> None:
        self._module, self.name, self.reason = weakref.ref(module), name, reason
        self.vocabularies, self.tally, self.is_chunked = vocabularies, tally, is_chunked
        self.inner = vars(module).get("forward")  # if the module has one that its class has not

    @property
    def module(self) -> nn.Module:
        if (module := self._module()) is None:
            raise ReferenceError("fuse_model: this is the forward of a module that has been freed")
        return module

    def __reduce__(self) -> tuple[object, ...]:
        return fused_forward, (), {"module": self.module} | {x: vars(self)[x] for x in _STORED}

    def __setstate__(self, fields: dict[str, Any]) -> None:
        fields = {"is_chunked": False} | fields  # which came with version 3
        vars(self).update({name: fields[name] for name in _STORED})
        self._module = weakref.ref(fields["module"])
        self._install_protocols()

    def install(self) -> None:
        around_recomputations(functools.partial(self._as_in_forward, None))
        vars(self.module).update({"forward": self, REPLICATE: self.replicate})
        self._install_protocols()

    def _install_protocols(self) -> None:
        self.__qualname__ = f"{type(self.module).__qualname__}.forward"
        vars(self.module).update(zip(_UNSTORED, (self.module_state, self.for_script), strict=True))
        for name in (name for name in STEPS if hasattr(type(self.module), name)):
            vars(self.module).setdefault(name, _TrainerStep(self, name))

    def remove(self) -> None:
        if self._call is not None:
            around_recomputations(functools.partial(self._as_in_forward, self._call))
        self.reason, self._call = _UNDONE, None  # in case another has wrapped this
        self._take_out_of(vars(self.module))

    def set_aside(self) -> None:
        """Unlike `remove`, this is undone by restoring the module's attributes."""
        self._take_out_of(vars(self.module))

    @contextlib.contextmanager
    def _as_in_forward(self, call: Caller | None) -> Iterator[None]:
        """To recompute for a checkpoint whose forward pass came before `install` or `remove`."""
        module = self._module()
        attributes = {} if module is None else vars(module)
        forward, before = attributes.get("forward"), (self.reason, self._call)
        self.reason, self._call = _UNDONE, call
        if forward is self or forward is self.inner:  # and nothing else has wrapped it since
            _set_forward(attributes, self if call else self.inner)
        try:
            yield
        finally:
            self.reason, self._call = before
            _set_forward(attributes, forward)

    def _take_out_of(self, attributes: dict[str, Any]) -> None:
        for name in (REPLICATE, *_unstored(attributes)):
            attributes.pop(name, None)
        if attributes.get("forward") is self:
            _set_forward(attributes, self.inner)

    def module_state(self) -> object:
        """A shallow copy would share this, and so run the first module. It is plain instead."""
        state = type(self.module).__getstate__(self.module)
        if not isinstance(state, dict):
            return state
        shallow = _ShallowState(state)
        unstored = _unstored(state)
        shallow.whole = {name: value for name, value in state.items() if name not in unstored}
        self._take_out_of(shallow)
        return shallow

    def for_script(self) -> nn.Module:
        """`torch.jit.script` compiles the class's own `forward`."""
        plain = copy.copy(self.module)
        return with_own_children(getattr(plain, "__prepare_scriptable__", lambda: plain)())

    def replicate(self) -> nn.Module:
        """For `nn.DataParallel`, whose replicas would otherwise run the first module."""
        replica = replica_of(self.module)
        if vars(replica).get("forward") is self:
            self._take_out_of(vars(replica))
            own = Forward(
                replica, self.name, self.reason, self.vocabularies, self.tally, self.is_chunked
            )
            own._call = self._call or self._start()
            own._chunked = self._chunked
            own.install()
        return replica

    @functools.cached_property
    def _chunked(self) -> ChunkedModule:
        return ChunkedModule(self.name, self.tally)

    @property
    def _bound(self) -> Any:
        return self.inner or type(self.module).forward.__get__(self.module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._bound)

    @property
    def __func__(self) -> Any:
        """For libraries that wrap the function of a method, and bind it again."""

        @functools.wraps(type(self.module).forward)
        def unbound(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            own = forward_of(module) or type(module).forward.__get__(module)
            return own(*args, **kwargs)

        return unbound

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self.is_chunked and not is_dynamo_compiling() and (call := self._call or self._start()):
            return self._chunked(self.module, functools.partial(call, self._bound), args, kwargs)
        if (function := self.inner) is None:
            module = self.module if (module := self._module()) is None else module
            function, args = type(module).forward, (module, *args)
        if is_dynamo_compiling() or not (call := self._call or self._start()):
            return function(*args, **kwargs)
        return call(function, args, kwargs)

    def _start(self) -> Caller | None:
        if self.reason == _UNDONE:
            return None
        site = model_site(self.tally, self.name, self.reason is not None, self.vocabularies)
        if site is None:
            return None
        self.tally.kinds[self.name] = type(self.module).__name__
        self._call = site.module_caller()
        return self._call


class _TrainerStep:
    """Another way into a module, which a trainer takes in place of `forward`."""

    def __init__(self, forward: Forward, name: str) -> None:
        self._forward, self._name = forward, name

    @property
    def __wrapped__(self) -> Any:
        module = self._forward.module
        return getattr(type(module), self._name).__get__(module)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or not (call := self._forward._call or self._forward._start()):
            return self.__wrapped__(*args, **kwargs)
        return call(self.__wrapped__, args, kwargs)


def _set_forward(attributes: dict[str, Any], forward: object) -> None:
    attributes.pop("forward", None)
    if forward is not None:
        attributes["forward"] = forward


def _unstored(attributes: dict[str, Any]) -> list[str]:
    return [*_UNSTORED, *(name for name in STEPS if isinstance(attributes.get(name), _TrainerStep))]


class _ShallowState(dict[str, Any]):
    """A deep copy or a pickle of it is the `whole`."""

    whole: dict[str, Any]

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return dict, (), None, None, iter(self.whole.items())


def fused_forward() -> Forward:
    """For pickle to fill in."""
    return Forward.__new__(Forward)


def forward_of(module: nn.Module) -> Forward | None:
    """Found by its other attribute, since something else may have wrapped `forward`."""
    owner = getattr(vars(module).get(REPLICATE), "__self__", None)
    return owner if isinstance(owner, Forward) else None
