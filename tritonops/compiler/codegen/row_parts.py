"""Where a `rows` kernel loads and stores. Its values are [rows, columns], or broadcast to that."""

from collections.abc import Sequence
from typing import NamedTuple

from triton import next_power_of_2

from ..ir.tensors import Argument
from ..ir.tiles import SECTOR_BYTES, Axis, Groups, RowTiling, RowWalk
from . import scalars
from .source import Arguments
from .values import Value


class RowPart(NamedTuple):
    """Some rows, and maybe some of their columns."""

    rows: str
    row_mask: str
    head: str | None  # how far each row's columns are moved on, so that its vectors are aligned
    cols: str = ""
    col_mask: str = ""
    is_wide: bool = True  # its columns may be taken a vector at a time
    first: str = ""  # of its columns, if they are a run
    vector_mask: str = ""  # `col_mask`, for each vector
    piece: int = 0  # of a row that has several


class Span:
    """The rows and columns of one program."""

    def __init__(self, arguments: Arguments, tiling: RowTiling) -> None:
        self.arguments, self.tiling, self.let = arguments, tiling, arguments.source.let
        down, across = arguments.divide(arguments.program_id(), tiling.across, "programs_across")
        across = self.let("across", across)
        self.share = down if tiling.sums_rows else across  # its number among those that reduce
        self.first_row, self.end_row = self._range(down, tiling.rows, "row", tiling.groups)
        self.first_col, self.end_col = self._range(across, tiling.cols, "col")
        if tiling.transposed:
            self.first_row = self.let("first_row", _aligned(self.first_row, tiling.width))
            self.end_row = self.let("end_row", _aligned(self.end_row, tiling.width))
        else:
            self.first_col = self.let("first_col", _aligned(self.first_col, tiling.width))

    def _range(
        self, number: str, axis: Axis, name: str, groups: Groups | None = None
    ) -> tuple[str, str]:
        assert axis.step is not None
        step = self.arguments.slot(axis.step, f"{name}s_per_program")
        start, end = f"{number} * {step}", self.arguments.slot(axis.count, f"n_{name}s")
        if groups:
            group, within = self.arguments.divide(number, groups.programs, "programs_per_group")
            length = self.arguments.slot(groups.rows, "rows_per_group")
            start, end = f"{group} * {length} + ({within}) * {step}", f"({group} + 1) * {length}"
        first = self.let(f"{name}_start", start)
        return first, self.let(f"{name}_end", f"tl.minimum({first} + {step}, {end})")

    def tiles(self, backwards: bool) -> str:
        """Each one's first column. A last pass goes backwards, to meet what the cache still has."""
        first, end, block = self.first_col, self.end_col, self.tiling.cols.block
        if not backwards:
            return f"range({first}, {end}, {block})"
        last = self.let("last_tile", f"{first} + (({end} - {first} - 1) & -{block})")
        return f"range({last}, {first} - 1, -{block})"

    def aligned_col(self, col: str) -> str:
        return self.let("aligned_col", _aligned(col, self.tiling.width_along))

    def lines(self, first: str) -> RowPart:
        """A tile's rows, with no columns."""
        tiling, head = self.tiling, None
        rows = self.let("rows", f"({first} + tl.arange(0, {tiling.rows.block}))[:, None]")
        if tiling.is_peeled:
            walk = tiling.walks[tiling.leader]
            terms = [self._down(rows, walk, "leader"), *self._start(walk, "leader")]
            head = f"-({' + '.join(terms)}) & {tiling.width - 1}"
            head = self.let("head", f"tl.minimum({head}, {self.end_col} - {self.first_col})")
        return RowPart(rows, self.let("row_mask", f"{rows} < {self.end_row}"), head)

    def middle(self, lines: RowPart, first: str) -> RowPart:
        """A tile of the rows' whole vectors."""
        cols = self.let("cols", f"({first} + tl.arange(0, {self.tiling.cols.block}))[None, :]")
        end = self.end_col if self.tiling.transposed else self._end_of_vectors(lines)
        width = self.tiling.width_along
        starts = f"({first} + {width} * tl.arange(0, {self.tiling.cols.block // width}))[None, :]"
        masks = (
            self.let("col_mask", f"{cols} < {end}"),
            self.let("vector_mask", f"{starts} < {end}"),
        )
        return lines._replace(cols=cols, col_mask=masks[0], first=first, vector_mask=masks[1])

    def pieces(self, lines: RowPart) -> list[RowPart]:
        """The tiles of rows that stay in registers. Pieces of vectors fill their row exactly."""
        count, block = self.tiling.pieces, self.tiling.cols.block
        if count == 1:
            return [self.middle(lines, self.first_col)]
        if self.tiling.width == 1:
            return [self.middle(lines, str(n * block))._replace(piece=n) for n in range(count)]
        vectors = block // self.tiling.width
        whole = lines._replace(
            col_mask=self.let("col_mask", f"tl.full((1, {block}), 1, tl.int1)"),
            vector_mask=self.let("vector_mask", f"tl.full((1, {vectors}), 1, tl.int1)"),
        )
        pieces = []
        for n in range(count):
            cols = self.let("cols", f"({n * block} + tl.arange(0, {block}))[None, :]")
            pieces.append(whole._replace(cols=cols, first=str(n * block), piece=n))
        return pieces

    def prefetch(self, first_row: str, argument: Argument, name: str) -> None:
        """A tile's rows of a tensor whose columns are contiguous. It takes one address a sector."""
        assert argument.format and argument.walk is not None
        tiling, walk = self.tiling, self.tiling.walks[argument.walk]
        rows = f"tl.minimum({first_row} + tl.arange(0, {tiling.rows.block}), {self.end_row} - 1)"
        step = SECTOR_BYTES * 8 // argument.format.storage.primitive_bitwidth
        sectors = next_power_of_2(-(-tiling.pieces * tiling.cols.block // step))
        cols = (
            f"tl.minimum({self.first_col} + {step} * tl.arange(0, {sectors}), {self.end_col} - 1)"
        )
        down = self._down(self.let("next_rows", f"{rows}[:, None]"), walk, name)
        terms = *self._start(walk, name), down, self.let("sectors", f"{cols}[None, :]")
        pointer = self.arguments.operand(argument.operand, f"{name}_ptr")
        function = self.arguments.source.refer("prefetch", scalars.prefetch)
        self.arguments.source.line(f"{function}({pointer} + ({' + '.join(terms)}))")

    def ends(self, lines: RowPart) -> RowPart:
        """What lies before each row's first whole vector, and after its last."""
        width = self.tiling.width
        lane = self.let("lane", f"tl.arange(0, {2 * width})[None, :]")
        is_head = self.let("is_head", f"{lane} < {width}")
        tail = f"{self._end_of_vectors(lines)} + {lines.head} - {width}"
        cols = self.let("end_cols", f"tl.where({is_head}, {self.first_col}, {tail}) + {lane}")
        mask = f"tl.where({is_head}, {lane} < {lines.head}, {cols} < {self.end_col})"
        return RowPart(lines.rows, lines.row_mask, None, cols, self.let("end_mask", mask), False)

    def _end_of_vectors(self, lines: RowPart) -> str:
        length = f"({self.end_col} - {lines.head})" if lines.head else self.end_col
        return self.let("vectors_end", _aligned(length, self.tiling.width))

    def offsets(self, part: RowPart, walk: RowWalk, indices: Sequence[Value], name: str) -> str:
        arguments, transposed = self.arguments, self.tiling.transposed
        width = walk.width if part.is_wide else 1
        terms = self._start(walk, name)
        if walk.factors is not None:
            for slot, index in enumerate(indices, walk.factors):
                value = index.to(arguments.index_dtype).named(arguments.source, "index").template
                terms.append(f"{value} * {arguments.slot(slot, f'{name}_factor')}")
        if walk.by_row and (width == 1 or not transposed):
            terms.append(self._down(part.rows, walk, name))
        if walk.by_col and (width == 1 or transposed):
            cols = self.let("cols", f"{part.cols} + {part.head}") if part.head else part.cols
            terms.append(self._along(cols, walk, name))
        if width > 1:
            terms += [part.head] if part.head else []
            bases = [_aligned(f"({' + '.join(terms)})", width)] if terms else []
            terms = [*bases, self._run(part, walk, name)]
        return self.let(
            f"{name}_offsets", " + ".join(terms) or f"tl.full((), 0, {arguments.index})"
        )

    def positions(self, part: RowPart, walk: RowWalk, indices: Sequence[Value]) -> str:
        """Their lowest bits are set apart, so that neighbours are seen to share random bits."""
        if walk.width < 4 or not part.is_wide or self.tiling.transposed:
            return self.offsets(part, walk, indices, "position")
        lanes = self.let("lanes", f"tl.arange(0, {self.tiling.cols.block})[None, :]")
        firsts = self.let("firsts", f"{part.first} + ({lanes} & -{walk.width})")
        offsets = self.offsets(part._replace(cols=firsts), walk, indices, "position")
        # Unless LLVM sees that these are multiples of the width, it draws a vector's bits twice.
        aligned = _aligned(offsets, walk.width)
        return self.let("positions", f"{aligned} | ({lanes} & {walk.width - 1})")

    def _run(self, part: RowPart, walk: RowWalk, name: str) -> str:
        """The offsets along the axis that vectors run along."""
        if self.tiling.transposed:
            run, is_flat, shape = self._down(part.rows, walk, name), walk.flat_rows, [walk.width, 1]
        else:
            run, is_flat, shape = (
                self._along(part.cols, walk, name),
                walk.flat_cols,
                [1, walk.width],
            )
        if is_flat:
            return run
        return self.let(
            f"{name}_run", f"tl.max_contiguous(tl.multiple_of({run}, {shape}), {shape})"
        )

    def _start(self, walk: RowWalk, name: str) -> list[str]:
        return [] if walk.start is None else [self.arguments.slot(walk.start, f"{name}_start")]

    def _down(self, rows: str, walk: RowWalk, name: str) -> str:
        return self._line(rows, self.tiling.rows, walk.row_strides, walk.flat_rows, f"{name}_row")

    def _along(self, cols: str, walk: RowWalk, name: str) -> str:
        return self._line(cols, self.tiling.cols, walk.col_strides, walk.flat_cols, f"{name}_col")

    def _line(self, index: str, axis: Axis, strides: int | None, is_flat: bool, name: str) -> str:
        if is_flat or strides is None:
            return index if is_flat else f"{index} * 0"
        return self.arguments.offset_along(index, axis, strides, name)

    def mask(
        self, part: RowPart, by_row: bool, by_col: bool, own: Value | None = None
    ) -> str | None:
        """Of the elements that exist, among those of a value that varies so."""
        masks = [part.row_mask] * by_row + [part.col_mask] * by_col
        masks += [] if own is None else [own.named(self.arguments.source, "mask").template]
        return self.let("mask", " & ".join(masks)) if masks else None

    def _from_first_piece(self, part: RowPart, walk: RowWalk) -> tuple[RowPart, str]:
        """Pieces share a base address, since a load or a store takes a constant offset free."""
        if not (part.piece and walk.by_col and walk.flat_cols):
            return part, ""
        return self.pieces(part)[0], f" + {part.first}"

    def load(
        self,
        part: RowPart,
        argument: Argument,
        indices: Sequence[Value],
        own: Value | None,
        name: str,
    ) -> Value:
        """A tensor's elements, as stored. What is masked off is undefined."""
        assert argument.format and argument.walk is not None
        walk = self.tiling.walks[argument.walk]
        pointer = self.arguments.operand(argument.operand, f"{name}_ptr")
        if walk.repeats and own is None:
            text = self._load_for_each_vector(part, pointer, walk, indices, name)
            return Value(text, argument.format.storage)
        part_of_offsets, shift = self._from_first_piece(part, walk)
        offsets = self.offsets(part_of_offsets, walk, indices, name)
        is_one_a_row = walk.by_row and not walk.by_col and own is None
        if is_one_a_row and self.tiling.rows.block == 1:
            # As a scalar, which Triton does not load again for each element of a thread.
            text = f"tl.load({pointer} + tl.max({offsets}))"
        elif is_one_a_row and not self.tiling.transposed:  # nor a tensor of one dimension
            exists = self.let("row_exists", f"tl.max({part.row_mask}.to(tl.int32), 1) > 0")
            text = f"tl.load({pointer} + tl.max({offsets}, 1), {exists})[:, None]"
        else:
            if self.tiling.pieces > 1 and walk.by_col and not walk.by_row:
                # Or Triton would spread so short a vector over all threads, and then share it out.
                shape = self.tiling.rows.block, self.tiling.cols.block
                offsets = f"tl.broadcast_to({offsets}, {shape})"
            mask = self.mask(part, walk.by_row, walk.by_col, own)
            text = f"tl.load({pointer} + {offsets}{shift}{f', {mask}' if mask else ''})"
        return Value(text, argument.format.storage)

    def _load_for_each_vector(
        self, part: RowPart, pointer: str, walk: RowWalk, indices: Sequence[Value], name: str
    ) -> str:
        """Once, where Triton would work out the address and load it for each element."""
        width, cols = self.tiling.width, self.tiling.cols.block
        starts = f"({part.first} + {width} * tl.arange(0, {cols // width}))[None, :]"
        vectors = part._replace(cols=self.let("vector_starts", starts), col_mask=part.vector_mask)
        offsets = self.offsets(vectors, walk, indices, name)
        loaded = f"tl.load({pointer} + {offsets}, {self.mask(vectors, walk.by_row, True)})"
        rows = self.tiling.rows.block if walk.by_row else 1
        spread = f"{self.let(name, loaded)}[:, :, None].broadcast_to{rows, cols // width, width}"
        return f"{spread}.reshape{rows, cols}"

    def store(
        self,
        part: RowPart,
        argument: Argument,
        indices: Sequence[Value],
        value: Value,
        adds: bool,
        name: str,
    ) -> None:
        assert argument.walk is not None
        source, walk = self.arguments.source, self.tiling.walks[argument.walk]
        pointer = self.arguments.operand(argument.operand, f"{name}_ptr")
        part_of_offsets, shift = self._from_first_piece(part, walk)
        pointers = f"{pointer} + {self.offsets(part_of_offsets, walk, indices, name)}{shift}"
        given = f"{pointers}, {value.text(source)}, {self.mask(part, walk.by_row, walk.by_col)}"
        source.line(f'tl.atomic_add({given}, sem="relaxed")' if adds else f"tl.store({given})")


def _aligned(offset: str, width: int) -> str:
    """It is a multiple already, or the end of the last one. This shows that to the compiler."""
    return offset if width == 1 else f"({offset} >> {width.bit_length() - 1}) * {width}"
