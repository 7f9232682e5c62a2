"""usage: python -m tests.causal_families [NAME ...]

Trains each of transformers' causal families for a step, plain and fused, from a small config.
Prints a line of JSON for each, and the totals.
"""

import copy
import json
import sys
import warnings
from collections import Counter

import torch
import transformers
from torch import nn
from transformers.activations import ACT2CLS
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import tritonops
from tests.models import Untrainable, differing_gradients
from tests.support import DEVICE, is_lazy, launches

NAMES = [*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES]
# What a family's config needs besides, to be consistent at these sizes.
OWN_SETTINGS = {
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gpt_neo": {
        "attention_types": [[["global", "local"], 1]],
        "attention_layers": ["global", "local"],
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"], "num_dense_layers": 1},
    "mamba2": {"num_heads": 4},
    "reformer": {"is_decoder": True, "axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"mamba_headdim": 8, "n_mamba_heads": 8},
    "zaya": {"num_experts_per_tok": 1},
}
# In transformers 5.27, these do not build or train from a shrunk config, with no tritonops.
_UNTRAINABLE = """bailing_hybrid blt cohere_compass_text dbrx dory dots3_note gemma3n
gemma4_assistant gemma4_unified_assistant git kolibri1_1 musicgen musicgen_melody qwen4_exp
qwen4_exp_text"""
UNTRAINABLE = set(_UNTRAINABLE.split())
SIZES = {
    32: "hidden_size d_model n_embd n_embed emb_dim dim embedding_size embedding_dim embed_dim "
    "word_embed_proj_dim attention_hidden_size lru_width input_embedding_size "
    "qk_head_dim output_embedding_size hidden_size_per_layer_input kv_lora_rank q_lora_rank",
    64: "intermediate_size ffn_dim n_inner d_ff dff d_inner ffn_hidden_size decoder_ffn_dim "
    "encoder_ffn_dim moe_intermediate_size shared_expert_intermediate_size dim_ff "
    "intermediate_size_mlp shared_intermediate_size expert_ffn_hidden_size mamba_d_ssm "
    "moe_shared_expert_intermediate_size max_position_embeddings n_positions",
    2: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers "
    "num_attention_heads n_head n_heads num_heads num_key_value_heads decoder_attention_heads "
    "encoder_attention_heads num_experts_per_tok moe_topk moe_k linear_num_key_heads "
    "num_experts_per_token "
    "linear_num_heads linear_num_value_heads num_decoder_layers num_encoder_layers",
    16: "head_dim d_head v_head_dim qk_rope_head_dim qk_nope_head_dim kv_channels "
    "rel_extent linear_head_dim linear_key_head_dim "
    ""
    "linear_value_head_dim mamba_d_head mamba_head_dim global_head_dim",
    8: "rotary_dim state_size mamba_d_state ssm_state_size chunk_size mamba_chunk_size",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads "
    "mamba_num_heads",
    1: "n_group num_group topk_group n_groups mamba_n_groups first_k_dense_replace",
    96: "vocab_size unpadded_vocab_size decoder_vocab_size vocab_size_per_layer_input",
}
SIZES = {name: size for size, names in SIZES.items() for name in names.split()}
FILLED_IN = "head_dim num_key_value_heads n_routed_experts num_experts_per_tok"
ACTIVATIONS = tuple({kind[0] if isinstance(kind, tuple) else kind for kind in ACT2CLS.values()})


def shrunk(settings):
    def small(name, value):
        if name == "per_layer_config" and value:
            return {1: shrunk(value[max(value)])}
        if value is None and name in FILLED_IN.split():
            return SIZES[name]
        if isinstance(value, dict):
            return shrunk(value)
        if isinstance(value, list) and len(value) == layers:
            return [value[0], value[-1]]
        if isinstance(value, bool) or not isinstance(name, str):
            return value
        if "drop" in name and isinstance(value, float):  # our masks are not ATen's
            return 0.0
        if isinstance(value, int):
            return (
                min(value, 1)
                if name.endswith(("token_id", "_index"))
                else SIZES.get(name.removeprefix("swa_"), value)
            )
        return value

    layers = settings.get("num_hidden_layers")
    return {name: small(name, value) for name, value in settings.items()}


def build(name):
    config = transformers.AutoConfig.for_model(name)
    config = type(config).from_dict(shrunk(config.to_dict()) | OWN_SETTINGS.get(name, {}))
    config.use_cache = False
    with torch.device("meta"):
        weights = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(config)).parameters()
    if sum(weight.numel() for weight in weights) > 30e6:
        raise ValueError("it stays large")
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(DEVICE)


def step(model, tokens):
    torch.manual_seed(0)
    model.train().zero_grad()
    outputs = model(input_ids=tokens, labels=tokens.clone())
    outputs.loss.backward()
    named = model.named_parameters()
    return outputs, {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in named}


def outcome(name):
    torch.manual_seed(0)
    tokens, called = torch.randint(2, 96, (2, 16)).to(DEVICE), set()
    try:
        model = build(name)
        plain = copy.deepcopy(model)
        for path, module in plain.named_modules():
            is_norm = "Norm" in type(module).__name__ and not [*module.children()]
            if is_norm or (isinstance(module, ACTIVATIONS) and type(module) is not nn.Identity):
                module.register_forward_hook(lambda *_, path=path: called.add(path))
        expected, wanted = step(plain, tokens)
    except Exception as error:
        raise Untrainable(repr(error)[:200]) from error
    if not all(grad.isfinite().all() for grad in wanted.values()):
        raise Untrainable("its gradients are not finite")
    report = tritonops.fuse_model(model)
    with launches():
        found, grads = step(model, tokens)
    fused, left = ({key[0] for key in calls} for calls in (report.fused, report.left))
    spares_logits = is_lazy(found.logits)
    pairs = (found.loss, expected.loss), (found.logits, expected.logits)
    differing = differing_gradients(grads, wanted, 1e-4)
    return {
        "matches": not differing and all(bool((a - b).norm() <= 1e-4 * b.norm()) for a, b in pairs),
        "differing": differing,
        "norms and activations": called <= fused,
        "logits": spares_logits,
        "unfused": sorted({type(model.get_submodule(x)).__name__ for x in called - fused}),
        "partly": sorted({type(model.get_submodule(x)).__name__ for x in called & fused & left}),
    }


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    totals = Counter()
    for name in sys.argv[1:] or NAMES:
        try:
            found = outcome(name)
        except Untrainable:
            found = None
        except Exception as error:
            found = {"error": repr(error)[:300]}
        print(json.dumps([name, found]), flush=True)
        totals.update(["train"] * bool(found) + [k for k, x in (found or {}).items() if x is True])
    print(dict(totals))
