"""What is measured. Cases named after a model are calls recorded from its training steps."""

import torch
from torch import bfloat16 as bf16
from torch import complex64 as c64
from torch import float32 as f32
from torch import float64 as f64
from torch.nn import functional as F

import tritonops as ops
from tritonops import fused

from .case import Case, bshd, distinct_bytes, nhwc, rand
from .list_cases import LISTS
from .row_cases import ROWS


def both_ops(name):
    """Our op of this name, and PyTorch's."""
    return getattr(ops, name), getattr(torch, name, None) or getattr(torch.ops.aten, name)


def into_new(copy, dtype=None):
    return lambda x: copy(torch.empty(x.shape, dtype=dtype or x.dtype, device=x.device), x)


def eager_diag_fill(x, values):
    result = x.clone()
    result.diagonal(0, -2, -1).copy_(values)
    return result


def plus_scaled_eye(x, scale):
    return x + scale * torch.eye(x.shape[-1], dtype=x.dtype, device=x.device)


def sectors_of_diagonal(x, *values):
    """Memory comes in 32-byte sectors, so that is the least a lone element costs."""
    count = x.diagonal(0, -2, -1).numel()
    return min(32 * count, x.nbytes) + (distinct_bytes(values) if values else count * x.itemsize)


def triangle_bytes(x):
    return x.nbytes * 3 // 2 if x.shape[-1] * x.itemsize > 64 else 2 * x.nbytes


def gelu(x):
    return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3)))


def rope(x, cos, sin):
    a, b = x.chunk(2, -1)
    return x * cos + torch.cat([-b, a], -1) * sin


def lstm_cell(gates, c):
    i, f, g, o = gates.chunk(4, -1)
    c = f.sigmoid() * c + i.sigmoid() * g.tanh()
    return o.sigmoid() * c.tanh(), c


def times(count):
    """The least bytes, as a multiple of the first argument's."""
    return lambda first, *_: count * first.nbytes


def several(count, dtype, *shape):
    return [rand(dtype, *shape) for _ in range(count)]


GELU, ROPE = (ops.fuse(gelu), gelu), (fused.rope, rope)
SWIGLU = fused.swiglu, lambda gate, up: F.silu(gate) * up
ADD, MUL, TRIL, TRIU = map(both_ops, ["add", "mul", "tril", "triu"])
CONTIGUOUS = into_new(ops.copy_), into_new(torch.Tensor.copy_)
TO_FLOAT = into_new(ops.copy_, f32), torch.Tensor.float
TO_BF16 = into_new(ops.copy_, bf16), torch.Tensor.bfloat16
DIAG_FILL = ops.diag_fill, eager_diag_fill
DIAG_FILL_ = ops.diag_fill_, lambda x, v: x.diagonal(0, -2, -1).copy_(v)
BATCH_DIAG = ops.batch_diag, lambda x: x.diagonal(0, -2, -1).contiguous()
TRACE = ops.trace, lambda x: x.diagonal(0, -2, -1).sum(-1)

# fmt: off
CORE = [
    Case("gpt2 mul f32", "dense", *MUL, lambda n: (rand(f32, 8, n, 3072), rand(f32, 8, n, 3072)), 1024, 8),
    Case("gpt2 mul by number f32", "dense", *MUL, lambda n: (rand(f32, 8, n, 3072), 0.5), 1024, 8),
    Case("llama residual add bf16", "dense", *ADD, lambda n: (rand(bf16, 8, n, 576), rand(bf16, 8, n, 576)), 2048, 64),
    Case("resnet add_ channels_last f32", "dense", ops.add_, torch.Tensor.add_, lambda n: (nhwc(f32, n, 256, 56, 56), nhwc(f32, n, 256, 56, 56)), 64, 1),
    Case("add odd length bf16", "dense", *ADD, lambda n: (rand(bf16, n), rand(bf16, n)), 100_000_007, 300_007),
    Case("mul complex64", "dense", *MUL, lambda n: (rand(c64, n), rand(c64, n)), 1 << 25, 1 << 17),
    Case("llama cast bf16 to f32", "mixed", *TO_FLOAT, lambda n: (rand(bf16, 8, n, 49152),), 2048, 1),
    Case("cast f32 to bf16", "mixed", *TO_BF16, lambda n: (rand(f32, n, 4096),), 16384, 64),
    Case("mul f32 by bool mask", "mixed", *MUL, lambda n: (rand(f32, 32, n, 2048), rand(torch.bool, 32, n, 2048)), 512, 4),
    Case("llama column broadcast f32", "broadcast", *MUL, lambda n: (rand(f32, 8, n, 576), rand(f32, 8, n, 1)), 2048, 64),
    Case("llama row broadcast bf16", "broadcast", *MUL, lambda n: (rand(bf16, 576), rand(bf16, 8, n, 576)), 2048, 64),
    Case("llama rope q*cos bf16", "broadcast", *MUL, lambda n: (bshd(n), rand(bf16, 1, 1, n, 64)), 2048, 64),
    Case("row broadcast 1000 bf16", "broadcast", *ADD, lambda n: (rand(bf16, n, 1000), rand(bf16, 1000)), 100_000, 300),
    Case("column broadcast 1000 bf16", "broadcast", *ADD, lambda n: (rand(bf16, n, 1000), rand(bf16, n, 1)), 100_000, 300),
    Case("channel broadcast NCHW bf16", "broadcast", *MUL, lambda n: (rand(bf16, n, 256, 56, 56), rand(bf16, 256, 1, 1)), 128, 1),
    Case("lstm bias 33278 f32", "unaligned", *ADD, lambda n: (rand(f32, n, 35, 33278), rand(f32, 33278)), 20, 1),
    Case("bias 1001 bf16", "awkward", *ADD, lambda n: (rand(bf16, n, 1001), rand(bf16, 1001)), 100_000, 300),
    Case("slices of odd rows f32", "unaligned", *ADD, lambda n: (rand(f32, n, 1001)[:, 1:], rand(f32, n, 1001)[:, :-1]), 40_000, 200),
    Case("halves of rows bf16", "sliced", *MUL, lambda n: rand(bf16, n, 8192).chunk(2, -1), 16384, 64),
    Case("llama rope sum bf16", "permuted", *ADD, lambda n: (bshd(n), rand(bf16, 8, 9, n, 64)), 2048, 64),
    Case("llama head transpose bf16", "permuted", *CONTIGUOUS, lambda n: (rand(bf16, 8, 9, n, 64).transpose(1, 2),), 2048, 64),
    Case("transposed copy f32", "transposed", *CONTIGUOUS, lambda n: (rand(f32, n, n).T,), 8192, 512),
    Case("transposed copy bf16", "transposed", *CONTIGUOUS, lambda n: (rand(bf16, n, n).T,), 12288, 512),
    Case("transposed copy int8", "transposed", *CONTIGUOUS, lambda n: (rand(torch.int8, n, n).T,), 16384, 512),
    Case("transposed copy 1000s bf16", "transposed", *CONTIGUOUS, lambda n: (rand(bf16, n, 1000, 1000).mT,), 100, 1),
    Case("transposed copy odd f32", "unaligned", *CONTIGUOUS, lambda n: (rand(f32, n, n + 2).T,), 8191, 511),
    Case("NCHW to NHWC bf16", "transposed", *CONTIGUOUS, lambda n: (rand(bf16, n, 256, 56, 56).permute(0, 2, 3, 1),), 128, 1),
    Case("rank-4 permutation, 24 innermost bf16", "transposed", *CONTIGUOUS, lambda n: (rand(bf16, n, 24, 40, 64).permute(2, 0, 3, 1),), 2048, 16),
    Case("transposed 7x7 matrices f32", "awkward", *CONTIGUOUS, lambda n: (rand(f32, n, 7, 7).mT,), 1 << 20, 1 << 12),
    Case("transposed 9x9 matrices bf16", "awkward", *CONTIGUOUS, lambda n: (rand(bf16, n, 9, 9).mT,), 1 << 20, 1 << 12),
    Case("NHWC to NCHW, 3 channels f32", "unaligned", *CONTIGUOUS, lambda n: (nhwc(f32, n, 3, 224, 224),), 256, 2),
    Case("gp column- by row-major f64", "transposed", *MUL, lambda n: (rand(f64, n, n).T, rand(f64, n, n)), 8192, 256),
    Case("cholesky A + B.mT f32", "transposed", *ADD, lambda n: (rand(f32, 32, n, n), rand(f32, 32, n, n).mT), 1024, 128),
]

DIAGONAL = [
    Case("diag_fill f32", "diag_fill", *DIAG_FILL, lambda n: (rand(f32, n, n), rand(f32, n)), 8192, 512),
    Case("diag_fill 1000s bf16", "diag_fill", *DIAG_FILL, lambda n: (rand(bf16, n, 1000, 1000), rand(bf16, n, 1000)), 100, 1),
    Case("diag_fill odd f32", "diag_fill", *DIAG_FILL, lambda n: (rand(f32, n, n), rand(f32, n)), 8191, 511),
    Case("diag_fill complex64", "diag_fill", *DIAG_FILL, lambda n: (rand(c64, 32, n, n), rand(f32, 32, n)), 1024, 64),
    Case("diag_fill 3x3 f32", "tiny", *DIAG_FILL, lambda n: (rand(f32, n, 3, 3), rand(f32, n, 3)), 1 << 22, 1 << 14),
    Case("diag_fill 16x16 f32", "tiny", *DIAG_FILL, lambda n: (rand(f32, n, 16, 16), rand(f32, n, 16)), 1 << 18, 1 << 10),
    Case("diag_add, against K + s * eye, f32", "diag_fill", ops.diag_add, plus_scaled_eye, lambda n: (rand(f32, n, n), 0.1), 8192, 512),
    Case("gp diag_embed f32", "diag_fill", *both_ops("diag_embed"), lambda n: (rand(f32, 1).expand(n),), 8192, 512),
    Case("gp tril f32", "triangle", *TRIL, lambda n: (rand(f32, n, n),), 8192, 512, triangle_bytes),
    Case("triu bf16", "triangle", *TRIU, lambda n: (rand(bf16, n, n),), 12288, 1024, triangle_bytes),
    Case("triu column-major f32", "triangle", *TRIU, lambda n: (rand(f32, n, n).T,), 8192, 512, triangle_bytes),
    Case("triu_ f32", "in place", ops.triu_, torch.Tensor.triu_, lambda n: (rand(f32, n, n),), 16384, 512, lambda x: x.nbytes // 2),
    Case("triu 2x2 f32", "tiny", *TRIU, lambda n: (rand(f32, n, 2, 2),), 1 << 24, 1 << 15, triangle_bytes),
    Case("triu 8x8 bf16", "tiny", *TRIU, lambda n: (rand(bf16, n, 8, 8),), 1 << 21, 1 << 12, triangle_bytes),
    Case("eigh diagonal fill f32", "diagonal", ops.diag_fill_, lambda x, v: x.diagonal(0, -2, -1).fill_(v), lambda n: (rand(f32, n, 1024, 1024), 1.0), 32, 2, sectors_of_diagonal),
    Case("eig diagonal copy complex64", "diagonal", *DIAG_FILL_, lambda n: (rand(c64, n, 1024, 1024), rand(c64, n, 1024)), 32, 2, sectors_of_diagonal),
    Case("batch_diag f32", "diagonal", *BATCH_DIAG, lambda n: (rand(f32, n, 64, 64),), 1 << 16, 64, sectors_of_diagonal),
    Case("batch_diag 3x3 f32", "diagonal", *BATCH_DIAG, lambda n: (rand(f32, n, 3, 3),), 1 << 23, 1 << 14, sectors_of_diagonal),
    Case("trace 4x4 f32", "diagonal", *TRACE, lambda n: (rand(f32, n, 4, 4),), 1 << 22, 1 << 13, lambda x: x.nbytes * 17 // 16),
]

LIBRARY = [
    Case("gpt2 pow f32", "dense", *both_ops("pow"), lambda n: (rand(f32, 8, n, 3072), 3.0), 1024, 8),
    Case("gelu bf16", "dense", ops.gelu, F.gelu, lambda n: (rand(bf16, 8, n, 3072),), 4096, 8),
    Case("llama silu_backward bf16", "dense", *both_ops("silu_backward"), lambda n: several(2, bf16, 8, n, 1536), 2048, 16),
    Case("t5 dropout backward f32", "mixed", *both_ops("native_dropout_backward"), lambda n: (rand(f32, 32, n, 2048), rand(torch.bool, 32, n, 2048), 1 / 0.9), 512, 4),
    Case("llama mean backward f32", "broadcast", *both_ops("div"), lambda n: (rand(f32, 8, n, 1).expand(8, n, 576), 576), 2048, 64),
    Case("eigh outer difference f32", "broadcast", *both_ops("sub"), lambda n: (rand(f32, n, 1, 1024), rand(f32, n, 1024, 1)), 32, 1),
    Case("llama neg of half bf16", "sliced", *both_ops("neg"), lambda n: (bshd(n)[..., 32:],), 2048, 64),
    Case("llama rotate_half cat bf16", "sliced", *both_ops("cat"), lambda n: ([-bshd(n)[..., 32:], bshd(n)[..., :32]], -1), 2048, 64),
    Case("gpt2 qkv cat f32", "sliced", *both_ops("cat"), lambda n: (several(3, f32, 8, n, 768), 2), 1024, 16),
    Case("resnet relu backward NCHW by NHWC f32", "unaligned", *both_ops("threshold_backward"), lambda n: (rand(f32, n, 2048, 7, 7), nhwc(f32, n, 2048, 7, 7), 0), 64, 2),
]

FUSED = [
    Case("gelu by hand f32", "fused", *GELU, lambda n: several(1, f32, 8, n, 3072), 1024, 8),
    Case("gelu by hand, with backward f32", "fused", *GELU, lambda n: several(2, f32, 8, n, 3072), 1024, 8, times(5), has_backward=True),
    Case("swiglu bf16", "fused", *SWIGLU, lambda n: several(2, bf16, 8, n, 4096), 2048, 8),
    Case("swiglu, with backward bf16", "fused", *SWIGLU, lambda n: several(3, bf16, 8, n, 4096), 2048, 8, times(8), has_backward=True),
    Case("geglu bf16", "fused", fused.geglu, lambda gate, up: F.gelu(gate) * up, lambda n: several(2, bf16, 8, n, 4096), 2048, 8),
    Case("bias_gelu bf16", "fused", fused.bias_gelu, lambda x, bias: F.gelu(x + bias), lambda n: (rand(bf16, 8, n, 4096), rand(bf16, 4096)), 2048, 8),
    Case("llama rope bf16", "fused", *ROPE, lambda n: (bshd(n), *several(2, bf16, 1, 1, n, 64)), 8192, 64),
    Case("llama rope, with backward bf16", "fused", *ROPE, lambda n: (bshd(n), *several(2, bf16, 1, 1, n, 64), bshd(n)), 8192, 64, times(4.06), has_backward=True),
    Case("lstm_cell f32", "fused", fused.lstm_cell, lstm_cell, lambda n: (rand(f32, n, 4096), rand(f32, n, 1024)), 16384, 64),
]
# fmt: on

CASES = CORE + DIAGONAL + LIBRARY + FUSED + ROWS + LISTS
