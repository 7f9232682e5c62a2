"""Promises about the project as a whole."""

import ast
import inspect
import pkgutil
import re
from collections import Counter
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import torch
import triton

import tritonops
from tests.support import ROOT, run_python
from tools.mutants import MUTANTS
from tritonops import fused, optim, registry, simulator, stored, strides


def surface():
    """A line for each public name: a function's with its parameters, a class's with its members."""

    def described(name, value):
        if not callable(value) or (inspect.isclass(value) and issubclass(value, Exception)):
            return name
        parameters = inspect.signature(value).parameters.values()
        plain = inspect.Signature([p.replace(annotation=p.empty) for p in parameters])
        return f"{name}{plain}" + " .foreach" * hasattr(value, "foreach")

    for module in (tritonops, strides, registry, simulator, fused, optim, stored):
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
        stale = [path for path in stale if not path.endswith(("ops.md", "architecture.md"))]
    assert not stale, "run `make docs`"


# From the top down. A module may import only from its own layer and from those after it.
LAYERS = ["stored", "optim", "fused", "frontend", "fusion", "capture", "compiler.passes", "ops"]
LAYERS += ["dispatch", "compiler.schedule", "runtime", "compiler.codegen", "compiler.ir"]
LAYERS += [
    "sizes.symbols",
    "compat",
    "report",
    "progress",
    "refusals",
    "registry",
    "strides",
    "sizes",
    "simulator",
]


def imports_of(path):
    """The modules of the package that a file imports, for type checking too."""
    package = ".".join(path.relative_to(ROOT).parent.parts)
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            source = resolve_name("." * node.level + (node.module or ""), package)
            for name in node.names:
                yield f"{source}.{name.name}" if f"{source}.{name.name}" in MODULES else source


def layer_of(module):
    return next((n for n, x in enumerate(LAYERS) if f"{module}.".startswith(f"tritonops.{x}.")), -1)


MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "tritonops").rglob("*.py")
}


def test_imports_point_down():
    for module, path in MODULES.items():
        for imported in imports_of(path):
            assert layer_of(module) <= layer_of(imported), (module, imported)
            if imported.startswith("tritonops.simulator") and 0 <= layer_of(module) < layer_of(
                imported
            ):
                assert path.name == "explain.py", module


def test_no_modules_import_one_another():
    graph = {module: set(imports_of(path)) - {module} for module, path in MODULES.items()}
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULES)


def test_no_two_classes_share_a_name():
    source = "".join(path.read_text() for path in MODULES.values())
    names = Counter(re.findall(r"(?m)^class _?(\w+)", source))
    assert not [name for name, count in names.items() if count > 1]


def test_no_folder_is_crowded():
    for folder in (ROOT / "tritonops").rglob("*/"):
        files = [path for path in folder.glob("*.py") if not path.name.startswith("__")]
        assert len(files) <= 15 or folder.name == "ops", folder


PRIVATE = r"\b(?:torch|triton|tl|Tensor|forward_ad|fx)(?:\.\w+)*(?<!\.aten)\._[a-zA-Z]\w*(?:\.\w+)*"
PRIVATE_FIELDS = (
    r"import _[a-z]|\._(schema|overloadname|version|base|destroy|active|init_handles)\b"
)


def test_only_compat_touches_private_names():
    for path in (ROOT / "tritonops").rglob("*.py"):
        if path.parent.name not in ("compat", "simulator"):
            assert not re.search(f"{PRIVATE}|{PRIVATE_FIELDS}", path.read_text()), path


def private_names():
    """Those that compat may only look up when it is called."""
    for path in (ROOT / "tritonops/compat").glob("*.py"):
        source = path.read_text()
        for name in re.findall(PRIVATE, source):
            yield from [name] if name.startswith("torch") and "_cuda_" not in name else []
        for module, names in re.findall(r"from (torch\S*\._\S+) import (.+)", source):
            yield from (f"{module}.{name}" for name in names.split(", "))


REACHED_THROUGH_OBJECTS = [
    "torch.autograd.forward_ad._current_level",
    "torch.fx.graph._BoxedCodeGen",
    "torch.library.Library._destroy",
    "torch.ops.aten.add.Tensor._overloadname",
    "torch.ops.aten.add.Tensor._schema",
    "torch.utils._python_dispatch.TorchDispatchMode._should_skip_dynamo",
    "triton.compiler.CompiledKernel._init_handles",
    "triton.runtime.JITFunction._unsafe_update_src",
]


def test_private_api_has_not_moved():
    for name in {*private_names(), *REACHED_THROUGH_OBJECTS}:
        assert pkgutil.resolve_name(name) is not None, name


def test_private_fields_have_not_moved():
    program = torch.export.export(torch.nn.Identity(), (torch.ones(1),))
    assert {"_state_dict", "_constants"} <= vars(program).keys()
    assert {"_active", "_default"} <= vars(triton.runtime.driver).keys()


def test_every_mutant_still_applies():
    assert len(MUTANTS) >= 40
    sources = {name: (ROOT / "tritonops" / m["file"]).read_text() for name, m in MUTANTS.items()}
    assert not [name for name, m in MUTANTS.items() if sources[name].count(m["old"]) != 1]
