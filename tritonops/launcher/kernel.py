"""The generic elementwise kernel."""

import triton
import triton.language as tl

from .casts import apply_lazy_bits, as_parts, convert, decode, encode
from .tiles import load_tile, store_tile, tail_of, tile_of


@triton.jit
def read(operands, tile, TILING: tl.constexpr, SPEC: tl.constexpr, COMMON: tl.constexpr):
    """An argument of the scalar function: a tensor, or a pair of them for a complex number."""
    operand = operands[SPEC.operand]
    if SPEC.format is None:
        value = as_parts(operand)
    else:
        if SPEC.walk is None:
            stored = (tl.load(operand),)
            if SPEC.format.parts == 2:
                stored = stored + (tl.load(operand + 1),)
        else:
            stored = load_tile(operand, tile, TILING, TILING.walks[SPEC.walk], SPEC.format.parts)
        value = decode(apply_lazy_bits(stored, SPEC), SPEC.format)
    if SPEC.rounded_to is not None:
        value = decode(encode(value, SPEC.rounded_to), SPEC.rounded_to)
    value = convert(value, COMMON)
    return value if COMMON.parts == 2 else value[0]


@triton.jit
def write(operands, result, tile, TILING: tl.constexpr, SPEC: tl.constexpr):
    value = as_parts(result)
    if SPEC.rounded_to is not None:
        value = decode(encode(value, SPEC.rounded_to), SPEC.rounded_to)
    stored = apply_lazy_bits(encode(value, SPEC.format), SPEC)
    store_tile(operands[SPEC.operand], stored, tile, TILING, TILING.walks[SPEC.walk])


@triton.jit
def apply(operands, tile, FN: tl.constexpr, JOB: tl.constexpr, TILING: tl.constexpr):
    values = ()
    for n in tl.static_range(len(JOB.inputs)):
        values = values + (read(operands, tile, TILING, JOB.inputs[n], JOB.common),)
    results = FN(*values)
    if JOB.results == 1:
        tl.static_assert(
            JOB.common.parts == 2 or not isinstance(results, tl.tuple),
            "the function returns several values: say how many with outputs=",
        )
        results = (results,)
    tl.static_assert(
        not isinstance(results, tl.tensor) and len(results) == JOB.results,
        "the function must return as many values as outputs= says",
    )
    if JOB.needs_barrier:
        tl.debug_barrier()
    for n in tl.static_range(len(JOB.outputs)):
        write(operands, results[JOB.kept[n]], tile, TILING, JOB.outputs[n])


@triton.jit
def pointwise(operands, geometry, FN: tl.constexpr, JOB: tl.constexpr, TILING: tl.constexpr):
    """Each program applies FN to one tile, and the first also to a ragged tail."""
    apply(operands, tile_of(tl.program_id(0), geometry, TILING), FN, JOB, TILING)
    if TILING.tail is not None:  # noqa: SIM102 - decided at compile time, the next at run time
        if tl.program_id(0) == 0:
            apply(operands, tail_of(geometry, TILING), FN, JOB, TILING.tail)
