"""What a training stack does around some calls, for test_random_programs.py.

An event takes the program's generator, some ops of two tensors, two tensors, and whether the
program is fused. It applies the ops in turn, and gives their result.
"""

import contextlib
import itertools

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import tritonops
from tests.capture.test_checkpoints import plainly, selective
from tests.support import Calls

aten = torch.ops.aten


def chain(ops, a, b):
    for op in ops:
        a = op(a, b)
    return a


class SineToCosine(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return aten.cos(*args) if func is aten.sin.default else func(*args, **kwargs or {})


class PassesOn(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **kwargs or {})


def checkpointed(rng, ops, a, b, is_fused):
    """Each run has hooks and modes of its own, at places that were drawn beforehand."""
    observers = ["keeps", "holds", "reads", "mode", "pause", None, None, None]
    runs = itertools.cycle([rng.choices(observers, k=len(ops)) for _ in range(2)])
    states = {"mode": PassesOn, "pause": tritonops.paused}

    def forward(a, b):
        kept = []
        for op, observer in zip(ops, next(runs), strict=True):
            with states.get(observer, contextlib.nullcontext)():
                a = op(a, b)
            if observer in ("keeps", "holds"):
                kept.append(a.detach() if observer == "keeps" else a)
            if observer == "reads":
                a.data_ptr()
        return a

    module = Calls(forward)
    if is_fused:
        tritonops.fuse_model(module)
    kinds = [
        plainly,
        plainly,
        lambda *args: plainly(plainly, *args),
        selective([aten.mm.default, aten.addmm.default]),
        lambda *args: torch.utils.checkpoint.checkpoint(*args, use_reentrant=True),
    ]
    return rng.choice(kinds)(module, a, b)


def in_another_state(rng, ops, a, b, is_fused):
    states = [
        SineToCosine,
        tritonops.paused,
        torch.autograd.forward_ad.dual_level,
        lambda: torch.autograd.set_detect_anomaly(True, check_nan=False),
        lambda: torch.autograd.graph.saved_tensors_hooks(torch.Tensor.clone, lambda x: x),
    ]
    with rng.choice(states)():
        return chain(ops, a, b)


def with_a_hook_that_goes(rng, ops, a, b, is_fused):
    first = ops[0](a, b)
    if not first.requires_grad:
        return first
    with first.register_hook(lambda grad: grad * 5):
        return chain(ops[1:], first * 1, b)


def with_an_input_freed(rng, ops, a, b, is_fused):
    term = b * 2  # which a sum does not save
    result = chain(ops, a + term, b)
    term.untyped_storage().resize_(0)
    return result


def with_an_input_exported(rng, ops, a, b, is_fused):
    term, is_early = b.detach().clone(), rng.random() < 0.5
    alias = torch.from_dlpack(term) if is_early else None
    result = chain(ops, a + term, b)
    (alias if is_early else torch.from_dlpack(term)).add_(1)
    return result


def on_another_stream(rng, ops, a, b, is_fused):
    """With the waits that CUDA asks for, and no more."""
    main, side = torch.cuda.current_stream(), torch.cuda.Stream()
    first = ops[0](a, b)
    barriers = [
        lambda: side.wait_stream(main),
        lambda: (event := torch.Event("cuda"), event.record(), event.wait(side)),
        main.synchronize,
        torch.cuda.synchronize,
    ]
    rng.choice(barriers)()
    with torch.cuda.stream(side):
        result = chain(ops[1:], first * 1, b)
    main.wait_stream(side)
    for tensor, stream in (first, side), (b, side), (result, main):
        tensor.record_stream(stream)
    return result


def through_a_cuda_graph(rng, ops, a, b, is_fused):
    static, graph = torch.zeros_like(a), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph), torch.no_grad():
        output = static.sin() * 2
    static.copy_(a.detach())
    graph.replay()
    result = chain(ops, a + output, b)
    static.copy_(b.detach())
    graph.replay()
    return result


EVENTS = [checkpointed] * 4 + [in_another_state, with_a_hook_that_goes]
EVENTS += [with_an_input_freed, with_an_input_exported]
if torch.cuda.is_available():
    EVENTS += [on_another_stream] * 3 + [through_a_cuda_graph]
