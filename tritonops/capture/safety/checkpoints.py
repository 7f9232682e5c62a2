"""Invariant: a checkpoint gets back what forward saved, however differently its two runs fuse.

`torch.utils.checkpoint` matches the tensors that its two runs save by position. But what we save,
and when, depends on who holds or reads a result, and a logging hook may do so in one run only.

So we match by name. Each call that we could defer, and that eager would save for, takes a *slot*:
its number among such calls, which depends on the calls alone. A saved tensor is named after

- its slot, if PyTorch made the call;
- its region, if the call was fused;
- nothing, if we never defer such a call. Those keep their order among themselves.

The recomputation collects its tensors by name, and hands them to the checkpoint in forward's order.
If it does not form one of forward's regions, PyTorch makes those calls. Their inputs then stand in
for what the region saved, and PyTorch takes its gradient too.
"""

import contextlib
import enum
import functools
import inspect
import itertools
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks

from ...compat.autograd import backward_pass
from ...compat.checkpoint import (
    CheckpointError,
    Frame,
    Pack,
    StopRecomputation,
    Unpack,
    frame_of,
    is_recomputation_hook,
    marked_like,
    saving_hooks,
    stack_of_saving_hooks,
)
from ...compat.tracers import never_compiled
from ...runtime.torch_state import unobserved

NO_SLOT = -1
_CONTEXT = "tritonops_context"  # an attribute of a pack hook


class Need(enum.IntEnum):
    """What a recomputation must give for a slot, if PyTorch makes its call."""

    NOTHING = 0
    SAVED_TENSORS = 1  # PyTorch made it in forward too
    INPUTS = 2  # forward fused it


@dataclass(eq=False)
class FusedCalls:
    """Calls that forward fused. Their autograd nodes read `call_inputs`."""

    slots: Sequence[int]  # for each call, or `NO_SLOT`
    # By each call's place in the region, if the last recomputation did not fuse them alike.
    call_inputs: dict[int, Sequence[Tensor]] | None = None


class RegionKey(NamedTuple):
    saved: Hashable  # the `key` of its `RegionBackward`
    slots: tuple[int, ...]

    @property
    def saving_slots(self) -> list[int]:
        return [slot for slot in self.slots if slot != NO_SLOT]


class Keyed(Protocol):
    @property
    def key(self) -> Hashable: ...


Spec = tuple[torch.Size, torch.dtype, torch.device]
Name = int | RegionKey | None


@dataclass(eq=False)
class ForwardLog:
    """What a checkpoint's forward pass saved. It takes the place of the frame's `recompute_fn`."""

    frame: weakref.ref[Frame]
    recompute: Callable[..., None]
    holders: list[weakref.ref[object]]  # the checkpoint's own list, of what each tensor became
    names: dict[int, Name] = field(default_factory=dict)  # by position, if it has one
    specs: defaultdict[RegionKey, list[Spec]] = field(default_factory=lambda: defaultdict(list))
    # Weakly, so that `call_inputs` is freed with what the region saved.
    regions: weakref.WeakValueDictionary[RegionKey, FusedCalls] = field(
        default_factory=weakref.WeakValueDictionary
    )
    # For each slot, how many unnamed tensors were saved before it.
    unnamed_before: list[int] = field(default_factory=list)
    choices: list[bool] = field(default_factory=list)
    own_key_slots: set[int] = field(default_factory=set)  # of the random ops that used our key
    # Each undoes, for a recomputation, a change to what is fused that came after forward.
    contexts: list[Callable[[], AbstractContextManager[None]]] = field(default_factory=list)

    def take_slot(self) -> tuple[int, Need]:
        self.unnamed_before.append(len(self.holders) - len(self.names))
        return len(self.unnamed_before) - 1, Need.NOTHING

    def region_of(self, backward: Keyed, slots: Sequence[int]) -> tuple[FusedCalls, Name]:
        key = RegionKey(backward.key, tuple(slots))
        region = self.regions[key] = FusedCalls(slots)
        return region, key

    def hooks_for(self, name: Name) -> tuple[Pack, Unpack]:
        hooks = saving_hooks()
        assert hooks is not None
        pack, unpack = hooks
        return marked_like(functools.partial(self._pack, pack, name), pack), unpack

    @never_compiled
    def _pack(self, checkpoints_pack: Pack, name: Name, tensor: Tensor) -> object:
        first = len(self.holders)
        holder = checkpoints_pack(tensor)
        self.names[self.holders.index(weakref.ref(holder), first)] = name
        if isinstance(name, RegionKey):
            self.specs[name].append((tensor.shape, tensor.dtype, tensor.device))
        return holder

    def choose(self, choice: bool) -> bool:
        self.choices.append(choice)
        return choice

    def choose_own_key(self, slot: int, is_wanted: bool) -> bool:
        if is_wanted:
            self.own_key_slots.add(slot)
        return is_wanted

    def is_past_the_end(self) -> bool:
        return False

    def __call__(self, *args: object) -> None:
        """Recompute. The checkpoint's hook is in force, and raises when it has had all."""
        hooks = saving_hooks()
        assert hooks is not None
        recomputation = Recomputation(self, *hooks)
        with contextlib.ExitStack() as stack:
            for context in reversed(self.contexts):
                stack.enter_context(context())
            stack.enter_context(contextlib.suppress(StopRecomputation))
            stack.enter_context(saved_tensors_hooks(*recomputation.hooks_for(None)))
            self.recompute(*args)
        recomputation.require_comparable()
        pack = inspect.unwrap(hooks[0])  # from `torch.compiler.disable`, which is in force already
        for tensor in recomputation.in_forwards_order():
            pack(tensor)


class Recomputation:
    def __init__(self, log: ForwardLog, checkpoints_pack: Pack, unpack: Unpack) -> None:
        frame = log.frame()
        self.log, self.checkpoints_pack, self.unpack = log, checkpoints_pack, unpack
        self.stops_early = frame is not None and frame.early_stop
        self.order = [log.names.get(position) for position in range(len(log.holders))]
        self.missing = Counter(self.order)
        self.tensors = defaultdict[Name, list[Tensor]](list)
        self.slot_count = self.unnamed_count = 0
        self.backward_pass = backward_pass()
        self.has_other_regions = self.has_saved_in_backward = False
        self.choices = iter(log.choices)
        self.inputs: dict[int, Sequence[Tensor]] = {}  # by slot
        self.key_by_slot = {slot: key for key in log.specs for slot in key.saving_slots}

    def take_slot(self) -> tuple[int, Need]:
        """`NO_SLOT` if the call had none in forward, as in a block that only this run fuses."""
        slot, expected = self.slot_count, self.log.unnamed_before
        if slot == len(expected) or self.unnamed_count < expected[slot]:
            return NO_SLOT, Need.NOTHING
        self.slot_count += 1
        if slot in self.key_by_slot:
            return slot, Need.INPUTS
        return slot, Need.SAVED_TENSORS if slot in self.missing else Need.NOTHING

    def region_of(self, backward: Keyed, slots: Sequence[int]) -> tuple[FusedCalls, Name] | None:
        """None if forward needs these calls, and did not fuse them so."""
        key = RegionKey(backward.key, tuple(slots))
        if key in self.log.specs:
            if region := self.log.regions.get(key):
                region.call_inputs = None
        elif any(slot in self.key_by_slot or slot in self.missing for slot in slots):
            self.has_other_regions = True
            return None
        return FusedCalls(slots), key

    def hooks_for(self, name: Name) -> tuple[Pack, Unpack]:
        pack = functools.partial(self._pack, name)
        return marked_like(pack, self.checkpoints_pack), self.unpack

    @never_compiled
    def _pack(self, name: Name, tensor: Tensor) -> Tensor:
        if tensor.requires_grad:
            tensor = tensor.detach()  # or a node that saves its result would keep itself alive
        self.unnamed_count += name is None
        self.has_saved_in_backward |= backward_pass() != self.backward_pass
        if name is None or name in self.missing:
            self._collect(name, [tensor])
        return tensor

    def give_inputs(self, slot: int, inputs: Sequence[Tensor]) -> None:
        """Those of a call that PyTorch makes here, and that forward fused."""
        self.has_other_regions = True
        self.inputs[slot] = inputs
        key = self.key_by_slot[slot]
        if not all(each in self.inputs for each in key.saving_slots):
            return
        given = {each: self.inputs.pop(each) for each in key.saving_slots}
        if region := self.log.regions.get(key):
            places = enumerate(region.slots)
            region.call_inputs = {place: given[each] for place, each in places if each in given}
        with unobserved():
            placeholders = [_placeholder(*spec) for spec in self.log.specs[key]]
        self._collect(key, placeholders)

    def _collect(self, name: Name, tensors: list[Tensor]) -> None:
        self.tensors[name] += tensors
        self.missing[name] -= len(tensors)
        if self.missing[name] <= 0:
            del self.missing[name]
        if self.stops_early and not self.missing:
            raise StopRecomputation

    def choose(self, choice: bool) -> bool:
        return next(self.choices, choice)

    def choose_own_key(self, slot: int, is_wanted: bool) -> bool:
        return slot in self.log.own_key_slots

    def is_past_the_end(self) -> bool:
        """Whether eager's would have stopped by now. Ours goes on until its graphs have run."""
        has_all_slots = self.slot_count == len(self.log.unnamed_before)
        return self.stops_early and has_all_slots and None not in self.missing

    def require_comparable(self) -> None:
        """What a backward pass saves has no name, and depends on the regions that it meets."""
        if self.has_other_regions and self.has_saved_in_backward:
            raise CheckpointError(
                "tritonops: this checkpointed function takes a gradient with create_graph=True, "
                "and a hook or a mode made its recomputation fuse other calls than forward did. "
                "Keep those the same in both runs, or run the function under tritonops.paused()"
            )

    def in_forwards_order(self) -> Iterator[Tensor]:
        """If there are too few or too many, the checkpoint raises its usual error."""
        collected, self.tensors = self.tensors, defaultdict(list)
        each = {name: iter(collected[name]) for name in {None, *self.order}}
        for name in self.order:
            if (tensor := next(each[name], None)) is None:
                return
            yield tensor
        yield from each[None]


Run = ForwardLog | Recomputation
_logs = weakref.WeakSet[ForwardLog]()


def _placeholder(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """It passes the checkpoint's comparison of shapes, and nothing reads it."""
    return torch.empty((), dtype=dtype, device=device).expand(shape)


def _recomputation_of(pack: Pack) -> Recomputation | None:
    method = pack.func if isinstance(pack, functools.partial) else None
    owner = getattr(method, "__self__", None)
    return owner if isinstance(owner, Recomputation) else None


def _log_of(frame: Frame) -> ForwardLog:
    if not isinstance(frame.recompute_fn, ForwardLog):
        frame.recompute_fn = ForwardLog(weakref.ref(frame), frame.recompute_fn, frame.weak_holders)
        _logs.add(frame.recompute_fn)
    return frame.recompute_fn


class SavingContext(NamedTuple):
    """Where the saved-tensor hooks in force put what is saved now."""

    run: Run | None  # that of the innermost hook, if it is a checkpoint's
    is_plain: bool  # inside a recomputation whose forward pass never used tritonops


def present_context() -> SavingContext:
    """Each checkpoint whose forward pass is running is logged from now on."""
    hooks = saving_hooks()
    if hooks and (known := getattr(hooks[0], _CONTEXT, None)):
        return known  # type: ignore[no-any-return]
    packs = [pack for pack, _ in stack_of_saving_hooks()]
    # If forward was logged, our own hook sits directly above the checkpoint's recomputation hook.
    pairs = itertools.zip_longest(packs, packs[1:])
    if any(is_recomputation_hook(pack) and not _recomputation_of(after) for pack, after in pairs):
        return SavingContext(None, is_plain=True)
    runs = [_log_of(frame) if (frame := frame_of(x)) else _recomputation_of(x) for x in packs]
    context = SavingContext(runs[-1] if runs else None, is_plain=False)
    if context.run:
        setattr(packs[-1], _CONTEXT, context)  # a checkpoint's hook is in one stack only
    return context


def as_in_forward(choice: bool) -> bool:
    """For an op that saves other tensors if it chooses otherwise."""
    context = present_context()
    return context.run.choose(choice) if context.run else choice


def around_recomputations(context: Callable[[], AbstractContextManager[None]]) -> None:
    """Have this context entered whenever a checkpoint that exists now is recomputed."""
    for log in list(_logs):
        log.contexts.append(context)
