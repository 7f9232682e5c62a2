"""How far apart two runs' tensors are, and how much of that rounding explains."""

import math
import statistics
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from .fingerprint import Fingerprint
from .record import Fingerprints, ModulePoint, StepRecord

# Shares of a tensor's norm. Rounding errors add up over a model's layers, so these are many times
# a format's epsilon. A float64 model often computes its norms or its loss in float32.
TOLERANCES = {"float64": 1e-5, "float32": 1e-3, "tf32": 2e-2, "float16": 2e-2, "bfloat16": 1e-1}
_NARROWEST = TOLERANCES["bfloat16"]  # for 8-bit floats too
_SAME = 1e-9  # two sketches of one tensor differ only by the order of float64 sums


class Difference(NamedTuple):
    name: str
    relative: float = 0.0  # the difference's norm, over the plain tensor's. Infinite for a `fault`
    fault: str | None = None
    is_non_finite: bool = False  # in one run only

    def __str__(self) -> str:
        return f"{self.name} {self.fault or f'differs by {self.relative:.1e}'}"


def tolerance_for(formats: Collection[str]) -> tuple[float, str]:
    """That of the least precise format, and the format."""
    tolerances = ((TOLERANCES.get(name, _NARROWEST), name) for name in formats)
    return max(tolerances, default=(TOLERANCES["float32"], "float32"))


def difference_of(
    name: str, plain: Fingerprint, fused: Fingerprint, least_scale: float = 0.0
) -> Difference:
    """Elements count as at least `least_scale` in size."""
    if plain.shape != fused.shape:
        return Difference(name, math.inf, f"has shape {plain.shape} plain and {fused.shape} fused")
    if plain.is_finite != fused.is_finite or bool(plain.nans) != bool(fused.nans):
        is_fused = (bool(fused.nans), not fused.is_finite) > (bool(plain.nans), not plain.is_finite)
        run, bad = ("fused", fused) if is_fused else ("plain", plain)
        fault = f"has {'NaN' if bad.nans else 'inf'} in the {run} run only"
        return Difference(name, math.inf, fault, is_non_finite=True)
    if plain.nans or plain.infinities != fused.infinities:
        return Difference(name)  # both have gone wrong, and need not have in the same elements
    distance = plain.distance_to(fused)
    scale = max(plain.norm, least_scale * math.sqrt(plain.size)) or fused.norm
    return Difference(name, distance / scale if distance else 0.0)


def _least_scale(tensors: Iterable[Fingerprint]) -> float:
    """A sum that cancels, as a bias's gradient before a batch norm does, is all rounding error.

    So it is measured against the tensors around it, and not against itself.
    """
    scales = [x.root_mean_square for x in tensors if x.norm]
    return max(statistics.median_low(scales) / 4, max(scales) / 100) if scales else 0.0


def result_differences(plain: StepRecord, fused: StepRecord) -> list[Difference]:
    """Logits that the fused run never stored are left out."""
    sizes = [x.root_mean_square for x in plain.results.values() if x.size > 1 and x.norm]
    least = min(*sizes, 1.0) / 4 if sizes else 0.0  # a loss may cancel too
    return [
        difference_of(name, x, fused.results[name], least if x.size == 1 else 0.0)
        for name, x in plain.results.items()
        if name in fused.results
    ]


def gradient_differences(plain: StepRecord, fused: StepRecord) -> list[Difference]:
    least = _least_scale(plain.gradients.values())
    differences = []
    for name, known in (plain.gradients | fused.gradients).items():
        label = f"{name}.grad"
        if name in plain.gradients and name in fused.gradients:
            differences.append(difference_of(label, plain.gradients[name], known, least))
        elif known.norm or not known.is_finite:
            run = "fused" if name in plain.gradients else "plain"
            differences.append(Difference(label, math.inf, f"is missing in the {run} run"))
    return differences


def largest(differences: Iterable[Difference]) -> Difference | None:
    return max(differences, key=lambda x: (x.is_non_finite, x.relative), default=None)


def first_unlike(plain: Fingerprints, fused: Fingerprints, tolerance: float = _SAME) -> str | None:
    """The name of a tensor that both runs should have been given. Integers must be equal."""
    for name, x in plain.items():
        allowed = tolerance if x.dtype.is_floating_point else _SAME
        if name in fused and difference_of(name, x, fused[name]).relative > allowed:
            return name
    return None


def first_diverging(
    plain: Mapping[ModulePoint, Fingerprint],
    fused: Mapping[ModulePoint, Fingerprint],
    tolerance: float,
) -> tuple[ModulePoint, Difference] | None:
    for point, x in plain.items():
        # A module that runs by chunks calls those inside it on other shapes.
        if point in fused and fused[point].shape == x.shape:
            difference = difference_of(f"its {point.what}", x, fused[point])
            if difference.fault or difference.relative > tolerance:
                return point, difference
    return None
