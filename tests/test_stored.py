"""What was stored with a release opens. The files in tests/stored are never made anew."""

import io
import pickle
import pickletools

import pytest
import torch

import tritonops
from tests import pickled_functions
from tests.support import DEVICE, ROOT, Ops, launches, rand, run_python, small_stretches

STORED = ROOT / "tests/stored"


def assert_opens_fused(model):
    x = torch.randn(4, 8, device=DEVICE)
    with launches(1):
        found = model(x)
    tritonops.fuse_model(model).undo()
    torch.testing.assert_close(found, model(x))


@pytest.mark.parametrize("name", ["fused_model", "fused_model_v2", "fused_model_v3"])
def test_a_fused_model_opens_fused_and_can_be_stored_again(name):
    model = torch.load(STORED / f"{name}.pt", DEVICE, weights_only=False)
    torch.save(model, again := io.BytesIO())
    assert_opens_fused(model)
    assert_opens_fused(torch.load(io.BytesIO(again.getvalue()), weights_only=False))


@pytest.mark.parametrize(
    ("name", "is_chunked"), [("fused_model_v2", False), ("fused_model_v3", True)]
)
def test_a_fused_model_opens_with_its_choice_of_chunks(name, is_chunked):
    with small_stretches(), Ops() as ops, torch.no_grad():
        model = torch.load(STORED / f"{name}.pt", DEVICE, weights_only=False)
        model(rand(32, 8))
    assert ("isnan" in ops.names) == is_chunked  # by which a module is checked before its chunks


@pytest.mark.parametrize("name", ["ops_835d799", "ops_a01a742", "ops_v2"])
def test_ops_open(name):
    ops, x, y = pickle.loads((STORED / f"{name}.pkl").read_bytes()), rand(5), rand(5)
    with launches(4):
        torch.testing.assert_close(ops["elementwise"](2, x, y), 2 * x + y)
        torch.testing.assert_close(ops["fused"](x, y), x.sigmoid() * y)
        torch.testing.assert_close(ops["builtin"](x, y), x + y)
        torch.testing.assert_close(ops["ready-made"](x, y), x * x.sigmoid() * y)
    if "optimiser" in ops:
        assert type(ops["optimiser"]) is tritonops.optim.AdamW
        assert ops["optimiser"].param_groups[0]["lr"] == 0.5


def test_an_old_pickle_opens_before_the_package_is_imported():
    script = f"import pickle; print(pickle.load(open({str(STORED / 'ops_835d799.pkl')!r}, 'rb')))"
    assert "<tritonops.elementwise axpy" in run_python("-c", script)


def test_new_pickles_name_only_what_is_public():
    model = torch.load(STORED / "fused_model.pt", DEVICE, weights_only=False)
    things = [
        model,
        tritonops.optim.SGD(model.parameters(), lr=1),
        tritonops.elementwise(pickled_functions.axpy, promotion="int_to_float"),
        tritonops.fuse(pickled_functions.gated),
        *(tritonops.registry.get(name) for name in ("add", "diag_fill", "pack")),
        *(getattr(tritonops.fused, name) for name in tritonops.fused.__all__),
    ]
    codes = pickletools.genops(pickle.dumps(things, protocol=2))
    names = {name.replace(" ", ".") for code, name, _ in codes if code.name == "GLOBAL"}
    public = {line.partition("(")[0] for line in (ROOT / "tests/public_surface.txt").open()}
    ours = {name for name in names if name.startswith("tritonops")}
    assert len(ours) > 10 and ours <= public
