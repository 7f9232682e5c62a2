"""Graphs and kernels as text. Nothing reads it back."""

import torch

from . import graph as g
from . import kernel as k
from .index import Index
from .tensors import Constant


def graph_text(graph: g.Graph) -> str:
    """The nodes that its results need."""
    results = [result.value.value_index if result else None for result in graph.results]
    needed = graph.needed(graph.result_nodes)
    lines = [f"%{n} = {_node(graph.nodes[n])}" for n in needed]
    return "\n".join(
        [*lines, "return " + ", ".join(f"%{n}" if n is not None else "None" for n in results)]
    )


def _node(node: g.Node) -> str:
    sources = ", ".join(f"%{n}" for n in g.sources_of(node))
    match node:
        case g.Load():
            return f"argument {node.argument}"
        case g.Literal():
            return node.text
        case g.Position():
            return f"positions {_setting(node.shape)}"
        case g.Apply():
            inputs = [
                repr(x.value) if isinstance(x, Constant) else f"%{x.value_index}"
                for x in node.inputs
                if x != Constant(None)
            ]
            name = node.operation.name
            name = name if name != "identity" else "round" if node.is_rounded else "copy"
            return f"{name}({', '.join(inputs)}): {_dtype(node.dtype)}"
        case g.Viewed():
            return f"{node.rule.__name__}({sources}, {_setting(node.arguments)[1:-1]})"
        case g.Reshaped():
            return f"reshape({sources}, {_setting(node.shape)})"
        case g.Rolled():
            return f"roll({sources}, {_setting(node.shifts)}, {_setting(node.dims)})"
        case g.Checked():
            return f"check({sources} < {_setting(node.length)})"
        case g.Reduced():
            chosen = f"[{node.result}]" if len(node.dtypes) > 1 else ""
            return f"{node.op}({sources}, {_setting(node.dims)}){chosen}"
        case g.Opaque():
            return f"torch.{node.op}({sources})"
        case g.Scanned():
            return f"cum{node.op}({sources}, {node.dim})"
        case g.Scattered(adds=True):
            return f"scatter_add({sources}, {node.dim})"
    names = {g.Joined: "cat", g.Gathered: "gather", g.Scattered: "scatter"}
    return f"{names[type(node)]}({sources}, {node.dim})"


def _setting(value: object) -> str:
    if isinstance(value, tuple):
        return f"[{', '.join(map(_setting, value))}]"
    return f"argument {value.argument}" if isinstance(value, g.Load) else repr(value)


def _dtype(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def kernel_text(kernel: k.Kernel | k.Matmul) -> str:
    if isinstance(kernel, k.Matmul):
        operands = ", ".join(_memory(x.value_index) for x in kernel.operands)
        return f"{_memory(kernel.out.value_index)} = torch.{kernel.op}({operands})"
    axes = [
        f"i{axis} < {size}{' along the row' * (axis in (kernel.cols or ()))}"
        for axis, size in enumerate(kernel.sizes)
    ]
    lines = [f"%{n} = {_instruction(x)}" for x, n in kernel.instructions.items()]
    for store in kernel.stores:
        value = f"partial {_instruction(store.partial)}" if store.partial else f"%{store.value}"
        place = f"{_memory(store.memory)}[{_index(store.offset)}]"
        lines.append(f"{place} {'+=' if store.adds else '='} {value}")
    return "\n  ".join([f"for {', '.join(axes) or 'one element'}:", *lines])


def _instruction(x: k.Instruction) -> str:
    operands = ", ".join(f"%{n}" for n in k.operands_of(x))
    match x:
        case k.Read():
            mask = "" if x.mask is None else f" if %{x.mask}"
            return f"{_memory(x.memory)}[{_index(x.offset)}]{mask}"
        case k.Count():
            return _index(x.offset)
        case k.Given():
            return repr(x.value) if x.argument is None else f"argument {x.argument}"
        case k.Immediate():
            return x.text
        case k.Compute():
            name = "cast" if x.operation.name == "identity" else x.operation.name
            return f"{name}({operands}): {_dtype(x.operation.dtype)}"
        case k.Fold():
            return f"{x.op}({operands})" + f"[{x.result}]" * (len(x.operands) > 1)
    return f"{'check' if isinstance(x, k.Check) else 'cumsum'}({operands})"


def _memory(memory: int) -> str:
    return f"tensor{memory}" if memory >= 0 else f"buffer{-2 - memory}"


def _index(index: Index) -> str:
    factors = [(f"i{axis}", stride) for axis, stride in enumerate(index.strides) if stride]
    factors += [(f"%{term}", factor) for term, factor in index.terms]
    parts = [name if factor == 1 else f"{factor} * {name}" for name, factor in factors]
    return " + ".join(parts + [str(index.start)] * bool(index.start)) or "0"
