"""A plan that is made for some sizes is right for all that pass its guards."""

import gc
import operator
import random

import pytest
import torch
from torch.nn import functional as F

from tests.support import assert_matches_eager, leaves, rand
from tritonops import fuse
from tritonops.dispatch.sized import SizedOp
from tritonops.sizes import Size, SizeProgram, gcd

OPS = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, min, max, gcd]
OPS += [lambda a, b: abs(a).bit_length(), lambda a, b: a << b % 5, lambda a, b: a >> b % 5]
OPS += [lambda a, b: a if a == b else -a, lambda a, b: len(range(a % 3)) + b, lambda a, b: a or b]
OPS += [lambda a, b: int(a / 2) + b, lambda a, b: a if a <= 2.5 else b, lambda a, b: 7 - a % 2 * 1]


def evaluated(program, inputs):
    """As csrc/sizes.h does it. None if a guard fails."""
    ops = {"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.floordiv}
    ops |= {"g": gcd, "^": lambda a, _: 1 << a, "b": lambda a, _: a.bit_length()}
    guards = {"<": operator.lt, "[": operator.le, "=": operator.eq, "!": operator.ne}
    registers = [*inputs, *((high << 64) + low for high, low in program.constants)]
    for op, a, b in program.steps:
        if (op == "/" and not registers[b]) or not guards.get(op, slice)(
            registers[a], registers[b]
        ):
            return None
        registers.append(ops[op](registers[a], registers[b]) if op in ops else 0)
    return [registers[n] for n in program.outputs]


def test_a_program_gives_what_its_function_would():
    def function(seed, values):
        rng, values = random.Random(seed), list(values)
        for _ in range(6):
            values.append(rng.choice(OPS)(*rng.choices(values, k=2)))
        return values[-3:]

    rng, held = random.Random(0), 0
    for seed in range(400):
        first, *others = ([rng.randint(2, 12) for _ in range(3)] for _ in range(20))
        program = SizeProgram()
        try:
            [*map(program.give, function(seed, map(program.size, first)))]
            pairs = [(evaluated(program, x), function(seed, x)) for x in [first, *others]]
        except ZeroDivisionError:
            continue
        assert pairs[0][0] and all(found in (None, expected) for found, expected in pairs), seed
        held += sum(found is not None for found, _ in pairs[1:])
    assert held > 1000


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


def test_no_size_outlives_its_plan():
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
    assert_matches_eager(fuse(swapped), swapped, rand(6, 4, 64, dtype=torch.int16).transpose(0, 1))
    assert not sizes().keys() - before
