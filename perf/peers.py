"""usage: python -m perf.peers

The implementations that a case is timed with. Running this compiles them all ahead, on every core.
"""

import importlib.util
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import torch

from .cases import CASES


def with_flag_gems(function):
    import flag_gems

    def call(*args):
        with flag_gems.use_gems():
            return function(*args)

    return call


def liger(case):
    from liger_kernel.ops.swiglu import LigerSiLUMulFunction

    return {"Liger": LigerSiLUMulFunction.apply} if case.name.startswith("swiglu") else {}


def implementations(case):
    found = {"tritonops": case.ours, "eager": case.eager, **case.peers}
    if case.kind != "list":  # for which compiling takes minutes
        torch.compiler.reset()
        found["torch.compile"] = torch.compile(lambda *args: case.eager(*args), dynamic=False)
    if importlib.util.find_spec("liger_kernel"):
        found |= liger(case)
    found = {name: case.calling(function) for name, function in found.items()}
    if importlib.util.find_spec("flag_gems") and case.kind != "list":
        found["FlagGems"] = with_flag_gems(found["eager"])
    return found


def compile_ahead(index):
    case = CASES[index]
    args = case.make(case.full)
    for function in implementations(case).values():
        function(*args)
    del args
    torch.cuda.empty_cache()


def on_every_core(function, indices):
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    with ProcessPoolExecutor(min(os.cpu_count(), 14), multiprocessing.get_context("spawn")) as pool:
        list(pool.map(function, indices))


if __name__ == "__main__" and torch.cuda.is_available():
    on_every_core(compile_ahead, range(len(CASES)))
