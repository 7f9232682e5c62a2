"""Differential stress against PyTorch on the CPU, with guard bands around what is written.

A seed picks an op, dtypes, layouts and a destination. Its cases vary sizes, data and numbers, and
so share a few compiled kernels.
"""

import contextlib
import random

import pytest
import torch

import tritonops
from tests.support import FLOATS, INTEGERS, assert_same_storage, launches, on_cpu, rand
from tests.support import assert_same as assert_same_values
from tritonops import strides
from tritonops.compiler.schedule.parts import FEW

CASES_A_SEED, SEEDS, QUICK_SEEDS = 50, 1000, 5
REAL = [torch.bool, *INTEGERS, *FLOATS, torch.float32, torch.bfloat16]
REFUSALS = RuntimeError, IndexError
# Each rounds once, or not at all, so that the results must be equal to the bit.
UNARY = ["neg", "abs", "sign", "floor", "logical_not", "isnan", "relu", "clone", "square"]
BINARY = ["add", "sub", "mul", "div", "maximum", "minimum", "eq", "lt", "bitwise_xor", "copy_"]
MATRIX = ["tril", "triu", "tril_", "triu_", "diag_fill", "diag_add", "diag_add_", "batch_diag"]
LISTS = ["cat", "stack", "pack", "unpack_into", "foreach"]
VIEWS = {
    "whole": lambda x: x,
    "flip": lambda x: x.flip(0, -1),
    "transpose": lambda x: x.transpose(0, -1),
    "step": lambda x: x[..., ::2],
    "roll": lambda x: x.roll(3, -1),
    "halves": lambda x: torch.cat(x.chunk(2, -1)[::-1], -1),
    "flatten": lambda x: x.flatten(-2),
    "tril": lambda x: x.tril(1),
}
REDUCTIONS = {
    "none": lambda x, dim: x * x,
    "amax": lambda x, dim: x.amax(dim),
    "argmin": lambda x, dim: x.argmin(dim),
    "count": lambda x, dim: (x > 0).sum(dim),
    "all": lambda x, dim: (x > -2).all((0, dim) if dim % x.ndim else dim),
    "shifted": lambda x, dim: x - x.amin(dim, keepdim=True),
}


class RandomLayout:
    """A way to lay out a tensor, at any size."""

    def __init__(self, rng, rank, dtype, may_broadcast=False):
        self.dtype, self.order = dtype, [*reversed(range(rank))]
        is_plain = rng.random() < 0.3
        if not is_plain and rng.random() < 0.6:
            rng.shuffle(self.order)
        self.steps = [1 if is_plain else rng.choice([1, 1, 1, 1, 2]) for _ in range(rank)]
        self.pads = [0 if is_plain else rng.choice([0, 0, 0, 1, 16]) for _ in range(rank)]
        self.offset = 32 if is_plain else rng.choice([32, 32, 32, 33, 34, 36])
        kinds = ["whole"] * 4 + ["one", "expanded"] * may_broadcast
        self.kinds = [rng.choice(kinds) for _ in range(rank)]
        self.dropped = rng.choice([0, 0, 0, rng.randint(0, rank)]) * may_broadcast

    def __call__(self, shape):
        own = [size if kind == "whole" else 1 for size, kind in zip(shape, self.kinds, strict=True)]
        padded = [max(n, 1) * k + pad for n, k, pad in zip(own, self.steps, self.pads, strict=True)]
        dense = strides.dense_strides(padded, self.order)
        steps = [stride * k for stride, k in zip(dense, self.steps, strict=True)]
        layout = own[self.dropped :], steps[self.dropped :]
        storage = rand(self.offset + strides.span(*layout) + 32, dtype=self.dtype)
        view = storage.as_strided(*layout, self.offset)
        full = [1 if kind == "one" else n for n, kind in zip(shape, self.kinds, strict=True)]
        return view.expand(full[self.dropped :])


def shapes(rng, rank):
    """Sizes that keep their remainders by 16. The last shape is empty."""
    bases = [rng.choice([1, 2, 3, 4, 5, 7, 8, 12, 16, 16]) for _ in range(rank)]
    growing = [dim for dim in range(rank) if bases[dim] > 1]
    for n in range(CASES_A_SEED):
        shape = bases.copy()
        for dim in rng.sample(growing, min(len(growing), 2)):
            room = 6000 // torch.Size(shape).numel() * shape[dim] // 16
            shape[dim] += 16 * rng.randint(0, min(room, 150))
        if rank and n == CASES_A_SEED - 1:
            shape[rng.randrange(rank)] = 0
        yield shape


def on_diagonal(method):
    def apply(x, values, offset):
        getattr(x.diagonal(offset, -2, -1), method)(values)
        return x

    return apply


def copy_back(flat, *tensors):
    for tensor, piece in zip(tensors, flat.split([t.numel() for t in tensors]), strict=True):
        tensor.copy_(piece.reshape(tensor.shape))
    return tensors[0]


REFERENCES = {
    "diag_fill": lambda x, *rest: on_diagonal("copy_")(x.clone(), *rest),
    "diag_add": lambda x, *rest: on_diagonal("add_")(x.clone(), *rest),
    "diag_add_": on_diagonal("add_"),
    "batch_diag": lambda x, offset: x.diagonal(offset, -2, -1).clone(),
    "tril_": lambda x, offset: x.copy_(x.tril(offset)),
    "triu_": lambda x, offset: x.copy_(x.triu(offset)),
    "pack": lambda *tensors: torch.cat([tensor.flatten() for tensor in tensors]),
    "cat": lambda *tensors: torch.cat(tensors, -1),
    "stack": lambda *tensors: torch.stack(tensors),
    "unpack_into": copy_back,
    "foreach": lambda a, b, c, d: (a.mul_(b), c.mul_(d))[0],
}
OURS = {
    "pack": lambda *tensors: tritonops.pack(tensors),
    "cat": lambda *tensors: tritonops.cat(tensors, -1),
    "stack": lambda *tensors: tritonops.stack(tensors),
    "unpack_into": lambda flat, *tensors: tritonops.unpack_into(flat, tensors) or tensors[0],
    "foreach": lambda a, b, c, d: tritonops.mul_.foreach([a, c], [b, d])[0],
}


def pointwise_calls(rng):
    name, rank, dtype = rng.choice(UNARY + 3 * BINARY), rng.randint(0, 5), rng.choice(REAL)
    if rng.random() < 0.1 and name in ("add", "neg", "eq", "copy_", "clone"):
        dtype = torch.complex64
    how = rng.choice(["new", "new", "out", "in place", "out is input", "same twice"])
    how = "new" if name in ("copy_", "clone", "relu", "isnan") else how
    first = RandomLayout(rng, rank, dtype, how in ("new", "same twice") and name != "copy_")
    second = RandomLayout(
        rng, rank, dtype if dtype.is_complex else rng.choice([dtype] * 15 + REAL), True
    )
    if name == "copy_" and second.dtype.is_floating_point and dtype in INTEGERS:
        second.dtype = torch.int64  # a negative float has no defined unsigned value
    if second.dropped == rank:
        second.dtype = dtype  # a GPU rounds a 0-dim operand first, and the CPU's mul does not
    out = RandomLayout(rng, rank, rng.choice([dtype, torch.float64]))
    is_number = rng.random() < 0.2 and name not in ("maximum", "minimum")
    if how == "in place" and hasattr(tritonops, f"{name}_"):
        name += "_"
    unit = rng.choice([1, 0.25]) if name not in ("copy_", "div", "div_") else 1
    for shape in shapes(rng, rank):
        args = [first(shape)]
        if name.rstrip("_") not in UNARY:
            number = unit * 2 ** rng.randint(0, 6)
            args.append(args[0] if how == "same twice" else number if is_number else second(shape))
        yield name, args, {"out": out(shape), "out is input": args[0]}.get(how)


def matrix_calls(rng):
    name, rank = rng.choice(MATRIX), rng.randint(2, 4)
    dtype = rng.choice([*REAL, torch.complex64])
    matrix = RandomLayout(rng, rank, dtype, name[-1] != "_")
    values = RandomLayout(rng, rank - 1, dtype, True)
    matrix.dropped = 0
    for shape in shapes(rng, rank):
        x, offset = matrix(shape), rng.choice([0, 0, 1, -1, rng.randint(-40, 40), 10**12])
        diagonal = [values(x.diagonal(offset, -2, -1).shape)] if name.startswith("diag_") else []
        yield name, [x, *diagonal, offset], None


def list_calls(rng):
    name, rank, dtype = rng.choice(LISTS), rng.randint(1, 3), rng.choice(REAL)
    recipes = [RandomLayout(rng, rank, dtype) for _ in range(2)]
    flat = RandomLayout(rng, 1, dtype)
    for shape in shapes(rng, rank):
        count = 4 if name == "foreach" else rng.choice([2, 6])
        tensors = [recipes[n % 2](shape) for n in range(count)]
        first = [flat([tritonops.total_numel(tensors)])] if name == "unpack_into" else []
        yield name, [*first, *tensors], None


def fused_calls(rng):
    view, reduction = rng.choice([*VIEWS]), rng.choice([*REDUCTIONS])
    name, rank, dim = f"{reduction} of {view}", rng.randint(2, 4), rng.choice([0, -1, -1])
    recipe, destination = RandomLayout(rng, rank, rng.choice(REAL), True), rng.random()
    recipe.dropped = 0

    def function(x, dim):
        return REDUCTIONS[reduction](VIEWS[view](x), dim)

    OURS.setdefault(name, tritonops.fuse(function))
    REFERENCES[name] = lambda *args, out=None: (
        function(*args) if out is None else out.copy_(function(*args))
    )
    for shape in shapes(rng, rank):
        x, out = recipe(shape), None
        with contextlib.suppress(*REFUSALS):
            if destination < 0.5:
                like = function(on_cpu(x), dim)
                out = RandomLayout(random.Random(destination), like.ndim, like.dtype)(like.shape)
        yield name, [x, dim], out


def is_fused(name):
    """`fused_calls` names its cases like "amax of flip"."""
    return " of " in name


def allowed_launch_counts(name, args, result):
    touched = result.diagonal(args[-1], -2, -1) if name == "diag_add_" else result
    if not touched.numel():
        return [0]
    if is_fused(name) and not args[0].numel():  # PyTorch fills the result, which `out` may copy
        return [0, 1]
    if is_fused(name):  # argmin takes two reductions, and a split row or a long one a buffer
        return range(1, 7)
    if name in ("cat", "stack") and len(args) <= FEW:
        return [1]
    # A list takes one for each layout that it has, and a slot of a flat buffer is aligned or not.
    return range(1, 5) if name in LISTS and name != "foreach" else [1]


def check(name, args, out):
    """A kernel must run, unless PyTorch refuses the call or there is nothing to write."""
    ours = OURS.get(name) or getattr(tritonops, name)
    reference = REFERENCES.get(name) or getattr(torch, name, None) or getattr(torch.Tensor, name)
    twins = {id(value): on_cpu(value) for value in (*args, out)}
    options, twin_options = ({} if out is None else {"out": o} for o in (out, twins[id(out)]))
    try:
        expected = reference(*(twins[id(arg)] for arg in args), **twin_options)
    except REFUSALS as error:
        kind = IndexError if type(error) is IndexError else RuntimeError
        # As in PyTorch, a fused function's calls before the refused one may run.
        with launches(0, any_number=is_fused(name)), pytest.raises(kind):
            ours(*args, **options)
    else:
        with launches(any_number=True) as seen:
            result = ours(*args, **options)
        assert len(seen) in allowed_launch_counts(name, args, result)
        assert_same_values(result, expected)
    for value in (*args, out):
        if isinstance(value, torch.Tensor):
            assert_same_storage(value, twins[id(value)])


@pytest.mark.parametrize(
    "seed",
    [n if n < QUICK_SEEDS else pytest.param(n, marks=pytest.mark.slow) for n in range(SEEDS)],
)
def test_stress(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    kinds = [pointwise_calls] * 6 + [matrix_calls] * 3 + [list_calls]
    for call in (fused_calls if seed % 5 == 4 else rng.choice(kinds))(rng):
        check(*call)
