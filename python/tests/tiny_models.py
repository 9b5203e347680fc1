"""Small random transformers models, and single blocks."""

import importlib
import inspect
from collections import defaultdict
from types import SimpleNamespace

import torch
from transformers import AutoConfig, AutoModelForCausalLM

HIDDEN, WIDTH, EXPERTS, TOP_K, VOCABULARY = 96, 160, 8, 3, 64

_MLA = {
    "q_lora_rank": 16,
    "kv_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "v_head_dim": 8,
}
_DEEPSEEK = {"n_routed_experts": EXPERTS, "moe_intermediate_size": WIDTH, "n_shared_experts": 1}
_V3 = _DEEPSEEK | {"n_group": 4, "topk_group": 2, "first_k_dense_replace": 1}
_QWEN = {"num_experts": EXPERTS, "moe_intermediate_size": WIDTH}
MODELS = {
    "granitemoe": {"num_local_experts": EXPERTS},
    "mixtral": {"num_local_experts": EXPERTS},
    "qwen3_moe": _QWEN,
    "deepseek_v3": _V3 | _MLA | {"n_shared_experts": 2},
    "glm4_moe": _V3 | {"routed_scaling_factor": 1.5},
    "deepseek_v4": _DEEPSEEK
    | {"mlp_layer_types": ["hash_moe", "moe"], "swiglu_limit": 1.5, "num_key_value_heads": 1}
    | {"q_lora_rank": 16, "o_lora_rank": 16, "o_groups": 2, "index_n_heads": 2, "head_dim": 64},
    "gpt_oss": {"num_local_experts": EXPERTS},
    "qwen2_moe": _QWEN | {"shared_expert_intermediate_size": 32},
}


def tiny_model(model_type, exact=True, **settings):
    common = {
        "hidden_size": HIDDEN,
        "intermediate_size": WIDTH,
        "num_experts_per_tok": TOP_K,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "vocab_size": VOCABULARY,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": None,
    }
    config = AutoConfig.for_model(model_type, **common | MODELS[model_type] | settings)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).eval()
    for name in block_names(model):
        randomize(model.get_submodule(name), exact)
    return model


def block_names(model):
    names = (name for name, _ in model.named_modules() if name.endswith(".experts"))
    return [name.removesuffix(".experts") for name in names]


def tiny_block(model_type, class_name, **changes):
    """Blocks only read attributes of their config, so this has every spelling of each."""
    module = importlib.import_module(f"transformers.models.{model_type}.modeling_{model_type}")
    spellings = {
        "hidden_size": HIDDEN,
        "intermediate_size moe_intermediate_size": WIDTH,
        "shared_expert_intermediate_size shared_intermediate_size": 32,
        "moe_shared_expert_intermediate_size": 32,
        "num_experts num_local_experts n_routed_experts moe_num_experts": EXPERTS,
        "num_experts_per_tok moe_topk moe_k": TOP_K,
        "n_shared_experts num_shared_experts moe_num_shared_experts": 1,
        "n_group": 4,
        "topk_group": 2,
        "routed_scaling_factor": 2.5,
        "norm_topk_prob": False,
        "hidden_act": "silu",
        "scoring_func": "sqrtsoftplus",
        "swiglu_limit": 1.5,
        "swiglu_limits swiglu_limits_shared": None,
        "swiglu_alpha": 1.25,
        "mlp_bias use_bias limit_after_act": False,
        "router_jitter_noise input_jitter_noise": 0.0,
        "vocab_size": VOCABULARY,
        "mlp_layer_types": defaultdict(lambda: "moe"),
        "_experts_implementation": "eager",
    }
    settings = {key: value for keys, value in spellings.items() for key in keys.split()}
    kind, config = getattr(module, class_name), SimpleNamespace(**settings | changes)
    layer = {"layer_idx": 0} if "layer_idx" in inspect.signature(kind).parameters else {}
    return randomize(kind(config, **layer).eval())


@torch.no_grad()
def randomize(block, exact=True):
    """`exact` experts have weights that every format holds, so one tolerance suits all formats."""
    for name, tensor in block.state_dict(keep_vars=True).items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(len(tensor), EXPERTS).topk(TOP_K).indices)
        elif "bias" in name:
            tensor.normal_(std=0.25)
        elif exact and "proj" in name:
            tensor.copy_(torch.randint(-1, 2, tensor.shape) / 8)
        else:
            tensor.normal_(std=HIDDEN**-0.5)
    return block


def run_block(block, x, input_ids=None):
    takes_ids = "input_ids" in inspect.signature(block.forward).parameters
    with torch.no_grad():
        output = block(x, input_ids=input_ids) if takes_ids else block(x)
    return output[0] if isinstance(output, tuple) else output
