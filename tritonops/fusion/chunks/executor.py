"""A loss over a linear layer, forward and backward, with one chunk of logits alive at a time."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ...compiler.ir.tensors import TensorSpec
from ...compiler.passes.tape import Cut
from ...compiler.passes.tracing import RESULT, gradients
from ...frontend.fuse import fuse
from ...runtime.native.module import extension
from ...runtime.plan import Values
from ..output_nodes import OutputNode, RegionBackward, VersionCheck
from ..regions.op import Connect, TapeOp
from ..regions.planning import OVERWRITE
from .weight_sum import WeightSum, scaled

Tensors = Sequence[Tensor | None]
Gradients = Sequence[Tensor | None]
Sums = dict[int, Tensor | WeightSum]


class Layer(NamedTuple):
    """A linear layer, of which the input is a matrix and the logits have this dtype."""

    input: Tensor
    weight: Tensor
    bias: Tensor | None
    dtype: torch.dtype

    def cast(self) -> "Layer":
        bias = None if self.bias is None else self.bias.to(self.dtype)
        return Layer(self.input.to(self.dtype), self.weight.to(self.dtype), bias, self.dtype)

    def logits(self, rows: slice) -> Tensor:
        return functional.linear(self.input[rows], self.weight, self.bias)


# The tensors that a loss reads begin with these of each layer.
INPUT, WEIGHT, BIAS = range(PER_LAYER := 3)


class Slot(NamedTuple):
    """Stands for one of the tensors that a loss reads."""

    place: int


class Chunk(NamedTuple):
    rows: slice
    op: TapeOp
    arguments: Values  # the op's after the logits, with a `Slot` for each tensor
    results: Sequence[TensorSpec]

    def values(self, logits: Iterable[Tensor], tensors: Tensors) -> Values:
        return *logits, *(tensors[x.place] if type(x) is Slot else x for x in self.arguments)


def _layers(tensors: Sequence[Any], dtypes: Sequence[torch.dtype]) -> list[Layer]:
    return [Layer(*tensors[PER_LAYER * n :][:PER_LAYER], x) for n, x in enumerate(dtypes)]  # type: ignore[call-arg]


def empty_logits(like: Tensor, rows: int, classes: int, dtype: torch.dtype) -> Tensor:
    """Matmuls are fastest with rows that begin aligned."""
    return like.new_empty((rows, -(-classes // 8) * 8), dtype=dtype)[:, :classes]


_column_sums = fuse(lambda x, dtype: x.sum(0, dtype=dtype))


def _add(grads: dict[int, Tensor], place: int, grad: Tensor) -> None:
    if (total := grads.get(place)) is None:
        grads[place] = grad.clone()
    else:
        grads[place] = total.to(torch.promote_types(total.dtype, torch.float32)) + grad


class _LayerWalk:
    """One layer's logits, which share one buffer, and the gradients that `needs` asks for."""

    def __init__(self, layer: Layer, rows: int, needs: Sequence[bool]) -> None:
        input, weight, bias, dtype = layer
        self.input, self.weight, self.needs = input, weight.to(dtype), needs
        self.bias = None if bias is None else bias.to(dtype)
        self.buffer = empty_logits(input, rows, len(weight), dtype)
        self.sum_dtype = torch.promote_types(dtype, torch.float32)
        self.grads = {INPUT: input.new_empty(input.shape, dtype=dtype)} if needs[INPUT] else {}
        is_large = rows < len(input)
        self.sum = WeightSum(weight, self.sum_dtype, is_large) if needs[WEIGHT] else None

    def logits(self, rows: slice) -> Tensor:
        self.rows = self.input[rows].to(self.weight.dtype)
        logits = self.buffer[: len(self.rows)]
        if self.bias is None:
            return torch.mm(self.rows, self.weight.T, out=logits)
        return torch.addmm(self.bias, self.rows, self.weight.T, out=logits)

    def pull_back(self, rows: slice, grad: Tensor) -> None:
        if self.needs[INPUT]:
            torch.mm(grad, self.weight, out=self.grads[INPUT][rows])
        if self.sum:
            self.sum.add(grad.T, self.rows)
        if self.needs[BIAS]:
            _add(self.grads, BIAS, _column_sums(grad, self.sum_dtype))


class _Walk:
    """One walk over the chunks, which builds up the gradients that `needs` asks for."""

    def __init__(
        self,
        chunks: Sequence[Chunk],
        dtypes: Sequence[torch.dtype],
        tensors: Tensors,
        needs: Sequence[bool],
    ) -> None:
        self.chunks, self.tensors, self.needs = chunks, tensors, needs
        self.layers = [
            _LayerWalk(layer, chunks[0].rows.stop, needs[PER_LAYER * n :][:PER_LAYER])
            for n, layer in enumerate(_layers(tensors, dtypes))
        ]
        self._others: dict[int, Tensor] = {}

    def sums(self) -> Sums:
        """By place."""
        sums: Sums = dict(self._others)
        for n, layer in enumerate(self.layers):
            sums |= {PER_LAYER * n + place: x for place, x in layer.grads.items()}
            sums |= {PER_LAYER * n + WEIGHT: layer.sum} if layer.sum else {}
        return sums

    def __iter__(self) -> Iterator[tuple[Chunk, Values]]:
        """Each chunk with its op's values."""
        for chunk in self.chunks:
            yield chunk, chunk.values((x.logits(chunk.rows) for x in self.layers), self.tensors)

    def evaluate(self, chunk: Chunk, values: Values, scale: Tensor | None) -> tuple[Values, Values]:
        """The chunk's results, and what is kept for backward.

        Given a `scale`, that is pulled back as the gradient of each row of the first too.
        """
        first, op, count = chunk.results[0], chunk.op, len(chunk.results)
        if scale is not None:
            grads = scale.to(first.dtype).expand(first.shape), *[None] * (count - 1)
            wanted = *self._wanted(chunk), *[RESULT] * count
            if both := _by_kernels(op, (*values, *grads, *[None] * count), wanted):
                self._pass_on(chunk, values, both[:-count])
                return both[-count:], ()
        made = op.forward_kernels((*values, *chunk.results), ()) or tuple(op.tape.play(values)[0])
        results, kept = made[:count], made[count:]
        if scale is not None:
            self.pull_back(chunk, values, grads, kept, ())
        return results, kept

    def pull_back(
        self, chunk: Chunk, values: Values, grads: Values, kept: Values, cuts: Sequence[int]
    ) -> Gradients:
        """It returns the gradients of the results that are `cuts`."""
        wanted, op = self._wanted(chunk), chunk.op
        every = wanted + tuple(len(op.tape.kinds) + n for n in cuts)
        given = *values, *grads, *[None] * len(grads), *kept
        if (pulled := _by_kernels(op, given, every)) is None:
            pulled = op.pull_back(given, every, lambda n, x: x.detach().requires_grad_(n in every))
        self._pass_on(chunk, values, pulled[: len(wanted)])
        return pulled[len(wanted) :]

    def _wanted(self, chunk: Chunk) -> tuple[int, ...]:
        """Which of its op's values need gradients."""
        needs = [any(layer.needs) for layer in self.layers]
        needs += [type(x) is Slot and self.needs[x.place] for x in chunk.arguments]
        return tuple(n for n, is_needed in enumerate(needs) if is_needed)

    def _pass_on(self, chunk: Chunk, values: Values, grads: Gradients) -> None:
        for n, grad in zip(self._wanted(chunk), grads, strict=True):
            if n < len(self.layers):
                own = torch.zeros_like(values[n]) if grad is None else grad
                self.layers[n].pull_back(chunk.rows, own)
            elif grad is not None:
                _add(self._others, chunk.arguments[n - len(self.layers)].place, grad)


def _by_kernels(op: TapeOp, values: Values, wanted: Sequence[int]) -> Values | None:
    """The logits' gradient takes their place, where that is safe."""
    in_place = op.backward_kernels(values, (*wanted, OVERWRITE)) if 0 in wanted else None
    return (
        op.backward_kernels(values, wanted)
        if in_place is None and RESULT not in wanted
        else in_place
    )


class ChunkedLoss:
    """One call, which gives values for each row. With a `divisor`, its first result is the total of
    those over that, and no other may need a gradient.

    A total's gradients are made in forward, while the logits exist, and backward only scales them.
    Not so in float16, where no scale is safe from overflow and underflow until the loss's is known.
    """

    def __init__(
        self,
        chunks: Sequence[Chunk],
        dtypes: Sequence[torch.dtype],
        leading: torch.Size,
        divisor: Tensor | None,
        nodes: Sequence[OutputNode],
    ) -> None:
        self.chunks, self.dtypes, self.leading, self.divisor = chunks, dtypes, leading, divisor
        self.nodes, self.device_type = nodes, chunks[0].results[0].device.type
        self.kept: list[Values] = []
        self.early_grads: Sums = {}

    def forward(self, tensors: Tensors) -> list[Tensor]:
        is_tracked, scale = torch.is_grad_enabled(), None
        needs = [is_tracked and x is not None and x.requires_grad for x in tensors]
        with torch.no_grad(), torch.autocast(self.device_type, enabled=False):
            if self.divisor is not None and any(needs) and torch.float16 not in self.dtypes:
                scale = 1 / self.divisor
            early = needs if scale is not None else [False] * len(needs)
            walk, parts = _Walk(self.chunks, self.dtypes, tensors, early), []
            for chunk, values in walk:
                own, kept = walk.evaluate(chunk, values, scale)
                parts.append(own)
                self.kept.append(kept)
            self.early_grads = walk.sums()
            joined = [torch.cat(column) for column in zip(*parts, strict=True)]
            results = [x.reshape((*self.leading, *x.shape[1:])).detach() for x in joined]
            if self.divisor is not None:
                results[0] = joined[0].sum() / self.divisor.to(joined[0].dtype)
        self.count = len(tensors)
        if not any(needs):
            return results
        assert extension.module
        present = [n for n, x in enumerate(tensors) if x is not None]
        self.present, tracked = present, [place for place, n in enumerate(present) if needs[n]]
        saved = [place for place, n in enumerate(present) if self._is_saved_by_eager(tensors, n)]
        copy_on_write = sorted(set(range(len(present))).difference(saved))
        checks = [VersionCheck(place, tracked) for place in saved]
        nodes = [self._stage(stage, tracked)._replace(checks=checks) for stage in self.nodes]
        backward = RegionBackward(nodes, (), copy_on_write, saved, None, self._pull_back)
        return extension.module.attach_backward(backward, [tensors[n] for n in present], results)  # type: ignore[no-any-return]

    def _is_saved_by_eager(self, tensors: Sequence[Any], place: int) -> bool:
        """A layer's input is, for its weight's gradient, and the other way round."""
        layer, own = divmod(place, PER_LAYER)
        if layer >= len(self.dtypes) or own == BIAS or tensors[place].dtype != self.dtypes[layer]:
            return False
        return bool(tensors[PER_LAYER * layer + (INPUT if own == WEIGHT else WEIGHT)].requires_grad)

    def _stage(self, stage: OutputNode, inputs: list[int]) -> OutputNode:
        """One of a chunk's, for the whole call."""
        count = len(self.chunks[0].op.tape.kinds)
        own, earlier, below = (
            [n - count + len(self.present) for n in values if n >= count]
            for values in (stage.outputs, stage.earlier, stage.reachable)
        )
        return OutputNode(own, inputs, earlier, inputs + below)

    def _pull_back(self, given: Values, wanted: Sequence[int], connect: Connect) -> Values:
        count, results = len(self.present), len(self.chunks[0].results)
        saved = dict(zip(self.present, given, strict=False))
        if torch.is_grad_enabled():  # they were saved without their history
            saved = {n: connect(place, x) for place, (n, x) in enumerate(saved.items())}
        tensors, grads = [saved.get(n) for n in range(self.count)], given[count:][:results]
        places = [self.present[n] for n in wanted if n < count]
        cuts, needs = (
            [n - count for n in wanted if n >= count],
            [n in places for n in range(self.count)],
        )
        found = self._backward(tensors, needs, grads, cuts, lambda n, x: connect(count + n, x))
        return *(found[n] for n in places), *found[self.count :]

    def _backward(
        self,
        tensors: Tensors,
        needs: Sequence[bool],
        given: Gradients,
        cuts: Sequence[int],
        connect: Connect,
    ) -> Gradients:
        early, self.early_grads = self.early_grads, {}
        total_grad = given[0]
        if early and total_grad is not None and not torch.is_grad_enabled():
            return _finished(early, tensors, total_grad)
        del early
        count = self.chunks[-1].rows.stop
        if self.divisor is None:
            grads = [x if x is None else self._by_row(x) for x in given]
        else:
            assert total_grad is not None
            grads = [(total_grad / self.divisor.to(total_grad.dtype)).expand(count), *given[1:]]
        with torch.autocast(self.device_type, enabled=False):
            if torch.is_grad_enabled():
                return self._differentiably(tensors, needs, grads, cuts, connect)
            walk, at_cuts = _Walk(self.chunks, self.dtypes, tensors, needs), []
            for (chunk, values), kept in zip(walk, self.kept, strict=True):
                pulled = walk.pull_back(chunk, values, _rows_of(grads, chunk), kept, cuts)
                at_cuts.append([x if x is None else x.clone() for x in pulled])
            sums = walk.sums()
            del walk, values  # and so the logits
            return [*_finished(sums, tensors, None), *self._joined(at_cuts)]

    def _by_row(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(self.chunks[-1].rows.stop, *tensor.shape[len(self.leading) :])

    def _joined(self, by_chunk: Sequence[Gradients]) -> Gradients:
        return [
            None if parts[0] is None else torch.cat(parts).view(*self.leading, *parts[0].shape[1:])
            for parts in zip(*by_chunk, strict=True)
        ]

    def _differentiably(
        self,
        tensors: Sequence[Any],
        needs: Sequence[bool],
        grads: Gradients,
        cuts: Sequence[int],
        connect: Connect,
    ) -> Gradients:
        """For a second derivative, which does keep the logits."""
        assert extension.module
        recomputed, pairs = extension.module.RecomputedValues(), zip(tensors, needs, strict=True)
        tensors = [x.view_as(x) if is_needed else x for x, is_needed in pairs]
        layers = [layer.cast() for layer in _layers(tensors, self.dtypes)]
        results, given, at_cuts = list[Tensor](), list[Tensor | None](), list[Tensor]()
        for chunk in self.chunks:
            values = chunk.values((layer.logits(chunk.rows) for layer in layers), tensors)
            tape = chunk.op.tape
            real = functools.partial(self._rows_of_result, connect, chunk)
            stand_ins = [Cut(tape.results[n], functools.partial(real, n)) for n in cuts]
            own, own_cuts = tape.play(values, stand_ins)
            for n, x in enumerate(own):
                if x.requires_grad and n not in cuts and (n or self.divisor is None):
                    recomputed.add(x, real(n, x))
            results += own
            at_cuts += own_cuts
            given += _rows_of(grads, chunk)
        wanted = [x for x, is_needed in zip(tensors, needs, strict=True) if is_needed]
        recomputed.redirect(found := gradients(results, given, wanted + at_cuts, True))
        pulled = iter(found)
        for_inputs = [next(pulled) if is_needed else None for is_needed in needs]
        return [*for_inputs, *self._joined([[next(pulled) for _ in cuts] for _ in self.chunks])]

    def _rows_of_result(self, connect: Connect, chunk: Chunk, result: int, rows: Tensor) -> Tensor:
        """They have these values, and the history of the result that the user holds."""
        whole = rows.new_zeros((*self.leading, *rows.shape[1:]))
        self._by_row(whole)[chunk.rows] = rows.detach()
        return self._by_row(connect(result, whole))[chunk.rows]


def _finished(sums: Sums, tensors: Tensors, factor: Tensor | None) -> Gradients:
    grads: list[Tensor | None] = [None] * len(tensors)
    for n, total in sums.items():
        if isinstance(total, WeightSum):
            grads[n] = total.finish(factor)
        elif (x := tensors[n]) is not None:
            grads[n] = total if factor is None else scaled(total, factor, x.dtype)
    return grads


def _rows_of(grads: Gradients, chunk: Chunk) -> Values:
    return tuple(grad if grad is None else grad[chunk.rows] for grad in grads)
