"""Traffic, instruction and compilation counts, which are the same on every run."""

import gc
import random
import weakref

import pytest
import torch

import tritonops
from perf.cases import CASES, CORE, DIAGONAL
from tests.support import DEVICE, TARGET, assert_same, compilations, launches, rand
from tritonops import simulator
from tritonops.dispatch import cache

# kind → least coalescing, least bytes for each warp request
TARGETS = dict.fromkeys(
    ["dense", "mixed", "broadcast", "sliced", "permuted", "transposed", "triangle"], (0.9, 384)
)
TARGETS |= {
    "unaligned": (0.6, 0),
    "awkward": (0.9, 384),
    "summed": (0.9, 384),
    "fused": (0.9, 384),
    "list": (0.9, 384),
    "diag_fill": (0.9, 256),
    "tiny": (0.8, 100),
    "in place": (0.9, 0),
    "diagonal": (0, 0),
}


@pytest.mark.simulator
@pytest.mark.parametrize(
    "case", [case for case in CASES if case.kind in TARGETS], ids=lambda case: case.name
)  # the others take several launches, and have tests of their own
@pytest.mark.sweep(every=6)
def test_traffic(case):
    args = case.make(case.small)
    with simulator.record() as recorded:
        result = case.calling(case.ours)(*args)
    coalescing, request = TARGETS[case.kind]
    assert len(recorded) == 1 + case.has_backward
    least = case.bytes_moved(args, result) + (args[0].nbytes if case.kind == "summed" else 0)
    assert sum(launch.dram_bytes for launch in recorded) <= 1.05 * least
    lanes = 1 if case.kind == "list" else TARGET.warp_size / 32  # all read a table's cell alike
    for launch in recorded:
        assert launch.coalescing >= coalescing
        assert launch.bytes_per_request >= request * lanes
        assert launch.resources["STACK"] == 0
        assert launch.divisions == 0 or case not in CORE + DIAGONAL  # none to find an offset


@pytest.mark.simulator
@pytest.mark.nvidia
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("other", ["dense", "row", "column", "transposed"])
def test_instructions_of_add(other, dtype):
    x, y = rand(512, 1000, dtype=dtype), rand(1000, 512, dtype=dtype).T
    y = {"dense": x + 1, "row": x[0].clone(), "column": y[:, :1], "transposed": y}[other]
    with simulator.record() as recorded:
        tritonops.add(x, y)
    assert recorded[0].instructions <= (0.75 if other == "dense" else 2.5) * recorded[0].dram_bytes


@pytest.mark.simulator
@pytest.mark.parametrize("n", [2, 3, 4, 5, 8, 13, 16])
@pytest.mark.sweep(every=4)
def test_batches_of_tiny_matrices(n):
    x, values = rand(4096, n, n), rand(4096, n)
    with simulator.record() as recorded:
        tritonops.diag_add(x, values), tritonops.triu(x), tritonops.band_part(x, 1, 1)
    for launch in recorded:
        assert launch.coalescing >= 0.8
        assert launch.grid[0] * launch.threads <= x.numel() / 3  # no lane waits for a matrix


@pytest.mark.simulator
@pytest.mark.parametrize("order", [(0, 2, 3, 1), (1, 0, 3, 2), (3, 0, 2, 1), (2, 3, 1, 0)])
@pytest.mark.sweep(every=2)
def test_permutations_with_short_dimensions_keep_lanes_busy(order):
    x = rand(16, 24, 40, 64, dtype=torch.bfloat16).permute(order)
    with simulator.record() as recorded:
        assert_same(tritonops.contiguous(x), x)
    assert recorded[0].bytes_per_request >= 384 and recorded[0].coalescing >= 0.9


@pytest.mark.simulator
@pytest.mark.nvidia
@pytest.mark.parametrize("name", ["swiglu bf16", "llama rope bf16", "lstm_cell f32", "gelu bf16"])
def test_heavy_functions_leave_registers_for_more_warps(name):
    (case,) = (case for case in CASES if case.name == name)
    with simulator.record() as recorded:
        case.ours(*case.make(2))
    assert recorded[0].resources["REG"] <= 40


@pytest.mark.simulator
def test_in_place_ops_touch_only_what_changes():
    x = rand(256, 256)
    with simulator.record() as recorded:
        tritonops.diag_fill_(x, 1.0), tritonops.triu_(x)
    assert [launch.loads.bytes for launch in recorded] == [0, 0]
    assert [launch.stores.bytes for launch in recorded] == [4 * 256, 4 * 256 * 255 // 2]


LAYOUT_KINDS = {
    "dense": lambda x: tritonops.add(x, x),
    "row": lambda x: tritonops.add(x, x[0].clone()),
    "column": lambda x: tritonops.add(x, x[:, :1].clone()),
    "sliced": lambda x: tritonops.add(x, x.new_empty(len(x), x.shape[1] + 8)[:, 8:]),
    "transposed": lambda x: tritonops.add(x, x.T.contiguous().T),
    "diag_fill": lambda x: tritonops.diag_fill(x, x.new_empty(min(x.shape))),
}


@pytest.mark.parametrize("kind", LAYOUT_KINDS)
@pytest.mark.sweep(every=3)
def test_two_hundred_shapes_take_few_compilations(kind, monkeypatch):
    monkeypatch.setattr("tritonops.runtime.loading.loaded", {})
    rng = random.Random(0)
    with compilations() as new, launches(200):
        for _ in range(200):
            shape = (
                rng.choice([rng.randint(1, 20), rng.randint(1, 200), 8 * rng.randint(1, 25)])
                for _ in "mn"
            )
            LAYOUT_KINDS[kind](rand(*shape, dtype=torch.float16))
    assert 0 < len(new) <= 24


def test_plans_are_bounded_and_keep_no_tensor_alive(monkeypatch):
    @tritonops.elementwise
    def double(x):
        return 2 * x

    monkeypatch.setattr(cache, "PLAN_LIMIT", 20)
    for n in range(1, 100):
        x = rand(4 * n)
        assert_same(double(x, out=x.clone()), 2 * x)
    assert 0 < len(double._op.plan_cache.exact) <= 20
    alive = weakref.ref(x)
    gc.disable()
    del x
    gc.enable()
    assert alive() is None


def test_alternating_facts_never_share_a_plan():
    x = rand(2, 64, dtype=torch.complex64)
    views = [
        x,
        x.conj(),
        x[:, 1:],
        x[:, :-1],
        x[:1],
        x[:, :32],
        x[:, ::2],
        x.real,
        x.imag,
        x.conj().imag,
        x.view(torch.int64),
        x.view(torch.float64),
    ]
    for view in views * 2:
        with launches(1):
            assert_same(tritonops.add(view, 1), view + 1)


def test_alternating_calls_never_share_a_kernel_made_for_other_facts():
    @tritonops.elementwise
    def halved(x, y):
        return (x + y) * 0.5

    base, far = (
        rand(400, dtype=torch.int8),
        torch.empty(2**31 + 64, dtype=torch.int8, device=DEVICE),
    )
    wide, long = (far.as_strided((2, 16), (step, 1)) for step in (2**31, 2**30))
    wide.copy_(base[:16]), long.copy_(base[:16])
    views = [base[n : n + 64] for n in (0, 1, 16, 8)] + [base[:1], base[:64].half(), wide, long]
    views += [far.view(torch.int16).as_strided((2, 8), (2**30, 1))]
    with compilations() as new:
        for view in views * 2:
            for y in (1, 2.0, True, 1):
                with launches(1):
                    assert_same(halved(view, y), ((view + y) * 0.5).to((view + y).dtype))
    facts = {(variant.geometry[0], variant.operands[1].is_small) for variant in new}
    assert facts == {("i32", True), ("i64", False), ("i32", False)}
