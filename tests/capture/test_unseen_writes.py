"""Memory that is exported, shared, freed or swapped, between a call and its last use."""

import contextlib

import pytest
import torch
from torch import nn

import tritonops
from tests.capture.test_deferred_state import _double
from tests.support import DEVICE, is_lazy, launches, leaves, rand, run_python


def through_dlpack(export):
    """Its alias has a storage of its own, as another library's array would."""

    def prepare(x):
        alias = torch.from_dlpack(export(x))
        return lambda: alias.mul_(2)

    return prepare


def through_an_old_alias(write):
    def prepare(x):
        alias = x.data
        return lambda: write(alias)

    return prepare


def through_the_storage(change):
    def prepare(x):
        storage = x.untyped_storage()
        return lambda: change(storage)

    return prepare


def through_shared_memory(x):
    alias = torch.empty(0, dtype=x.dtype)
    x.share_memory_()
    alias.set_(torch.UntypedStorage._new_shared_fd_cpu(*x.untyped_storage()._share_fd_cpu_()))
    return lambda: alias.mul_(2)


def by_an_optimiser(kind, **options):
    def prepare(x):
        x.grad = torch.ones_like(x)
        return kind([x], lr=1, **options).step

    return prepare


def unscale(x):
    has_infinity = torch.zeros(1, device=DEVICE)
    torch._amp_foreach_non_finite_check_and_unscale_([x], has_infinity, has_infinity + 2)


def by_swapping(x):
    return lambda: torch.utils.swap_tensors(x, torch.zeros_like(x))


# Each takes a tensor, and gives a function that changes it.
CHANGES = {
    "__dlpack__": through_dlpack(lambda x: x),
    "to_dlpack": through_dlpack(lambda x: torch.utils.dlpack.to_dlpack(x)),
    "an export of a view": through_dlpack(lambda x: x.view(-1)[:16]),
    "an export just before the write": lambda x: lambda: torch.from_dlpack(x).mul_(2),
    "a kernel, through an old alias": through_an_old_alias(lambda x: _double[(1,)](x)),
    "an op, through an old alias": through_an_old_alias(torch.Tensor.zero_),
    "growing an old alias": through_an_old_alias(lambda x: x.resize_(2 * x.numel()).zero_()),
    "freeing": through_the_storage(lambda storage: storage.resize_(0)),
    "filling the storage": through_the_storage(lambda storage: storage.fill_(0)),
    "a lazy clone": lambda x: lambda: (torch._lazy_clone(x), x.mul_(2)),
    "swapping": by_swapping,
}
# On a GPU, these kernels never ask for a mutable pointer. None takes an alias, since a weight that
# has one is copied at once.
WRITES_TO_LISTS = {
    "a foreach op": lambda x: lambda: torch._foreach_mul_([x], 2),
    "a foreach copy": lambda x: lambda: torch._foreach_copy_([x], [torch.zeros_like(x)]),
    "a gradient scaler": lambda x: lambda: unscale(x),
    "a foreach optimiser": by_an_optimiser(torch.optim.SGD, foreach=True),
    "a fused optimiser": by_an_optimiser(torch.optim.AdamW, fused=True),
}
CHANGES |= WRITES_TO_LISTS
if DEVICE == "cpu":
    CHANGES["shared memory"] = through_shared_memory
    CHANGES["sharing just before the write"] = lambda x: lambda: through_shared_memory(x)()
each_change = pytest.mark.parametrize("change", CHANGES)


@each_change
@pytest.mark.parametrize("rows", [4, 2048])
@pytest.mark.parametrize("way", ["block", "function"])
def test_an_input_changes_while_its_call_is_deferred(change, rows, way):
    def program(x, buffer):
        y = (x * 2 + buffer).sin() * 2
        write()
        return y + 1

    x, buffer = rand(8, dtype=torch.float64), rand(rows, 8, dtype=torch.float64)
    expected, write = (x * 2 + buffer).sin() * 2 + 1, CHANGES[change](buffer)
    with launches(), tritonops.fusing() if way == "block" else contextlib.nullcontext():
        found = (program if way == "block" else tritonops.fuse(program))(x, buffer)
    torch.testing.assert_close(found, expected)


@each_change
def test_what_eager_does_not_save_changes_before_backward(change):
    (x,), buffer = leaves((64, 32)), rand(32, dtype=torch.float64)
    expected, write = (x + buffer).cos() * 2, CHANGES[change](buffer)
    with launches(1), tritonops.fusing():
        y = (x + buffer).sin() * 2
    write()
    with launches(1):
        y.sum().backward()
    torch.testing.assert_close(x.grad, expected)


@each_change
def test_the_heads_weight_changes_while_logits_are_held(change):
    model = nn.Sequential(nn.Embedding(16, 4), nn.Linear(4, 16)).to(DEVICE, torch.float64)
    weight, tokens = model.requires_grad_(False)[1].weight, torch.arange(16, device=DEVICE)
    expected, write = model(tokens), CHANGES[change](weight)
    tritonops.fuse_model(model)
    logits = model(tokens)
    assert is_lazy(logits)
    write()
    torch.testing.assert_close(logits, expected)


def test_a_freed_activation():
    (x,) = leaves((4, 8))
    with launches(2):
        u = x + 1
        with tritonops.fusing():
            y = nn.functional.gelu(u * 2)
        u.untyped_storage().resize_(0)
        found = torch.autograd.grad(y.sum(), x)
    expected = torch.autograd.grad(nn.functional.gelu((x + 1) * 2).sum(), x)
    torch.testing.assert_close(found, expected)


def test_freeing_what_eager_saves_too_is_an_error_and_no_crash():
    u = leaves((4, 8))[0] + 1
    y = tritonops.fuse(lambda u: u.sin() * 2)(u)
    u.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"shape \[4, 8\] whose storage has been freed"):
        y.sum().backward()


def test_a_lazy_result_is_swapped_and_cloned():
    x = rand(8)
    with launches(2), tritonops.fusing():
        y, other = x.sin() * 2, torch.zeros_like(x)
        torch.utils.swap_tensors(y, other)
        clone = torch._lazy_clone(z := x.cos() * 2)
        z.zero_()
    torch.testing.assert_close((y, other, clone), (x * 0, x.sin() * 2, x.cos() * 2))


def test_an_export_from_before_anything_is_fused():
    script = """
import torch, tritonops
device = "cuda" if torch.cuda.is_available() else "cpu"
alias = torch.from_dlpack(buffer := torch.ones(8, device=device))
from tests.support import launches
with launches(1), tritonops.fusing():
    y = buffer * 2 + 1
    alias += 1
print(y.sum().item())
"""
    assert run_python("-c", script).split() == ["24.0"]
