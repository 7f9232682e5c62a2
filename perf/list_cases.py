"""The parameter lists of ResNet-50 and GPT-2. `n` divides their widths."""

import torch

import tritonops as ops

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
    def make(n):
        params, squares = model(n), [p.abs() for p in model(n)]
        return params, model(n), model(n), squares, [torch.zeros((), device=DEVICE) for _ in params]

    return make


def adamw(module, clips=False, **options):
    def step(params, grads, means, squares, steps):
        own = {"max_grad_norm": 1.0} if clips and module is ops.optim else {}
        optimiser = module.AdamW(params, capturable=DEVICE == "cuda", **options, **own)
        for p, p.grad, *state in zip(params, grads, means, squares, steps, strict=True):
            optimiser.state[p] = dict(zip(["exp_avg", "exp_avg_sq", "step"], state, strict=True))
        if clips and not own:
            torch.nn.utils.clip_grad_norm_(params, 1.0, foreach=True)
        optimiser.step()

    return step


def adamw_case(name, model, small, clips):
    least = lambda params, *_: (7 + clips) * distinct_bytes(params)  # noqa: E731
    ours, theirs = adamw(ops.optim, clips), adamw(torch.optim, clips, foreach=True)
    peers = {"fused=True": adamw(torch.optim, clips, fused=True)}
    return Case(name, "clipped" if clips else "list", ours, theirs, adamw_state(model), 1, small, least, peers)  # fmt: skip


def cases(name, model, small):
    return [
        Case(f"{name} pack f32", "list", ops.pack, cat, lambda n: (model(n),), 1, small),
        Case(f"{name} pack to bf16", "list", lambda ts: ops.pack(ts, dtype=torch.bfloat16), lambda ts: cat(ts).bfloat16(), lambda n: (model(n),), 1, small),
        adamw_case(f"{name} AdamW f32", model, small, False),
        Case(f"{name} foreach addcdiv_ f32", "list", lambda p, a, b: ops.addcdiv_.foreach(p, a, b, value=[0.1] * len(p)), lambda p, a, b: torch._foreach_addcdiv_(p, a, b, [0.1] * len(p)), lambda n: adamw_state(model)(n)[1:4], 1, small, lambda params, *_: 4 * distinct_bytes(params)),
    ]  # fmt: skip


LISTS = cases("resnet50", resnet50, 4) + cases("gpt2", gpt2, 8)
LISTS += [adamw_case("gpt2 AdamW with clipping f32", gpt2, 8, True)]
