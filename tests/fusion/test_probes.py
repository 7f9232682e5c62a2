"""On a PyTorch that breaks what the recorder relies on, code runs plain and says which reliance."""

import pytest
import torch

import tritonops
from tests.support import launches, run_python
from tritonops.fusion import probes
from tritonops.fusion.sites import can_record
from tritonops.runtime.native.module import extension


@pytest.fixture(autouse=True)
def loaded():
    assert can_record()


def test_they_pass_in_any_state_and_trace_nothing(traces):
    generator = torch.get_rng_state()
    with (
        tritonops.enabled(include="all") as report,
        launches(0),
        torch.inference_mode(),
        torch.autograd.set_detect_anomaly(True),
        torch.device("meta"),
    ):
        assert probes.broken_reliance(extension.module) is None
    assert not report.fused and not report.left
    assert not traces.called and torch.get_rng_state().equal(generator)


@pytest.mark.parametrize("table, words", [("_READS", "computed for"), ("_WRITES", "reports")])
def test_a_way_to_memory_that_goes_unseen(table, words, monkeypatch):
    monkeypatch.setitem(getattr(probes, table), "data_ptr", torch.Tensor.size)
    assert f"{words} data_ptr" in probes.broken_reliance(extension.module)


def test_an_edge_that_leads_elsewhere(monkeypatch):
    def elsewhere(node, **_):
        raise RuntimeError("no such edge")

    monkeypatch.setattr(probes, "_gradient_below", elsewhere)
    assert "autograd node can be replaced (RuntimeError: no such edge)" in probes.broken_reliance(
        extension.module
    )


def test_a_failure_makes_all_code_plain_with_one_warning():
    script = """
import torch, tritonops, warnings
from tests.support import DEVICE, launches
del torch.UntypedStorage.resize_  # as if PyTorch freed memory by a way that we do not know
model, x = torch.nn.LayerNorm(4).to(DEVICE), torch.randn(2, 4, device=DEVICE)
expected = model(x).sin()
with warnings.catch_warnings(record=True) as caught, launches(0):
    warnings.simplefilter("always")
    report = tritonops.fuse_model(model)
    assert tritonops.fuse(torch.sin)(model(x)).equal(expected)
print(*(warning.message for warning in caught), report, sep="\\n")
"""
    printed = run_python("-c", script)
    assert printed.count("a storage reports freeing the storage") == 1
    assert "fails a check of the recorder" in printed
