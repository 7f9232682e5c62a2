"""A plan that is made for some sizes is right for all that pass its guards."""

import gc
import math
import operator
import random

import pytest
import torch
import triton
from torch.nn import functional as F

from tests.support import assert_matches_eager, leaves, rand
from tritonops import fuse
from tritonops.capture import analysis
from tritonops.compiler.ir import operations
from tritonops.compiler.ir.tensors import TensorSpec
from tritonops.compiler.schedule.sized_builder import Traced
from tritonops.dispatch.sized import SizedOp
from tritonops.sizes import Size, SizeProgram, gcd
from tritonops.sizes.symbols import Symbols
from tritonops.sizes.template import Evaluator

OPS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max, gcd]
OPS += [lambda a, b: abs(a).bit_length(), lambda a, b: a << b % 5, lambda a, b: a >> b % 5]
OPS += [lambda a, b: a if a == b else -a, lambda a, b: len(range(a % 3)) + b, lambda a, b: a or b]
OPS += [lambda a, b: int(a / 2) + b, lambda a, b: a if a <= 2.5 else b, lambda a, b: 7 - a % 2 * 1]
OPS += [lambda a, b: a if a * b - 3 > 2 else b, lambda a, b: a if a + b == 4 else b]
OPS += [lambda a, b: a if a < 3 else b, lambda a, b: a if (a - 4) * (b - 4) >= 0 else b]


def test_a_program_gives_what_its_function_would():
    def function(seed, values):
        rng, values = random.Random(seed), list(values)
        for _ in range(6):
            values.append(rng.choice(OPS)(*rng.choices(values, k=2)))
        return tuple(values[-3:])

    rng, held = random.Random(0), 0
    for seed in range(400):
        first, *others = ([rng.randint(2, 12) for _ in range(3)] for _ in range(20))
        program = SizeProgram()
        try:
            [*map(program.give, function(seed, map(program.size, first)))]
            evaluate = Evaluator(program)
            pairs = [(evaluate(x), function(seed, x)) for x in [first, *others]]
        except ZeroDivisionError:
            continue
        assert pairs[0][0] and all(found in (None, expected) for found, expected in pairs), seed
        held += sum(found is not None for found, _ in pairs[1:])
    assert held > 1000


FORMULAS = [
    lambda a, b: a * a * b - 3 * b + (a + 7) // b + a % b,
    lambda a, b: torch.sym_max(a, 2 * b) - torch.sym_min(a, 30),
    lambda a, b: abs(a - b),
    lambda a, b: a if a < b or a == 9 else b if a >= 2 * b else -a,
    lambda a, b: math.ceil(a / b) + math.floor(a * 1.5) + math.trunc(b / 2),
    lambda a, b: 2.0 / (a - 1) * torch.sym_sqrt(b),
]


@pytest.mark.parametrize("formula", FORMULAS)
def test_symbols_give_what_their_formula_would_and_guard_a_size_program(formula):
    def values(a, b):
        return (TensorSpec(torch.float32, torch.device("cpu"), (a, b), (b, 1)),)

    symbols = Symbols(values(6, 8))
    result = formula(*symbols.values[0].shape)
    sizes = symbols.formula([result, symbols.values[0].strides[0]])
    traced = Traced(values(6, 8))
    first, _ = sizes(traced.values)
    is_float = isinstance(first, float)  # then it has pinned the sizes that it came from
    traced.sizes.give(0 if is_float else first)
    evaluate, held = Evaluator(traced.sizes), 0
    for a in range(1, 12):
        for b in range(1, 12):
            found, outputs = sizes(values(a, b)), evaluate(Traced.inputs_for(values(a, b)))
            assert found is None or found == (formula(a, b), b)
            assert outputs is None or found[0] == (first if is_float else outputs[0])
            held += found is not None
    assert held >= 45 and evaluate([6, 8, 8, 1]) is not None
    assert sizes((values(6, 8)[0]._replace(strides=(9, 1)),)) is None


def test_random_formulas_hold_wherever_their_guards_do():
    ops = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
    ops += [torch.sym_max, lambda a, b: a if a == b else b - 1, lambda a, b: a if a >= b else 2 * b]
    ops += [lambda a, b: a * b // b, lambda a, b: a if a * b % a == 0 else b, lambda a, b: a % 2]

    def function(seed, values):
        rng, values = random.Random(seed), list(values)
        for _ in range(6):
            values.append(rng.choice(ops)(*rng.choices(values, k=2)))
        return tuple(values[-3:])

    rng, held = random.Random(0), 0
    for seed in range(400):
        first, *others = (tuple(rng.randint(0, 9) for _ in range(3)) for _ in range(20))
        symbols = Symbols(first)
        try:
            formula = symbols.formula(function(seed, symbols.values))
        except ZeroDivisionError:
            continue
        assert formula(first) == function(seed, first), seed
        for other in others:
            if (found := formula(other)) is not None:
                assert found == function(seed, other), seed
                held += 1
    assert held > 500


def rope(x, w):
    a, b = (y := x.view(len(x), 2, -1)).chunk(2, -1)
    return y * w[: y.shape[-1]] + torch.cat([-b, a], -1)


FUNCTIONS = {
    "norm": lambda x, w: F.layer_norm(x + 1, w.shape, w),
    "rope": rope,
    "a growing cache": lambda x, w: torch.cat([x, w.sin()[None]]),
    "transposed": lambda x, w: (x.T * w[:, None]).contiguous()[1:].softmax(0) * 2,
    "roll": lambda x, w: (x * w).roll(3, 0).reshape(4, -1).sum(0),
}


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.sweep(every=3, always=["norm"])
def test_other_sizes_are_right_and_mostly_not_planned(name, monkeypatch):
    op, rng, planned = fuse(FUNCTIONS[name]), random.Random(0), []
    plan = SizedOp.plan_for_many_sizes
    monkeypatch.setattr(
        SizedOp, "plan_for_many_sizes", lambda *args: planned.append(None) or plan(*args)
    )
    for _ in range(60):
        rows, cols = rng.randint(2, 60), rng.choice([8, 24, 28, 32])
        args = leaves((rows, cols), (cols,))
        assert_matches_eager(op, FUNCTIONS[name], *args, forward=None, backward=None)
    assert len(planned) < 80


def test_a_plan_for_aligned_rows_does_not_take_others():
    op = fuse(FUNCTIONS["norm"])
    for rows, cols in [(40, 32), (41, 28), (42, 28), (43, 27), (44, 30)]:
        args = leaves((rows, cols), (cols,))
        assert_matches_eager(op, FUNCTIONS["norm"], *args, forward=None, backward=None)


def convolution(x, w):
    return F.conv1d(x.sin()[:, None], w[None, None, :3] * 2).tanh()


@pytest.mark.parametrize(
    "function", [FUNCTIONS["norm"], rope, lambda x, w: (x.sin() @ (x * w).T).tanh(), convolution]
)
def test_python_fits_plans_when_it_has_to_launch(function, monkeypatch):
    op, planned, build = fuse(function), [], SizedOp._build
    monkeypatch.setattr(SizedOp, "_build", lambda *args: planned.append(None) or build(*args))
    monkeypatch.setattr(triton.knobs.runtime, "launch_enter_hook", lambda metadata: None)
    for rows in range(33, 57):
        args = leaves((rows, 8), (8,))
        assert_matches_eager(op, function, *args, forward=None, backward=None)
    assert 0 < len(planned) < 24


def test_no_size_outlives_its_plan(monkeypatch):
    """One that a cache kept would stand in for an equal int, in a plan that pins nothing."""

    def swapped(x):  # whose kernel has compiled in which half of a pair it takes
        return x + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)

    def sizes():
        gc.collect()
        return {id(x): x for x in gc.get_objects() if type(x) is Size}

    before = sizes()
    for function in FUNCTIONS.values():
        assert_matches_eager(
            fuse(function), function, *leaves((6, 8), (8,)), forward=None, backward=None
        )
    op = fuse(swapped)
    assert_matches_eager(op, swapped, rand(6, 4, 64, dtype=torch.int16).transpose(0, 1))
    monkeypatch.setattr(operations, "_operations", {})  # or the ints that it has would be found
    assert_matches_eager(op, swapped, rand(6, 4, 256, dtype=torch.int16).transpose(0, 1))
    del op
    assert not sizes().keys() - before


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.pad(x, (0, 1), value=-1.0).sin(),
        lambda x: torch.lerp(x, x[:1], x[:, :1]).sin(),
        lambda x: F.interpolate(x[None, None], scale_factor=2.0).sin(),
    ],
)
def test_an_op_whose_cpp_kernel_takes_no_symbols_is_analysed_for_all_sizes(function, monkeypatch):
    op, analysed, analyse = fuse(function), [], analysis._analyse
    op(rand(4, 24))
    monkeypatch.setattr(analysis, "_analyse", lambda call: analysed.append(call) or analyse(call))
    assert_matches_eager(op, function, rand(6, 40), forward=None)
    assert [call.name for call in analysed] == []
