"""bitsandbytes' 4-bit layers with empty memory, for a step that is only counted."""

import bitsandbytes
import torch
from bitsandbytes.functional import QuantState, create_dynamic_map, get_4bit_type

BLOCK, NESTED_BLOCK = 64, 256


def quantise(model):
    """As `BitsAndBytesConfig` does with NF4 and double quantisation. The head stays as it is."""
    for parent in list(model.model.modules()):
        for name, child in parent.named_children():
            if type(child) is torch.nn.Linear:
                setattr(parent, name, layer_like(child))
    model.is_loaded_in_4bit = True  # by which PEFT chooses its layers


def layer_like(linear):
    shape, blocks = linear.weight.shape, linear.weight.numel() // BLOCK
    nested = QuantState(
        torch.empty(blocks // NESTED_BLOCK),
        code=create_dynamic_map(),
        blocksize=NESTED_BLOCK,
        dtype=torch.float32,
    )
    state = QuantState(
        torch.empty(blocks, dtype=torch.uint8),
        shape,
        get_4bit_type("nf4", "cpu"),
        BLOCK,
        "nf4",
        torch.bfloat16,
        offset=torch.zeros(()),
        state2=nested,
    )
    layer = bitsandbytes.nn.Linear4bit(
        *reversed(shape), False, torch.bfloat16, quant_type="nf4", device="meta"
    )
    packed = torch.empty(shape.numel() // 2, 1, dtype=torch.uint8)
    layer.weight = bitsandbytes.nn.Params4bit(
        packed, False, state, quant_type="nf4", module=layer, bnb_quantized=True
    )
    layer.quant_state = state
    return layer


def scale_bytes(model):
    """Of the blocks' scales, which are no parameters."""
    states = [x.quant_state for x in model.modules() if isinstance(x, bitsandbytes.nn.Linear4bit)]
    return sum(state.absmax.nbytes + state.state2.absmax.nbytes for state in states)
