"""What would lower a peak. Each rule gives the bytes that it bears on, and a line of advice."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence

from .timeline import ACTIVATIONS, GRADIENTS, RECOMPUTED, STATE, STEP, TEMPORARIES, Allocation

LEAST_SHARE = 0.15  # of the peak
_STORED_LOGITS = "its logits were stored"
_BY_CHUNKS = "by chunks of rows"
_MLP = re.compile(r"(mlp|ffn|feed_?forward)$", re.IGNORECASE)


def advice_for(
    alive: Sequence[Allocation],
    classes: Mapping[str, str],
    fused: Iterable[tuple[str, str]],
    left: Iterable[tuple[str, str, str]],
    is_training: bool,
) -> tuple[str, ...]:
    """Largest first."""
    found = [*_on_the_optimiser(alive), *_on_logits(alive, left)]
    if not any(op.endswith(_BY_CHUNKS) for _, op in fused):
        found += _on_mlps(alive, classes)
    found += _on_checkpoints(alive) if is_training else []
    least = LEAST_SHARE * sum(x.size for x in alive)
    return tuple(line for size, line in sorted(found, reverse=True) if size > least)


def _on_checkpoints(alive: Sequence[Allocation]) -> Iterator[tuple[int, str]]:
    saved = [x for x in alive if x.kind == ACTIVATIONS]
    size = sum(x.size for x in saved if not x.made_in.checkpoint and _is_in_a_layer(x.module))
    yield size, f"The layers save {size:,} bytes for backward. Turn on gradient checkpointing."
    # What outlives one checkpoint is the input of the next.
    size = sum(x.size for x in saved if x.made_in.checkpoint)
    remedy = "Offload them to the host, as with offload=True in transformers."
    yield size, f"The checkpoints' inputs take {size:,} bytes. {remedy}"


def _is_in_a_layer(module: str | None) -> bool:
    return module is not None and any(part.isdigit() for part in module.split("."))


def _on_the_optimiser(alive: Sequence[Allocation]) -> Iterator[tuple[int, str]]:
    size = sum(x.size for x in alive if x.kind == STATE and not x.is_8_bit)
    yield size, f"The optimiser's state takes {size:,} bytes. Use an 8-bit optimiser."
    size = sum(x.size for x in alive if x.kind in (GRADIENTS, STATE))
    remedy = "Train fewer weights, as with LoRA."
    yield size, f"Gradients and optimiser state take {size:,} bytes. {remedy}"
    size = sum(x.size for x in alive if x.kind == TEMPORARIES and x.made_in.phase == STEP)
    remedy = "Use one from tritonops.optim, or fused=True."
    yield size, f"The optimiser's temporaries take {size:,} bytes. {remedy}"


def _on_mlps(alive: Sequence[Allocation], classes: Mapping[str, str]) -> Iterator[tuple[int, str]]:
    sizes = Counter[str]()
    for x in alive:
        if x.kind in (TEMPORARIES, RECOMPUTED) and (mlp := _mlp_around(x.module or "", classes)):
            sizes[mlp] += x.size
    for mlp, size in sizes.items():
        remedy = f'From 4,096 rows, fuse_model(model, chunk="{mlp}") runs it by chunks.'
        yield size, f"{mlp} needs {size:,} bytes while it runs. {remedy}"


def _mlp_around(module: str, classes: Mapping[str, str]) -> str | None:
    """As a selector. Only a name tells that a module takes each row alone, as chunks require."""
    parts = module.split(".") if module else []
    for part, name in zip(parts, itertools.accumulate(parts, "{}.{}".format), strict=True):
        for selector in (part, classes.get(name, "")):
            if _MLP.search(selector):
                return selector
    return None


def _on_logits(
    alive: Sequence[Allocation], left: Iterable[tuple[str, str, str]]
) -> Iterator[tuple[int, str]]:
    # Logits are allocated where they are read, and their gradients in the loss's backward.
    passing = (x for x in alive if x.kind in (ACTIVATIONS, TEMPORARIES) and x.made_in.phase != STEP)
    outside_layers = sum(x.size for x in passing if not _is_in_a_layer(x.module))
    for head, _, reason in left:
        if reason.startswith(_STORED_LOGITS):
            remedy = "A loss that takes them row by row needs only a chunk at a time."
            yield outside_layers, f"{head or 'the model'}: {reason}. {remedy}"
