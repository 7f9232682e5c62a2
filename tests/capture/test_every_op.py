"""Whatever op a model calls between fused ones, it gives PyTorch's values and gradients."""

import contextlib
import itertools
import random

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import tritonops
from tests.support import DEVICE, launches

# These draw, leave memory unset, read outside their tensor, or have kernels for a GPU alone.
UNREPEATABLE = """rand dropout attention bernoulli multinomial normal uniform cauchy exponential
geometric rrelu fractional lowrank empty resize as_strided sparse jiterator"""
OPS = {
    op.full_name: op
    for op in op_db
    if not any(word in op.name for word in UNREPEATABLE.split())
    and op.supports_dtype(torch.float64, DEVICE)
    and not type(op).__name__.endswith("UfuncInfo")  # which test_opinfo.py has
}


def results_and_leaves(op, sample):
    leaves = []

    def computed(x):
        if not x.is_floating_point() or x.layout != torch.strided:
            return x.clone()
        leaves.append(x.detach().clone().requires_grad_(x.requires_grad))
        return leaves[-1] * 2 * 0.5

    x, rest, named = tree_map_only(
        torch.Tensor, computed, (sample.input, sample.args, sample.kwargs)
    )
    results = [y for y in tree_leaves(op.op(x, *rest, **named)) if isinstance(y, torch.Tensor)]
    if op.name == "linalg.eig":  # whose vectors have any phase, and so no gradient
        results = [y.abs() for y in results]
    dense = (y for y in results if y.layout == torch.strided)
    return [y if y.dtype == torch.uint64 else y * 2 + 1 for y in dense], leaves  # it has no sum


def with_gradients(results, leaves):
    tracked, leaves = ([x for x in some if x.requires_grad] for some in (results, leaves))
    grads = [
        torch.arange(y.numel(), device=y.device).to(y.dtype).cos().view(y.shape) for y in tracked
    ]
    return results, tracked and torch.autograd.grad(tracked, leaves, grads, allow_unused=True)


@pytest.mark.parametrize("name", OPS)
@pytest.mark.sweep(every=150)
def test_between_fused_calls(name):
    op = OPS[name]
    samples = list(op.sample_inputs(DEVICE, torch.float64, requires_grad=op.supports_autograd))
    for sample in random.Random(1).sample(samples, min(len(samples), 3)):
        expected = with_gradients(*results_and_leaves(op, sample))
        with launches(any_number=True) as seen, tritonops.fusing():
            found = results_and_leaves(op, sample)
        torch.testing.assert_close(with_gradients(*found), expected, equal_nan=True)
        assert seen or not any(y.ndim and y.numel() and y.requires_grad for y in expected[0])


def writes_unseen(op, sample):
    """Whether a write to a copy-on-write clone, in place or as `out=`, reaches its original."""
    x, rest, named = sample.input, sample.args, sample.kwargs
    written = []
    if op.inplace_variant and not sample.broadcasts_input:
        original = x.clone()
        op.inplace_variant(torch._lazy_clone(original), *rest, **named)
        written.append((original, x))
    if op.supports_out and isinstance(result := op.op(x, *rest, **named), torch.Tensor):
        original = torch.full_like(result, 77)
        op.op(x, *rest, **named, out=torch._lazy_clone(original))
        written.append((original, torch.full_like(result, 77)))
    return any(not torch.equal(now.nan_to_num(), before.nan_to_num()) for now, before in written)


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")  # of ops that are deprecated
@pytest.mark.parametrize("part", range(8))
def test_pytorchs_kernels_ask_for_a_mutable_pointer_to_write_a_tensor(part):
    """Our write hook relies on that. Writes to lists are in test_unseen_writes.py."""
    unseen, count = [], 0
    for op in op_db[part::8]:
        is_writer = op.inplace_variant or op.supports_out
        if not is_writer or "sparse" in op.name or not op.supports_dtype(torch.float32, DEVICE):
            continue
        samples = op.sample_inputs(DEVICE, torch.float32)
        dense = (x for x in samples if torch.is_tensor(x.input) and x.input.numel() > 1)
        for sample in itertools.islice(dense, 2):
            # Such as `narrow_copy` with `out=`, which a GPU has no kernel for.
            with contextlib.suppress(RuntimeError):
                if writes_unseen(op, sample):
                    unseen.append(op.full_name)
                count += 1
    assert count > 40 and not unseen


def test_an_op_that_changes_its_own_intermediates_shapes():
    x = torch.tensor([3.0, 1, 2, 5], device=DEVICE)
    with launches(), tritonops.fusing():
        found = (x * 2 + 1).quantile(0.5, 0, interpolation="midpoint")
    assert found.item() == 6
