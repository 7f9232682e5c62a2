"""Liger Kernel's function for a case. Off a GPU, it is told of an H100's 132 multiprocessors."""

import inspect

import torch
from liger_kernel.ops import cross_entropy, layer_norm, rms_norm, softmax, swiglu

FUNCTIONS = {
    "swiglu": swiglu.LigerSiLUMulFunction.apply,
    "RMSNorm": lambda x, w: rms_norm.LigerRMSNormFunction.apply(x, w, 1e-6),
    "LayerNorm": lambda x, w, b: layer_norm.LigerLayerNormFunction.apply(x, w, b, 1e-5),
    "softmax": softmax.LigerSoftmaxFunction.apply,
    "cross_entropy": lambda x, t: cross_entropy.LigerCrossEntropyFunction.apply(x, t, None)[0],
}

if not torch.cuda.is_available():
    for module, name in [(rms_norm, "rms_norm_backward"), (layer_norm, "layer_norm_backward")]:
        source = inspect.getsource(getattr(module, name))
        assert "sm_count = 1\n" in source
        exec(source.replace("sm_count = 1\n", "sm_count = 132\n"), vars(module))


def function_for(case):
    return next((each for name, each in FUNCTIONS.items() if case.startswith(name)), None)
