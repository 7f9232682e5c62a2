"""What a kernel's machine code says, which the simulator does not run."""

import re
import subprocess
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import triton

_SASS = re.compile(r'ptx_txt", line (\d+)|\*/\s+(?:@\S+ )?([A-Z]\w*)')
# The few instructions that call the slow path of a division or a root, which is branched over.
_SLOW_CALL = re.compile(
    r"(@!?U?P\d BRA.*\n)(?:(?!.*BRA|\.L).*\n){0,8}?.*CALL.*\n(?:[^.].*\n){0,4}?(?=\.L)"
)
_AMD_INSTRUCTION = re.compile(r"(?m)^\s+((?:v|ds|buffer|global|flat|scratch)_\w+)")


class Issued(NamedTuple):
    instructions: float
    special: float  # of those, the special-function unit's


def resources_of(binary: Path) -> dict[str, int]:
    """Registers (`REG`) and stack bytes (`STACK`, where spills go) of a thread."""
    if binary.suffix == ".hsaco":
        keys = {"REG": b".vgpr_count", "STACK": b".private_segment_fixed_size"}
        return {name: _note(binary.read_bytes(), key) for name, key in keys.items()}
    usage = _output(triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary)
    return {name: int(count) for name, count in re.findall(r"(REG|STACK):(\d+)", usage)}


def _note(code_object: bytes, key: bytes) -> int:
    """An unsigned integer of the metadata, which is in MessagePack."""
    tag, *rest = code_object.partition(key)[2][:5]
    return tag if tag < 0x80 else int.from_bytes(bytes(rest[: 1 << (tag - 0xCC)]))


def _output(*command: str | Path) -> str:
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def with_costs(ptx: str, cubin: Path) -> str:
    """Before each PTX instruction, an `.issued` with what ptxas has made of it."""
    sass = _output(triton.knobs.nvidia.nvdisasm.path, "-c", "-gp", cubin)
    sass = _SLOW_CALL.sub(r"\1", re.split(r"(?m)^\$\S+:$", sass)[0])
    counts, special, number = Counter[int](), Counter[int](), 0
    for line, opcode in _SASS.findall(sass):
        number = int(line or number)
        counts[number] += opcode not in ("", "NOP")
        special[number] += opcode in ("MUFU", "F2F", "F2I", "I2F")
    lines, owed, can_begin = ptx.split("\n"), (0, 0), False
    for n, line in enumerate(lines):
        owed, code = (
            (owed[0] + counts[n + 1], owed[1] + special[n + 1]),
            line.split("//")[0].strip(),
        )
        if any(owed) and can_begin and re.match(r"[a-z@]", code):
            lines[n], owed = f".issued {owed[0]} {owed[1]}; {line}", (0, 0)
        if code and not code.startswith(".loc"):
            can_begin = code[-1] in ";:{}"
    return "\n".join(lines)


def amd_instructions(assembly: str, name: str) -> Issued:
    """In the kernel's text. Scalar instructions have a unit of their own, and are left out."""
    # The function that prints a failed assertion comes before it.
    kernel = assembly.partition(f"\n{name}:")[2].partition("s_endpgm")[0]
    opcodes = _AMD_INSTRUCTION.findall(kernel)
    special = (re.match(r"v_(exp|log|rcp|rsq|sqrt|sin|cos)_", opcode) for opcode in opcodes)
    return Issued(len(opcodes), sum(map(bool, special)))
