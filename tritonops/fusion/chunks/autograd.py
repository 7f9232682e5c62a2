"""A loop over chunks as one differentiable op. Backward loops again, and recomputes the logits.

A total's gradients are made in forward instead, while the logits exist, and backward only scales
them. Not so in float16, where no scale is safe from overflow until the loss's own is known.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ...compat.dispatcher import no_autocast
from ...compiler.passes.tracing import gradients
from ...runtime.plan import Values
from ..native import native
from ..output_nodes import OutputNode, RegionBackward, VersionCheck
from ..regions.op import Connect
from .loop import Chunking, Gradients, LogitsBuffer, Sums, WantedGradients, run_loop
from .weight_sum import WeightSum, scaled

_NO_GRADIENTS = WantedGradients()


class ChunkedHistory(NamedTuple):
    """The results' autograd nodes, and what those save. It holds for any number of rows."""

    nodes: Sequence[OutputNode]
    saved: Sequence[int]
    copy_on_write: Sequence[int]
    early: WantedGradients | None  # those that a total computes in forward

    @classmethod
    def of(
        cls, chunking: Chunking, tensors: Sequence[Tensor], nodes: Sequence[OutputNode]
    ) -> "ChunkedHistory":
        """`nodes` are those that one chunk's results would have."""
        nodes = [_for_all_rows(x, chunking, tensors) for x in nodes]
        tracked = sorted({n for node in nodes for n in node.inputs})
        if not tracked or not torch.is_grad_enabled():
            return cls((), (), (), None)
        saved = _saved_by_eager(chunking, tensors, tracked)
        checks = [VersionCheck(n, tracked) for n in saved]
        copy_on_write = [n for n in range(len(tensors)) if n not in saved]
        has_float16 = any(each.dtype == torch.float16 for each in chunking.projections)
        early = None if has_float16 else WantedGradients.of(chunking, tracked)
        return cls([node._replace(checks=checks) for node in nodes], saved, copy_on_write, early)


def _saved_by_eager(
    chunking: Chunking, tensors: Sequence[Tensor], tracked: Sequence[int]
) -> list[int]:
    """A matmul saves each operand for the other's gradient, unless autocast gave it a copy."""
    return [
        own
        for each in chunking.projections
        for own, other in [(each.input, each.weight), (each.weight, each.input)]
        if tensors[own].dtype == each.dtype and other in tracked
    ]


def _for_all_rows(node: OutputNode, chunking: Chunking, tensors: Sequence[Tensor]) -> OutputNode:
    """From positions in a chunk's region to those among the tensors, and then the results."""
    first_result = chunking.input_count

    def converted(positions: Sequence[int]) -> list[int]:
        inputs = {n for x in positions if x < first_result for n in chunking.sources(x)}
        results = [x - first_result + len(tensors) for x in positions if x >= first_result]
        return sorted(n for n in inputs if tensors[n].requires_grad) + results

    outputs, inputs, earlier = map(converted, (node.outputs, node.inputs, node.earlier))
    return OutputNode(outputs, inputs, earlier, converted(node.reachable))


class ChunkedCall:
    """`leading` and `divisor` are as `run_by_chunks` takes them."""

    def __init__(self, chunking: Chunking, leading: torch.Size, divisor: Tensor | None) -> None:
        self.chunking, self.leading, self.divisor = chunking, leading, divisor
        self.result_specs = chunking.groups[0].results
        self.tensor_count = 0
        self.kept: Sequence[Gradients] = ()  # by each chunk's kernels
        self.early_sums: Sums = {}

    def forward(
        self,
        tensors: Sequence[Tensor],
        history: ChunkedHistory,
        first_logits: Sequence[LogitsBuffer],
    ) -> list[Tensor]:
        self.tensor_count = len(tensors)
        wanted, grads = _NO_GRADIENTS, list[Tensor | None]()
        if self.divisor is not None and history.early:
            total, *others = self.result_specs
            scale = self.divisor.reciprocal().to(total.dtype)
            wanted = history.early
            grads = [scale.expand(self.chunking.row_count), *[None] * len(others)]
        results, self.kept, self.early_sums, _ = run_loop(
            self.chunking, tensors, wanted, grads, first_logits=first_logits
        )
        for n, x in enumerate(results):
            if n == 0 and self.divisor is not None:
                results[n] = x.sum() / self.divisor.to(x.dtype)
            elif len(self.leading) != 1:
                results[n] = self._with_leading(x).detach()
        if not history.nodes:
            return results
        nodes, saved, copy_on_write, _ = history
        backward = RegionBackward(nodes, (), copy_on_write, saved, None, self._backward)
        return native().attach_backward(backward, tensors, results)

    def _backward(self, given: Values, wanted: Sequence[int], connect: Connect) -> Values:
        """Gradients stop at the results among the `wanted`, which come after the tensors."""
        count = self.tensor_count
        tensors, grads = given[:count], given[count:][: len(self.result_specs)]
        inputs = [n for n in wanted if n < count]
        wanted_results = [n - count for n in wanted if n >= count]
        early, self.early_sums = self.early_sums, {}
        if early and grads[0] is not None and not torch.is_grad_enabled():
            return _finished(early, tensors, inputs, factor=grads[0])
        del early

        if self.divisor is None:
            grads = tuple(None if x is None else self._by_row(x) for x in grads)
        else:
            of_each_row = grads[0] / self.divisor.to(grads[0].dtype)
            grads = of_each_row.expand(self.chunking.row_count), *grads[1:]
        with no_autocast():
            if torch.is_grad_enabled():
                return self._differentiable_backward(
                    tensors, grads, inputs, wanted_results, connect
                )
            own = WantedGradients.of(self.chunking, inputs, wanted_results)
            found = run_loop(self.chunking, tensors, own, grads, kept=self.kept)
            result_gradients = (
                None if x is None else self._with_leading(x) for x in found.result_gradients
            )
            return *_finished(found.sums, tensors, inputs, factor=None), *result_gradients

    def _differentiable_backward(
        self,
        saved: Values,
        grads: Values,
        inputs: list[int],
        wanted_results: list[int],
        connect: Connect,
    ) -> Values:
        """For a second derivative. PyTorch makes all the calls, and keeps all the logits."""
        recomputed = native().RecomputedValues()
        tensors = [connect(n, x) for n, x in enumerate(saved)]  # they were saved with no history
        tensors = [x.view_as(x) if n in inputs else x for n, x in enumerate(tensors)]
        projections = [each.of(tensors).cast() for each in self.chunking.projections]

        def with_users_history(rows: slice, n: int, part: Tensor) -> Tensor:
            whole = part.new_zeros((*self.leading, *part.shape[1:]))
            self._by_row(whole)[rows] = part.detach()
            return self._by_row(connect(self.tensor_count + n, whole))[rows]

        results, result_grads = list[Tensor](), list[Tensor | None]()
        ends = [tensors[n] for n in inputs]
        for group, rows in self.chunking.chunks():
            values = group.values((each.logits(rows) for each in projections), tensors, rows)
            substitutes = {
                n: functools.partial(with_users_history, rows, n) for n in wanted_results
            }
            own = group.op.region.run(values, substitutes)
            for n, x in enumerate(own):
                is_total = n == 0 and self.divisor is not None
                if x.requires_grad and n not in wanted_results and not is_total:
                    recomputed.add(x, with_users_history(rows, n, x))
            results += own
            result_grads += [None if grad is None else grad[rows] for grad in grads]
            ends += [own[n] for n in wanted_results]
        found = gradients(results, result_grads, ends, create_graph=True)
        recomputed.redirect(found)
        by_result = (
            found[len(inputs) + n :: len(wanted_results)] for n in range(len(wanted_results))
        )
        return *found[: len(inputs)], *map(self._joined, by_result)

    def _by_row(self, x: Tensor) -> Tensor:
        return x.reshape(self.chunking.row_count, *x.shape[len(self.leading) :])

    def _with_leading(self, x: Tensor) -> Tensor:
        return x.view((*self.leading, *x.shape[1:]))

    def _joined(self, by_chunk: Gradients) -> Tensor | None:
        parts = [x for x in by_chunk if x is not None]
        return self._with_leading(torch.cat(parts)) if parts else None


def _finished(sums: Sums, tensors: Values, inputs: Sequence[int], factor: Tensor | None) -> Values:
    grads = dict[int, Tensor]()
    for n, total in sums.items():
        if isinstance(total, WeightSum):
            grads[n] = total.finish(factor)
        else:
            grads[n] = total if factor is None else scaled(total, factor, tensors[n].dtype)
    return tuple(map(grads.get, inputs))
