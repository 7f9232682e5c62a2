import pytest

import tritonops
from tritonops import registry


@pytest.fixture(autouse=True)
def scratch_registry(monkeypatch):
    monkeypatch.setattr(registry, "_ops", dict(registry._ops))


def test_builtins_are_under_their_public_names():
    for name in ["add", "mul", "copy_", "diag_fill", "diag_fill_", "diag_fill_band", "batch_diag"]:
        assert registry.get(name) is getattr(tritonops, name)
        assert name in registry.names()


def test_unknown_name_suggests_near_ones():
    with pytest.raises(KeyError, match="did you mean 'diag_fill'"):
        registry.get("diag_fil")


def test_taken_name_needs_override():
    with pytest.raises(ValueError, match="already named 'add'"):
        registry.register("add", print)
    assert registry.get("add") is tritonops.add
    registry.register("add", print, override=True)
    assert registry.get("add") is print


@pytest.mark.parametrize("name, op", [(3, print), ("", print), ("three", 3)])
def test_bad_entries_are_refused(name, op):
    with pytest.raises((TypeError, ValueError), match="register:"):
        registry.register(name, op)


def test_elementwise_registers_any_text_as_a_name():
    @tritonops.elementwise(name="my op/../'\n@x")
    def double(x):
        return 2 * x

    assert registry.get("my op/../'\n@x") is double
