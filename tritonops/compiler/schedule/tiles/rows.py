"""Tiles for a kernel that reduces rows, or sums them up."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ....sizes import gcd
from ....strides import coalesce
from ...ir.tiles import (
    INT32_MAX,
    VECTOR_BYTES,
    Axis,
    GpuSizes,
    Grid,
    Groups,
    RowTiling,
    RowWalk,
    Stream,
)
from .tiling import Slots, is_flat

RESIDENT_COLS = 16384  # the longest row that stays in registers
SUMMED_COLS = 8192  # the same, while sums down the columns build up
LARGEST_TILE = 32768  # of a row that is looped over. Its program fills a multiprocessor
KEPT_LENGTH = 256  # of a row whose statistics are saved for backward. A shorter one's cost more
PEELED_COLS = 256  # beyond which an unaligned row's middle is worth finding
PIECE_COUNTS = 3, 5
LEAST_PIECE = 32  # columns
SHORT_PIECES = 8  # of a short row that has no vectors
MANY_ROWS = 16384  # from which those are worth the longer compilation
LONG_BODY = 150  # steps for each element. A thread's code has them once for each of its elements
SHORT_BODY = 32  # the same, for a kernel that must do with few registers
ROWS_A_SHARE = 24  # with fewer, partial sums would add a tenth to the bytes of 16-bit rows


class Operand(NamedTuple):
    stream: Stream  # over the kernel's axes
    by_row: bool
    by_col: bool
    factors: tuple[int, ...] = ()  # of the indices that it is gathered at, or of its share's number
    is_scattered: bool = False  # such an index changes along the row


def _power_of(base: int, least: int) -> int:
    """The least that is no less. `base` is a power of two."""
    return 1 << _rounded_up((max(least, 1) - 1).bit_length(), base.bit_length() - 1)


def _rounded_up(count: int, unit: int) -> int:
    return -(-count // unit) * unit


def share_of(
    count: int, length: int, is_outer: bool, is_used_along: bool, gpu: GpuSizes
) -> int | None:
    """How many of each of `count` reductions' elements one program takes, unless it takes all.

    `is_outer` if neighbours in memory go to different results. `is_used_along` if each result
    goes back into its own elements, which sharing would have to read again.
    """
    if not is_outer:
        if length <= 2**17 or 10 * count >= 9 * gpu.multiprocessors:
            return None
        return _rounded_up(-(-length // (8 * gpu.multiprocessors // count)), 8192)
    if (length <= 4096 or count >= 4096) if is_used_along else length < 64:
        return None
    # Whole waves, since the programs are few and long.
    programs = -(
        -gpu.multiprocessors * _summing_programs(length, gpu) // -(-count // RESIDENT_COLS)
    )
    return max(-(-length // programs), _summing_tile_rows(length, count, gpu), 4)


def share_of_a_group(groups: int, count: int, length: int, gpu: GpuSizes) -> int | None:
    """The same for the rows of each of some groups, unless those would fill its tiles badly."""
    rows = groups * length
    if count > SUMMED_COLS or length < max(4 * _summing_tile_rows(rows, count, gpu), ROWS_A_SHARE):
        return None
    ungrouped = share_of(count, rows, True, False, gpu) or length
    return -(-length // max(length // ungrouped, 1))


def _summing_tile_rows(rows: int, count: int, gpu: GpuSizes) -> int:
    return SUMMED_COLS // _summing_programs(rows, gpu) // _power_of(2, count)


def _summing_programs(rows: int, gpu: GpuSizes) -> int:
    """On a multiprocessor, whose registers they divide. Of two, one loads while one reduces."""
    return 2 if rows >= 2 * gpu.multiprocessors * ROWS_A_SHARE else 1


class RowNeeds(NamedTuple):
    passes: int  # over each row. 0 if nothing is reduced along it
    rows_a_share: int | None = None
    cols_a_share: int | None = None
    reach: int = 0  # of any offset
    is_ordered: bool = False  # as for a scan, which must meet each row's elements in turn
    held: int = 0  # values for each element that wait in registers for a reduction
    group: int = 0  # see `Share`
    accumulators: int = 1  # the most that one of its reductions has
    steps: int = 0  # that are computed for each element

    @property
    def is_heavy(self) -> bool:
        return self.held > 7  # times a thread's 16 elements, which would leave it no registers


def lay_out_rows(
    sizes: Sequence[int],
    cols: Sequence[int],
    operands: Sequence[Operand],
    needs: RowNeeds,
    gpu: GpuSizes,
) -> tuple[RowTiling, Grid]:
    in_memory = [n for n, each in enumerate(operands) if each.stream.itemsize]
    leader = max(in_memory, key=lambda n: _extent(sizes, operands[n]))
    lead = [abs(stride) or math.inf for stride in operands[leader].stream.strides]
    others = [axis for axis in range(len(sizes)) if axis not in cols]
    in_order = range(len(sizes), 0, -1) if needs.group else lead
    row_sizes, down = _line(sizes, others, operands, in_order)
    col_sizes, along = _line(sizes, cols, operands, lead)
    count, length = math.prod(row_sizes), math.prod(col_sizes)
    is_shared = bool(needs.rows_a_share or needs.cols_a_share)
    transposed = (
        needs.passes > 0
        and not is_shared
        and min(lead[a] for a in cols) > min((lead[a] for a in others), default=math.inf)
    )

    large = [
        each.stream for each in operands if each.stream.itemsize and each.by_row and each.by_col
    ]
    width = VECTOR_BYTES // max(min((stream.itemsize for stream in large), default=4), 2)
    is_segmented = len(col_sizes) > 1 and not transposed  # as a channel is, in a batch of images
    if is_segmented:  # which have no one middle to find, but may suit narrower vectors
        width = gcd(width, col_sizes[0])
    sides = (row_sizes, down, along) if transposed else (col_sizes, along, down)
    widths = [_width(each, width, sides[1][n], sides[2][n]) for n, each in enumerate(operands)]
    may_peel = not (transposed or needs.rows_a_share or needs.is_ordered) and len(col_sizes) == 1
    is_aligned = not sides[0][0] % width and (widths[leader] > 1 or along[leader].strides != (1,))
    is_peeled = (
        may_peel and not is_aligned and length > PEELED_COLS and along[leader].strides == (1,)
    )
    is_peeled &= not operands[leader].factors or bool(needs.cols_a_share)
    if is_peeled:
        widths = [
            _width(each, width, along[n], down[n], down[leader]) for n, each in enumerate(operands)
        ]
        is_peeled = widths[leader] > 1
    if not is_peeled and not is_aligned:
        width, widths = 1, [1] * len(operands)

    heft = sum(max(stream.itemsize // 4, 1) for stream in large)
    form = _RowForm(count, length, width, heft, transposed, is_peeled, is_segmented)
    block_rows, block_cols, is_looped, pieces, threads = _choose_tile(form, needs, gpu)
    row_step, col_step = needs.rows_a_share or block_rows, needs.cols_a_share or length
    if not needs.passes and not needs.cols_a_share and pieces == 1:
        col_step = length if is_looped and count >= 128 else block_cols * (8 if is_looped else 1)
    across = -(-length // col_step)
    reaches = needs.reach, count + row_step + 2 * block_rows, length + col_step + block_cols
    # Their `max` would make the plan depend on which of them is the largest.
    slots = Slots(32 if all(reach <= INT32_MAX - LARGEST_TILE for reach in reaches) else 64)

    def axis(sizes: Sequence[int], block: int, step: int) -> Axis:
        whole = slots.add_axis(sizes, block, math.prod(sizes))
        return Axis(block, whole.count, whole.divisors, slots.add(step))

    def walk(n: int) -> RowWalk:
        each, flat = operands[n], (is_flat(row_sizes, down[n]), is_flat(col_sizes, along[n]))
        lines = down[n].strides * (not flat[0]), along[n].strides * (not flat[1])
        numbers = (each.stream.start,), *lines, each.factors
        held = [slots.add(*values) if any(values) else None for values in numbers]
        is_broadcast = each.by_col and not each.is_scattered and not along[n].strides[0]
        repeats = is_broadcast and is_segmented and width > 1
        return RowWalk(widths[n], each.by_row, each.by_col, *held, *flat, repeats)  # type: ignore[arg-type,call-arg]

    axes = (
        axis(row_sizes, block_rows, row_step),
        axis(col_sizes, block_cols, _rounded_up(col_step, width)),
    )
    flags = transposed, is_looped, is_peeled, bool(needs.rows_a_share)
    walks = tuple(map(walk, range(len(operands))))
    groups, shares = None, -(-(needs.group or count) // row_step)
    if needs.group:
        groups = Groups(slots.add(needs.group), slots.add_divisor(shares))
        shares *= count // needs.group
    # A program that sums rows is long, and has few others on its multiprocessor to hide its loads.
    prefetches = bool(needs.rows_a_share and needs.passes and width > 1)
    tiling = RowTiling(
        *axes, slots.add_divisor(across), width, *flags, leader, walks, groups, pieces, prefetches
    )
    return tiling, Grid(tuple(slots.values), slots.bits, shares * across, threads // gpu.warp)


class _RowForm(NamedTuple):
    """What the choice of a tile depends on, besides `RowNeeds`."""

    row_count: int
    length: int
    width: int  # of a vector
    heft: int  # the registers that one element of each large operand takes
    transposed: bool
    is_peeled: bool
    is_segmented: bool


class _RowTile(NamedTuple):
    rows: int
    cols: int  # of one piece
    is_looped: bool
    pieces: int
    threads: int


def _choose_tile(form: _RowForm, needs: RowNeeds, gpu: GpuSizes) -> _RowTile:
    rows, cols, is_looped = _whole_tile(form, needs, gpu)
    is_shared = bool(needs.rows_a_share or needs.cols_a_share)
    is_resident = not (is_looped or form.is_peeled or form.transposed or needs.is_ordered)
    is_short = form.width == 1 and cols in (64, 256)  # to which rows of 17 to 256 are padded
    is_long_body = needs.steps > LONG_BODY
    if is_resident and is_short and not (is_shared or is_long_body) and form.row_count >= MANY_ROWS:
        # Or a thread would have one element of each of 16 rows, and do their row's work for each.
        piece = cols // SHORT_PIECES
        return _RowTile(128 // piece, piece, False, SHORT_PIECES, 128)
    pieces = _piece_count(form.length) if is_resident and needs.passes and form.width > 1 else 1
    if pieces > 1:
        piece, own = _power_of(2, form.length // pieces), _elements_per_thread(pieces, needs)
        threads = max(piece // own, 128)
        return _RowTile(threads * own // piece, piece, False, pieces, threads)
    if needs.rows_a_share:
        rows = max(rows // _summing_programs(form.row_count, gpu) // (1 + needs.is_heavy), 1)
    is_light = form.heft + needs.held <= 4 and needs.passes > 1 and form.width > 1
    is_light &= not (is_looped or is_shared or form.transposed)
    threads = _thread_count(rows * cols, is_light, needs.is_heavy)
    if is_looped and cols >= RESIDENT_COLS and _uses_1024_threads(form, needs, gpu):
        threads = 1024
    if is_long_body and not form.transposed:
        # With 16 elements a thread, it would take minutes to compile and then spill.
        per_thread = 2 if needs.steps > 2 * LONG_BODY else 4
        if is_looped or not needs.passes:
            cols = min(cols, threads * per_thread)
        else:  # the row must stay whole, so more threads share it
            threads = max(threads, min(cols // per_thread, 512))
        rows = min(rows, max(threads * per_thread // cols, 1))
    return _RowTile(rows, cols, is_looped, 1, threads)


def _thread_count(elements: int, is_light: bool, is_heavy: bool) -> int:
    """Each thread does what is done once a row, so a light kernel's take more of the row."""
    if is_light:
        return min(max(elements // 32, 64), 512)
    return min(max(elements // (8 if is_heavy else 16), 128), 512)


def _piece_count(length: int) -> int:
    """Models' widths are often 3 or 5 times a power of two. Padded, they would idle many lanes."""
    for count in PIECE_COUNTS:
        piece = _power_of(2, length) // (4 if count == 3 else 8)
        if piece >= LEAST_PIECE and length == count * piece:
            return count
    return 1


def _elements_per_thread(pieces: int, needs: RowNeeds) -> int:
    """The elements that a thread takes of each, so that it has 12 to 24 of a row."""
    return 8 if pieces == 3 and not needs.is_heavy else 4


def _extent(sizes: Sequence[int], operand: Operand) -> tuple[bool, int]:
    pairs = zip(sizes, operand.stream.strides, strict=True)
    return operand.by_row and operand.by_col, math.prod(size for size, stride in pairs if stride)


def _line(
    sizes: Sequence[int], axes: Sequence[int], operands: Sequence[Operand], lead: Sequence[float]
) -> tuple[tuple[int, ...], list[Stream]]:
    """Some axes as the fewest dimensions, the leader's fastest first."""
    order, streams = sorted(axes, key=lambda axis: -lead[axis]), [x.stream for x in operands]
    merged, strides = coalesce(
        [sizes[a] for a in order], *([s.strides[a] for a in order] for s in streams)
    )
    pairs = zip(streams, strides, strict=True)
    return merged[::-1] or (1,), [s._replace(strides=own[::-1] or (0,)) for s, own in pairs]


def _width(
    operand: Operand, most: int, along: Stream, across: Stream, leader: Stream | None = None
) -> int:
    """Given a `leader`, vectors begin where that one's are aligned."""
    size = along.itemsize or 2  # a position's low bits then show which elements share random bits
    width = min(most, VECTOR_BYTES // size)
    steps = [along.start, *across.strides]
    if leader:
        steps = [a - b for a, b in zip(steps, [leader.start, *leader.strides], strict=True)]
    steps += [*along.strides[1:], *operand.factors, along.alignment // size]
    is_wide = along.strides[0] == 1 and not operand.is_scattered
    return width if is_wide and not gcd(*steps) % width else 1


def _whole_tile(form: _RowForm, needs: RowNeeds, gpu: GpuSizes) -> tuple[int, int, bool]:
    """Its rows and columns, and whether a row takes a loop. Each shape is a compilation."""
    length, heft, transposed = form.length, form.heft, form.transposed
    is_aligned = form.width > 1 and not form.is_peeled
    # A row of any other kind is likely a sequence, whose many lengths should share few kernels.
    is_fixed = is_aligned or form.is_segmented
    cols = _power_of(2 if is_fixed else 4, max(length, 16 if is_fixed and not transposed else 4))
    if transposed:
        is_resident = length <= (256 if needs.passes > 1 else 4)
        cols = _power_of(4, max(length, 4)) if is_resident else 64
        return max(2048 // cols, 32), cols, not is_resident
    if needs.rows_a_share:
        cols = min(cols, SUMMED_COLS if needs.passes else 2048)
        return SUMMED_COLS // cols, cols, False
    most = RESIDENT_COLS // (1 if heft <= 4 and needs.held <= 3 else 2)
    most = most if needs.passes > 1 and not needs.is_heavy else 4096
    if needs.cols_a_share or length > most:
        if needs.passes < 2 or needs.is_heavy:
            return 1, 4096, True
        return 1, _looped_cols(form, needs, gpu, is_fixed), True
    return max(2048 // cols, 1), min(cols, most), False


def _looped_cols(form: _RowForm, needs: RowNeeds, gpu: GpuSizes, is_fixed: bool) -> int:
    """The tile's width for a looped row that is read twice.

    Large programs are few, so the cache keeps their rows for the second pass.
    """
    has_room = is_fixed and form.heft <= 2 and needs.held <= 2 and not needs.cols_a_share
    if not _uses_1024_threads(form, needs, gpu):
        return RESIDENT_COLS if has_room and form.length > 6 * RESIDENT_COLS else 8192
    return LARGEST_TILE if has_room and form.length > 6 * LARGEST_TILE else RESIDENT_COLS


def _uses_1024_threads(form: _RowForm, needs: RowNeeds, gpu: GpuSizes) -> bool:
    """Whether a looped row's program has 1,024 threads, which leaves each of them 64 registers."""
    # The GPUs with waves of 64 have a last-level cache that is five times an H100's.
    has_small_cache = gpu.warp == 32
    has_few_values = form.heft <= 3 and needs.held <= 2 and needs.accumulators == 1
    fits_registers = has_few_values and needs.steps <= SHORT_BODY
    if not (has_small_cache and fits_registers) or needs.cols_a_share:
        return False
    # The row must fill seven eighths of its tiles. At three quarters, a loss is a fifth slower.
    return 8 * form.length >= 7 * _rounded_up(form.length, RESIDENT_COLS)
