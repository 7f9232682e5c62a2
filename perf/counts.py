"""usage: python -m perf.counts WHO [PATTERN]

Prints the simulator's counts for each case as a line of JSON. WHO is a target of the simulator for
our kernels, or one of `PEERS` for that one's on sm_90. Each needs a process to itself.
"""

import json
import re
import sys
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tritonops import fuse_under, simulator
from tritonops.simulator.driver import Launcher

from .case import distinct_bytes
from .cases import CASES
from .peers import implementations

PEERS = ["torch.compile", "Liger", "eager"]


def moves_bytes(func):
    """On a GPU. An optimiser counts its steps on the host, with `_foreach_add_`."""
    idle = "empty", "_unsafe_view", "_foreach_add_.Tensor"
    return not func.is_view and not any(word in func.name() for word in idle)


@fuse_under
class PyTorchsWork(TorchDispatchMode):
    """The ops that ATen runs, and the least bytes that they can move."""

    def __init__(self):
        super().__init__()
        self.ops, self.bytes = 0, 0

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if moves_bytes(func) and any(map(torch.is_tensor, tree_leaves((args, result)))):
            self.ops += 1
            self.bytes += distinct_bytes(tree_leaves((args, result)))
        return result


def counts(case, function):
    args = case.make(case.small)
    with simulator.record() as launches, PyTorchsWork() as atens:
        result = function(*args)
    least, moved = case.bytes_moved(args, result), sum(launch.dram_bytes for launch in launches)
    figures = {
        "launches": len(launches) + atens.ops,
        "traffic": (moved + atens.bytes) / least,
        "requested": (sum(launch.requested_bytes for launch in launches) + atens.bytes) / least,
    }
    if case.kind == "rows":
        figures["multiples"] = figures["traffic"] * least / args[0].nbytes
    if not launches:
        return figures
    resources = [launch.resources for launch in launches]
    return figures | {
        "coalescing": min(launch.coalescing for launch in launches),
        "request": min(launch.bytes_per_request for launch in launches),
        "instructions": sum(launch.instructions for launch in launches) / (moved or 1),
        "registers": max(each["REG"] for each in resources),
        "stack": max(each["STACK"] for each in resources),
    }


def main(who, pattern=""):
    simulator.install(target="sm_90" if who in PEERS else who)
    if who == "torch.compile":
        from . import inductor

        inductor.install()
    for case in (case for case in CASES if re.search(pattern, case.name)):
        found = implementations(case) if who in PEERS else {who: (case.calling(case.ours), None)}
        if who in found and (who != "eager" or case.kind == "rows"):
            try:
                if who == "torch.compile":
                    with mock.patch.object(Launcher, "run", lambda *_: None):
                        found[who][0](*case.make(case.small))  # which tunes it
            except torch._dynamo.exc.TorchDynamoException as error:
                print(f"{who} fails on {case.name}: {str(error).splitlines()[0]}", file=sys.stderr)
                continue
            print(json.dumps([case.name, counts(case, found[who][0])]), flush=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    main(*sys.argv[1:])
