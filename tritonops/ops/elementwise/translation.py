"""Make a user's function one that Triton compiles, though it is spelled as in PyTorch or Python.

What it reads from outside becomes a constant, and `**` and calls such as `torch.exp(x)` become the
built-in ops' formulas. What is left over raises an error that names its line, but only once Triton
reaches it, since a branch on a constant may leave it out.
"""

import ast
import builtins
import functools
import hashlib
import inspect
import operator
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from ...compat.jit import INTERPRETED, as_builtin, mark_as_version, with_own_tree
from ...runtime.compiler import SourceError
from ...runtime.disk.versions import SOURCE_DIGEST
from ...runtime.scalars import as_scalar
from ..formula import INT_TO_FLOAT
from . import calls
from .branches import checked_condition
from .reads import Missing, Reading, is_constant, unwrapped
from .truncation import TruncationCheck

_FIXED_MODULES = ("math", "numpy", "torch", "triton")  # nobody assigns to their attributes
# Triton has these methods too, where they would work across whatever tile the kernel has.
_ACROSS_ELEMENTS = {"sum", "max", "min", "argmax", "argmin", "cumsum", "cumprod", "softmax"}
_ACROSS_ELEMENTS |= {"flip", "sort"}
_CASTS = {
    "float": "float32",
    "double": "float64",
    "half": "float16",
    "bfloat16": "bfloat16",
    "int": "int32",
    "long": "int64",
    "bool": "int1",
}


class Translation:
    """A function and the jitted ones that it calls, with what they read as it is now.

    `checked_results` are those that get the arguments' common dtype, even if that is an integer.
    """

    def __init__(self, function: triton.JITFunction, checked_results: Sequence[int] = ()) -> None:
        self.reads: list[Reading] = []  # those that may change
        # All that the compiled code depends on. Triton's cache sees only the text before our edits.
        self.notes: list[str] = [SOURCE_DIGEST, repr(checked_results)]
        self.truncation = TruncationCheck(checked_results)
        self._copies: dict[int, triton.JITFunction] = {}
        self.jitted = function if INTERPRETED else self.copy_of(function)
        self.digest = hashlib.sha256(repr(self.notes).encode()).hexdigest()[:16]
        for copy in self._copies.values():
            mark_as_version(copy, self.digest)

    def copy_of(self, function: triton.JITFunction) -> triton.JITFunction:
        if id(function) not in self._copies:
            copy, tree, first_line = with_own_tree(function)
            self._copies[id(function)] = copy
            self.notes.append(function.src)
            _Translator(self, function, first_line).translate(tree, len(self._copies) == 1)
        return self._copies[id(function)]


class _Translator(ast.NodeTransformer):
    """Of one function. Triton takes any object as the value of an `ast.Constant`."""

    def __init__(self, whole: Translation, function: triton.JITFunction, first_line: int) -> None:
        self.whole = whole
        self.python = function.fn
        self.text = function.src
        self.first_line = first_line
        self.locals: set[str] = set()

    def translate(self, tree: ast.Module, is_outermost: bool) -> None:
        (definition,) = tree.body
        assert isinstance(definition, ast.FunctionDef)
        for node in ast.walk(definition):
            if isinstance(node, ast.arg):
                self.locals.add(node.arg)
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                self.locals.add(node.id)
        definition.body = [self.visit(statement) for statement in definition.body]
        if is_outermost and self.whole.truncation.checked_results:
            self._check_truncation(definition)
        ast.fix_missing_locations(tree)

    def _check_truncation(self, definition: ast.FunctionDef) -> None:
        check = self.whole.truncation
        for node in list(ast.walk(definition)):
            if isinstance(node, ast.Return) and node.value:
                node.value = _call_while_compiling(check.check_return, node.value)
        arguments = [ast.Name(each.arg, ast.Load()) for each in definition.args.args]
        definition.body.insert(0, ast.Expr(_call_while_compiling(check.begin, *arguments)))

    def place(self, node: ast.expr | ast.stmt) -> str:
        line = self.first_line + node.lineno - 1
        code = ast.get_source_segment(self.text, node)
        return f"{self.python.__name__}: {self.python.__code__.co_filename}, line {line}: `{code}`"

    def visit_If(self, node: ast.If | ast.IfExp | ast.While) -> ast.AST:
        place = self.place(node.test)
        self.generic_visit(node)
        node.test = checked_condition(place, node.test)
        return node

    visit_IfExp = visit_While = visit_If

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if not isinstance(node.op, ast.Pow):
            return node
        power = self._formula(calls.call_function, node, operator.pow, calls.op_named("pow"))
        return ast.copy_location(ast.Call(power, [node.left, node.right], []), node)

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        if not isinstance(node.op, ast.Pow) or not isinstance(node.target, ast.Name):
            return self.generic_visit(node)
        power = ast.BinOp(ast.Name(node.target.id, ast.Load()), node.op, node.value)
        value = self.visit(ast.copy_location(power, node))
        return ast.copy_location(ast.Assign([node.target], value), node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        method = node.func
        if not isinstance(method, ast.Attribute) or self._outer_name(method):
            return self.generic_visit(node)
        if method.attr in _ACROSS_ELEMENTS:
            return self._error(node, calls.NOT_POINTWISE)
        op = calls.op_named(method.attr)
        if hasattr(tl.tensor, method.attr) or not hasattr(torch.Tensor, method.attr):
            self.generic_visit(node)
            if op and op.formula.promotion == INT_TO_FLOAT:  # Triton's own takes only wide floats
                method.value = ast.Call(self._formula(calls.widened, node), [method.value], [])
            return node
        if op is None:
            return self._error(node, _advice_on_method(method))
        self.generic_visit(node)
        node.func = self._formula(calls.call_method, node, op)
        node.args.insert(0, method.value)
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if ast.unparse(node) == "-0.0":
            return ast.copy_location(_literal(-0.0), node)
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name | ast.Attribute | ast.Subscript) -> ast.AST:
        name = self._outer_name(node)
        if name is None:
            return self.generic_visit(node)
        read = Reading(self.python, ast.unparse(node))
        root = Reading(self.python, name).value
        is_module = isinstance(root, types.ModuleType)
        library = root.__name__.partition(".")[0] if is_module else None
        is_pythons = name in vars(builtins) and root is vars(builtins)[name]
        if library == "triton" or (is_pythons and calls.op_for(root) is None):
            # A backend's math library has more than `libdevice` shows, so only `tl` is checked.
            is_wrong = root is tl and isinstance(read.value, Missing)
            return self._error(node, _advice_on_missing(read)) if is_wrong else node
        if library not in _FIXED_MODULES and not is_pythons:
            self.whole.reads.append(read)
        self.whole.notes.append(read.description)
        return ast.copy_location(self._in_place_of(node, read), node)

    visit_Attribute = visit_Subscript = visit_Name

    def _outer_name(self, node: ast.expr) -> str | None:
        """The name that `a.b[0]` begins with, if it is no local and the indices are literals."""
        while isinstance(node, ast.Attribute) or (
            isinstance(node, ast.Subscript) and _is_literal(node.slice)
        ):
            node = node.value
        return node.id if isinstance(node, ast.Name) and node.id not in self.locals else None

    def _in_place_of(self, node: ast.expr, read: Reading) -> ast.expr:
        value = unwrapped(read.value)
        if isinstance(value, triton.JITFunction) and not value.__module__.startswith("triton."):
            return _constant(self.whole.copy_of(value))
        if isinstance(read.value, tl.constexpr):
            return _constant(value)
        if isinstance(value, Missing):
            return self._error(node, _advice_on_missing(read))
        if is_constant(value):
            return _literal(value)
        if _is_tritons(value):
            return node
        op = calls.op_for(value)
        if op or calls.takes_numbers(value):
            return self._formula(calls.call_function, node, value, op)
        return self._error(node, _advice_on_value(read))

    def _formula(self, call: Callable[..., Any], node: ast.expr, *args: object) -> ast.expr:
        site = calls.CallSite(self.place(node), self.whole.truncation)
        return _constant(as_builtin(functools.partial(call, site, *args)))

    def _error(self, node: ast.expr, advice: str) -> ast.expr:
        fail = functools.partial(_fail, f"{self.place(node)} {advice}")
        return ast.copy_location(_call_while_compiling(fail), node)


def _fail(message: str) -> None:
    raise SourceError(message)


def _constant(value: Any) -> ast.Constant:
    return ast.Constant(value)


def _call_while_compiling(function: Callable[..., object], *arguments: ast.expr) -> ast.Call:
    return ast.Call(_constant(function), list(arguments), [])


def _is_literal(node: ast.expr) -> bool:
    return isinstance(node.operand if isinstance(node, ast.UnaryOp) else node, ast.Constant)


def _literal(value: Any) -> ast.expr:
    if type(value) is tuple:
        return ast.Tuple([_literal(item) for item in value], ast.Load())
    if isinstance(value, torch.dtype):
        return _constant(calls.TRITON_DTYPES.get(value, value))
    number = as_scalar(value)  # NumPy's become Python's
    if isinstance(number, float) and repr(number) == "-0.0":
        return ast.Call(_constant(_negative_zero), [], [])
    return _constant(value if number is None else number)


@triton.jit
def _negative_zero():
    """Triton reads the literal as 0.0."""
    return tl.full((), -(2**31), tl.int32).to(tl.float32, bitcast=True)


def _is_tritons(value: object) -> bool:
    """Whether Triton takes it as it is, as it does its own functions and named tuples."""
    is_named_tuple = hasattr(value, "_fields")
    is_compiled = hasattr(value, "cache_key") or hasattr(value, "hash_attrs")
    module = getattr(value, "__module__", None) or ""
    return is_named_tuple or is_compiled or inspect.ismodule(value) or module.startswith("triton.")


def _advice_on_method(method: ast.Attribute) -> str:
    owner = ast.unparse(method.value)
    if method.attr in _CASTS:
        return f"is not a method in Triton: write `.to(tl.{_CASTS[method.attr]})`"
    if method.attr.endswith("_") and calls.op_named(method.attr[:-1]):
        return f"cannot write in place: write `{owner} = {owner}.{method.attr[:-1]}(...)`"
    return calls.NOT_POINTWISE


def _advice_on_missing(read: Reading) -> str:
    name = read.expression.rpartition(".")[2]
    if calls.op_named(name) and hasattr(torch, name):
        return f"does not exist: write `torch.{name}`"
    return f"cannot be read: {read.description}"


def _advice_on_value(read: Reading) -> str:
    value = read.value
    if isinstance(value, list):
        return "is a list, which may change unseen: make it a tuple"
    if not callable(value):
        return (
            f"is a {type(value).__name__}, which cannot be compiled in: "
            "make it a parameter of the function, and pass it to the op"
        )
    if isinstance(value, torch.nn.Module):
        return "is a module: call its function in torch.nn.functional, or use tritonops.fuse"
    if hasattr(value, "foreach") and hasattr(value, "__wrapped__"):
        return "is an op on tensors: move its body to a `@triton.jit` function, and call that"
    library = (getattr(value, "__module__", None) or "").partition(".")[0]
    if inspect.isfunction(value) and library not in (*_FIXED_MODULES, "tritonops"):
        return f"is a plain Python function: write `@triton.jit` above `def {value.__name__}`"
    return calls.NOT_POINTWISE
