"""PyTorch's own sample inputs for reductions, views and positions, through `fuse`."""

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support import DEVICE, have_same_strides, launches, widened
from tritonops import fuse

NAMES = """
sum mean amax amin max min argmax argmin var std var_mean std_mean norm linalg.vector_norm
logsumexp any all aminmax nansum count_nonzero softmax log_softmax softmin layer_norm rms_norm
group_norm normalize cosine_similarity mse_loss l1_loss huber_loss smooth_l1_loss kl_div nll_loss
binary_cross_entropy binary_cross_entropy_with_logits cross_entropy view reshape transpose permute
t narrow select chunk split split_with_sizes unbind expand flip flatten unflatten squeeze
unsqueeze movedim cat stack roll repeat constant_pad_nd slice_scatter select_scatter glu tril triu
diagonal diag_embed diagonal_scatter trace gather index_select take_along_dim embedding
sum_to_size cumsum scatter_add index_add cumprod logcumsumexp prod pixel_shuffle pixel_unshuffle
"""
OPS = [
    op
    for op in op_db
    if op.name.removeprefix("nn.functional.") in NAMES.split()
    and op.variant_test_name not in ("binary", "nuc")  # pointwise, and an SVD
]
PYTORCHS_BACKWARD = {"trace"}


@pytest.mark.parametrize(
    "op, dtype",
    [
        (op, t)
        for t in (torch.float32, torch.bfloat16, torch.int32)
        for op in OPS
        if op.supports_dtype(t, DEVICE)
    ],
    ids=lambda x: getattr(x, "full_name", str(x)),
)
@pytest.mark.sweep(every=60)
def test_samples(op, dtype):
    def function(x, rest, named, copies=False):
        return [y.clone() if copies else y for y in tree_leaves(op.op(x, *rest, **named))]

    fused = fuse(function, strict=True)  # once, so that what it keeps could spoil the next sample
    needs_gradient = dtype.is_floating_point and dtype in op.supported_backward_dtypes(DEVICE)
    for sample in op.sample_inputs(
        DEVICE, dtype, requires_grad=needs_gradient and op.supports_autograd
    ):
        if sample.kwargs.keys() & {"max_norm", "sparse"}:  # a write to the table; a sparse gradient
            continue
        args = sample.input, sample.args, sample.kwargs
        if op.name == "narrow" and isinstance(sample.args[1], torch.Tensor):
            with pytest.raises(RuntimeError, match="depends on a tensor's data"):
                fused(*args)
            continue
        args += (are_views(function(*args), args),)  # which have no kernel until they are read
        expected = function(*args)
        with launches(any_number=True) as seen:
            found = fused(*args)
        tensors = [x for x in tree_leaves((args, expected)) if isinstance(x, torch.Tensor)]
        has_empty = not all(x.numel() for x in tensors)  # see "What does not fuse" in the docs
        assert seen or has_empty, sample.summary()
        assert [(x.dtype, x.shape) for x in found] == [(x.dtype, x.shape) for x in expected]
        exact = function(*(wide := tree_map_only(torch.Tensor, widened, args)))
        assert_as_close_as_eager(found, expected, exact, sample)
        if op.name in ("softmax", "nn.functional.layer_norm", "cat", "tril"):
            assert all(map(have_same_strides, found, expected))
        if not any(x.requires_grad and x.numel() for x in expected):
            continue
        grads = [torch.randn_like(x) if x.requires_grad else None for x in expected]
        with launches(any_number=True) as seen:
            ours = gradients(found, args, grads)
        passes_on = all(x is None or not x.numel() or any(x is g for g in grads) for x in ours)
        assert seen or has_empty or passes_on or op.name in PYTORCHS_BACKWARD, sample.summary()
        assert_as_close_as_eager(
            ours, gradients(expected, args, grads), gradients(exact, wide, grads), sample
        )


def are_views(results, args):
    inputs = [x for x in tree_leaves(args) if isinstance(x, torch.Tensor)]
    return all(any(y.untyped_storage() is x.untyped_storage() for x in inputs) for y in results)


def gradients(results, args, grads):
    inputs = [x for x in tree_leaves(args) if getattr(x, "requires_grad", False)]
    pairs = [(x, g.to(x.dtype)) for x, g in zip(results, grads, strict=True) if g is not None]
    return torch.autograd.grad(
        [x for x, _ in pairs], inputs, [g for _, g in pairs], allow_unused=True
    )


def assert_as_close_as_eager(found, expected, exact, sample):
    """Equal to eager's within its tolerance, or else about as near the float64 result."""
    for ours, eagers, best in zip(found, expected, exact, strict=True):
        try:
            torch.testing.assert_close(ours, eagers, equal_nan=True)
        except AssertionError as error:
            assert ours.is_floating_point(), (sample.summary(), error)
            own, theirs = ((x.double() - best).detach().norm() for x in (ours, eagers))
            last_place = torch.finfo(ours.dtype).eps * best.detach().norm()
            assert own <= (2 if ours.itemsize == 2 else 4) * max(theirs, last_place), (
                sample.summary(),
                error,
            )
