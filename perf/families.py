"""Other models than causal ones, as their libraries have them: each with a function for its loss.

A tiny one has the same depth, for host time.
"""

import functools

import torch
import transformers
from torch.nn import functional as F

from .case import DEVICE


def _random(*shape):
    return torch.randn(shape, device=DEVICE)


def classifier(name, tiny, is_tiny, memory_format=torch.contiguous_format):
    import timm

    # Its public name fixes an EfficientNet's widths.
    is_scaled = is_tiny and "channel_multiplier" in tiny
    create = timm.models.efficientnet._gen_efficientnet if is_scaled else timm.create_model
    model = create(name, **(tiny | {"num_classes": 8} if is_tiny else {}))
    images = _random(2, 3, 64, 64) if is_tiny else _random(64, 3, 224, 224)
    images = images.contiguous(memory_format=memory_format)
    labels = torch.arange(len(images), device=DEVICE)
    model.to(DEVICE, memory_format=memory_format)
    return model, lambda model: F.cross_entropy(model(images), labels)


def unet(is_tiny):
    """Stable Diffusion's layout, at half its width."""
    import diffusers

    widths, context = ((8, 16, 16, 16), 8) if is_tiny else ((160, 320, 640, 640), 768)
    sizes = {"block_out_channels": widths, "cross_attention_dim": context}
    sizes |= {"norm_num_groups": 4, "attention_head_dim": 2} if is_tiny else {}
    latents, text = _random(*((1, 4, 8, 8) if is_tiny else (4, 4, 64, 64))), _random(4, 77, context)
    times = torch.ones(len(latents), dtype=torch.long, device=DEVICE)
    model = diffusers.UNet2DConditionModel(**sizes).to(DEVICE)
    return model, lambda model: F.mse_loss(
        model(latents, times, text[: len(times)]).sample, latents
    )


def dit(is_tiny):
    """DiT-B/2."""
    import diffusers

    heads, head, side, batch = (2, 8, 4, 2) if is_tiny else (12, 64, 32, 32)
    model = diffusers.DiTTransformer2DModel(heads, head, num_layers=12, sample_size=side).to(DEVICE)
    for block in model.transformer_blocks if is_tiny else ():  # a dry launch would leave no labels
        block.norm1.emb.class_embedder.dropout_prob = 0
    latents, numbers = _random(batch, 4, side, side), torch.arange(batch, device=DEVICE)
    return model, lambda model: F.mse_loss(model(latents, numbers, numbers).sample, latents)


def whisper(is_tiny):
    """Whisper base."""
    width, heads, frames = (16, 2, 8) if is_tiny else (512, 8, 1500)
    sizes = {"layers": 6, "attention_heads": heads, "ffn_dim": 4 * width}
    sizes = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()}
    sizes |= {"vocab_size": 96, "pad_token_id": 1, "decoder_start_token_id": 1} if is_tiny else {}
    config = transformers.WhisperConfig(d_model=width, max_source_positions=frames, **sizes)
    model = transformers.WhisperForConditionalGeneration(config).to(DEVICE)
    labels = torch.randint(96, (1, 8) if is_tiny else (8, 128), device=DEVICE)
    sound = _random(len(labels), 80, 2 * frames)
    return model, lambda model: model(sound, labels=labels, use_cache=False).loss


def graph_attention(is_tiny):
    """Three layers of four heads, on a graph of ogbn-arxiv's density."""
    from torch_geometric.nn import GAT

    nodes, width = (8, 8) if is_tiny else (2**13, 256)
    model = GAT(width // 2, width, 3, 40, heads=4, norm="batch_norm", add_self_loops=False).to(
        DEVICE
    )
    features, edges = (
        _random(nodes, width // 2),
        torch.randint(nodes, (2, 7 * nodes), device=DEVICE),
    )
    labels = torch.randint(40, (nodes,), device=DEVICE)
    return model, lambda model: F.cross_entropy(model(features, edges), labels)


def _causal(kind, is_tiny, **more):
    width, inner, words = (32, 64, 96) if is_tiny else (2048, 5632, 32000)
    sizes = {"hidden_size": width, "intermediate_size": inner, "vocab_size": words}
    sizes |= {"num_hidden_layers": 4, "num_attention_heads": 2 if is_tiny else 16}
    config = transformers.AutoConfig.for_model(
        kind, num_key_value_heads=2, use_cache=False, **sizes | more
    )
    with torch.device(DEVICE):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    tokens = torch.randint(words, (1, 16) if is_tiny else (4, 2048), device=DEVICE)
    return model, lambda model: model(input_ids=tokens, labels=tokens).loss


def experts(is_tiny):
    """Four layers of Mixtral's kind, with eight experts of which a token takes two."""
    model, loss_of = _causal("mixtral", is_tiny, intermediate_size=32 if is_tiny else 1408)
    return model.bfloat16(), loss_of  # autocast does not cast for grouped matmuls


def float8(is_tiny):
    """Four layers of a Llama, with torchao's scaling by tensor."""
    from torchao.float8 import convert_to_float8_training

    model, loss_of = _causal("llama", is_tiny)
    model.bfloat16()  # torchao follows only CUDA's autocast
    convert_to_float8_training(model, module_filter_fn=lambda _, name: name != "lm_head")
    return model, loss_of


_RESNET = "resnet50", {"channels": (2, 2, 2, 2), "base_width": 64}
FAMILIES = {
    "ResNet-50": functools.partial(classifier, *_RESNET),
    "ResNet-50, channels last": functools.partial(
        classifier, *_RESNET, memory_format=torch.channels_last
    ),
    "EfficientNet-B0": functools.partial(
        classifier, "efficientnet_b0", {"channel_multiplier": 0.1}
    ),
    "ConvNeXt-T": functools.partial(classifier, "convnext_tiny", {"dims": (4, 8, 8, 8)}),
    "ViT-B": functools.partial(
        classifier, "vit_base_patch16_224", {"embed_dim": 16, "num_heads": 2, "img_size": 64}
    ),
    "Swin-T": functools.partial(
        classifier,
        "swin_tiny_patch4_window7_224",
        {"embed_dim": 2, "num_heads": (1, 1, 1, 1), "img_size": 64, "window_size": 2},
    ),
    "UNet": unet,
    "DiT": dit,
    "Whisper": whisper,
    "graph attention": graph_attention,
    "mixture of experts": experts,
    "float8 Llama": float8,
}
