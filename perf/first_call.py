"""usage: python -m perf.first_call (gelu WRAPPER | step WAY LAYERS | generate WAY)

The process whose first call `timing.first_call_seconds` times. It prints "ready", waits for a line
of input, makes the call and prints "done". `fuse_model` itself is a part of the call.

Imports are in the functions, since what a first call must still import is a part of its time.
"""

import functools
import sys

import torch

import tritonops
from tritonops import simulator

from .case import DEVICE

WRAPPERS = {"eager": lambda x: x, "tritonops.fuse": tritonops.fuse, "torch.compile": torch.compile}
WORDS = 1024
DECODINGS = [{}, {"do_sample": True}, {"num_beams": 3}, {"cache_implementation": "static"}]


def gelu_call(wrapper):
    from .cases import gelu

    x = torch.randn(1024, device=DEVICE)
    return lambda: WRAPPERS[wrapper](gelu)(x)


def llama(way, layers):
    """A function that gives the model, and fuses it when it is first called."""
    from . import steps

    model = steps.build(steps.decoder("llama", layers, 128, 256, 2, 1, 64, WORDS), "eager", DEVICE)
    return functools.cache(lambda: steps.wrapped(model, way))


def llama_step(way, layers):
    model, tokens = llama(way, int(layers)), torch.randint(WORDS, (2, 32), device=DEVICE)
    return lambda: model()(tokens, labels=tokens).loss.backward()


def generations(way):
    """48 calls: 12 lengths of prompt, each decoded in four ways."""
    model, tokens = llama(way, 4), torch.randint(WORDS, (1, 64), device=DEVICE)
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "use_cache": True, "disable_compile": True}
    # Stubbed launches leave any bits in the logits, and sampling refuses a NaN.
    options["logits_processor"] = [lambda _, scores: torch.zeros_like(scores)]

    def generate():
        for length in range(5, 64, 5):
            for decoding in DECODINGS:
                model().eval().generate(tokens[:, :length], **options, **decoding)

    return generate


def main(kind, way, *arguments):
    if not torch.cuda.is_available():
        simulator.install()
        torch.set_num_threads(1)
        torch.set_flush_denormal(True)  # which stubbed launches leave, and which a CPU is slow on
    call = {"gelu": gelu_call, "step": llama_step, "generate": generations}[kind](way, *arguments)
    print("ready", flush=True)
    input()
    with simulator.dry():
        call()
    print("done", flush=True)

    from tests.support import launches

    with simulator.dry(), launches(any_number=way in ("eager", "torch.compile")):
        call()


if __name__ == "__main__":
    main(*sys.argv[1:])
