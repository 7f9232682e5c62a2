"""Which nodes of a program share a kernel."""

import random

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

from tests.support import assert_same, launches, rand
from tritonops.compiler.passes.partition import OPERAND_LIMIT
from tritonops.frontend.regions import Region, fuse_regions


def fused(function, *args):
    module = make_fx(function, tracing_mode="fake")(*args)
    fuse_regions(module)
    return module, [x.ops for x in module.children() if isinstance(x, Region)]


def test_nodes_join_their_sources_users_and_fellow_readers_but_no_stranger():
    def program(x, y):
        early, late = x.sin(), y.cumsum(0)
        product = early * late
        total = product.cumsum(0)
        return product.exp(), total.cos(), total.tanh(), y.cumprod(0).neg()

    args = rand(8), rand(8)
    module, regions = fused(program, *args)
    assert regions == [["sin", "mul", "exp"], ["cos", "tanh"], ["neg"]]
    with launches(3):
        torch.testing.assert_close(module(*args), program(*args))


def test_a_long_sum_is_cut_into_kernels_of_bounded_size():
    def total(*terms):
        return sum(terms[1:], terms[0])

    terms = [rand(8) for _ in range(4 * (OPERAND_LIMIT - 1) + 1)]
    module, _ = fused(total, *terms)
    with launches(5):
        assert_same(module(*terms), total(*terms))


def test_regions_do_not_grow_with_the_layers():
    def layers(x, *weights):
        for weight in weights:
            x = (x @ weight.half().float()).relu()
        return x

    _, regions = fused(layers, *(rand(4, 4) for _ in range(200)))
    assert len(regions) == 2 * 199 and max(map(len, regions)) == 2


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.sweep(every=20)
def test_random_programs_keep_their_meaning(seed):
    def program(*values):
        rng, values = random.Random(seed), list(values)
        for _ in range(80):
            a, b = rng.choice(values[-6:]), rng.choice(values)
            choices = [a.neg, lambda: a - b, lambda: a.cumsum(0), lambda: a.frexp()[0]]  # noqa: B023
            values.append(rng.choice(choices)())
        return rng.sample(values, 30)

    args = [rand(4) for _ in range(3)]
    module, regions = fused(program, *args)
    with launches(len(regions)):
        found = module(*args)
    assert len(regions) > 1
    torch.testing.assert_close(found, program(*args), rtol=0, atol=0)
