"""The generic elementwise kernel."""

import triton
import triton.language as tl

from .casts import apply_lazy_bits, as_parts, convert, decode, encode, round_to
from .tiles import (
    load_tile,
    places_of,
    repeat,
    store_tile,
    tail_of,
    tile_of,
    to_tile_order,
    vectors,
)


@triton.jit
def read(operands, tile, TILING: tl.constexpr, SPEC: tl.constexpr):
    """An argument of the scalar function: a tensor, or a pair of them for a complex number."""
    operand = operands[0 if SPEC.operand < 0 else SPEC.operand]
    if SPEC.format is None and SPEC.walk is not None:
        value = (places_of(tile, TILING, TILING.walks[SPEC.walk]),)
    elif SPEC.format is None:
        value = as_parts(operand)
    else:
        if SPEC.walk is None:
            stored = (tl.load(operand),)
            if SPEC.format.parts == 2:
                stored = stored + (tl.load(operand + 1),)
        else:
            stored = load_tile(operand, tile, TILING, TILING.walks[SPEC.walk], SPEC.format.parts)
        value = decode(apply_lazy_bits(stored, SPEC), SPEC.format)
    value = convert(round_to(value, SPEC.rounded_to), SPEC.arrives_as)
    return value if len(value) == 2 else value[0]


@triton.jit
def write(operands, result, tile, TILING: tl.constexpr, SPEC: tl.constexpr):
    value = round_to(as_parts(result), SPEC.rounded_to)
    stored = apply_lazy_bits(encode(value, SPEC.format), SPEC)
    store_tile(operands[SPEC.operand], stored, tile, TILING, TILING.walks[SPEC.walk])


@triton.jit
def apply(operands, tile, FN: tl.constexpr, JOB: tl.constexpr, TILING: tl.constexpr):
    values = ()
    for n in tl.static_range(len(JOB.inputs)):
        values = values + (read(operands, tile, TILING, JOB.inputs[n]),)
    results = FN(*values)
    if JOB.results == 1:
        tl.static_assert(
            JOB.is_complex or not isinstance(results, tl.tuple),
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
def apply_as(
    program, operands, geometry, FN: tl.constexpr, JOB: tl.constexpr, TILING: tl.constexpr
):
    apply(operands, tile_of(program, geometry, TILING), FN, JOB, TILING)
    if TILING.tail is not None:  # noqa: SIM102 - decided at compile time, the next at run time
        if program == 0:
            apply(operands, tail_of(geometry, TILING), FN, JOB, TILING.tail)


@triton.jit
def pointwise(operands, geometry, FN: tl.constexpr, JOB: tl.constexpr, TILING: tl.constexpr):
    """Each program applies FN to one tile, and the first also to a ragged tail."""
    apply_as(tl.program_id(0), operands, geometry, FN, JOB, TILING)


@triton.jit
def between(values, FIRST: tl.constexpr, END: tl.constexpr):
    kept = ()
    for n in tl.static_range(FIRST, END):
        kept = kept + (values[n],)
    return kept


@triton.jit
def apply_part(program, operands, geometry, FN: tl.constexpr, PART: tl.constexpr):
    own = between(operands, PART.first_operand, PART.end_operand)
    slots = between(geometry, PART.first_slot, PART.end_slot)
    apply_as(program, own, slots, FN, PART.job, PART.tiling)


@triton.jit
def pointwise_parts(operands, geometry, FN: tl.constexpr, PARTS: tl.constexpr):
    """Each program does what `pointwise` would for the part that it falls in."""
    program = tl.program_id(0)
    for n in tl.static_range(len(PARTS.each)):
        if (geometry[n] <= program) & (program < geometry[n + 1]):
            apply_part(program - geometry[n], operands, geometry, FN, PARTS.each[n])


@triton.jit
def member_of(tables, counts, ROWS: tl.constexpr):
    """This program's operands and geometry, and its first tile and the one after its last."""
    program, members = tl.program_id(0), counts[0]
    SIZE: tl.constexpr = 2 + ROWS.geometry
    facts = tables[0] + members * len(ROWS.operands)
    member = tl.load((facts + members * SIZE).to(tl.pointer_type(tl.int32)) + program)
    facts += member * SIZE
    geometry = ()
    for n in tl.static_range(2, SIZE):
        geometry = geometry + (tl.load(facts + n).to(ROWS.index),)
    operands, cells = (), tables[0] + member * len(ROWS.operands)
    for n in tl.static_range(len(ROWS.operands)):
        operands = operands + (from_cell(cells + n, ROWS.operands[n]),)
    first = (program - tl.load(facts).to(tl.int32)) * ROWS.tiles
    end = tl.minimum(first + ROWS.tiles, tl.load(facts + 1).to(tl.int32))
    return operands, geometry, first, end


@triton.jit
def pointwise_list(
    tables, counts, FN: tl.constexpr, JOB: tl.constexpr, TILING: tl.constexpr, ROWS: tl.constexpr
):
    """Each program applies FN to a few tiles of one member of a list. See `tables`."""
    operands, geometry, first, end = member_of(tables, counts, ROWS)
    for tile in range(first, end):
        apply(operands, tile_of(tile, geometry, TILING), FN, JOB, TILING)
    if TILING.tail is not None:  # noqa: SIM102
        if first == 0:
            apply(operands, tail_of(geometry, TILING), FN, JOB, TILING.tail)


@triton.jit
def terms_of(operands, tile, FN: tl.constexpr, SPEC: tl.constexpr, TILING: tl.constexpr):
    WALK: tl.constexpr = TILING.walks[SPEC.walk]
    _, _, inside = vectors(tile, TILING, WALK, True)
    inside = to_tile_order(repeat(inside, WALK.width), WALK)
    return tl.where(inside, FN(read(operands, tile, TILING, SPEC)), 0)


@triton.jit
def summed_list(
    tables, counts, FN: tl.constexpr, SPEC: tl.constexpr, TILING: tl.constexpr, ROWS: tl.constexpr
):
    """Each program stores the sum of FN over a few tiles of one member of a list."""
    operands, geometry, first, end = member_of(tables, counts, ROWS)
    terms = terms_of(operands, tile_of(first, geometry, TILING), FN, SPEC, TILING)
    for tile in range(first + 1, end):
        terms += terms_of(operands, tile_of(tile, geometry, TILING), FN, SPEC, TILING)
    total = tl.sum(terms)
    if TILING.tail is not None:  # noqa: SIM102
        if first == 0:
            total += tl.sum(terms_of(operands, tail_of(geometry, TILING), FN, SPEC, TILING.tail))
    tl.store(operands[0] + first // ROWS.tiles, total)


@triton.jit
def from_cell(address, CELL: tl.constexpr):
    bits = tl.load(address)
    DTYPE: tl.constexpr = CELL.dtype
    if CELL.alignment > 0:
        return tl.multiple_of(bits.to(tl.pointer_type(DTYPE)), tl.constexpr(CELL.alignment))
    elif DTYPE.is_floating():
        return bits.to(tl.float64, bitcast=True).to(DTYPE)
    else:
        return bits
