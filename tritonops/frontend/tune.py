"""Time each kernel's candidates on this GPU, and keep the winners."""

import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from ..compiler.codegen.variant import Variant
from ..runtime import loading
from ..runtime.device import device_type, drivers, selected, target_of
from ..runtime.loading import LoadedKernel
from ..runtime.winners import candidates, keep_winners, key_of
from .fuse import fuse

MARGIN = 0.98  # of the rules' own time, which a candidate must beat. Less is noise


class _Sample(NamedTuple):
    """A kernel's largest launch, with its tensors' storages copied to the host."""

    kernel: LoadedKernel
    programs: int
    arguments: list[object]


def tune(script: Sequence[str] = ()) -> str | None:
    """Run a script, or else common norms and activations, and tune the kernels that it launches."""
    if device_type() is None:
        return "tritonops tune: there is no GPU"
    if script and not Path(script[0]).is_file():
        return f"tritonops tune: {script[0]} is not a file"
    samples, winners = _samples(script), dict[torch.device, dict[str, str]]()
    for n, sample in enumerate(samples, 1):
        kernel = sample.kernel
        winners.setdefault(kernel.device, {})[key_of(kernel.variant)] = _fastest(sample)
        bar = "#" * (30 * n // len(samples))
        print(f"\r[{bar:30}] {n} of {len(samples)} kernels", end="", file=sys.stderr, flush=True)
    print("" if samples else "tritonops tune: no kernel ran that has candidates", file=sys.stderr)
    for device, own in winners.items():
        better = sum(map(bool, own.values()))
        print(f"{better} of {len(own)} kernels gain. Kept in {keep_winners(device, own)}")
    return None


def _samples(script: Sequence[str]) -> list[_Sample]:
    samples: dict[tuple[Variant, torch.device], _Sample] = {}

    def keep_largest(kernel: LoadedKernel, programs: int, arguments: Sequence[object]) -> None:
        key = kernel.variant, kernel.device
        known = samples.get(key)
        if candidates(*key) and (not known or programs > 2 * known.programs):
            samples[key] = _Sample(kernel, programs, [_copied(x, "cpu") for x in arguments])

    with loading.sampling(keep_largest):
        if script:
            run_script(script)
        else:
            _common_calls()
    return list(samples.values())


def run_script(script: Sequence[str]) -> None:
    """As `python script.py arguments` would."""
    argv, path = sys.argv, sys.path
    sys.argv = list(script)
    sys.path = [str(Path(script[0]).parent), *path]
    try:
        runpy.run_path(script[0], run_name="__main__")
    except SystemExit as ending:
        if ending.code:
            raise
    finally:
        sys.argv, sys.path = argv, path


def _copied(argument: object, device: torch.device | str) -> object:
    """Timing repeats a kernel, which must not write the script's own tensors again."""
    if not isinstance(argument, Tensor):
        return argument
    storage = torch.empty(0, dtype=torch.uint8, device=argument.device)
    copy = storage.set_(argument.untyped_storage()).to(device, copy=True).untyped_storage()
    layout = argument.storage_offset(), argument.shape, argument.stride()
    return torch.empty(0, dtype=argument.dtype, device=device).set_(copy, *layout)


def _fastest(sample: _Sample) -> str:
    """A candidate's name, or none."""
    kernel, programs, device = sample.kernel, sample.programs, sample.kernel.device
    arguments = [_copied(x, device) for x in sample.arguments]

    def time_of(variant: Variant) -> float:
        fitted = loading.fit_to_grid(variant, programs, target_of(device))
        own = loading.load_as_it_is(fitted, device, kernel.index)
        timer = drivers.active.get_benchmarker()
        return float(timer(lambda: own.launch(programs, arguments), quantiles=(0.5, 0.2, 0.8))[0])

    with selected(kernel.index):
        times = {"": MARGIN * time_of(kernel.variant)}
        times |= {name: time_of(x) for name, x in candidates(kernel.variant, device).items()}
    return min(times, key=times.__getitem__)


def _common_calls() -> None:
    for width in (768, 1024, 2048, 4096):
        x, other = torch.randn(2, 8192, width, dtype=torch.bfloat16, device=device_type())
        x, other, weight = (t.clone().requires_grad_() for t in (x, other, x[0]))
        for function, args in (
            (F.rms_norm, (x, [width], weight)),
            (F.layer_norm, (x, [width], weight, weight + 1)),
            (F.softmax, (x, -1)),
            (F.gelu, (x,)),
            (lambda gate, up: F.silu(gate) * up, (x, other)),
        ):
            fuse(function)(*args).backward(other.detach())
