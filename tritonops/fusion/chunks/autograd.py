"""A loop over chunks as one differentiable op. Backward loops again, and recomputes the logits.

A total's gradients are made in forward instead, while the logits exist, and backward only scales
them. Not so in float16, where no scale is safe from overflow until the loss's own is known.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from ...compiler.passes.tracing import gradients
from ...runtime.plan import Values
from ..native import native
from ..output_nodes import OutputNode, RegionBackward, VersionCheck
from ..regions.op import Connect
from .loop import Chunk, Chunking, ChunkLoop, Sums
from .weight_sum import WeightSum, scaled

Gradients = Sequence[Tensor | None]


class ChunkedCall:
    """`leading` and `divisor` are as `run_by_chunks` takes them."""

    def __init__(self, chunking: Chunking, leading: torch.Size, divisor: Tensor | None) -> None:
        self.chunking, self.leading, self.divisor = chunking, leading, divisor
        self.projections, self.chunks = chunking
        self.device_type = self.chunks[0].results[0].device.type
        self.tensor_count = 0
        self.kept: Sequence[Values] = ()  # by each chunk's kernels
        self.early_sums: Sums = {}

    def forward(self, tensors: Sequence[Tensor], nodes: Sequence[OutputNode]) -> list[Tensor]:
        """`nodes` are those that one chunk's results would have."""
        self.tensor_count = len(tensors)
        nodes = [self._for_all_rows(x, tensors) for x in nodes] if torch.is_grad_enabled() else []
        tracked = sorted({n for node in nodes for n in node.inputs})
        has_float16 = any(each.dtype == torch.float16 for each in self.projections)
        with torch.no_grad(), torch.autocast(self.device_type, enabled=False):
            scale = None
            if self.divisor is not None and tracked and not has_float16:
                scale = 1 / self.divisor
            loop = ChunkLoop(self.chunking, tensors, () if scale is None else tracked)
            outputs = [loop.forward(chunk, values, scale) for chunk, values in loop]
            by_chunk, self.kept = zip(*outputs, strict=True)
            self.early_sums = loop.sums()
            joined = [torch.cat(parts) for parts in zip(*by_chunk, strict=True)]
            results = [x.reshape((*self.leading, *x.shape[1:])).detach() for x in joined]
            if self.divisor is not None:
                results[0] = joined[0].sum() / self.divisor.to(joined[0].dtype)
        if not tracked:
            return results
        saved = self._saved_by_eager(tensors, tracked)
        checks = [VersionCheck(n, tracked) for n in saved]
        nodes = [node._replace(checks=checks) for node in nodes]
        copy_on_write = [n for n in range(len(tensors)) if n not in saved]
        backward = RegionBackward(nodes, (), copy_on_write, saved, None, self._backward)
        return native().attach_backward(backward, tensors, results)

    def _saved_by_eager(self, tensors: Sequence[Tensor], tracked: Sequence[int]) -> list[int]:
        """A matmul saves each operand for the other's gradient, unless autocast gave it a copy."""
        return [
            own
            for each in self.projections
            for own, other in [(each.input, each.weight), (each.weight, each.input)]
            if tensors[own].dtype == each.dtype and other in tracked
        ]

    def _for_all_rows(self, node: OutputNode, tensors: Sequence[Tensor]) -> OutputNode:
        """From positions in a chunk's region to those among the tensors, and then the results."""
        first_result = len(self.chunks[0].op.region.kinds)

        def converted(positions: Sequence[int]) -> list[int]:
            inputs = {n for x in positions if x < first_result for n in self.chunking.sources(x)}
            results = [x - first_result + len(tensors) for x in positions if x >= first_result]
            return sorted(n for n in inputs if tensors[n].requires_grad) + results

        outputs, inputs, earlier = map(converted, (node.outputs, node.inputs, node.earlier))
        return OutputNode(outputs, inputs, earlier, converted(node.reachable))

    def _backward(self, given: Values, wanted: Sequence[int], connect: Connect) -> Values:
        """Gradients stop at the results among the `wanted`, which come after the tensors."""
        count = self.tensor_count
        tensors, grads = given[:count], given[count:][: len(self.chunks[0].results)]
        inputs = [n for n in wanted if n < count]
        stops = [n - count for n in wanted if n >= count]
        early, self.early_sums = self.early_sums, {}
        if early and grads[0] is not None and not torch.is_grad_enabled():
            return _finished(early, tensors, inputs, factor=grads[0])
        del early

        if self.divisor is None:
            grads = tuple(None if x is None else self._by_row(x) for x in grads)
        else:
            of_each_row = grads[0] / self.divisor.to(grads[0].dtype)
            grads = of_each_row.expand(self.chunks[-1].rows.stop), *grads[1:]
        with torch.autocast(self.device_type, enabled=False):
            if torch.is_grad_enabled():
                return self._differentiable_backward(tensors, grads, inputs, stops, connect)
            loop, at_stops = ChunkLoop(self.chunking, tensors, inputs), []
            for (chunk, values), kept in zip(loop, self.kept, strict=True):
                found = loop.backward(chunk, values, _rows_of(grads, chunk), kept, stops)
                at_stops.append([None if x is None else x.clone() for x in found])
            sums = loop.sums()
            del loop, values  # and so the logits
            return *_finished(sums, tensors, inputs, factor=None), *self._joined(at_stops)

    def _differentiable_backward(
        self, saved: Values, grads: Values, inputs: list[int], stops: list[int], connect: Connect
    ) -> Values:
        """For a second derivative. PyTorch makes all the calls, and keeps all the logits."""
        recomputed = native().RecomputedValues()
        tensors = [connect(n, x) for n, x in enumerate(saved)]  # they were saved with no history
        tensors = [x.view_as(x) if n in inputs else x for n, x in enumerate(tensors)]
        projections = [each.of(tensors).cast() for each in self.projections]

        def with_users_history(chunk: Chunk, n: int, rows: Tensor) -> Tensor:
            whole = rows.new_zeros((*self.leading, *rows.shape[1:]))
            self._by_row(whole)[chunk.rows] = rows.detach()
            return self._by_row(connect(self.tensor_count + n, whole))[chunk.rows]

        results, result_grads = list[Tensor](), list[Tensor | None]()
        ends = [tensors[n] for n in inputs]
        for chunk in self.chunks:
            values = chunk.values((each.logits(chunk.rows) for each in projections), tensors)
            substitutes = {n: functools.partial(with_users_history, chunk, n) for n in stops}
            own = chunk.op.region.run(values, substitutes)
            for n, x in enumerate(own):
                is_total = n == 0 and self.divisor is not None
                if x.requires_grad and n not in stops and not is_total:
                    recomputed.add(x, with_users_history(chunk, n, x))
            results += own
            result_grads += _rows_of(grads, chunk)
            ends += [own[n] for n in stops]
        found = gradients(results, result_grads, ends, create_graph=True)
        recomputed.redirect(found)
        at_stops = iter(found[len(inputs) :])
        by_chunk = [[next(at_stops) for _ in stops] for _ in self.chunks]
        return *found[: len(inputs)], *self._joined(by_chunk)

    def _by_row(self, x: Tensor) -> Tensor:
        return x.reshape(self.chunks[-1].rows.stop, *x.shape[len(self.leading) :])

    def _joined(self, by_chunk: Sequence[Gradients]) -> Gradients:
        return [
            None if parts[0] is None else torch.cat(parts).view(*self.leading, *parts[0].shape[1:])
            for parts in zip(*by_chunk, strict=True)
        ]


def _finished(sums: Sums, tensors: Values, inputs: Sequence[int], factor: Tensor | None) -> Values:
    grads = dict[int, Tensor]()
    for n, total in sums.items():
        if isinstance(total, WeightSum):
            grads[n] = total.finish(factor)
        else:
            grads[n] = total if factor is None else scaled(total, factor, tensors[n].dtype)
    return tuple(map(grads.get, inputs))


def _rows_of(grads: Gradients, chunk: Chunk) -> Values:
    return tuple(None if grad is None else grad[chunk.rows] for grad in grads)
