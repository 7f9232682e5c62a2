"""A kilobyte that stands for a tensor of any size, and from which differences can be estimated."""

import dataclasses
import functools
import math
import random
from array import array
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.parameter import is_lazy

from ...compat.tensors import materialise
from ...runtime.torch_state import unobserved

BUCKETS = 128  # an estimate's standard error is then 6% of the difference
BLOCK = 2**20  # elements that are widened to float64 at a time
_SHIFTS = 2**16  # each block takes its signs from another offset in one table


class Fingerprint(NamedTuple):
    """`sketch` is a count sketch: each finite element is added to one bucket, with a fixed sign.

    Unlike a sample, it changes whichever element changes.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    sketch: Sequence[float]
    norm: float  # of the finite elements
    nans: int
    infinities: int

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_finite(self) -> bool:
        return not self.nans and not self.infinities

    @property
    def root_mean_square(self) -> float:
        return self.norm / math.sqrt(self.size)

    def distance_to(self, other: "Fingerprint") -> float:
        """An estimate of the norm of the two tensors' difference."""
        return math.dist(self.sketch, other.sketch)


def named_tensors(name: str, value: object) -> Iterator[tuple[str, Tensor]]:
    """Those in a result or in arguments, each with the expression that reaches it."""
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from named_tensors(f"{name}[{key!r}]", item)
    elif isinstance(value, list | tuple):
        for index, item in enumerate(value):
            yield from named_tensors(f"{name}[{index}]", item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from named_tensors(f"{name}.{field.name}", getattr(value, field.name, None))


def fingerprint_of(tensor: Tensor) -> Fingerprint | None:
    """None if it has no values that can be read now."""
    if is_lazy(tensor) or (tensor.is_cuda and torch.cuda.is_current_stream_capturing()):
        return None
    materialise(tensor)  # in the thread's own state, as any other reader would
    with unobserved():
        values = _dense_values(tensor)
        if values is None:
            return None
        sums = _sums_of(values).tolist()
    *sketch, squares, nans, infinities = sums
    shape, norm = tuple(values.shape), math.sqrt(squares)
    return Fingerprint(shape, tensor.dtype, array("d", sketch), norm, int(nans), int(infinities))


def _dense_values(tensor: Tensor) -> Tensor | None:
    if flatten := getattr(tensor, "__tensor_flatten__", None):  # a DTensor, or one of torchao's
        return _dense_values(getattr(tensor, flatten()[0][0]))
    if tensor.is_meta or tensor.is_nested or tensor.is_quantized or not tensor.numel():
        return None
    values = tensor.detach().to_dense()
    return torch.view_as_real(values.resolve_conj()) if values.is_complex() else values


def _sums_of(values: Tensor) -> Tensor:
    """The buckets, the sum of squares, and the counts of NaN and inf."""
    signs = _signs()[: values.numel() + _SHIFTS].to(values.device)
    shifts = random.Random(0)
    sums = torch.zeros(BUCKETS + 3, dtype=torch.float64, device=values.device)
    for block in values.reshape(-1).split(BLOCK):
        wide = block.double()
        finite = wide.nan_to_num(0.0, 0.0, 0.0)
        signed = finite * signs.narrow(0, shifts.randrange(_SHIFTS), len(block))
        padded = functional.pad(signed, (0, -len(block) % BUCKETS))
        sums[:BUCKETS] += padded.view(-1, BUCKETS).sum(0)
        sums[BUCKETS:] += torch.stack([finite.dot(finite), wide.isnan().sum(), wide.isinf().sum()])
    return sums


@functools.cache
def _signs() -> Tensor:
    """On the host, so that they add nothing to a GPU's peak."""
    generator = torch.Generator("cpu").manual_seed(0)
    bits = torch.randint(2, (BLOCK + _SHIFTS,), generator=generator, dtype=torch.int8, device="cpu")
    return 2 * bits - 1
