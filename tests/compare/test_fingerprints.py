"""A fingerprint stands for its tensor, and two runs' records are judged by them."""

import math

import pytest
import torch

from tritonops.frontend.compare import fingerprint
from tritonops.frontend.compare.comparison import Comparison
from tritonops.frontend.compare.fingerprint import fingerprint_of
from tritonops.frontend.compare.record import LaunchCount, RunRecord, StepRecord

X = torch.linspace(1, 2, 1000)


@pytest.mark.parametrize("change", ["noise", "one element", "blocks swapped"])
def test_a_small_sketch_estimates_any_difference(change, monkeypatch):
    monkeypatch.setattr(fingerprint, "BLOCK", 4096)
    x = torch.randn(8, 4096)
    y = {"noise": x + 0.01 * torch.randn_like(x), "blocks swapped": x.flip(0)}.get(
        change, x.clone()
    )
    y[5, 77] += change == "one element"
    found = fingerprint_of(x).distance_to(fingerprint_of(y))
    assert found == pytest.approx((x - y).norm().item(), rel=0.25)
    assert len(fingerprint_of(x).sketch) == fingerprint.BUCKETS


def test_a_fingerprint_takes_any_layout_and_counts_what_is_not_finite():
    x = torch.tensor([[3.0, math.nan, math.inf], [4.0, -math.inf, 0.0]])
    found = fingerprint_of(x)
    assert (found.norm, found.nans, found.infinities) == (5, 1, 2)
    assert fingerprint_of(x.T.contiguous().T) == fingerprint_of(x.to_sparse()) == found
    assert fingerprint_of(torch.tensor(3 + 4j)).norm == 5
    assert fingerprint_of(torch.empty(0)) is fingerprint_of(x.to("meta")) is None


def step(result=X, gradient=X, **fields):
    gradients = {} if gradient is None else {"w": fingerprint_of(gradient)}
    return StepRecord(results={"output": fingerprint_of(result)}, gradients=gradients, **fields)


def run(*steps, **fields):
    return RunRecord(list(steps), **{"formats": {"float32"}, "has_launched": True} | fields)


def given(x):
    return {"x": fingerprint_of(x)}


NAN, INF = X * math.nan, X * math.inf
SKIPPED = step(gradient=INF, has_scaler=True)
CASES = {
    "rounding": (run(step()), run(step(X * 1.0001)), 0, "agree"),
    "a result": (run(step()), run(step(X * 1.01)), 1, "step 1, output differs by"),
    "bfloat16": (run(step(), formats={"bfloat16", "float32"}), run(step(X * 1.01)), 0, "bfloat16"),
    "a gradient": (run(step()), run(step(gradient=X * 1.01)), 1, "w.grad differs by"),
    "no gradient": (run(step()), run(step(gradient=None)), 1, "missing in the fused run"),
    "drift": (run(step(), step()), run(step(), step(X * 1.01)), 0, "agree"),
    "late drift": (run(*[step()] * 4), run(*[step()] * 3, step(-X)), 0, "any finite"),
    "late NaN": (run(*[step()] * 4), run(step(-X), step(), step(), step(NAN)), 1, "step 4, output"),
    "fused NaN": (run(step()), run(step(NAN)), 1, "NaN in the fused run only"),
    "plain inf": (run(step(INF)), run(step()), 1, "inf in the plain run only"),
    "both NaN": (run(step(NAN)), run(step(NAN)), 0, "in the plain run too"),
    "both skip": (run(SKIPPED, step()), run(SKIPPED, step(gradient=X * 1.01)), 1, "step 2"),
    "plain skips": (run(SKIPPED, step()), run(step(), step(-X)), 0, "GradScaler in the plain"),
    "fused skips": (run(step()), run(SKIPPED), 1, "inf in the fused run only"),
    "data": (run(step(inputs=given(X))), run(step(-X, inputs=given(-X))), 2, "has no seed"),
    "resumed": (run(step(weights=given(X))), run(step(weights=given(X + 1e-4))), 2, "resumed"),
    "random": (run(step()), run(step(-X, random_state=1)), 2, "different random numbers"),
    "fused fails": (run(step()), run(error="boom"), 1, "fused run failed: boom"),
    "plain fails": (run(error="boom"), run(step()), 2, "Only the plain run failed"),
    "no steps": (run(), run(), 2, "called no model"),
    "no kernel": (run(step()), run(step(), has_launched=False), 2, "--simulator"),
}


@pytest.mark.parametrize("case", CASES)
def test_verdicts(case):
    plain, fused, status, words = CASES[case]
    comparison = Comparison(plain, fused, None)
    assert comparison.status == status, comparison
    assert words in " ".join(str(comparison).split())


def test_a_gradient_that_cancels_is_measured_against_the_others():
    plain, fused = step(), step()
    plain.gradients["bias"], fused.gradients["bias"] = map(fingerprint_of, (1e-7 * X, -1e-7 * X))
    assert Comparison(run(plain), run(fused), None).agrees


def test_a_gpus_time_is_the_median():
    plain = run(step(), gpu="H100", seconds=[0.4, 9.0, 0.2], launches=LaunchCount(9, 0))
    fused = run(step(), gpu="H100", seconds=[0.2], launches=LaunchCount(3, 2))
    comparison = Comparison(plain, fused, None)
    assert (comparison.seconds, comparison.launches) == ((0.4, 0.2), (9, 5))
    assert "time on H100, ms 400.00 200.00 0.50" in " ".join(str(comparison).split())
