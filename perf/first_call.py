"""usage: python -m perf.first_call (gelu WRAPPER | llama LAYERS)

The process whose first call `timing.first_call_seconds` times. It prints "ready", waits for a line
of input, makes the call and prints "done".

Imports are in the functions, since what a first call must still import is a part of its time.
"""

import sys

import torch

import tritonops
from tritonops import simulator

from .case import DEVICE

WRAPPERS = {"tritonops.fuse": tritonops.fuse, "torch.compile": torch.compile}


def gelu_call(wrapper):
    from .cases import gelu

    x = torch.randn(1024, device=DEVICE)
    return lambda: WRAPPERS[wrapper](gelu)(x)


def llama_step(layers):
    from . import steps

    settings = steps.decoder("llama", int(layers), 128, 256, 2, 1, 64, 1024)
    model = steps.build(settings, "fuse_model", DEVICE)
    tokens = torch.randint(1024, (2, 32), device=DEVICE)
    return lambda: model(tokens, labels=tokens).loss.backward()


def main(kind, argument):
    if not torch.cuda.is_available():
        simulator.install()
    call = {"gelu": gelu_call, "llama": llama_step}[kind](argument)
    print("ready", flush=True)
    input()
    with simulator.dry():
        call()
    print("done", flush=True)

    from tests.support import launches

    with simulator.dry(), launches(any_number=argument == "torch.compile"):
        call()


if __name__ == "__main__":
    main(*sys.argv[1:])
