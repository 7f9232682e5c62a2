"""Random programs of views, writes, hooks and dropped references are eager's when deferred."""

import random
from typing import NamedTuple

import pytest
import torch

import tritonops
from tests.random_events import EVENTS
from tests.support import DEVICE, launches

SIZE = 4
COMPUTE = [
    lambda a, b: a + b,
    lambda a, b: a * b,
    lambda a, b: a.tanh(),
    lambda a, b: a.sin(),
    lambda a, b: a * 0.5,
    lambda a, b: a - a.mean(-1, keepdim=True),
    lambda a, b: a.clone(),
    lambda a, b: a @ torch.eye(SIZE, dtype=a.dtype, device=DEVICE),
    lambda a, b: a @ b * 0.25,
    lambda a, b: torch.nn.functional.linear(a.sin() * 0.5, b),
    lambda a, b: torch.nn.functional.linear(a * 0.5, b, b[0]).sin() @ b * 0.25,
]
VIEW = [
    lambda a, b: a.t(),
    lambda a, b: a[:1].expand(SIZE, SIZE),
    lambda a, b: a.reshape(-1).view(SIZE, SIZE),
    lambda a, b: a.detach(),
    lambda a, b: a.data,
    lambda a, b: a.contiguous(),
    lambda a, b: torch.cat(a.chunk(2)[::-1]),
    lambda a, b: a.chunk(2)[1][:1].expand(SIZE, SIZE),
]
WRITE = [
    lambda a, b: a.add_(b),
    lambda a, b: a.mul_(0.5),
    lambda a, b: a.relu_(),
    lambda a, b: a.mul_(b),
    lambda a, b: a.copy_(b),
    lambda a, b: (a[0].zero_(), a)[1],
]


def in_a_block(program):
    with tritonops.fusing():
        program()


def in_a_function(program):
    tritonops.fuse(program)()


def saving_copies(program):
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
        program()


class Raised(NamedTuple):
    kind: type


def plainly(program):
    program()


def run(seed, way=plainly, events=()):
    """All that the program can tell. An error counts by its type. See random_events.py."""
    rng, seen = random.Random(seed), []
    torch.manual_seed(0)
    inputs = [torch.randn(SIZE, SIZE, dtype=torch.float64).to(DEVICE) for _ in range(3)]
    weights = [x.requires_grad_() for x in inputs[:2]]
    values = [*inputs, weights[0] * 1]

    def act():
        kind, (a, b) = rng.random(), rng.choices(values[-4:] + values, k=2)
        if events and rng.random() < 0.4:
            ops = rng.choices(COMPUTE, k=rng.randint(1, 4))
            values.append(rng.choice(events)(rng, ops, a, b, way in (in_a_block, in_a_function)))
        elif kind < 0.75:
            op = rng.choice(COMPUTE if kind < 0.45 else VIEW if kind < 0.6 else WRITE)
            with torch.set_grad_enabled(rng.random() < 0.9):
                result = op(a, b)
            values.extend([result] * (result is not a))
        elif kind < 0.8 and a.requires_grad and not a.is_leaf:
            a.register_hook(lambda grad: grad if grad is None else grad * 2)
        elif kind < 0.83:
            a.retain_grad()
        elif len(values) > 4:
            del values[rng.randrange(3, len(values) - 1)]

    def attempt(action):
        try:
            seen.append(action())
        except RuntimeError as error:
            assert "INTERNAL ASSERT" not in str(error) and "tritonops:" not in str(error), error
            seen.append(Raised(type(error)))

    def program():
        for _ in range(rng.randint(4, 14)):
            attempt(act)
        attempt(lambda: [(x._version, x.requires_grad, x.is_leaf, x._is_view()) for x in values])
        return values

    way(program)
    seen.append([(x._version, x.stride(), x.storage_offset()) for x in values])
    seen.append([[a.is_set_to(b) for a in values] for b in values])
    seen.append([x.detach().clone() for x in values])
    if rng.random() < 0.3:
        attempt(lambda: rng.choice(values).detach().mul_(2).sum())
    tracked = [x for x in values if x.requires_grad]
    (a, b), asked = rng.choices(tracked[-3:], k=2), rng.sample(tracked, 2)
    attempt(
        lambda: torch.autograd.grad(a.sum() + b.sum(), asked, None, True, materialize_grads=True)
    )
    attempt(lambda: (a.sum() + b.sum() * 2).backward())
    if not isinstance(seen[-1], Raised):
        attempt(lambda: [gradient_of(x) for x in tracked if x.is_leaf or x.retains_grad])
    return seen


def gradient_of(x):
    return torch.zeros_like(x) if x.grad is None else x.grad


def are_alike(found, expected):
    try:
        assert_alike(found, expected)
    except AssertionError:
        return False
    return True


def assert_as_eager(seed, way, events=()):
    """But for the two cases of a saved tensor that is written. See docs/differences.md."""
    found, expected = run(seed, way, events), run(seed, plainly, events)
    assert len(found) == len(expected)
    if isinstance(found[-2], Raised) and isinstance(expected[-1], Raised):
        assert found[-2] == expected[-1]  # where only eager's whole backward pass need raise
        found[-2] = expected[-2]
    for outcomes in zip(found, expected, run(seed, saving_copies, events), strict=False):
        ours, eagers, true = outcomes
        if any(isinstance(outcome, Raised) for outcome in outcomes) or are_alike(eagers, true):
            assert_alike(ours, eagers)


def assert_alike(found, expected):
    if isinstance(found, Raised) or isinstance(expected, Raised):
        assert type(found) is type(expected) and found == expected, (found, expected)
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected), (found, expected)
        for pair in zip(found, expected, strict=True):
            assert_alike(*pair)
    elif isinstance(expected, torch.Tensor) and isinstance(found, torch.Tensor):
        torch.testing.assert_close(found, expected)
    else:
        assert type(found) is type(expected) and found == expected


def assert_seeds_as_eager(seeds, way, events=()):
    with launches():
        for seed in seeds:
            try:
                assert_as_eager(seed, way, events)
            except AssertionError as error:
                raise AssertionError(f"seed {seed}") from error


@pytest.mark.parametrize("way", [in_a_block, in_a_function])
@pytest.mark.parametrize("first", range(0, 2000, 20))
@pytest.mark.sweep(every=100, always=[0])
def test_random_programs(first, way):
    assert_seeds_as_eager(range(first, first + 20), way)


@pytest.mark.parametrize("way", [in_a_block, in_a_function])
@pytest.mark.parametrize("first", range(0, 500, 10))
@pytest.mark.sweep(every=50, always=[0])
def test_random_programs_in_a_training_stack(first, way):
    assert_seeds_as_eager(range(first, first + 10), way, EVENTS)
