"""Build the LLVM IR that Triton compiles for an AMD GPU for this CPU: a call runs one thread.

Accesses go through the machine's checks, intrinsics to amd.cpp, and each block counts its steps.
"""

import ctypes
import functools
import re
from typing import Any

from triton._C import libtriton
from triton._C.libtriton import llvm

from . import divergence
from .machine import HERE, HostCode, build, machine

_TYPE = r"<\d+ x \w+>|\{[^}]*\}|ptr|void|i\d+|half|bfloat|float|double"
_BITS = {"half": 16, "bfloat": 16, "float": 32, "double": 64, "ptr": 64}
_NOISE = re.compile(
    r"^(?:target|attributes|source_filename|!|;|\s*fence|\s*#dbg).*|,? ![\w.]+ !\d+| #\d+|\btail "
    r"| (?:inreg|amdgpu_kernel|immarg|readonly|readnone|writeonly|noundef|nocapture|noalias)\b"
    r"| (?:range|captures|nofpclass|syncscope|initializes)\((?:[^()]|\([^()]*\))*\)",
    re.MULTILINE,
)
_ACCESS = re.compile(
    rf"(?P<head>.*?\b(?:load (?:atomic |volatile )*(?P<loaded>{_TYPE}), "
    rf"|store (?:atomic |volatile )*(?P<stored>{_TYPE}) .*?, |atomicrmw \w+ |cmpxchg ))"
    r"ptr addrspace\((?P<space>[13])\) (?P<pointer>[%@][\w.]+|\w+[\w ]*\(.*\))"
    rf"(?P<rest>(?:, (?P<updated>{_TYPE}))?.*, align (?P<alignment>\d+))"
)
_INTRINSIC = re.compile(rf"^declare .*?({_TYPE}) @llvm\.amdgcn\.([\w.]+)\((.*)\).*", re.MULTILINE)
_ASSERTED = re.compile(
    r'%\S+ = .* asm sideeffect "// asserted \$1, \$2: ([\w #:]*)", "[^"]*"\(([^)]*)\).*'
)
_STEP = re.compile(r"\s+(?:%\S+ = )?(\w+) (?:[a-z]+ )*(?:<(\d+) x )?")
_FREE = {"phi", "bitcast", "extractelement", "insertelement", "shufflevector", "freeze"}
_FREE |= {"extractvalue", "insertvalue", "inttoptr", "ptrtoint"}
_WAITING = r"amdgcn\.(\w+\.barrier|read(first)?lane|ds\.|ballot|permlane|update\.dpp)"
_RUNTIME = """
declare void @note_assertion(i32, i64, ptr)
declare void @trap()
declare void @count_steps(i32, i32)
declare ptr @checked_global(ptr, i32, i32, i32, i32)
declare ptr @checked_shared(ptr, i32)
"""


@functools.cache
def _intrinsics() -> ctypes.CDLL:
    from mpmath import mp  # which torch brings

    with mp.workprec(1300):
        bits = format(int(2 / mp.pi * 2**1201), "01201b")
    machine()
    source = f'#define TWO_OVER_PI "{bits}"\n' + (HERE / "amd.cpp").read_text()
    return ctypes.CDLL(build(source, "g++", "-xc++", "-std=c++17", "-O2"), ctypes.RTLD_GLOBAL)


@functools.cache
def _register_x86() -> None:
    """Triton 3.9's `init_targets` leaves it out, and 3.6 hides LLVM's own functions."""
    llvm.init_targets()
    for part in ("TargetInfo", "Target", "TargetMC", "AsmPrinter"):
        if register := getattr(ctypes.CDLL(libtriton.__file__), f"LLVMInitializeX86{part}", None):
            register()


def code_of(ir: str, contracts: bool) -> HostCode:
    _intrinsics()
    ir, sites = _instrumented(_without_lane_reads(_NOISE.sub("", _with_assertions(ir))))
    synchronizes = bool(re.search(rf"call .*{_WAITING}", ir))
    if synchronizes:
        ir = divergence.with_positions(ir)
    ir = re.sub(r",? addrspace\(\d+\)", "", ir).replace("addrspacecast", "bitcast")
    ir = _INTRINSIC.sub(_definition, ir).replace("@llvm.amdgcn.", "@amdgcn.")
    called = sorted({*re.findall(r"call void (@amd_\w+)", ir)})
    ir += "".join(f"\ndeclare void {function}(ptr, i32)" for function in called)
    ir = ir.replace("@global_smem", "@shared_bytes")
    ir = re.sub(r"(?m)^(@\S+ = )linkonce_odr \w+ ", r"\1internal ", ir) + _RUNTIME + _entry(ir)

    def assemble(ir: str) -> str:
        _register_x86()
        count = llvm.translate_to_asm.__doc__.count(": ") - 4  # which varies with Triton
        options: list[Any] = [[], contracts, False, False][:count]
        text = llvm.translate_to_asm(ir, "x86_64-pc-linux-gnu", "x86-64-v3", "", *options)
        return re.sub(r"(?m)^\s*\.(file|addrsig|prefalign).*", "", text)  # which gas may not know

    library = build(f"; {contracts}\n{ir}", "gcc", "-xassembler", prepare=assemble)
    return HostCode(ctypes.CDLL(library), sites, synchronizes)


def steps_in(ir: str) -> int:
    """What a thread would count that ran each of its blocks once."""
    counted, _ = _instrumented(_NOISE.sub("", _with_assertions(ir)))
    return sum(map(int, re.findall(r"@count_steps\(i32 (\d+)", counted)))


def _with_assertions(ir: str) -> str:
    """Calls in place of the inline assembly that describes an assertion, and that ends it."""
    texts: list[str] = []

    def noted(comment: re.Match[str]) -> str:
        texts.append(comment[1])
        return f"call void @note_assertion({comment[2]}, ptr @asserted.{len(texts)})"

    # These print the message through a buffer that only a real host serves.
    printing = r"@(__triton_assert_fail|__ockl_f?printf\w+)\("
    ir = re.sub(rf"(?ms)^define [^\n]*{printing}.*?^}}", "", ir)
    ir = re.sub(rf"(?m)^.* call .*{printing}.*", "", ir)
    traps = r'call void (asm sideeffect "s_trap 2", ""|@llvm\.trap)\(\)'
    ir = re.sub(traps, "call void @trap()", _ASSERTED.sub(noted, ir))
    return ir + "".join(
        f'\n@asserted.{n} = internal constant [{len(text) + 1} x i8] c"{text}\\00"\n'
        for n, text in enumerate(texts, 1)
    )


def _without_lane_reads(ir: str) -> str:
    """Most kernels ask the first lane only for its thread's number, which needs no waiting.

    Triton takes the warp's number from that, so it does not matter which lanes are active.
    """
    for number in {*re.findall(r"(%\w+) = call i32 @llvm\.amdgcn\.workitem\.id\.x", ir)}:
        ir = ir.replace(f"readfirstlane.i32(i32 {number})", "first.workitem.id()")
    return ir + "\ndeclare i32 @llvm.amdgcn.first.workitem.id()\n"


def _size(type_: str) -> int:
    *count, scalar = re.findall(r"\b\d+|[a-z]{2,}|i\d+", type_)
    return -(-int(count[0] if count else 1) * (_BITS.get(scalar) or int(scalar[1:])) // 8)


def _instrumented(ir: str) -> tuple[str, int]:
    """And the number of places at which it accesses global memory."""
    lines, sites, steps, divisions = [], 0, 0, 0
    for n, line in enumerate(ir.splitlines()):
        if step := _STEP.match(line + " "):
            operation, lanes = step[1], int(step[2] or 1)
            if " asm " in line or "@llvm.masked." in line:
                raise NotImplementedError(f"the simulator cannot run `{line.strip()}`")
            is_access = operation in ("load", "store") or ".buffer." in line
            if "@note_assertion" in line:
                lanes = 0
            steps += 1 if is_access else lanes * (operation not in _FREE)
            divisions += lanes * (operation in ("sdiv", "udiv", "srem", "urem"))
            if operation in ("br", "switch", "ret"):
                lines.append(f"call void @count_steps(i32 {steps}, i32 {divisions})")
                steps = divisions = 0
            elif ".raw.ptr.buffer." in line:  # whose last argument is only a cache policy
                line, sites = re.sub(r"i32 -?\d+\)$", f"i32 {sites})", line), sites + 1
            elif access := _ACCESS.fullmatch(line):
                size = _size(access["loaded"] or access["stored"] or access["updated"])
                check = f"@checked_shared(ptr {access['pointer']}, i32 {size})"
                if access["space"] == "1":
                    facts = size, access["alignment"], sites, int(not access["loaded"])
                    listed = ", ".join(f"i32 {fact}" for fact in facts)
                    check, sites = f"@checked_global(ptr {access['pointer']}, {listed})", sites + 1
                lines.append(f"%checked.{n} = call ptr {check}")
                line = f"{access['head']}ptr %checked.{n}{access['rest']}"
        lines.append(line)
    return "\n".join(lines), sites


def _definition(declared: re.Match[str]) -> str:
    result, name, listed = declared.groups()
    types = re.findall(rf"(?:^|, )({_TYPE})", listed)
    function = "amd_" + re.sub(r"(\.(v\d+)?(bf|[ifp])\d+)+$", "", name).replace(".", "_")
    if not hasattr(_intrinsics(), function):
        raise NotImplementedError(f"the simulator cannot run the intrinsic llvm.amdgcn.{name}")
    size = _size(result) if result != "void" else _size(types[0]) if types else 0
    lines = [f"%slots = alloca [{len(types) + 1} x [64 x i8]], align 64"]
    for n, type_ in enumerate(types):
        lines.append(f"%slot{n} = getelementptr [64 x i8], ptr %slots, i32 {n}")
        lines.append(f"store {type_} %given{n}, ptr %slot{n}")
    lines.append(f"call void @{function}(ptr %slots, i32 {size})")
    lines.append(
        "ret void" if result == "void" else f"%r = load {result}, ptr %slots\nret {result} %r"
    )
    parameters = ", ".join(f"{type_} %given{n}" for n, type_ in enumerate(types))
    head = f"define internal {result} @amdgcn.{name}({parameters}) {{"
    return "\n".join([head, *lines, "}"])


def _entry(ir: str) -> str:
    """The function that the machine calls, which takes the arguments as 64-bit words."""
    name, listed = re.findall(r"define void @(\w+)\(([^)]*)\)", ir)[0]
    types = re.findall(rf"(?:^|, )({_TYPE})", listed)
    lines = ["define void @simulated_kernel(ptr %words) {"]
    for n, type_ in enumerate(types):
        lines.append(f"%word{n} = getelementptr i64, ptr %words, i32 {n}")
        lines.append(f"%given{n} = load {type_}, ptr %word{n}")
    given = ", ".join(f"{type_} %given{n}" for n, type_ in enumerate(types))
    return "\n".join([*lines, f"call void @{name}({given})", "ret void", "}"])
