"""Liger Kernel's function for a case. Off a GPU, it takes the paths that it would on an H100."""

import inspect

import torch
from liger_kernel.ops import (
    cross_entropy,
    fused_linear_cross_entropy,
    layer_norm,
    rms_norm,
    softmax,
    swiglu,
)

FUNCTIONS = {
    "swiglu": swiglu.LigerSiLUMulFunction.apply,
    "RMSNorm": lambda x, w: rms_norm.LigerRMSNormFunction.apply(x, w, 1e-6),
    "LayerNorm": lambda x, w, b: layer_norm.LigerLayerNormFunction.apply(x, w, b, 1e-5),
    "softmax": softmax.LigerSoftmaxFunction.apply,
    "cross_entropy": lambda x, t: cross_entropy.LigerCrossEntropyFunction.apply(x, t, None)[0],
}
if torch.cuda.is_available():
    del FUNCTIONS["cross_entropy"]  # it waits for the device, so no CUDA graph can time it

SUM_OFF_CUDA = "grad_weight += torch.mm(grad_logits_chunk.t(), _input_chunk).float()"
SUM_ON_CUDA = "grad_weight.addmm_(grad_logits_chunk.t(), _input_chunk)"
AS_ON_A_GPU = [
    (rms_norm, "rms_norm_backward", "sm_count = 1\n", "sm_count = 132\n"),
    (layer_norm, "layer_norm_backward", "sm_count = 1\n", "sm_count = 132\n"),
    (fused_linear_cross_entropy, "fused_linear_cross_entropy_forward", SUM_OFF_CUDA, SUM_ON_CUDA),
]
for module, name, old, new in () if torch.cuda.is_available() else AS_ON_A_GPU:
    source = inspect.getsource(getattr(module, name))
    assert old in source
    exec(source.replace(old, new), vars(module))


def linear_cross_entropy(*args):
    return fused_linear_cross_entropy.LigerFusedLinearCrossEntropyFunction.apply(*args)[0]


def patch(family):
    """Whether it has a patch for this family of transformers, which then holds for the process."""
    from liger_kernel.transformers.monkey_patch import MODEL_TYPE_TO_APPLY_LIGER_FN as patches

    return family in patches and patches[family]() is None


def tile_mlps(model):
    """Its MLPs that run a slice of the sequence at a time, in their default number of slices."""
    from liger_kernel.transformers import tiled_mlp

    is_gelu = "gelu" in model.config.hidden_act
    kind = tiled_mlp.LigerTiledGEGLUMLP if is_gelu else tiled_mlp.LigerTiledSwiGLUMLP
    for layer in model.model.layers:
        with torch.device("meta"):
            tiled = kind(model.config)
        for name in ("gate_proj", "up_proj", "down_proj"):
            setattr(tiled, name, getattr(layer.mlp, name))
        layer.mlp = tiled


def function_for(case):
    return next((each for name, each in FUNCTIONS.items() if case.startswith(name)), None)
