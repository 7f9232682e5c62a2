"""Which of a model's modules are fused, and the way back."""

import fnmatch
import functools
import weakref
from collections.abc import Collection, Iterable

import torch
from torch import nn

from ..fusion.policies.model import model_policy
from ..progress import Stopwatch
from ..report import Report, Tally, all_layers
from .peak.measure import PeakMeter
from .wrapper import STEPS, Forward, forward_of

Selector = str | type[nn.Module]
_ONE_CALL = {
    x.forward for x in (nn.Module, nn.Identity, nn.Embedding, nn.Conv1d, nn.Conv2d, nn.Conv3d)
}


def fuse_model(
    model: nn.Module,
    *,
    include: Iterable[Selector] | Selector | None = None,
    exclude: Iterable[Selector] | Selector = (),
    chunk: Iterable[Selector] | Selector = (),
) -> Report:
    """Run a model's memory-bound code on fused kernels from now on. The model changes in place.

    `include` and `exclude` take modules' names, with `*` for anything, and classes or their names.
    Each stands for all that is inside it too.

    `chunk` takes the same, for modules that go row by row, such as MLPs with quantised layers. Each
    is called once for each chunk of a large input's rows, and again in backward, to save memory.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"fuse_model: model must be an nn.Module, got {type(model).__name__}")
    modules = dict(model.named_modules())
    included = modules.keys() if include is None else _selected("include", include, modules)
    excluded = _selected("exclude", exclude, modules)
    chunked = _matching("chunk", chunk, modules)
    _undo(modules.values())
    stopwatch = Stopwatch()
    model_policy()  # which waits for the C++ module
    tally, vocabularies = Tally(), _vocabularies(modules.values())
    for name, module in modules.items():
        if isinstance(module, torch.jit.ScriptModule):
            continue
        if name not in chunked and _has_nothing_to_fuse(module, vocabularies):
            continue
        reason = "excluded" if name in excluded else None if name in included else "not included"
        note = f"called as it is: {all_layers(name) or 'the model'}: {reason}"
        if reason and note not in tally.notes:
            tally.notes.append(note)
        Forward(module, name, reason, vocabularies, tally, name in chunked).install()
    undo = functools.partial(_undo, weakref.WeakSet(modules.values()))
    return Report(tally.up_to_date, undo, PeakMeter(model), stopwatch)


def _undo(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        if forward := forward_of(module):
            forward.remove()


def _has_nothing_to_fuse(module: nn.Module, vocabularies: Collection[int]) -> bool:
    """Such modules are half of a model's, and standing in for a `forward` costs host time."""
    forward = type(module).forward
    is_plain_linear = forward is nn.Linear.forward and module.out_features not in vocabularies
    has_own = "forward" in vars(module) or any(hasattr(type(module), name) for name in STEPS)
    return not has_own and (forward in _ONE_CALL or is_plain_linear)


def _vocabularies(modules: Iterable[nn.Module]) -> set[int]:
    """The sizes by which a linear layer is known to make logits."""
    sizes = [module.num_embeddings for module in modules if isinstance(module, nn.Embedding)]
    configs = (getattr(module, "config", None) for module in modules)  # Hugging Face's convention
    named = {size for config in configs if type(size := getattr(config, "vocab_size", 0)) is int}
    return {max(sizes, default=0), *named} - {0}


def _selected(
    label: str, selectors: Iterable[Selector] | Selector, modules: dict[str, nn.Module]
) -> set[str]:
    """The names of the modules that match, and of all those inside them."""
    matches = (modules[name] for name in _matching(label, selectors, modules))
    chosen = {id(inner) for module in matches for inner in module.modules()}
    return {name for name, module in modules.items() if id(module) in chosen}


def _matching(
    label: str, selectors: Iterable[Selector] | Selector, modules: dict[str, nn.Module]
) -> set[str]:
    names = set[str]()
    for selector in [selectors] if isinstance(selectors, str | type) else selectors:
        if not isinstance(selector, str | type):
            raise TypeError(f"fuse_model: {label} takes names and classes, got {selector!r}")
        matches = [name for name, module in modules.items() if _matches(selector, name, module)]
        if not matches and isinstance(selector, str):
            raise ValueError(f"fuse_model: {label} names {selector!r}, and no module is called so")
        names.update(matches)
    return names


def _matches(selector: Selector, name: str, module: nn.Module) -> bool:
    if isinstance(selector, type):
        return isinstance(module, selector)
    is_named = fnmatch.fnmatchcase(name, selector) or fnmatch.fnmatchcase(name, f"*.{selector}")
    return is_named or type(module).__name__ == selector
