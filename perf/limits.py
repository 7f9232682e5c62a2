"""usage: python -m perf.limits WHO [PATTERN]

Prints the load on each of a GPU's limits, for each kernel of each case at its full size, as a line
of JSON a case. WHO is as for `perf.counts`. A pattern that names a step of `perf.steps` takes that.
"""

import contextlib
import json
import re
import sys
from collections import Counter
from unittest import mock

import torch
import triton

from tritonops import simulator
from tritonops.simulator.driver import Launcher
from tritonops.simulator.gpus import GPUS
from tritonops.simulator.limits import limits_of

from .cases import CASES
from .hollow import launch_key
from .peers import implementations

PEERS = ["torch.compile", "Liger"]
LARGE = 2**23  # bytes of a launch, below which its latency is the limit


@contextlib.contextmanager
def limits():
    """Collect those of a block's launches, of which only a sample of programs runs."""
    found, known, gpu = [], {}, GPUS[triton.runtime.driver.active.name]

    def run(launcher, grid, arguments, memory, find_more):
        if (key := launch_key(launcher, grid, arguments, memory)) not in known:
            known[key] = limits_of(launcher, gpu, grid, arguments, memory, find_more)
        found.append(known[key])

    with mock.patch.object(Launcher, "run", run):
        yield found


def figures(found):
    """Of all the launches together, and of each large one."""
    large = Counter(x for x in found if x.bytes >= LARGE) or Counter(found)
    moved, issued = sum(x.bytes for x in found), sum(x.issued.instructions for x in found)
    kernels = [
        {
            "name": x.name,
            "bytes": round(count * x.bytes),
            "cache": round(x.loads["memory"], 2),
            "instructions": round(x.issued.instructions / x.bytes, 2),
            "special": round(x.issued.special / x.bytes, 3),
            "registers": x.registers,
            "spills": x.spills,
            "resident": x.resident,
            "busy": round(x.busy, 2),
            "tightest": x.tightest,
        }
        for x, count in large.items()
    ]
    return {"bytes": round(moved), "instructions": round(issued), "kernels": kernels}


def of_case(case, who):
    """Its label, which has the size that was counted, and its launches' limits. Or None."""
    function = implementations(case).get(who if who in PEERS else "tritonops", [None])[0]
    if function is None or case.kind in ("list", "clipped"):
        return None
    args = case.make(case.full)
    if who == "torch.compile":
        with mock.patch.object(Launcher, "run", lambda *_: None):
            function(*args)  # which tunes it
    with limits() as found:
        function(*args)
    return (case.label(args), found) if found else None


def of_step(name, who):
    from . import steps  # which needs transformers

    if (prepared := steps.prepared(name, who if who in PEERS else "fuse_model")) is None:
        return None
    hollow, step = prepared
    with hollow.as_on_a_gpu(), hollow.sampling():
        step()
        hollow.start_again()
        step()
    return hollow.launches


def main(who, pattern=""):
    from .steps import FAMILIES, STEPS

    simulator.install(target="sm_90" if who in PEERS else who)
    if pattern in STEPS or pattern in FAMILIES:
        if found := of_step(pattern, who):
            print(json.dumps([pattern, figures(found)]))
        return
    if who == "torch.compile":
        from . import inductor

        inductor.install()
    for case in (case for case in CASES if re.search(pattern, f"{case.kind} {case.name}")):
        with contextlib.suppress(torch._dynamo.exc.TorchDynamoException):  # as `counts` reports
            if counted := of_case(case, who):
                label, found = counted
                print(json.dumps([label, figures(found)]), flush=True)


if __name__ == "__main__":
    torch.manual_seed(0)
    main(*sys.argv[1:])
