"""Any loss of a linear layer's logits, a chunk of rows at a time, so that they are never stored."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils import _pytree as pytree

from ..fusion.compiler.tracing import RESULT, gradients
from ..fusion.fuse import FusedOp, fuse
from ..planning.builder import PLAIN_TENSORS
from ..runtime.plan import Keeping, Values
from ..runtime.replay import Replay
from ..runtime.torch_state import autocast_dtype, eager_state

# Each chunk reads and writes all of the weight's float32 gradient. With fewer rows, that would take
# longer than the product that is added to it.
CHUNK_ROWS = 1024
CHUNK_BYTES = 2**25  # or more rows, if their logits take less than this
FLOAT16_SCALE = 64.0  # keeps small gradients from underflow until the loss's own scale is known


def linear_loss(
    loss: Callable[..., Any],
    input: Tensor,
    linear_weight: Tensor,
    *args: Any,
    linear_bias: Tensor | None = None,
    chunk_bytes: int | None = None,
) -> Any:
    """`loss(linear(input, linear_weight, linear_bias), *args)`, without storing the logits.

    `loss` is given (rows, classes), and gives one value a row, or a tuple of such. Tensors in
    `args` that begin with `input`'s leading dimensions are cut up with it. `chunk_bytes` bounds the
    logits that exist at a time.
    """
    check_layer("linear_loss", input, linear_weight, linear_bias, chunk_bytes)
    found = _run(loss, None, input, linear_weight, linear_bias, args, chunk_bytes)
    return pytree.tree_map(lambda x: x.reshape((*input.shape[:-1], *x.shape[1:])), found)


def total_linear_loss(
    loss: Callable[..., Any],
    divisor: Tensor | None,
    input: Tensor,
    linear_weight: Tensor,
    *args: Any,
    linear_bias: Tensor | None = None,
    chunk_bytes: int | None = None,
) -> Tensor:
    """The sum of `linear_loss` over a constant. Its gradients are made while the logits exist."""
    divisor = input.new_ones((), dtype=torch.float32) if divisor is None else divisor.detach()
    return _run(loss, divisor, input, linear_weight, linear_bias, args, chunk_bytes)  # type: ignore[no-any-return]


def check_layer(
    name: str, input: Tensor, weight: Tensor, bias: Any, chunk_bytes: int | None
) -> None:
    if weight.ndim != 2 or not input.ndim or input.shape[-1] != weight.shape[1]:
        shapes = f"{[*input.shape]} and {[*weight.shape]}"
        raise RuntimeError(
            f"{name}: input and linear_weight must be (..., H) and (classes, H), got {shapes}"
        )
    if bias is not None and bias.shape != weight.shape[:1]:
        raise RuntimeError(
            f"{name}: linear_bias must have shape [{len(weight)}], got {[*bias.shape]}"
        )
    is_cast = not input.is_meta and torch.is_autocast_enabled(input.device.type)
    for label, x in (("input", input), ("linear_weight", weight), ("linear_bias", bias)):
        if x is not None and (
            not x.is_floating_point() or (x.dtype != input.dtype and not is_cast)
        ):
            raise RuntimeError(
                f"{name}: {label} is {x.dtype}, but must be of input's floating dtype"
            )
    if chunk_bytes is not None and (type(chunk_bytes) is not int or chunk_bytes < 1):
        raise ValueError(f"{name}: chunk_bytes must be a positive integer, got {chunk_bytes!r}")


class _Chunk(NamedTuple):
    rows: slice
    op: Any
    values: Values  # the op's after the logits, with each tensor as a `slice` at its place
    options: Values
    result: Any  # the dtype and shape of its first


@functools.lru_cache(maxsize=64)
def _fused(loss: Callable[..., Any]) -> FusedOp:
    return loss if isinstance(loss, FusedOp) else fuse(loss)


def _run(
    loss: Any,
    divisor: Any,
    input: Tensor,
    weight: Tensor,
    bias: Any,
    args: Values,
    chunk_bytes: Any,
) -> Any:
    leading, count = input.shape[:-1], math.prod(input.shape[:-1])
    is_cut = [isinstance(x, Tensor) and x.shape[: len(leading)] == leading for x in args]
    args = (
        *[
            x.reshape(count, *x.shape[len(leading) :]) if cut else x
            for x, cut in zip(args, is_cut, strict=True)
        ],
    )
    input, layer = (
        input.reshape(count, input.shape[-1]),
        [x for x in (input, weight, bias) if x is not None],
    )
    is_plain = not torch.compiler.is_compiling() and eager_state() is not None
    if is_plain and count and all(type(x) in PLAIN_TENSORS for x in layer):
        dtype = input.dtype if input.dtype == torch.float64 else autocast_dtype() or input.dtype
        row_bytes = max(len(weight), 1) * dtype.itemsize
        most = (
            max(chunk_bytes // row_bytes, 1)
            if chunk_bytes
            else max(CHUNK_BYTES // row_bytes, CHUNK_ROWS)
        )
        step = -(-count // -(-count // most))
        pieces = [x.split(step) if cut else None for x, cut in zip(args, is_cut, strict=True)]
        needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in layer)
        found = _record(
            _fused(loss), _scratch(input, weight, step, dtype), needs_gradient, count, args, pieces
        )
        if found:
            chunks, tensors, structure = found
            results = _ChunkedLoss.apply(
                chunks, dtype, torch.is_grad_enabled(), divisor, input, weight, bias, *tensors
            )
            return (
                results[0]
                if structure is None or divisor is not None
                else structure.unflatten(results)
            )
    results = getattr(loss, "_fuses", loss)(functional.linear(input, weight, bias), *args)
    return results if divisor is None else results.sum() / divisor


def _scratch(input: Tensor, weight: Tensor, rows: int, dtype: torch.dtype) -> Tensor:
    """For one chunk's logits. Matrix products are fastest with rows that begin aligned."""
    return input.new_empty((rows, -(-len(weight) // 8) * 8), dtype=dtype)[:, : len(weight)]


def _record(
    loss: FusedOp, scratch: Tensor, needs_gradient: bool, count: int, args: Values, pieces: Any
) -> Any:
    """Each chunk's tape, and all the tensors that they read. None if PyTorch must run the loss."""
    chunks, tensors, structure = list[_Chunk](), dict[int, tuple[int, Tensor]](), None
    for n, first in enumerate(range(0, count, len(scratch))):
        logits = scratch[: count - first].detach().requires_grad_(needs_gradient)
        own = [x if cut is None else cut[n] for x, cut in zip(args, pieces, strict=True)]
        if (call := loss._finder.find((logits, *own), ())) is None:
            return None
        op, values, structure, *_ = call
        if not isinstance(found := op.find(values, op.options(values), False), Replay):
            return None
        places = found.plan.result if isinstance(found.plan.result, tuple) else [found.plan.result]
        results: Any = [found.plan.extras[place - found.plan.count] for place in places]  # type: ignore[operator]
        shapes = [result.shape for result in results]
        if any(shape[:1] != logits.shape[:1] for shape in shapes):
            got = f"{', '.join(str([*shape]) for shape in shapes)} for {len(logits)} rows"
            raise RuntimeError(f"linear_loss: loss must give one value a row, got {got}")
        rest = [
            slice(tensors.setdefault(id(x), (len(tensors), x))[0]) if isinstance(x, Tensor) else x
            for x in values[1:]
        ]
        rows = slice(first, first + len(logits))
        chunks.append(_Chunk(rows, op, (*rest,), op.options(values), results[0]))
    return chunks, [x for _, x in tensors.values()], structure


class _Layer:
    """One walk over the chunks. `needs` are of the input, weight, bias and then other tensors."""

    def __init__(
        self, chunks: Sequence[_Chunk], dtype: torch.dtype, tensors: Values, needs: Any
    ) -> None:
        self.chunks, self.dtype, self.tensors, self.needs = chunks, dtype, tensors, needs
        self.weight, self.bias = tensors[1].to(dtype), _cast(tensors[2], dtype)
        self.wide = torch.promote_types(dtype, torch.float32)
        self.grads: list[Any] = [None] * len(tensors)
        if needs[0]:
            self.grads[0] = tensors[0].new_empty(tensors[0].shape, dtype=dtype)

    def __iter__(self) -> Iterator[tuple[_Chunk, Values]]:
        scratch = _scratch(self.tensors[0], self.weight, self.chunks[0].rows.stop, self.dtype)
        for chunk in self.chunks:
            self.input = self.tensors[0][chunk.rows].to(self.dtype)
            logits = scratch[: len(self.input)]
            if self.bias is None:
                torch.mm(self.input, self.weight.T, out=logits)
            else:
                torch.addmm(self.bias, self.input, self.weight.T, out=logits)
            yield chunk, (logits, *_filled(chunk, self.tensors))

    def evaluate(self, chunk: _Chunk, values: Values, scale: Tensor | None) -> Keeping:
        """The chunk's results. Given a `scale`, that is pulled back as each row's gradient too."""
        if scale is not None:
            grads = (scale.to(chunk.result.dtype).expand(chunk.result.shape),)
            wanted = (*self._wanted(chunk), RESULT)
            if found := chunk.op.gradients(values, grads, wanted, overwrites_first=True):
                self._pass_on(chunk, values[0], found[:-1])
                return Keeping(found[-1:], ())
        found = chunk.op.untracked(values, chunk.options)
        found, kept = found if type(found) is Keeping else (found, ())
        if scale is not None:
            self.pull_back(chunk, values + kept, grads)
        return Keeping(found if isinstance(found, tuple) else (found,), kept)

    def pull_back(self, chunk: _Chunk, values: Values, grads: Values) -> None:
        wanted = (*self._wanted(chunk),)
        found = chunk.op.gradients(values, grads, wanted, overwrites_first=True)
        if found is None:
            values = (
                *[x.detach().requires_grad_() if n in wanted else x for n, x in enumerate(values)],
            )
            found = chunk.op.derivative.backward(values, chunk.options, grads, wanted)
        self._pass_on(chunk, values[0], found)

    def _wanted(self, chunk: _Chunk) -> list[int]:
        """Which of its values need gradients."""
        needs = [isinstance(x, slice) and self.needs[3 + x.stop] for x in chunk.values]
        return [n for n, is_needed in enumerate([any(self.needs[:3]), *needs]) if is_needed]

    def _pass_on(self, chunk: _Chunk, logits: Tensor, grads: Values) -> None:
        for n, grad in zip(self._wanted(chunk), grads, strict=True):
            if not n:
                self._through_layer(chunk.rows, torch.zeros_like(logits) if grad is None else grad)
            elif grad is not None:
                self._add(3 + chunk.values[n - 1].stop, grad)

    def _add(self, place: int, grad: Tensor) -> None:
        known = self.grads[place]
        self.grads[place] = (
            grad.clone()
            if known is None
            else known.to(torch.promote_types(known.dtype, self.wide)) + grad
        )

    def _through_layer(self, rows: slice, grad: Tensor) -> None:
        if self.needs[0]:
            torch.mm(grad, self.weight, out=self.grads[0][rows])
        if self.needs[1]:
            is_first = self.grads[1] is None
            if is_first:
                self.grads[1] = self.weight.new_empty(self.weight.shape, dtype=self.wide)
            _add_product(self.grads[1], grad.T, self.input, beta=int(not is_first))
        if self.needs[2]:
            self._add(2, _column_sums(grad, self.wide))


def _cast(tensor: Tensor | None, dtype: torch.dtype) -> Any:
    return tensor if tensor is None else tensor.to(dtype)


def _filled(chunk: _Chunk, tensors: Values) -> list[Any]:
    return [tensors[3 + x.stop] if isinstance(x, slice) else x for x in chunk.values]


def _add_product(total: Tensor, a: Tensor, b: Tensor, beta: int) -> None:
    if a.dtype == total.dtype:
        total.addmm_(a, b, beta=beta)
    elif total.is_cuda:
        torch.addmm(total, a, b, total.dtype, beta=beta, out=total)
    else:  # the CPU has no such product, so a little at a time is widened
        for part, rows in zip(total.split(2048), a.split(2048), strict=True):
            part.addmm_(rows.to(total.dtype), b.to(total.dtype), beta=beta)


_column_sums = fuse(lambda x, dtype: x.sum(0, dtype=dtype))
# Zero stays zero, even by the infinite factor of a mean over nothing.
_scaled = fuse(lambda x, factor, dtype: torch.where(x == 0, x, x * factor).to(dtype))


class _ChunkedLoss(torch.autograd.Function):
    """With a `divisor` it gives a total, whose gradients the first backward only scales."""

    @staticmethod
    def forward(
        ctx: Any, chunks: Any, dtype: torch.dtype, is_tracked: bool, divisor: Any, *tensors: Any
    ) -> Any:
        needs = [is_tracked and divisor is not None and each for each in ctx.needs_input_grad[4:]]
        ctx.chunks, ctx.dtype, ctx.divisor, ctx.kept, results = chunks, dtype, divisor, [], []
        with torch.autocast(tensors[0].device.type, enabled=False):
            layer = _Layer(chunks, dtype, tensors, needs)
            ctx.scale = None
            if any(needs):
                is_half = dtype == torch.float16
                ctx.scale = torch.full_like(divisor, FLOAT16_SCALE) if is_half else 1 / divisor
            for chunk, values in layer:
                found, kept = layer.evaluate(chunk, values, ctx.scale)
                results.append(found)
                ctx.kept.append(kept)
        ctx.ready = layer.grads if any(needs) else None
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*tensors)
        joined = [torch.cat(parts) for parts in zip(*results, strict=True)]
        if divisor is not None:
            return (joined[0].sum() / divisor,)
        pairs = zip(joined, chunks[0].op.tape.differentiable, strict=True)
        ctx.mark_non_differentiable(*[result for result, has_gradient in pairs if not has_gradient])
        return (*joined,)

    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        tensors, needs, ready, ctx.ready = (
            ctx.saved_tensors,
            ctx.needs_input_grad[4:],
            ctx.ready,
            None,
        )
        if all(grad is None for grad in grads):
            return (None,) * (4 + len(tensors))
        if ctx.divisor is not None:
            share, count = grads[0] / ctx.divisor, len(tensors[0])
            if ready and not torch.is_grad_enabled():
                factor = share / ctx.scale if ctx.dtype == torch.float16 else grads[0]
                pairs = zip(ready, tensors, strict=True)
                scaled = [
                    x
                    if x is None
                    else _scaled(x, factor, like.dtype, out=x if x.dtype == like.dtype else None)
                    for x, like in pairs
                ]
                return None, None, None, None, *scaled
            grads = (share.expand(count),)
        with torch.autocast(tensors[0].device.type, enabled=False):
            if torch.is_grad_enabled():
                return None, None, None, None, *_differentiably(ctx, tensors, needs, grads)
            layer = _Layer(ctx.chunks, ctx.dtype, tensors, needs)
            for (chunk, values), kept in zip(layer, ctx.kept, strict=True):
                layer.pull_back(
                    chunk, values + kept, (*[x if x is None else x[chunk.rows] for x in grads],)
                )
        return None, None, None, None, *layer.grads


def _differentiably(ctx: Any, tensors: Values, needs: Any, grads: Values) -> list[Any]:
    """For a second derivative, which does keep the logits."""
    tensors = (
        *[x.view_as(x) if is_needed else x for x, is_needed in zip(tensors, needs, strict=True)],
    )
    input, weight, bias = (_cast(x, ctx.dtype) for x in tensors[:3])
    results, given = [], []
    for chunk, kept in zip(ctx.chunks, ctx.kept, strict=True):
        logits = functional.linear(input[chunk.rows], weight, bias)
        results += chunk.op.replay((logits, *_filled(chunk, tensors), *kept))
        given += [x if x is None else x[chunk.rows] for x in grads]
    wanted = [x for x, is_needed in zip(tensors, needs, strict=True) if is_needed]
    found = iter(gradients(results, given, wanted, True))
    return [next(found) if is_needed else None for is_needed in needs]
