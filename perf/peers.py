"""usage: python -m perf.peers [training | kernels]

The implementations that a case is timed with. Running this compiles them ahead, on every core: for
one part of tools/gpu_check.py, or for both.
"""

import gc
import multiprocessing
import os
import sys
import traceback
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import torch

from .cases import CASES, ROWS

WORKERS = max(min(os.cpu_count() - 1, 14), 1)  # a core is left for the C++ build


def implementations(case):
    """For each name, a function and the context to call it in."""
    found = {"tritonops": case.ours, "eager": case.eager, **case.peers}
    is_list = case.kind in ("list", "clipped")
    if not is_list:  # for which compiling takes minutes
        torch.compiler.reset()
        found["torch.compile"] = torch.compile(lambda *args: case.eager(*args), dynamic=False)
    if find_spec("liger_kernel") and (
        ligers := import_module("perf.liger").function_for(case.name)
    ):
        found["Liger"] = ligers
    if find_spec("quack") and torch.cuda.is_available() and (quacks := quacks_for(case.name)):
        found["quack"] = quacks
    found = {name: (case.calling(function), nullcontext) for name, function in found.items()}
    if not is_list and find_spec("flag_gems"):
        found["FlagGems"] = case.calling(case.eager), import_module("flag_gems").use_gems
    return found


def quacks_for(case):
    """Its kernels are not Triton's, so only a GPU can run them."""
    names = {"RMSNorm": "rmsnorm", "softmax": "softmax", "cross_entropy": "cross_entropy"}
    return next(
        (getattr(import_module("quack"), names[x]) for x in names if case.startswith(x)), None
    )


def compile_case(index, is_ours):
    case = CASES[index]
    args = case.timed_arguments()
    for name, (function, context) in implementations(case).items():
        if (name == "tritonops") == is_ours:
            with context():
                function(*args)


def compilations(part):
    """The peers' come first, since our fused functions wait for the C++ build."""
    is_training = part == "training"
    cases = [n for n, case in enumerate(CASES) if (case in ROWS) == is_training]
    peers = [partial(compile_case, n, False) for n in cases]
    ours = [partial(compile_case, n, True) for n in cases]
    if not is_training:
        return peers + ours
    from .training import LOSSES, MODELS, compile_head, compile_step

    # Steps take longest. Liger Kernel's are the last of them, since its patch stays in a worker.
    ways = ["torch.compile", "fuse_model"] + ["Liger"] * bool(find_spec("liger_kernel"))
    steps = [partial(compile_step, name, way) for way in ways for name in MODELS]
    heads = [partial(compile_head, who) for who in ("torch.compile", "Liger") if who in LOSSES]
    return [*steps, *heads, *peers, partial(compile_head, "tritonops"), *ours]


def attempt(compilation):
    try:
        compilation()
    except Exception:  # its timing meets the error again, and fails for that case alone
        traceback.print_exc()
    gc.collect()
    torch.cuda.empty_cache()


def on_every_core(function, items):
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(function, items))


if __name__ == "__main__" and torch.cuda.is_available():
    for part in sys.argv[1:] or ["training", "kernels"]:
        on_every_core(attempt, compilations(part))
