"""Promises about the project as a whole."""

import ast
import inspect
import pkgutil
import re

import pytest
import torch
import triton

import tritonops
from tests.support import ROOT, run_python
from tools.mutants import MUTANTS
from tritonops import fused, optim, registry, simulator, strides


def surface():
    """A line for each public name: a function's with its parameters, a class's with its members."""

    def described(name, value):
        if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
            return name
        parameters = inspect.signature(value).parameters.values()
        plain = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
        return f"{name}{plain}" + " .foreach" * hasattr(value, "foreach")

    for module in (tritonops, strides, registry, simulator, fused, optim):
        for name in module.__all__:
            value, path = getattr(module, name), f"{module.__name__}.{name}"
            yield described(path, value)
            if inspect.isclass(value):
                # PyTorch copies an optimiser's `step` into its class when one is first made.
                copied = {"step"} if optim.Optimizer in value.__mro__[1:] else set()
                members = (member for member in vars(value).keys() - copied if member[0] != "_")
                yield from (described(f"{path}.{m}", getattr(value, m)) for m in members)


def test_the_public_surface_is_pinned():
    """A released line may gain optional parameters, and must never go."""
    assert sorted(surface()) == (ROOT / "tests/public_surface.txt").read_text().splitlines()


def test_generated_files_are_current():
    script = "from tools.generate import generated as files\n"
    script += "print(*(path for path, text in files().items() if path.read_text() != text))"
    stale = run_python("-c", script, CUDA_VISIBLE_DEVICES="").split()
    if not torch.__version__.startswith("2.14"):  # the dtypes that PyTorch takes vary
        stale = [path for path in stale if not path.endswith("ops.md")]
    assert not stale, "run `make docs`"


LAYERS = ["models", "optim", "dropin", "fused", "fusion", "ops", "banded", "packing"]
LAYERS += ["user_ops", "dispatch", "planning", "kernels", "layout", "runtime"]
LAYERS += ["registry", "strides", "simulator"]


def test_imports_point_down():
    for path in (ROOT / "tritonops").rglob("*.py"):
        parts = path.relative_to(ROOT / "tritonops").with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text())):
            if parts[0] in LAYERS and isinstance(node, ast.ImportFrom) and node.level == len(parts):
                for target in [node.module] if node.module else [n.name for n in node.names]:
                    layer = target.split(".")[0]
                    assert LAYERS.index(parts[0]) < LAYERS.index(layer) < len(LAYERS) - 1, path


def test_no_folder_is_crowded():
    for folder in (ROOT / "tritonops").rglob("*/"):
        files = [path for path in folder.glob("*.py") if not path.name.startswith("__")]
        assert len(files) <= 12 or folder.name == "ops", folder


def private_names():
    """Every dotted name in the source that goes through a private part of torch."""
    for path in (ROOT / "tritonops").rglob("*.py"):
        source = path.read_text()
        yield from re.findall(r"\btorch(?:\.\w+)*\._[a-zA-Z]\w*(?:\.\w+)*", source)
        for module, names in re.findall(r"from (torch\S*\._\S+) import (.+)", source):
            yield from (f"{module}.{name}" for name in names.split(", "))


REACHED_THROUGH_OBJECTS = [
    "torch.autograd.forward_ad._current_level",
    "torch.library.Library._destroy",
    "torch.ops.aten.add.Tensor._overloadname",
    "torch.ops.aten.add.Tensor._schema",
    "torch.utils._python_dispatch.TorchDispatchMode._should_skip_dynamo",
    "triton.compiler.CompiledKernel._init_handles",
    "triton.runtime.JITFunction._unsafe_update_src",
]


@pytest.mark.parametrize("name", sorted({*private_names(), *REACHED_THROUGH_OBJECTS}))
def test_private_api_has_not_moved(name):
    assert pkgutil.resolve_name(name) is not None


def test_private_fields_have_not_moved():
    program = torch.export.export(torch.nn.Identity(), (torch.ones(1),))
    assert {"_state_dict", "_constants"} <= vars(program).keys()
    assert {"_active", "_default"} <= vars(triton.runtime.driver).keys()


def test_every_mutant_still_applies():
    assert len(MUTANTS) >= 40
    sources = {name: (ROOT / "tritonops" / m["file"]).read_text() for name, m in MUTANTS.items()}
    assert not [name for name, m in MUTANTS.items() if sources[name].count(m["old"]) != 1]
