"""The text of one Triton function, as it is written line by line.

It holds only numbers and names that are made here, and never a user's text.
"""

import contextlib
import hashlib
import keyword
import linecache
import re
import textwrap
from collections import ChainMap, Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from ..ir.tensors import Parameter
from ..ir.tiles import Axis

_RESERVED = {
    "tl",
    "libdevice",
    "triton",
    "range",
    "float",
    "len",
    "isinstance",
    "tile",
    "row",
    "col",
    "first",
}
_WORD = re.compile(r"[a-zA-Z_]\w*")


class Line(NamedTuple):
    text: str
    defines: str | None = None  # a name for an expression, which can go if nothing uses it


class Source:
    def __init__(self) -> None:
        self.lines: list[Line] = []
        self.scope: dict[str, object] = {"tl": tl, "libdevice": libdevice}
        self.fingerprints: dict[str, None] = {}  # what Triton's cache key would miss
        self._depth = 1
        self._names = Counter[str]([*_RESERVED, *keyword.kwlist])
        self._known = ChainMap[str, str]()  # the variable that holds each expression, by block

    def line(self, text: str, defines: str | None = None) -> None:
        self.lines.append(Line("    " * self._depth + text, defines))

    def insert(self, place: int, text: str) -> None:
        self.lines.insert(place, Line("    " * self._depth + text))

    def name(self, wanted: str) -> str:
        """One that is not taken. Of a user's function's name it keeps only plain characters."""
        wanted = re.sub(r"\W", "_", wanted, flags=re.ASCII).lstrip("_0123456789") or "value"
        self._names[wanted] += 1
        return wanted if self._names[wanted] == 1 else self.name(f"{wanted}_{self._names[wanted]}")

    def variable(self, name: str, text: str) -> str:
        """A new one, which may be assigned again."""
        self.line(f"{(name := self.name(name))} = {text}")
        return name

    def let(self, name: str, text: str) -> str:
        """A name for an expression, which is computed once however often it is asked for."""
        if text.isidentifier() or text.isdigit():
            return text
        if text not in self._known:
            name = self._known[text] = self.name(name)
            self.line(f"{name} = {text}", defines=name)
        return self._known[text]

    def refer(self, name: str, value: object) -> str:
        """A name for something outside the function, such as one that it calls."""
        known = next((key for key, other in self.scope.items() if other is value), None)
        name = known or self.name(name)
        self.scope[name] = value
        return name

    @contextlib.contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(head)
        self._depth, self._known = self._depth + 1, self._known.new_child()
        yield
        self._depth, self._known = self._depth - 1, self._known.parents

    def function(self, name: str, parameters: Sequence[str], doc: str) -> "Function":
        head = f"def {name}({', '.join(parameters)}):"
        if len(head) > 100:
            listed = textwrap.fill(", ".join(parameters), 96)
            head = f"def {name}(\n{textwrap.indent(listed, '    ')},\n):"
        lines = ["@triton.jit", head, f'    """{doc}"""', *self._used_lines()]
        if self.fingerprints:
            digest = hashlib.sha256(repr(list(self.fingerprints)).encode()).hexdigest()
            lines.append(f"    # of what it calls: {digest[:16]}")
        return Function(name, "\n".join(lines) + "\n", self.scope)

    def _used_lines(self) -> list[str]:
        used, kept = set[str](), []
        for text, defines in reversed(self.lines):
            if defines is None or defines in used:
                used.update(_WORD.findall(text))
                kept.append(text)
        return kept[::-1]


@dataclass(frozen=True)
class Function:
    name: str
    text: str
    scope: dict[str, object]

    def jitted(self) -> triton.JITFunction:
        file = f"<tritonops {hashlib.sha256(self.text.encode()).hexdigest()[:16]}>"
        lines = self.text.splitlines(keepends=True)
        linecache.cache[file] = len(self.text), None, lines, file  # where Triton reads source
        defined: dict[str, triton.JITFunction] = {}
        scope = {"__name__": __name__, "triton": triton, **self.scope}
        exec(compile(self.text, file, "exec"), scope, defined)
        return defined[self.name]


class Arguments:
    """The names of a kernel's operands and of its geometry. Each gets one when it is first used."""

    def __init__(self, source: Source, parameters: Sequence[Parameter], index_bits: int) -> None:
        self.source, self.parameters = source, parameters
        self.index, self.index_dtype = f"tl.int{index_bits}", getattr(tl, f"int{index_bits}")
        self.operand_names: dict[int, str] = {}
        self.slot_names: dict[int, str] = {}
        self.first_operand = self.first_slot = 0  # of the part that is being written

    def operand(self, place: int, name: str) -> str:
        place += self.first_operand
        if place not in self.operand_names:
            self.operand_names[place] = self.source.name(name)
        return self.operand_names[place]

    def type_of(self, place: int) -> str | tuple[str, ...]:
        return self.parameters[self.first_operand + place].type

    def slot(self, place: int, name: str) -> str:
        place += self.first_slot
        if place not in self.slot_names:
            self.slot_names[place] = self.source.name(name)
        return self.slot_names[place]

    def names(self, slots: int) -> list[str]:
        self.first_operand = self.first_slot = 0
        operands = [self.operand(n, "unused") for n in range(len(self.parameters))]
        return operands + [self.slot(n, "unused") for n in range(slots)]

    def program_id(self) -> str:
        return self.source.let("pid", self.widened("tl.program_id(0)"))

    def widened(self, int32: str) -> str:
        return int32 if self.index == "tl.int32" else f"{int32}.to({self.index})"

    def divide(self, index: str, slot: int, name: str, is_size: bool = False) -> tuple[str, str]:
        """Quotient and remainder by a multiplication, since a GPU has no integer divider.

        A size is over 1, which spares its quotient an addition.
        """
        let, unsigned = self.source.let, self.index.replace("int", "uint")
        divisor, magic, shift = (
            self.slot(slot + n, name + suffix) for n, suffix in enumerate(("", "_magic", "_shift"))
        )
        index = let("index", index)
        dividend = let("dividend", f"{index}.to({unsigned})")
        high = f"tl.umulhi({dividend}, {magic}.to({unsigned}))"
        high = let("high", high if is_size else f"{high} + {dividend}")
        quotient = let("quotient", f"({high} >> {shift}.to({unsigned})).to({self.index})")
        return quotient, f"{index} - {quotient} * {divisor}"

    def offset_along(self, index: str, axis: Axis, strides: int, name: str) -> str:
        """Of the element with this index along an axis of several dimensions."""
        terms = []
        for dim, slot in enumerate(axis.divisors):
            index, rest = self.divide(index, slot, "size", is_size=True)
            coordinate = self.source.let("coordinate", rest)
            terms.append(f"{coordinate} * {self.slot(strides + dim, f'{name}_stride')}")
        last = self.slot(strides + len(axis.divisors), f"{name}_stride")
        return " + ".join([*terms, f"{self.source.let('index', index)} * {last}"])
