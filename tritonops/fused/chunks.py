"""A loss over a linear layer, forward and backward, with one chunk of logits alive at a time."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..frontend.fuse import fuse
from ..ir.tensors import TensorSpec
from ..passes.tape import Cut
from ..passes.tracing import RESULT, gradients
from ..recorder.planning import OVERWRITE
from ..recorder.stages import Derivative, Stage
from ..recorder.tape_op import Connect, TapeOp
from ..runtime.native.module import extension
from ..runtime.plan import Values

# The places of the layer's tensors among all that a loss reads. The bias may be None.
INPUT, WEIGHT, BIAS = range(3)
Tensors = Sequence[Tensor | None]
Gradients = Sequence[Tensor | None]
Cuts = Mapping[int, Callable[[Tensor], Tensor]]  # for some results: what gives a tensor its history


class Slot(NamedTuple):
    """Stands for one of the tensors that a loss reads."""

    place: int


class Chunk(NamedTuple):
    rows: slice
    op: TapeOp
    arguments: Values  # the op's after the logits, with a `Slot` for each tensor
    results: Sequence[TensorSpec]

    def values(self, logits: Tensor, tensors: Tensors) -> Values:
        return logits, *(tensors[x.place] if type(x) is Slot else x for x in self.arguments)


def empty_logits(like: Tensor, rows: int, classes: int, dtype: torch.dtype) -> Tensor:
    """Matmuls are fastest with rows that begin aligned."""
    return like.new_empty((rows, -(-classes // 8) * 8), dtype=dtype)[:, :classes]


def add_matmul(total: Tensor, a: Tensor, b: Tensor, beta: int) -> None:
    """`total = beta * total + a @ b`, where `total` may be the wider."""
    if a.dtype == total.dtype:
        total.addmm_(a, b, beta=beta)
        return
    if total.is_cuda:
        # Refused, before any write, for bfloat16 before sm_80, with float16 accumulation on, and
        # by ROCm's CK back end.
        with contextlib.suppress(RuntimeError):
            torch.addmm(total, a, b, total.dtype, beta=beta, out=total)
            return
    wide = b.to(total.dtype)
    for part, rows in zip(total.split(2048), a.split(2048), strict=True):
        part.addmm_(rows.to(total.dtype), wide, beta=beta)


_column_sums = fuse(lambda x, dtype: x.sum(0, dtype=dtype))


@fuse
def _scaled(x: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    """Zero stays zero, even by the infinite factor of a mean over nothing."""
    scaled = torch.where(x == 0, x, x * factor)
    return x.copy_(scaled) if x.dtype == dtype else scaled.to(dtype)


class _Walk:
    """One walk over the chunks, which builds up the gradients that `needs` asks for."""

    def __init__(
        self, chunks: Sequence[Chunk], dtype: torch.dtype, tensors: Tensors, needs: Sequence[bool]
    ) -> None:
        input, weight, bias = tensors[: BIAS + 1]
        assert input is not None and weight is not None
        self.chunks, self.dtype, self.tensors, self.needs = chunks, dtype, tensors, needs
        self.input, self.weight = input, weight.to(dtype)
        self.bias = None if bias is None else bias.to(dtype)
        self.sum_dtype = torch.promote_types(dtype, torch.float32)
        self.grads: dict[int, Tensor] = {}
        if needs[INPUT]:
            self.grads[INPUT] = input.new_empty(input.shape, dtype=dtype)

    def __iter__(self) -> Iterator[tuple[Chunk, Values]]:
        """Each chunk with its op's values. The logits share one buffer."""
        buffer = empty_logits(self.input, self.chunks[0].rows.stop, len(self.weight), self.dtype)
        for chunk in self.chunks:
            self.rows = self.input[chunk.rows].to(self.dtype)
            logits = buffer[: len(self.rows)]
            if self.bias is None:
                torch.mm(self.rows, self.weight.T, out=logits)
            else:
                torch.addmm(self.bias, self.rows, self.weight.T, out=logits)
            yield chunk, chunk.values(logits, self.tensors)

    def evaluate(self, chunk: Chunk, values: Values, scale: Tensor | None) -> tuple[Values, Values]:
        """The chunk's results, and what is kept for backward.

        Given a `scale`, that is pulled back as each row's gradient too.
        """
        first, op = chunk.results[0], chunk.op
        if scale is not None:
            grads = (scale.to(first.dtype).expand(first.shape),)
            if both := _by_kernels(op, (*values, *grads, None), (*self._wanted(chunk), RESULT)):
                self._pass_on(chunk, values[0], both[:-1])
                return both[-1:], ()
        made = op.forward_kernels((*values, *chunk.results), ()) or tuple(op.tape.play(values)[0])
        results, kept = made[: len(chunk.results)], made[len(chunk.results) :]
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
        self._pass_on(chunk, values[0], pulled[: len(wanted)])
        return pulled[len(wanted) :]

    def _wanted(self, chunk: Chunk) -> tuple[int, ...]:
        """Which of its op's values need gradients."""
        needs = [any(self.needs[: BIAS + 1])]
        needs += [type(x) is Slot and self.needs[x.place] for x in chunk.arguments]
        return tuple(n for n, is_needed in enumerate(needs) if is_needed)

    def _pass_on(self, chunk: Chunk, logits: Tensor, grads: Gradients) -> None:
        for n, grad in zip(self._wanted(chunk), grads, strict=True):
            if n == 0:
                self._through_layer(chunk.rows, torch.zeros_like(logits) if grad is None else grad)
            elif grad is not None:
                self._add(chunk.arguments[n - 1].place, grad)

    def _add(self, place: int, grad: Tensor) -> None:
        if (total := self.grads.get(place)) is None:
            self.grads[place] = grad.clone()
        else:
            self.grads[place] = total.to(torch.promote_types(total.dtype, self.sum_dtype)) + grad

    def _through_layer(self, rows: slice, grad: Tensor) -> None:
        if self.needs[INPUT]:
            torch.mm(grad, self.weight, out=self.grads[INPUT][rows])
        if self.needs[WEIGHT]:
            has_begun = WEIGHT in self.grads
            if not has_begun:
                self.grads[WEIGHT] = self.weight.new_empty(self.weight.shape, dtype=self.sum_dtype)
            add_matmul(self.grads[WEIGHT], grad.T, self.rows, beta=int(has_begun))
        if self.needs[BIAS]:
            self._add(BIAS, _column_sums(grad, self.sum_dtype))


def _by_kernels(op: TapeOp, values: Values, wanted: Sequence[int]) -> Values | None:
    """The logits' gradient takes their place, where that is safe."""
    in_place = op.backward_kernels(values, (*wanted, OVERWRITE)) if 0 in wanted else None
    return (
        op.backward_kernels(values, wanted)
        if in_place is None and RESULT not in wanted
        else in_place
    )


class ChunkedLoss:
    """One call. With a `divisor` it gives the total over that, and otherwise values for each row.

    A total's gradients are made in forward, while the logits exist, and backward only scales them.
    Not so in float16, where no scale is safe from overflow and underflow until the loss's is known.
    """

    def __init__(
        self,
        chunks: Sequence[Chunk],
        dtype: torch.dtype,
        leading: torch.Size,
        divisor: Tensor | None,
        stages: Sequence[Stage],
    ) -> None:
        self.chunks, self.dtype, self.leading, self.divisor = chunks, dtype, leading, divisor
        self.stages, self.device_type = stages, chunks[0].results[0].device.type
        self.kept: list[Values] = []
        self.early_grads: dict[int, Tensor] = {}

    def forward(self, tensors: Tensors) -> list[Tensor]:
        is_tracked, scale = torch.is_grad_enabled(), None
        needs = [is_tracked and x is not None and x.requires_grad for x in tensors]
        with torch.no_grad(), torch.autocast(self.device_type, enabled=False):
            if self.divisor is not None and any(needs) and self.dtype != torch.float16:
                scale = 1 / self.divisor
            early = needs if scale is not None else [False] * len(needs)
            walk, parts = _Walk(self.chunks, self.dtype, tensors, early), []
            for chunk, values in walk:
                own, kept = walk.evaluate(chunk, values, scale)
                parts.append(own)
                self.kept.append(kept)
            self.early_grads = walk.grads
            joined = [torch.cat(column) for column in zip(*parts, strict=True)]
            if self.divisor is None:
                results = [x.reshape((*self.leading, *x.shape[1:])).detach() for x in joined]
            else:
                results = [joined[0].sum() / self.divisor]
        self.count = len(tensors)
        if not any(needs):
            return results
        assert extension.module
        present = [n for n, x in enumerate(tensors) if x is not None]
        self.present, tracked = present, [place for place, n in enumerate(present) if needs[n]]
        stages = [self._stage(stage, tracked) for stage in self.stages]
        derivative = Derivative(stages, range(len(present)), (), None, self._pull_back)
        return extension.module.attach(derivative, [tensors[n] for n in present], results)  # type: ignore[no-any-return]

    def _stage(self, stage: Stage, inputs: list[int]) -> Stage:
        """One of a chunk's, for the whole call."""
        count = len(self.chunks[0].op.tape.kinds)
        own, earlier, below = (
            [n - count + len(self.present) for n in values if n >= count]
            for values in (stage.own, stage.earlier, stage.below)
        )
        return Stage(own, inputs, earlier, inputs + below)

    def _pull_back(self, given: Values, wanted: Sequence[int], connect: Connect) -> Values:
        count, results = len(self.present), len(self.chunks[0].results)
        saved = dict(zip(self.present, given, strict=False))
        tensors, grads = [saved.get(n) for n in range(self.count)], given[count:][:results]
        places = [self.present[n] for n in wanted if n < count]
        cuts = {n - count: functools.partial(connect, n) for n in wanted if n >= count}
        found = self._backward(tensors, [n in places for n in range(self.count)], grads, cuts)
        return *(found[n] for n in places), *found[self.count :]

    def _backward(
        self, tensors: Tensors, needs: Sequence[bool], given: Gradients, cuts: Cuts
    ) -> Gradients:
        early, self.early_grads = self.early_grads, {}
        total_grad = given[0]
        if early and total_grad is not None and not torch.is_grad_enabled():
            return [
                _scaled(early[n], total_grad, x.dtype) if x is not None and n in early else None
                for n, x in enumerate(tensors)
            ]
        del early
        count = self.chunks[-1].rows.stop
        if self.divisor is None:
            grads = [x if x is None else self._by_row(x) for x in given]
        else:
            assert total_grad is not None
            grads = [(total_grad / self.divisor).expand(count)]
        with torch.autocast(self.device_type, enabled=False):
            if torch.is_grad_enabled():
                return self._differentiably(tensors, needs, grads, cuts)
            walk, at_cuts = _Walk(self.chunks, self.dtype, tensors, needs), []
            for (chunk, values), kept in zip(walk, self.kept, strict=True):
                pulled = walk.pull_back(chunk, values, _rows_of(grads, chunk), kept, list(cuts))
                at_cuts.append([x if x is None else x.clone() for x in pulled])
        return [*map(walk.grads.get, range(len(needs))), *self._joined(at_cuts)]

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
        cuts: Cuts,
    ) -> Gradients:
        """For a second derivative, which does keep the logits."""
        pairs = zip(tensors, needs, strict=True)
        tensors = [x.view_as(x) if is_needed else x for x, is_needed in pairs]
        input, weight = (x.to(self.dtype) for x in tensors[:BIAS])
        bias = None if tensors[BIAS] is None else tensors[BIAS].to(self.dtype)
        results, given, at_cuts = list[Tensor](), list[Tensor | None](), list[Tensor]()
        for chunk in self.chunks:
            values = chunk.values(functional.linear(input[chunk.rows], weight, bias), tensors)
            tape = chunk.op.tape
            stand_ins = [Cut(tape.results[n], self._stand_in(cuts[n], chunk)) for n in cuts]
            own, own_cuts = tape.play(values, stand_ins)
            results += own
            at_cuts += own_cuts
            given += _rows_of(grads, chunk)
        wanted = [x for x, is_needed in zip(tensors, needs, strict=True) if is_needed]
        pulled = iter(gradients(results, given, wanted + at_cuts, True))
        for_inputs = [next(pulled) if is_needed else None for is_needed in needs]
        return [*for_inputs, *self._joined([[next(pulled) for _ in cuts] for _ in self.chunks])]

    def _stand_in(
        self, connect: Callable[[Tensor], Tensor], chunk: Chunk
    ) -> Callable[[Tensor], Tensor]:
        def rows_of_result(rows: Tensor) -> Tensor:
            whole = rows.new_zeros((*self.leading, *rows.shape[1:]))
            self._by_row(whole)[chunk.rows] = rows.detach()
            return self._by_row(connect(whole))[chunk.rows]

        return rows_of_result


def _rows_of(grads: Gradients, chunk: Chunk) -> Values:
    return tuple(grad if grad is None else grad[chunk.rows] for grad in grads)
