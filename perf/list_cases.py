"""The parameter lists of ResNet-50 and GPT-2. `n` divides their widths."""

import torch
from torch.optim.adamw import adamw

import tritonops as ops
from examples.adamw import adamw_step

from .case import DEVICE, Case, distinct_bytes, rand


def resnet50(n):
    def conv(out, into, size):
        return [(out, into, size, size), (out,), (out,)]

    shapes, into = conv(64 // n, 3, 7), 64 // n
    for stage, blocks in enumerate([3, 4, 6, 3]):
        width = 64 * 2**stage // n
        for block in range(blocks):
            shapes += conv(width, into, 1) + conv(width, width, 3) + conv(4 * width, width, 1)
            shapes += conv(4 * width, into, 1) if block == 0 else []
            into = 4 * width
    return [rand(torch.float32, *shape) for shape in [*shapes, (1000, into), (1000,)]]


def gpt2(n):
    d = 768 // n
    norm = [(d,), (d,)]
    layer = [
        *norm,
        (d, 3 * d),
        (3 * d,),
        (d, d),
        (d,),
        *norm,
        (d, 4 * d),
        (4 * d,),
        (4 * d, d),
        (d,),
    ]
    return [
        rand(torch.float32, *shape) for shape in [(50257 // n, d), (1024, d), *layer * 12, *norm]
    ]


def cat(tensors):
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def adamw_state(model):
    return lambda n: (model(n), model(n), model(n), [p.abs() for p in model(n)])


def torch_adamw(fused):
    steps = [torch.zeros((), device=DEVICE if fused else "cpu") for _ in range(161)]
    options = {"beta1": 0.9, "beta2": 0.999, "lr": 1e-3, "weight_decay": 0.01, "eps": 1e-8}
    options |= {"foreach": not fused, "fused": fused, "amsgrad": False, "maximize": False}
    return lambda *lists: adamw(*lists, [], steps[: len(lists[0])], **options)


def cases(name, model, small):
    return [
        Case(f"{name} pack f32", "list", ops.pack, cat, lambda n: (model(n),), 1, small),
        Case(f"{name} pack to bf16", "list", lambda ts: ops.pack(ts, dtype=torch.bfloat16), lambda ts: cat(ts).bfloat16(), lambda n: (model(n),), 1, small),
        Case(f"{name} AdamW f32", "list", lambda *lists: adamw_step(*lists, 1), torch_adamw(False), adamw_state(model), 1, small, lambda params, *_: 7 * distinct_bytes(params), {"fused=True": torch_adamw(True)}),
        Case(f"{name} foreach addcdiv_ f32", "list", lambda p, a, b: ops.addcdiv_.foreach(p, a, b, value=[0.1] * len(p)), lambda p, a, b: torch._foreach_addcdiv_(p, a, b, [0.1] * len(p)), lambda n: adamw_state(model)(n)[1:], 1, small, lambda params, *_: 4 * distinct_bytes(params)),
    ]  # fmt: skip


LISTS = cases("resnet50", resnet50, 4) + cases("gpt2", gpt2, 8)
