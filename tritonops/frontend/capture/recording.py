"""Run a user's function with its PyTorch calls noted on a tape, and not made.

The function sees its real arguments and the real state of the program, so nothing it reads can go
stale. PyTorch is asked about a call only the first time that a tape reaches it.
"""

import functools
import linecache
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ...compat.autograd import is_forward_grad_enabled
from ...compat.dispatcher import factory_functions, pytree
from ...compat.tensors import make_subclass
from ...compat.tracers import DATA_DEPENDENT
from ...dispatch.builtin import call
from ...ir.tensors import TensorSpec
from ...ops.publish import conditions
from ...passes.fakes import faking
from ...passes.tape import Entry, Kind, Player, Tape, name_of
from ...runtime.plan import Values
from ...runtime.scalars import as_scalar
from ...runtime.torch_state import autocast_dtype, recording
from ...schedule.builder import PLAIN_TENSORS

CALL_LIMIT = 4_000  # on one tape
ENTRY_LIMIT = 50_000  # on all tapes of a function, which are then forgotten
CONSTANTS = {bool, str, type(None), type(...), torch.dtype, torch.device}
CONSTANTS |= {torch.layout, torch.memory_format}

_ROLES = {
    "kind": "dtype device layout is_cpu is_cuda is_meta is_nested is_sparse is_complex itemsize "
    "is_floating_point is_signed element_size get_device requires_grad result_type",
    "layout": "shape size dim ndim ndimension numel nelement nbytes stride is_contiguous __len__",
    "data": "item tolist numpy equal allclose is_nonzero __contains__ __array__ __bool__ "
    "__complex__ __float__ __index__ __int__",
    "autograd": "register_hook retain_grad requires_grad_ backward grad __set__ detach_",
}
_LIBRARIES = torch.__path__[0], __file__.removesuffix("fusion/capture/recording.py")
_NOTHING = torch.empty(0, device="meta")


class Unrecordable(BaseException):
    """The function has to run as it is. Not an `Exception`, which it might catch."""

    def __init__(self, reason: str | None = None) -> None:
        self.reason = reason  # None where that is to be expected, as for tensors off the device


class Pending(Tensor):
    """The result of a call that has only been noted."""

    place: int  # among the tape's tensors
    recorder: "Recorder"

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise RuntimeError("this tensor was never computed: its fused function must return it")


class Recording(NamedTuple):
    tape: Tape
    values: Values
    structure: pytree.TreeSpec | None  # of the function's result, unless that is one tensor
    is_repeatable: bool  # it used no tensor but those given, and read only their kinds and layouts
    reads_layout: bool


class Tapes:
    """Those of one function."""

    def __init__(self, name: str) -> None:
        self.name, self.count = name, 0
        self.beginnings: dict[Any, dict[Any, Any]] = {}

    def record(self, function: Callable[..., Any], values: Values, keywords: Values) -> Recording:
        if self.count > ENTRY_LIMIT:
            self.beginnings, self.count = {}, 0
        recorder = Recorder(self, values)
        with recording(), recorder:
            returned = [call(function, values, keywords)]
        return recorder.finish(returned)


@functools.lru_cache(maxsize=4096)
def role_of(function: Any) -> str:
    if function in factory_functions():
        return "factory"
    found = (role for role, names in _ROLES.items() if name_of(function) in names.split())
    role = next(found, "op")
    is_attribute = getattr(function, "__name__", "") == "__get__"
    return "attribute" if is_attribute and role in ("op", "autograd") else role


def kind_of(tensor: Tensor) -> Kind:
    return Kind(tensor.dtype, tensor.device, not tensor.ndim, tensor.requires_grad)


def _users_frame() -> FrameType:
    frame = sys._getframe()
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        if frame.f_globals.get("__name__", "").startswith(("tritonops.fused", "torch.nn.modules")):
            break
        frame = frame.f_back
    return frame


def _users_place() -> str:
    frame = _users_frame()
    file, number = frame.f_code.co_filename, frame.f_lineno
    line = linecache.getline(file, number).strip()
    return f"{file}, line {number} ({line}): " if line else ""


class Recorder(TorchFunctionMode):
    def __init__(self, tapes: Tapes, arguments: Values) -> None:
        super().__init__()
        self.tapes, self.arguments = tapes, arguments
        self.inputs = [value for value in arguments if isinstance(value, Tensor)]
        self.kinds = list(map(kind_of, self.inputs))
        self.given = self.count = len(self.inputs)  # `count` is of all tensors so far
        self.indices = {id(tensor): n for n, tensor in enumerate(self.inputs)}
        self.entries: list[Entry] = []
        self.numbers: list[float] = []  # those that are inputs
        self.sizes: list[float] = []  # those of them that a shape may depend on
        self.met: list[float] = []  # all that the present call takes
        self.alive: list[weakref.ref[Pending]] = []
        self.is_grad_enabled = torch.is_grad_enabled()
        beginning = torch.get_default_dtype(), self.is_grad_enabled, *self.kinds
        self.following = tapes.beginnings.setdefault(beginning, {})
        self.is_repeatable, self.reads_layout, self.has_tensor = True, False, False
        self.player: Player | None = None
        self.played = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        role, keywords = role_of(func), tuple(kwargs) if kwargs else ()
        values = (*args, *kwargs.values()) if kwargs else args
        if role in ("op", "factory"):
            return self._note(func, values, keywords, role)
        if role == "data":
            reason = f"{name_of(func)} reads a tensor's data. For a branch, use torch.where"
            raise self._refusal(reason)
        if role == "autograd":
            raise Unrecordable(f"it calls {name_of(func)}")
        self.reads_layout |= role == "layout"
        if Pending not in map(type, values):
            self.is_repeatable &= role != "attribute"
            return call(func, values, keywords)
        if role == "attribute":
            return self._note(func, values, keywords, role)
        return self._answer(func, values, keywords, role)

    def _encode(self, value: Any) -> Any:
        kind = type(value)
        if kind is Pending and value.recorder is self:
            self.has_tensor = True
            return value.place
        if kind is float or kind is int:
            self.met.append(value)
            return kind
        if kind in PLAIN_TENSORS and value.layout == torch.strided and not value.is_nested:
            self.has_tensor = True
            if (index := self.indices.get(id(value))) is not None:
                return index
            self.indices[id(value)], self.count = self.count, self.count + 1
            self.inputs.append(value)
            self.kinds.append(kind_of(value))
            return self.kinds[-1]
        if kind in CONSTANTS:
            return None, value
        if kind in (tuple, list, torch.Size):
            return kind, *map(self._encode, value)
        if kind is slice:
            return kind, *map(self._encode, (value.start, value.stop, value.step))
        if (number := as_scalar(value)) is not None and type(number) is not complex:
            return self._encode(number)
        is_expected = isinstance(value, Tensor) or number is not None
        raise Unrecordable(None if is_expected else f"it gives PyTorch a {kind.__name__}")

    def _note(self, func: Any, values: Values, keywords: Values, role: str) -> Any:
        self.met, self.has_tensor = [], role == "factory"
        arguments = tuple(map(self._encode, values))
        if not self.has_tensor:
            return call(func, values, keywords)
        # Only an `autograd.Function` turns this off, around a forward whose derivative is its own.
        is_in_function = self.is_grad_enabled and not is_forward_grad_enabled()
        if is_in_function and any(kind.requires_grad for kind in self.kinds):
            raise Unrecordable("it has a derivative written in Python")
        if func in conditions and not call(conditions[func], values, keywords):
            raise Unrecordable()
        if len(self.entries) == CALL_LIMIT:
            raise self._refusal(f"it makes over {CALL_LIMIT:,} calls. Fuse its parts")
        key = func, arguments, keywords, torch.is_grad_enabled(), autocast_dtype()
        known: Any = self.following.get(key)
        entry = known
        literals = entry.literals if entry else tuple(self._literal(func, x) for x in self.met)
        for place, number in enumerate(self.met):
            if literals[place] is not number:
                self.numbers.append(number)
                if type(number) is int or "range" in name_of(func):
                    self.sizes.append(number)
                if literals[place] is not None:
                    literals, entry = (*literals[:place], None, *literals[place + 1 :]), None
        self.entries.append(entry := entry or Entry(*key, literals, _users_place()))
        if entry is not known:
            self._try(entry)
            self.following[key] = entry
            self.tapes.count += 1
        if entry.structure is not None and entry.structure.type in (tuple, list):
            entry = self.entries[-1] = self._of_present_length(entry)
        self.following = entry.following
        if entry.structure is None:
            return self._pending()
        if entry.structure.is_leaf():  # such as `__setitem__`, which returns None
            return None
        return entry.structure.unflatten(
            [self._pending() if has else None for has in entry.has_tensors]
        )

    def _of_present_length(self, entry: Entry) -> Entry:
        """The number of pieces from a `split` or the like depends on sizes. Each has an entry."""
        if (key := self._layouts()) not in entry.following:
            self._try(own := replace(entry, following={}))
            entry.following[key] = entry.following.setdefault(len(own.has_tensors), own)
            self.tapes.count += 1
        return entry.following[key]  # type: ignore[no-any-return]

    def _layouts(self) -> Values:
        """All that a pending tensor's sizes and strides depend on, beside the tape."""
        self.reads_layout = True
        return *[(tensor.shape, tensor.stride()) for tensor in self.inputs], *self.sizes

    def _literal(self, func: Any, number: float) -> float | None:
        """A number to compile in: one that the calling code spells out. A wrong guess is undone."""
        is_spelled = any(number is constant for constant in _users_frame().f_code.co_consts)
        is_size = self.reads_layout and any(number in tensor.shape for tensor in self.inputs)
        is_size &= "pow" not in name_of(func)  # torch 2.11 cannot differentiate a symbol's power
        is_given = is_size or any(number is argument for argument in self.arguments)
        return number if is_spelled and not is_given else None

    def _pending(self) -> Pending:
        pending: Any = make_subclass(Pending, _NOTHING)
        pending.place, pending.recorder = self.count, self
        self.count += 1
        self.alive.append(weakref.ref(pending))
        return pending  # type: ignore[no-any-return]

    def _try(self, entry: Entry) -> None:
        args, result = self._catch_up().last
        dtypes = {x.dtype for x in pytree.tree_leaves(args) if isinstance(x, Tensor)}
        entry.mixes_dtypes = len(dtypes - {torch.bool}) > 1
        if not isinstance(result, Tensor):
            leaves, entry.structure = pytree.tree_flatten(result)
            entry.has_tensors = tuple(leaf is not None for leaf in leaves)
            if not all(isinstance(leaf, Tensor | None) for leaf in leaves):
                raise Unrecordable(f"it asks for {name_of(entry.function)} of a tensor")

    def _catch_up(self) -> Player:
        """Play what is new on fake tensors."""

        def fakes() -> Iterator[Tensor]:
            return (TensorSpec.of(tensor).empty(tensor.requires_grad) for tensor in self.inputs)

        try:
            with faking():
                self.player = self.player or Player(fakes(), self.given, iter(self.numbers))
                for entry in self.entries[self.played :]:
                    self.player.play(entry)
                    self.played += 1
        except DATA_DEPENDENT as error:
            raise self._refusal(f"{error.func} depends on a tensor's data") from None
        except Exception:
            raise Unrecordable() from None  # so that the error is PyTorch's own
        return self.player

    def _answer(self, func: Any, values: Values, keywords: Values, role: str) -> Any:
        """A question about a pending tensor."""
        guards = [v.place if type(v) is Pending else self._fact(v) for v in values]
        if role == "layout" or any(entry.mixes_dtypes for entry in self.entries):
            guards += self._layouts()
        if (key := ("answer", func, keywords, *guards)) not in self.following:
            tensors = self._catch_up().tensors
            fakes = [tensors[v.place] if type(v) is Pending else v for v in values]
            self.following[key] = call(func, fakes, keywords)
            self.tapes.count += 1
        return self.following[key]

    @staticmethod
    def _fact(value: Any) -> Any:
        return kind_of(value) if isinstance(value, Tensor) else (type(value), value)

    def _refusal(self, reason: str) -> RuntimeError:
        return RuntimeError(f"{self.tapes.name} cannot be fused: {_users_place()}{reason}")

    def finish(self, returned: list[Any]) -> Recording:
        """Takes the function's result out of the list, so that this may drop it."""
        kind, structure = type(returned[0]), None
        if kind is not Pending:
            returned, structure = pytree.tree_flatten(returned.pop())
        if not returned or not all(isinstance(result, Tensor) for result in returned):
            raise TypeError(f"{self.tapes.name} must return tensors to be fused, got {kind}")
        self.met = []
        results = tuple(map(self._encode, returned))
        returned.clear()
        if any(alive() is not None for alive in self.alive):
            raise Unrecordable("it keeps a tensor that it computes")
        if Kind in map(type, results):
            raise Unrecordable("it returns a tensor that it did not compute")
        tape = self.following.get(results) or self.following.setdefault(
            results, self._tape(results)
        )
        is_repeatable = self.is_repeatable and len(self.inputs) == self.given
        structure = None if structure is None or structure.is_leaf() else structure
        values = (*self.inputs, *self.numbers)
        return Recording(tape, values, structure, is_repeatable, self.reads_layout)

    def _tape(self, results: Sequence[int]) -> Tape:
        tensors = self._catch_up().tensors
        differentiable = tuple(tensors[n].requires_grad for n in results)
        return Tape(
            tuple(self.entries), self.given, tuple(self.kinds), tuple(results), differentiable
        )
