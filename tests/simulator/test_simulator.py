"""The simulator against PyTorch's CPU results, and against faults planted on purpose."""

import gc
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.nvidia import driver as nvidia
from triton.language.extra import libdevice

import tritonops
from tests.support import TARGET, is_lazy
from tritonops import simulator
from tritonops.simulator import machine

pytestmark = pytest.mark.simulator
INTEGERS = [torch.int8, torch.uint8, torch.int16, torch.int32, torch.int64]
FLOATS = [torch.float16, torch.bfloat16, torch.float32, torch.float64]
PTX_FLOAT8 = [
    pytest.param(d, marks=pytest.mark.nvidia) for d in (torch.float8_e4m3fn, torch.float8_e5m2)
]


def sample(dtype, *shape):
    torch.manual_seed(0)
    return (torch.randn(shape, dtype=torch.float64) * 30).to(dtype)


@triton.jit
def call_libdevice(x, y, out, NAME: tl.constexpr, ARITY: tl.constexpr):
    i = tl.program_id(0) * 128 + tl.arange(0, 128)
    if ARITY == 1:
        tl.store(out + i, getattr(libdevice, NAME)(tl.load(x + i)))
    else:
        tl.store(out + i, getattr(libdevice, NAME)(tl.load(x + i), tl.load(y + i)))


UNARY = ["sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh"]
UNARY += ["atanh", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "erfinv"]
UNARY += ["lgamma", "floor", "ceil", "trunc", "rsqrt"]
BINARY = ["pow", "atan2", "hypot", "fmod", "nextafter", "copysign"]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", UNARY + BINARY)
@pytest.mark.sweep(every=5)
def test_libdevice(name, dtype):
    x = sample(dtype, 1024) * torch.logspace(-6, 12, 1024, dtype=dtype)
    x[:5] = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan])
    y, out = sample(dtype, 1024).flip(0) / 10, torch.empty_like(x)
    inputs = (x.double(), y.double())[: 1 + (name in BINARY)]
    call_libdevice[(8,)](
        x,
        y,
        out,
        name,
        len(inputs),
        **{"enable_reflect_ftz": False} if TARGET.backend == "cuda" else {},
    )
    expected = x.nextafter(y) if name == "nextafter" else getattr(torch, name)(*inputs).to(dtype)
    eps, tiny = torch.finfo(dtype).eps, torch.finfo(dtype).tiny
    atol = 8 * eps if name == "lgamma" else tiny
    torch.testing.assert_close(out, expected, rtol=8 * eps, atol=atol, equal_nan=True)


@triton.jit
def copy(x, out, n, BLOCK: tl.constexpr):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + i, tl.load(x + i, i < n).to(out.dtype.element_ty), i < n)


@pytest.mark.parametrize("to", INTEGERS + FLOATS + [torch.bool])
@pytest.mark.parametrize("source", INTEGERS + FLOATS)
@pytest.mark.sweep(every=5)
def test_casts(source, to):
    x = sample(torch.float32, 2048).abs().clamp(max=127).to(source)
    out = torch.empty(2048, dtype=to)
    copy[(2,)](x, out, 2048, 1024)
    assert torch.equal(out, x.to(to))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, *PTX_FLOAT8])
def test_narrow_floats_round_like_torch(dtype):
    x = sample(torch.float32, 8192) * torch.logspace(-12, 0, 8192)
    narrow, wide = torch.empty(8192, dtype=dtype), torch.empty(8192)
    copy[(8,)](x, narrow, 8192, 1024)
    copy[(8,)](narrow, wide, 8192, 1024)
    assert torch.equal(wide, x.to(dtype).float())


@triton.jit
def mix(x, y, out):
    i = tl.arange(0, 2048)
    a, b = tl.load(x + i), tl.load(y + i)
    if a.dtype.is_int():
        tl.store(out + i, (a // b + (a % b) * 3 - (a << 2) + (a >> 1)) ^ tl.maximum(a, b))
    else:
        tl.store(out + i, tl.where(a > b, a * b, tl.minimum(tl.abs(a), -b) + a))


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS)
def test_arithmetic(dtype):
    a = sample(torch.float64, 2048).to(dtype if dtype.is_floating_point else torch.int64).to(dtype)
    b, out = a.flip(0).where(a.flip(0) != 0, 3), torch.empty_like(a)
    mix[(1,)](a, b, out)
    if dtype.is_floating_point:
        expected = torch.where(a > b, a * b, torch.minimum(a.abs(), -b) + a)
    else:
        quotient = a.div(b, rounding_mode="trunc")
        expected = (quotient + a.fmod(b) * 3 - (a << 2) + (a >> 1)) ^ a.maximum(b)
    assert torch.equal(out, expected)


@triton.jit
def transpose(x, out, rows, columns, TILE: tl.constexpr):
    r = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None]
    c = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    inside = (r < rows) & (c < columns)
    tl.store(out + r * columns + c, tl.load(x + c * rows + r, inside), inside)


@pytest.mark.parametrize("tile", [16, 64])
@pytest.mark.parametrize("shape", [(128, 80), (67, 33)])
@pytest.mark.parametrize("dtype", [torch.int8, torch.bfloat16, torch.float32, torch.float64])
@pytest.mark.sweep(every=5)
def test_transpose_through_shared_memory(dtype, shape, tile):
    x, out = sample(dtype, *shape[::-1]), torch.empty(shape, dtype=dtype)
    transpose[tuple(triton.cdiv(size, tile) for size in shape)](x, out, *shape, tile)
    assert torch.equal(out, x.T)


@triton.jit
def reduce(x, total, running, n):
    partial = tl.zeros((256,), x.dtype.element_ty)
    for start in tl.range(0, n, 256, num_stages=2):
        i = start + tl.arange(0, 256)
        partial += tl.load(x + i, i < n, other=0)
    tl.atomic_add(total, tl.sum(partial))
    tl.store(running + tl.arange(0, 256), tl.cumsum(partial))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64, torch.float32, torch.float64])
def test_reductions_scans_and_atomics(dtype):
    x = sample(torch.int32, 1024).to(dtype)
    total, running = x.new_zeros(1), x.new_empty(256)
    reduce[(3,)](x, total, running, 1024)
    assert total == 3 * x.sum()
    assert torch.equal(running, x.view(4, 256).sum(0).cumsum(0).to(dtype))


@triton.jit
def gather_firsts(table, out, scale: tl.float64):
    source = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float64))
    tl.store(out + tl.program_id(0), tl.load(source) * scale)


def test_pointer_table_and_double_argument():
    tensors = [torch.full((3,), float(n), dtype=torch.float64) for n in range(5)]
    out = torch.empty(5, dtype=torch.float64)
    gather_firsts[(5,)](torch.tensor([t.data_ptr() for t in tensors]), out, 0.1)
    assert out.tolist() == [n * 0.1 for n in range(5)]


def test_one_element_too_far_faults():
    with pytest.raises(simulator.DeviceFault, match="illegal memory access: 4-byte store"):
        copy[(1,)](torch.ones(101), torch.empty(100), 101, 128)
    with pytest.raises(simulator.DeviceFault, match="illegal memory access"):
        transpose[(1, 1)](torch.ones(63, 64), torch.empty(64, 64), 64, 64, 64)


def test_a_fault_between_barriers_leaves_nothing_for_the_next_launch():
    x, total, running = torch.ones(1024), torch.zeros(1), torch.empty(256)
    with pytest.raises(simulator.DeviceFault, match="illegal memory access"):
        reduce[(1,)](torch.zeros(1000), total, running, 1024)  # in the last warp, as others wait
    reduce[(1,)](x, total.zero_(), running, 1024)
    assert total == 1024 and running.tolist() == list(range(4, 1025, 4))


def test_reusing_an_aligned_kernel_on_an_offset_view_faults():
    x, out = torch.ones(1040), torch.empty(1024)
    compiled = copy[(1,)](x, out, 1024, 1024)
    with pytest.raises(simulator.DeviceFault, match="misaligned address"):
        compiled[(1, 1, 1)](x[1:], out, 1024, 1024)


def test_grid_limit():
    with pytest.raises(simulator.DeviceFault, match="grid"):
        copy[(1, 65536)](torch.ones(1), torch.ones(1), 1, 128)


@triton.jit
def naive_transpose(x, out, n):
    i = tl.program_id(0) * 1024 + tl.arange(0, 1024)
    tl.store(out + i, tl.load(x + i % n * n + i // n))


def test_traffic_figures():
    x, out = sample(torch.float32, 256, 256), torch.empty(256, 256)
    with simulator.record() as launches:
        copy[(64,)](x, out, x.numel(), 1024)
        transpose[(4, 4)](x, out, 256, 256, 64)
        naive_transpose[(64,)](x, out, 256)
    flat, tiled, naive = launches
    assert flat.dram_bytes == tiled.dram_bytes == naive.dram_bytes == 2 * x.nbytes
    assert flat.bytes_per_request == tiled.bytes_per_request == 16 * TARGET.warp_size
    assert flat.requested_bytes == flat.dram_bytes < naive.requested_bytes / 4
    assert flat.coalescing == tiled.coalescing == 1
    assert naive.loads.request_sectors == x.numel()
    assert naive.coalescing < 0.25
    assert flat.divisions == 0 < naive.divisions
    assert flat.resources["REG"] > 0 == flat.resources["STACK"]


@triton.jit
def clamp(x, y, out):
    i = tl.arange(0, 1024)
    a = tl.load(x + i)
    if a.dtype.is_int():
        tl.store(out + i, tl.maximum(tl.minimum(a, tl.load(y + i)), 0))
    else:
        tl.store(out + i, tl.clamp(a, -20.0, 20.0, tl.PropagateNan.ALL))


@pytest.mark.parametrize("dtype", INTEGERS + FLOATS[:3])
def test_clamps_that_compile_to_one_instruction(dtype):
    x = sample(torch.float32, 1024).index_fill(0, torch.tensor(0), torch.nan).to(dtype)
    y, out = x.flip(0), torch.empty_like(x)
    clamp[(1,)](x, y, out)
    expected = x.clamp(-20, 20) if dtype.is_floating_point else x.minimum(y).clamp(min=0)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@triton.jit
def assembly(x, out, CODE: tl.constexpr, PLACES: tl.constexpr):
    i = tl.arange(0, 32)
    inputs = [tl.load(x + i), tl.load(x + 32 + i), tl.load(x + 64 + i)]
    tl.store(
        out + i, tl.inline_asm_elementwise(CODE, PLACES, inputs, out.dtype.element_ty, False, 1)
    )


def execute(code, places, *inputs):
    """The unsigned bits that lane 0 puts in $0, given the bits of $1, $2 and $3."""
    holder = {"h": torch.uint16, "r": torch.uint32, "l": torch.uint64}
    x = torch.tensor([[value] * 32 for value in (*inputs, 0, 0, 0)[:3]], dtype=holder[places[1]])
    out = torch.empty(32, dtype=holder[places[0]])
    assembly[(1,)](x, out, code, f"={places[0]}" + f",{places[1]}" * 3, num_warps=1)
    return out[0].item()


COUNT = "{ .reg .pred p; again: add.u32 $0, $0, 3; setp.lt.u32 p, $0, 10; @p bra again; }"
BALLOT = (
    "{ .reg .pred p; mov.u32 $0, %laneid; setp.lt.u32 p, $0, 3; vote.sync.ballot.b32 $0, p, -1; }"
)
HALF_WARP = "{ .reg .b32 m; mov.u32 m, %laneid; and.b32 m, m, 16; shl.b32 m, 65535, m;"
INSTRUCTIONS = {
    "nan_to_int": ("cvt.rzi.s32.f32 $0, $1;", "rr", [0x7FC00000], 0),
    "double_nan_to_int": ("cvt.rzi.s32.f64 $0, $1;", "rl", [0x7FF8 << 48], 1 << 31),
    "canonical_nan": ("sub.f32 $0, $1, $1;", "rr", [0x7F800000], 0x7FFFFFFF),
    "copysign_keeps_nan": ("copysign.f32 $0, $1, $2;", "rr", [1 << 31, 0x7FC00001], 0xFFC00001),
    "bf16_keeps_nan": ("cvt.f32.bf16 $0, $1;", "rh", [0xFFC1], 0xFFC10000),
    "fma_rounds_once": ("fma.rn.bf16 $0, $1, $2, $3;", "hh", [0x3F88, 0x3F88, 0x0D80], 0x3F91),
    "cvt_rounds_once": ("cvt.rn.bf16.s64 $0, $1;", "hl", [2**60 + 2**52 + 1], 0x5D81),
    "div_full_huge": ("div.full.f32 $0, $1, $1;", "rr", [0x7F000000], 0x3F800000),
    "div_full_tiny": ("div.full.f32 $0, $1, $1;", "rr", [1], 0x3F800000),
    "div_approx_huge": ("div.approx.f32 $0, $1, $1;", "rr", [0x7F000000], 0),
    "coarse_rcp": ("rcp.approx.ftz.f64 $0, $1;", "ll", [0x4008 << 48], 0x3FD55555 << 32),
    "sad": ("sad.s32 $0, $1, $2, $3;", "rr", [2**32 - 5, 7, 100], 112),
    "bfind": ("bfind.s32 $0, $1;", "rr", [2**32 - 9], 3),
    "bfind_shift": ("bfind.shiftamt.u64 $0, $1;", "rl", [9], 60),
    "szext": ("szext.wrap.s32 $0, $1, $2;", "rr", [0x1A, 36], 0xFFFFFFFA),
    "decimal": ("mul.f32 $0, $1, -0.5;", "rr", [0x40000000], 0xBF800000),
    "labels": ("mov.u32 $0, 0;" + COUNT + COUNT, "rr", [], 15),
    "ballot": (BALLOT, "rr", [], 7),
    "redux_mask": (HALF_WARP + "redux.sync.add.u32 $0, $1, m; }", "rr", [1], 16),
}


@pytest.mark.parametrize("name", INSTRUCTIONS)
@pytest.mark.nvidia
def test_instruction(name):
    code, places, inputs, expected = INSTRUCTIONS[name]
    assert execute(code, places, *inputs) == expected


@pytest.mark.nvidia
def test_generic_addresses_are_checked():
    x = torch.tensor([5], dtype=torch.int32)
    assert execute("ld.u32 $0, [$1];", "rl", x.data_ptr()) == 5
    with pytest.raises(simulator.DeviceFault, match="illegal memory access"):
        execute("ld.u32 $0, [$1];", "rl", x.data_ptr() + 4)


@pytest.mark.nvidia
def test_float_atomics_flush_subnormals():
    x = torch.zeros(1)
    execute("atom.global.add.f32 $0, [$1], 0f00000001;", "rl", x.data_ptr())
    assert x.view(torch.int32) == 0


@triton.jit
def divide(x, y, quick, exact):
    i = tl.arange(0, 1024)
    tl.store(quick + i, tl.load(x + i) / tl.load(y + i))
    tl.store(exact + i, tl.div_rn(tl.load(x + i), tl.load(y + i)))


@pytest.mark.nvidia
def test_only_div_rn_divides_exactly():
    x, y, quick, exact = sample(torch.float32, 4, 1024)
    divide[(1,)](x, y, quick, exact)
    assert torch.equal(exact, x / y)
    assert not torch.equal(quick, exact)
    torch.testing.assert_close(quick, exact, rtol=2**-22, atol=0)


def test_the_hosts_flushing_of_subnormals_is_ignored_and_kept():
    x, out = torch.tensor([1e-40]), torch.empty(1, dtype=torch.float64)
    torch.set_flush_denormal(True)
    try:
        copy[(1,)](x, out, 1, 128)
        assert x.double() == 0
    finally:
        torch.set_flush_denormal(False)
    assert out == x.double() != 0


@triton.jit
def sum_through(table, out):
    source = tl.load(table).to(tl.pointer_type(tl.float32))
    tl.store(out, tl.sum(tl.load(source + tl.arange(0, 256))))


def sum_at(address):
    out = torch.empty(1)
    sum_through[(1,)](torch.tensor([address]), out)
    return out.item()


def test_pointer_table_reaches_subclasses_and_bare_storages():
    subclass = type("Subclass", (torch.Tensor,), {})(256).fill_(1)
    storage = torch.ones(256).untyped_storage()
    gc.collect()
    assert sum_at(subclass.data_ptr()) == sum_at(storage.data_ptr()) == 256


def test_the_search_for_a_pointers_memory_computes_no_lazy_tensor():
    """That would launch one kernel in the middle of another, which hangs."""
    x, table = torch.ones(8, 8), torch.ones(256)
    address, out = torch.tensor([table.data_ptr()]), torch.empty(1)
    with tritonops.fusing():
        y = (x * 2).tanh()
        machine.extents([x, y])
        assert is_lazy(y)  # before the launch, so that a fault fails the test and does not hang it
        sum_through[(1,)](address, out)
        assert is_lazy(y)
    assert out.item() == 256
    torch.testing.assert_close(y, (x * 2).tanh())


def test_pointer_table_reaches_a_tensor_older_than_the_simulator():
    script = (
        "import torch; x = torch.ones(256); from tritonops import simulator; simulator.install();"
        "from tests.simulator.test_simulator import sum_at; assert sum_at(x.data_ptr()) == 256"
    )
    subprocess.run([sys.executable, "-c", script], cwd=Path(__file__).parents[2], check=True)


def test_tensors_without_memory_fault():
    meta = torch.empty(256, device="meta")
    with pytest.raises(simulator.DeviceFault, match="illegal memory access"):
        copy[(1,)](meta, torch.empty(256), 256, 1024)
    with pytest.raises(simulator.DeviceFault, match="illegal memory access"):
        sum_at(0)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_fork_while_another_thread_launches():
    x, out = torch.ones(1 << 22), torch.zeros(1 << 22)
    compiled = copy[(1,)](x, torch.empty(1024), 1024, 1024)
    thread = threading.Thread(target=compiled[(4096, 1, 1)], args=(x, out, len(x), 1024))
    thread.start()
    while thread.is_alive() and not simulator.machine.ONE_AT_A_TIME.locked():
        pass
    if not (child := os.fork()):
        signal.alarm(10)
        try:
            compiled[(1, 1, 1)](x, out, 1024, 1024)
            os._exit(0)
        finally:
            os._exit(1)
    thread.join()
    assert os.waitpid(child, 0)[1] == 0


def test_recordings_may_overlap_and_dry_runs_nest():
    x, out = torch.ones(16), torch.zeros(16)
    first, second = simulator.record(), simulator.record()
    ended, going = first.__enter__(), second.__enter__()
    first.__exit__(None, None, None)
    copy[(1,)](x, x, 16, 128)
    second.__exit__(None, None, None)
    assert (len(ended), len(going)) == (0, 1)
    with simulator.dry():
        with simulator.dry():
            pass
        copy[(1,)](x, out, 16, 128)
    assert not out.any()


@pytest.mark.nvidia
def test_launcher_accepts_and_refuses_like_tritons():
    x = torch.ones(16)
    compiled = copy[(1,)](x, x, 16, 128)
    function, packed = compiled.function, compiled.packed_metadata
    compiled[(0, 65536, 1)](x, x, 16, 128)
    compiled[(1, 1, 1)](x, x, torch.tensor(16), 128)
    for handles in [(None, function, packed), (0, None, packed), (0, function, compiled.metadata)]:
        with pytest.raises(TypeError):
            compiled.run(1, 1, 1, *handles, None, None, None, x, x, 16, 128)
    with pytest.raises(simulator.DeviceFault, match="too many blocks"):
        compiled[(2**16, 2**15, 1)](None, None, 16, 128)
    with pytest.raises(NotImplementedError, match="clusters"):
        copy[(1,)](x, x, 16, 128, num_ctas=2)


@triton.jit
def store_byte(out, value: tl.int8):
    tl.store(out, value)


def test_negative_byte_argument():
    out = torch.empty(1, dtype=torch.int8)
    if hasattr(nvidia, "make_launcher"):
        with pytest.raises(OverflowError):
            store_byte[(1,)](out, -5)
    else:
        store_byte[(1,)](out, -5)
        assert out == -5


def test_a_loaded_kernel_still_runs_once_tritons_cache_has_moved(tmp_path, monkeypatch):
    @triton.jit
    def double(x):
        tl.store(x, 2 * tl.load(x))

    x = torch.ones(1)
    with simulator.dry():  # which loads it, and reads none of its files
        double[(1,)](x)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    double[(1,)](x)
    assert x.item() == 2
