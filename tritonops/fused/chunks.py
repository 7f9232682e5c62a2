"""A loss over a linear layer, forward and backward, with one chunk of logits alive at a time."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..dispatch.stages import Backward, Edge, Gradients, attach
from ..frontend.fuse import fuse
from ..frontend.tape_op import TapeOp
from ..ir.tensors import TensorSpec
from ..passes.tracing import RESULT, gradients
from ..runtime.plan import Keeping, Values, results_and_kept

# The places of the layer's tensors among all that a loss reads. The bias may be None.
INPUT, WEIGHT, BIAS = range(3)
Tensors = Sequence[Tensor | None]


class Slot(NamedTuple):
    """Stands for one of the tensors that a loss reads."""

    place: int


class Chunk(NamedTuple):
    rows: slice
    op: TapeOp
    arguments: Values  # the op's after the logits, with a `Slot` for each tensor
    options: Values
    first_result: TensorSpec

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
# Zero stays zero, even by the infinite factor of a mean over nothing.
_scaled = fuse(lambda x, factor, dtype: torch.where(x == 0, x, x * factor).to(dtype))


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

    def evaluate(self, chunk: Chunk, values: Values, scale: Tensor | None) -> Keeping:
        """The chunk's results. Given a `scale`, that is pulled back as each row's gradient too."""
        if scale is not None:
            grads = (scale.to(chunk.first_result.dtype).expand(chunk.first_result.shape),)
            wanted = (*self._wanted(chunk), RESULT)
            if both := chunk.op.gradients(values, grads, wanted, overwrites_first=True):
                self._pass_on(chunk, values[0], both[:-1])
                return Keeping(both[-1:], ())
        results, kept = results_and_kept(chunk.op.untracked(values, chunk.options))
        if scale is not None:
            self.pull_back(chunk, values + kept, grads, ())
        return Keeping(results, kept)

    def pull_back(
        self, chunk: Chunk, values: Values, grads: Values, cuts: Sequence[int]
    ) -> Gradients:
        """It returns the gradients of the results that are `cuts`."""
        wanted = self._wanted(chunk)
        every = wanted + tuple(chunk.op.count + n for n in cuts)
        pulled = chunk.op.gradients(values, grads, every, overwrites_first=True)
        if pulled is None:
            values = tuple(_leaf(x) if n in wanted else x for n, x in enumerate(values))
            with torch.enable_grad():
                results, at_cuts = chunk.op.replay(values, dict.fromkeys(cuts, _leaf))
            pulled = tuple(gradients(results, grads, [values[n] for n in wanted] + at_cuts, False))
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


def _leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_()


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
    ) -> None:
        self.chunks, self.dtype, self.leading, self.divisor = chunks, dtype, leading, divisor
        self.device_type = chunks[0].first_result.device.type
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
                results, kept = walk.evaluate(chunk, values, scale)
                parts.append(results)
                self.kept.append(kept)
            self.early_grads = walk.grads
            joined = [torch.cat(column) for column in zip(*parts, strict=True)]
            if self.divisor is None:
                results = [x.reshape((*self.leading, *x.shape[1:])).detach() for x in joined]
            else:
                results = [joined[0].sum() / self.divisor]
        stages = chunk.op.feeding(values).stages if any(needs) else ()
        return attach(self._backward, stages, results, tensors, tensors)

    def _backward(self, request: Backward) -> Gradients:
        early, self.early_grads = self.early_grads, {}
        total_grad = request.grads[0]
        if early and total_grad is not None and not torch.is_grad_enabled():
            return [
                _scale(early[n], total_grad, tensor.dtype) if n in early else None
                for n, tensor in enumerate(request.saved)
            ]
        del early
        count = self.chunks[-1].rows.stop
        if self.divisor is None:
            grads = [x if x is None else self._by_row(x) for x in request.grads]
        else:
            assert total_grad is not None
            grads = [(total_grad / self.divisor).expand(count)]
        with torch.autocast(self.device_type, enabled=False):
            if torch.is_grad_enabled():
                return self._differentiably(request.saved, request.needs, grads, request.cuts)
            walk, at_cuts = _Walk(self.chunks, self.dtype, request.saved, request.needs), []
            for (chunk, values), kept in zip(walk, self.kept, strict=True):
                pulled = walk.pull_back(
                    chunk, values + kept, _rows_of(grads, chunk), list(request.cuts)
                )
                at_cuts.append([x if x is None else x.clone() for x in pulled])
        return [*map(walk.grads.get, range(len(request.needs))), *self._joined(at_cuts)]

    def _by_row(self, tensor: Tensor) -> Tensor:
        return tensor.reshape(self.chunks[-1].rows.stop, *tensor.shape[len(self.leading) :])

    def _joined(self, by_chunk: Sequence[Gradients]) -> Gradients:
        return [
            None if parts[0] is None else torch.cat(parts).view(*self.leading, *parts[0].shape[1:])
            for parts in zip(*by_chunk, strict=True)
        ]

    def _differentiably(
        self,
        tensors: Sequence[Tensor],
        needs: Sequence[bool],
        grads: Gradients,
        cuts: Mapping[int, Edge],
    ) -> Gradients:
        """For a second derivative, which does keep the logits."""
        pairs = zip(tensors, needs, strict=True)
        tensors = [x.view_as(x) if is_needed else x for x, is_needed in pairs]
        input, weight, bias = (x if x is None else x.to(self.dtype) for x in tensors[: BIAS + 1])
        results, given, at_cuts = list[Tensor](), list[Tensor | None](), list[Tensor]()
        for chunk, kept in zip(self.chunks, self.kept, strict=True):
            values = chunk.values(functional.linear(input[chunk.rows], weight, bias), tensors)
            stand_ins = {n: self._stand_in(edge, chunk) for n, edge in cuts.items()}
            own, own_cuts = chunk.op.replay(values + kept, stand_ins)
            results += own
            at_cuts += own_cuts
            given += _rows_of(grads, chunk)
        wanted = [x for x, is_needed in zip(tensors, needs, strict=True) if is_needed]
        pulled = iter(gradients(results, given, wanted + at_cuts, True))
        for_inputs = [next(pulled) if is_needed else None for is_needed in needs]
        return [*for_inputs, *self._joined([[next(pulled) for _ in cuts] for _ in self.chunks])]

    def _stand_in(self, edge: Edge, chunk: Chunk) -> Callable[[Tensor], Tensor]:
        def rows_of_result(rows: Tensor) -> Tensor:
            whole = rows.new_zeros((*self.leading, *rows.shape[1:]))
            self._by_row(whole)[chunk.rows] = rows.detach()
            return self._by_row(edge.holding(whole))[chunk.rows]

        return rows_of_result


def _rows_of(grads: Gradients, chunk: Chunk) -> Values:
    return tuple(grad if grad is None else grad[chunk.rows] for grad in grads)


def _scale(grad: Tensor, factor: Tensor, dtype: torch.dtype) -> Tensor:
    scaled: Tensor = _scaled(grad, factor, dtype, out=grad if grad.dtype == dtype else None)
    return scaled
