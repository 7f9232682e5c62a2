"""usage: python -m tools.generate

Rewrites what follows from the registry, the compiler and perf/'s results: the stub file for
editors, and what lies between `<!-- begin NAME -->` and `<!-- end -->` in the docs.
"""

import inspect
import json
import re
import textwrap
from pathlib import Path

import torch

import tritonops
from perf import chart, report
from tritonops.dispatch.aten import covered
from tritonops.frontend.switch import DEFAULT
from tritonops.ops.publish import formulas

from .samples import NUMBERS, arguments

ROOT = Path(__file__).parents[1]
KINDS = {"bool": torch.bool, "integer": torch.int32, "float": torch.float32}
KINDS |= {"complex": torch.complex64}
BUILTINS = [name for name in tritonops.registry.names() if name in tritonops.__all__]


def takes(name, dtype):
    """With no driver installed this asks PyTorch on the CPU, as the planner does."""
    try:
        getattr(tritonops, name)(*arguments(name, dtype))
    except (RuntimeError, TypeError):
        return False
    return not dtype.is_complex or formulas[name].takes_complex


def ops_table():
    def family(name):
        return formulas[name].function.python.__module__.rpartition(".")[2]

    def row(name):
        aliases = [n for n, c in covered.items() if c.op == name and n in BUILTINS]
        names = ", ".join(f"`{n}`" for n in aliases if not n.endswith("_"))
        kinds = ", ".join(kind for kind, dtype in KINDS.items() if takes(name, dtype))
        return f"| {family(name)} | {names} | {'yes' * (f'{name}_' in BUILTINS)} | {kinds} |"

    header = ["| family | op and aliases | in place | on the kernel |", "| --- | --- | --- | --- |"]
    return "\n".join(header + [row(n) for n in sorted(formulas, key=lambda n: (family(n), n))])


def default_ops():
    names = (name if name in BUILTINS else f"{name}_" for name in sorted(DEFAULT))
    return textwrap.fill(", ".join(f"`{name}`" for name in names) + ".", 100)


STUB_HEADER = """# Made by `make docs`, from the registry.
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from . import fused as fused
from . import optim as optim
from . import registry as registry
from . import simulator as simulator
from . import stored as stored
from . import strides as strides
"""


def stub_parameter(parameter):
    if parameter.name == "out":
        annotation = "Tensor | Sequence[Tensor] | None"
    elif parameter.name in ("approximate", "rounding_mode"):
        annotation = "str | None"
    elif parameter.name in NUMBERS or parameter.default not in (parameter.empty, None):
        annotation = "bool" if isinstance(parameter.default, bool) else "Tensor | complex"
    else:
        annotation = "Tensor | complex" + " | None" * (parameter.default is None)
    return parameter.replace(annotation=f"<{annotation}>")


def stub():
    imports, classes = [], []
    for name in sorted(
        set(tritonops.__all__) - {"fused", "optim", "registry", "simulator", "stored", "strides"}
    ):
        op = getattr(tritonops, name)
        if not hasattr(op, "__signature__"):
            code = inspect.unwrap(op.__init__ if inspect.isclass(op) else op).__code__
            module = inspect.getmodule(code).__name__
            imports.append(f"from {module.removeprefix('tritonops')} import {name} as {name}")
            continue
        signature = inspect.Signature([*map(stub_parameter, op.__signature__.parameters.values())])
        text = re.sub(r"'<(.*?)>'", r"\1", str(signature))
        result = "tuple[Tensor, Tensor]" if name == "frexp" else "Tensor"
        classes.append(
            f"class _{name}(_Pointwise):\n    def __call__(self, {text[1:]} -> {result}:\n"
            f'        """{op.__doc__}"""\n{name}: _{name}'
        )
    base = "class _Pointwise:\n    def foreach(self, *args: Any, **kwargs: Any) -> Any:\n"
    base += f'        """{tritonops.add.foreach.__doc__}"""'
    names = textwrap.fill(repr(sorted(tritonops.__all__)), 100, subsequent_indent="    ")
    parts = [STUB_HEADER + "\n".join(sorted(imports)), f"__version__: str\n__all__ = {names}", base]
    return "\n\n".join([*parts, "\n".join(classes)]) + "\n"


def walkthrough():
    """What `explain` prints for the first example in docs/architecture.md."""
    tritonops.simulator.install(target="sm_90")
    page, scope = (ROOT / "docs/architecture.md").read_text(), {}
    code = re.search(r"```python\n(.*?)print", page, re.DOTALL)[1]
    exec(code.replace('"cuda"', '"cpu"'), scope)
    printed = str(scope["rms_norm"].explain(scope["x"], scope["weight"])).strip()
    _, graph, loops, kernel = (re.sub(r"^(# .*\n)+", "", part) for part in printed.split("\n\n"))
    parts = {"graph": graph, "loops": loops, "kernel": kernel}
    return {name: f"```text\n{text}\n```" for name, text in parts.items()}


def sections():
    found = {
        "ops": ops_table(),
        "default": default_ops(),
        **walkthrough(),  # which installs a driver
    }
    for path in sorted(ROOT.glob("perf/results/*.json")):
        found[path.stem] = report.summary(json.loads(path.read_text()))
    return found


def generated():
    """Each file as it should be."""
    files, found = {ROOT / "tritonops/__init__.pyi": stub()}, sections()
    for path in ROOT.glob("perf/results/*.json"):
        files[ROOT / f"docs/{path.stem}.svg"] = chart.svg(json.loads(path.read_text()))
    for page in ROOT.glob("docs/*.md"):
        files[page] = re.sub(
            r"(<!-- begin (\S+) -->\n).*?(<!-- end -->)",
            lambda match: f"{match[1]}{found[match[2]]}\n{match[3]}",
            page.read_text(),
            flags=re.DOTALL,
        )
    return files


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
