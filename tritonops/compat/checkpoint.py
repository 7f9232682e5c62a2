"""The inside of `torch.utils.checkpoint`, without `use_reentrant`."""

import functools
from collections.abc import Callable, Generator
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils import checkpoint

Pack = Callable[[Tensor], object]
Unpack = Callable[[object], Tensor]
# A checkpoint's own work. It stops once, and its caller makes the forward pass meanwhile.
CheckpointGenerator = Generator[None, None, None]
_Pack = TypeVar("_Pack", bound=Pack)

Frame = checkpoint._CheckpointFrame  # one call of `checkpoint`
StopRecomputation = checkpoint._StopRecomputationError
CheckpointError = checkpoint.CheckpointError
SELECTIVE_MODES = checkpoint._CachingTorchDispatchMode, checkpoint._CachedTorchDispatchMode


def wrap_generator(wrapper: Callable[..., CheckpointGenerator]) -> None:
    """From now on `wrapper(original, function, ...)` gives each checkpoint's generator.

    `function` is called there only to recompute.
    """
    name = "_checkpoint_without_reentrant_generator"
    if hasattr(checkpoint, f"{name}_impl"):  # in torch 2.14
        name += "_impl"
    setattr(checkpoint, name, functools.partial(wrapper, getattr(checkpoint, name)))


def saving_hooks() -> tuple[Pack, Unpack] | None:
    """The saved-tensor hooks that are in force."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def stack_of_saving_hooks() -> list[tuple[Pack, Unpack]]:
    """Outermost first. PyTorch shows only the top one, so this takes each off and puts it back."""
    stack = list[tuple[Pack, Unpack]]()
    while hooks := saving_hooks():
        stack.insert(0, hooks)
        torch._C._autograd._pop_saved_tensors_default_hooks()
    for pack, unpack in stack:
        torch._C._autograd._push_saved_tensors_default_hooks(pack, unpack)
    return stack


def is_recomputation_hook(pack: Pack) -> bool:
    return str(getattr(pack, "__qualname__", "")).startswith("_recomputation_hook.")


def frame_of(pack: Pack) -> Frame | None:
    """The checkpoint whose forward pass has this hook. None if it is not as we know it."""
    if not getattr(pack, "__qualname__", "").startswith("_checkpoint_hook."):
        return None
    captured = [cell.cell_contents for cell in getattr(pack, "__closure__", None) or ()]
    frame = next((value for value in captured if isinstance(value, Frame)), None)
    fields = "recompute_fn", "weak_holders", "early_stop"
    return frame if all(hasattr(frame, name) for name in fields) else None


def marked_like(pack: _Pack, checkpoints_pack: Pack) -> _Pack:
    """From torch 2.14 on, a selective checkpoint looks past the hooks that have these marks."""
    marks = vars(checkpoints_pack)
    if "_user_hooks" in marks:
        vars(pack).update(_checkpoint_internal=True, _user_hooks=marks["_user_hooks"])
    return pack
