"""What the benchmarks time is right, at the size that they run it."""

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from perf.cases import CASES
from tests.support import DEVICE, assert_as_exact_as, launches, widened


def outcome(case, function, change=lambda x: x):
    torch.manual_seed(0)
    small = min(case.small, 64) if case.kind == "rows" else case.small
    args = case.make(small) if DEVICE == "cpu" else case.timed_arguments()
    args = tree_map_only(torch.Tensor, change, args)
    result = case.calling(function)(*args)
    given = tree_leaves(args[0] if case.kind == "clipped" else args)  # PyTorch writes the gradients
    tensors = [leaf for leaf in given if torch.is_tensor(leaf)]
    # Versions do not show all that was written: on a GPU, torch 2.11's AdamW leaves them alone.
    is_in_place = result is None or any(tensor._version for tensor in tensors)
    return tensors if is_in_place else tree_leaves(result)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.sweep(every=6)
def test_case(case, monkeypatch):
    monkeypatch.setattr(torch.nn.functional, "dropout", lambda x, p: x)  # our masks are not ATen's
    with launches():
        found = outcome(case, case.ours)
    expected = outcome(case, case.eager)
    # Eager rounds at every step, and on the CPU it sums a weight's gradient in bfloat16.
    if case.kind in ("fused", "rows") and any(x.dtype == torch.bfloat16 for x in found):
        assert_as_exact_as(found, expected, outcome(case, case.eager, widened))
    else:
        for ours, theirs in zip(found, expected, strict=True):
            chunks = (t.flatten().split(1 << 24) for t in (ours, theirs))  # to spare memory
            assert ours.shape == theirs.shape
            torch.testing.assert_close(*chunks)
    torch.cuda.empty_cache()
