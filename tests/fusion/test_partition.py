"""Which calls of a program share a kernel."""

import random

import pytest
import torch

import tritonops
from tests.support import assert_same, launches, rand


def fused(function, *args):
    with tritonops.fusing():
        return function(*args)


def test_calls_share_a_kernel_unless_a_path_between_them_leaves_it():
    def program(x, y):
        product = x.sin() * y.sort().values
        exponential = product.exp()
        ordered = product.sort().values
        return exponential, ordered.cos() + product, y.cos() * 2

    args = rand(8), rand(8)
    with launches(3):
        torch.testing.assert_close(fused(program, *args), program(*args))


def test_a_long_sum_is_cut_into_kernels_of_bounded_size():
    def total(*terms):
        return sum(terms[1:], terms[0])

    terms = [rand(8) for _ in range(1 + 3 * 64)]
    with launches(3):
        assert_same(fused(total, *terms), total(*terms))


def test_regions_do_not_grow_with_the_layers(traces):
    def layers(x, *weights):
        for weight in weights:
            x = (x @ weight.half().float()).relu().sqrt()
        return x

    args = [rand(4, 4) for _ in range(200)]
    with launches(2 * 199):
        fused(layers, *args)
    assert traces.call_count == 2


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.sweep(every=20)
def test_random_programs_keep_their_meaning(seed):
    def program(*values):
        rng, values = random.Random(seed), list(values)
        for _ in range(80):
            a, b = rng.choice(values[-6:]), rng.choice(values)
            choices = [a.neg, lambda: a - b, lambda: a.sort().values, lambda: a.frexp()[0]]  # noqa: B023
            values.append(rng.choice(choices)())
        return rng.sample(values, 30)

    args = [rand(4) for _ in range(3)]
    with launches():
        found = fused(program, *args)
    torch.testing.assert_close(found, program(*args), rtol=0, atol=0)
