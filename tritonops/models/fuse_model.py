"""Which of a model's modules are fused, and the way back."""

import fnmatch
import functools
from collections.abc import Iterable

import torch
from torch import nn

from ..report import Report, Tally, all_layers
from ..runtime.device import device_type
from ..runtime.native import observers
from .wrapper import Forward, forward_of

Selector = str | type[nn.Module]


def fuse_model(
    model: nn.Module,
    *,
    include: Iterable[Selector] | Selector | None = None,
    exclude: Iterable[Selector] | Selector = (),
) -> Report:
    """Run a model's memory-bound code on fused kernels from now on. The model changes in place.

    `include` and `exclude` take modules' names, with `*` for anything, and classes or their names.
    Each stands for all that is inside it too.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fuse_model: model must be an nn.Module, got {type(model).__name__}")
    modules = dict(model.named_modules())
    included = modules.keys() if include is None else _selected("include", include, modules)
    excluded = _selected("exclude", exclude, modules)
    _undo(modules.values())
    if device_type():
        observers.prepare()
    tally, vocabularies = Tally(), _vocabularies(modules.values())
    for name, module in modules.items():
        if type(module).forward is nn.Module.forward or isinstance(module, torch.jit.ScriptModule):
            continue
        reason = "excluded" if name in excluded else None if name in included else "not included"
        reason = reason or _holds_weights(module)
        note = f"called as it is: {all_layers(name) or 'the model'}: {reason}"
        if reason and note not in tally.notes:
            tally.notes.append(note)
        Forward(module, name, reason, vocabularies, tally).install()
    return Report(lambda: tally, functools.partial(_undo, list(modules.values())))


def _undo(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        if forward := forward_of(module):
            forward.remove()


def _holds_weights(module: nn.Module) -> str | None:
    """A layer of someone's own, such as a quantised one, may hand its input to any native code."""
    own = *module.parameters(recurse=False), *module.buffers(recurse=False)
    is_leaf = next(module.children(), None) is None
    is_packed = any(x.ndim > 1 and not x.is_floating_point() for x in own)
    is_subclass = any(type(x) not in (nn.Parameter, torch.Tensor) for x in own)
    return "its weights are packed" if is_leaf and (is_packed or is_subclass) else None


def _vocabularies(modules: Iterable[nn.Module]) -> set[int]:
    """The sizes by which a linear layer is known to make logits."""
    sizes = [module.num_embeddings for module in modules if isinstance(module, nn.Embedding)]
    configs = (getattr(module, "config", None) for module in modules)  # Hugging Face's convention
    named = {size for config in configs if type(size := getattr(config, "vocab_size", 0)) is int}
    return {max(sizes, default=0), *named} - {0}


def _selected(
    label: str, selectors: Iterable[Selector] | Selector, modules: dict[str, nn.Module]
) -> set[str]:
    chosen: set[int] = set()
    for selector in [selectors] if isinstance(selectors, str | type) else selectors:
        if not isinstance(selector, str | type):
            raise TypeError(f"fuse_model: {label} takes names and classes, got {selector!r}")
        matches = [module for name, module in modules.items() if _matches(selector, name, module)]
        if not matches and isinstance(selector, str):
            raise ValueError(f"fuse_model: {label} names {selector!r}, and no module is called so")
        chosen.update(id(inner) for module in matches for inner in module.modules())
    return {name for name, module in modules.items() if id(module) in chosen}


def _matches(selector: Selector, name: str, module: nn.Module) -> bool:
    if isinstance(selector, type):
        return isinstance(module, selector)
    is_named = fnmatch.fnmatchcase(name, selector) or fnmatch.fnmatchcase(name, f"*.{selector}")
    return is_named or type(module).__name__ == selector
