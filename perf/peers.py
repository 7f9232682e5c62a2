"""usage: python -m perf.peers

The implementations that a case is timed with. Running this compiles them all ahead, on every core.
"""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext, suppress
from importlib import import_module
from importlib.util import find_spec

import torch

from .cases import CASES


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


def compile_ahead(index):
    case = CASES[index]
    args = case.timed_arguments()
    for function, context in implementations(case).values():
        with suppress(Exception), context():  # the benchmark reports it, for that case alone
            function(*args)
    del args
    torch.cuda.empty_cache()


def on_every_core(function, indices):
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    with ProcessPoolExecutor(min(os.cpu_count(), 14), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(function, indices))


if __name__ == "__main__" and torch.cuda.is_available():
    on_every_core(compile_ahead, range(len(CASES)))
