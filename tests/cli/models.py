"""Tiny models that transformers itself builds and saves, from configs in their publishers' keys."""

import copy
import json
from dataclasses import dataclass, field

import torch
from families import LAYER, VOCABULARY, matrix
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

COMMON = {
    "hidden_size": 256,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": VOCABULARY,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
LLAMA_VISION = {
    "num_hidden_layers": 1,
    "vision_output_dim": 32,
    "projector_input_dim": 32,
    "projector_output_dim": 32,
}
LATENT_ATTENTION = {"q_lora_rank": 16, "kv_lora_rank": 16}


@dataclass
class Model:
    text: dict
    # The rest of a multimodal model's config.
    outer: dict = field(default_factory=dict)
    # transformers' name for the model, if it has another.
    known_as: str | None = None

    @property
    def config(self):
        text = COMMON | self.text
        return self.outer | {"text_config": text} if self.outer else text

    def build(self):
        config = copy.deepcopy(self.config)
        config["model_type"] = self.known_as or config["model_type"]
        torch.manual_seed(0)
        auto = AutoModelForImageTextToText if self.outer else AutoModelForCausalLM
        model = auto.from_config(AutoConfig.for_model(**config), dtype=torch.float32)
        model.set_experts_implementation("eager")
        for block in blocks(model).values():
            for name, tensor in block.state_dict().items():
                # The gain takes activations past the limit of a model that has one.
                gain = 4 if "up_proj" in name and "swiglu_limit" in self.text else 1
                bias = "bias" in name
                tensor.copy_(
                    torch.randn(tensor.shape) / 8 if bias else matrix(*tensor.shape) * gain
                )
        return model.eval()

    def save(self, model, folder, original_format=True):
        """In the original format, the config too is as its publisher spells it."""
        model.save_pretrained(folder, save_original_format=original_format)
        if original_format:
            (folder / "config.json").write_text(json.dumps(self.config))
        return folder


def blocks(model):
    """The MoE block of each layer that has one."""
    decoder = model.get_decoder()
    layers = enumerate(getattr(decoder, "model", decoder).layers)
    children = [(index, child) for index, layer in layers for child in layer.children()]
    return {index: child for index, child in children if hasattr(child, "experts")}


def block(model):
    return blocks(model)[LAYER]


QWEN3 = {
    "model_type": "qwen3_moe",
    "num_experts": 8,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 384,
    "intermediate_size": 64,
    "norm_topk_prob": True,
}
MINIMAX = {
    "num_local_experts": 8,
    "num_experts_per_tok": 3,
    "intermediate_size": 192,
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
}
MINIMAX_M3 = MINIMAX | {
    "hidden_act": "swigluoai",
    "moe_layer_freq": [0, 1, 1],
    "dense_intermediate_size": 64,
    "shared_intermediate_size": 96,
    "n_shared_experts": 1,
    "routed_scaling_factor": 2.0,
    "swiglu_alpha": 1.702,
    "swiglu_limit": 7.0,
    "rotary_dim": 16,
}
SIGMOID = {
    "moe_intermediate_size": 192,
    "intermediate_size": 64,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "topk_group": 1,
}
DEEPSEEK = SIGMOID | {"n_routed_experts": 8, "num_experts_per_tok": 3, "n_group": 1}


def qwen3_vl(**changes):
    vision = VISION | {"depth": 1, "num_heads": 2, "deepstack_visual_indexes": []}
    text = QWEN3 | {"model_type": "qwen3_vl_moe_text"} | changes
    return Model(text, {"model_type": "qwen3_vl_moe", "vision_config": vision})


def step(**changes):
    text = {
        "model_type": "step3p5",
        "moe_num_experts": 8,
        "moe_top_k": 3,
        "moe_intermediate_size": 192,
        "intermediate_size": 64,
        "share_expert_dim": 96,
        "moe_layers_enum": "1,2",
        "moe_router_scaling_factor": 3.0,
        "use_moe_router_bias": True,
        "swiglu_limits": [0.0, 0.0, 0.0],
        "sliding_window": 16,
    }
    vision = VISION | {"num_hidden_layers": 1}
    return Model(text | changes, {"model_type": "step3p7", "vision_config": vision})


def ernie(**changes):
    text = {
        "model_type": "ernie4_5_moe",
        "moe_num_experts": 8,
        "moe_k": 3,
        "moe_intermediate_size": 192,
        "intermediate_size": 64,
        "moe_num_shared_experts": 2,
        "moe_layer_start_index": 1,
        "moe_layer_end_index": 1,
        "use_bias": False,
    }
    return Model(text | changes)


def nemotron(**changes):
    text = DEEPSEEK | {
        "model_type": "nemotron_h",
        "hybrid_override_pattern": "*E-",
        "mlp_hidden_act": "relu2",
        "n_shared_experts": 1,
        "moe_shared_expert_intermediate_size": 384,
        "routed_scaling_factor": 2.5,
    }
    return Model({key: value for key, value in (text | changes).items() if value is not None})


def hunyuan(**changes):
    text = {
        "model_type": "hunyuan_v1_moe",
        "num_experts": 8,
        "moe_topk": [2, 3, 4],
        "intermediate_size": 192,
        "moe_intermediate_size": [192] * 3,
        "num_shared_expert": [1] * 3,
    }
    return Model(text | changes)


GATED = QWEN3 | {"shared_expert_intermediate_size": 96}
LINEAR_ATTENTION = {"linear_num_key_heads": 2, "linear_num_value_heads": 2}
MODELS = {
    "qwen2": Model(GATED | {"model_type": "qwen2_moe", "norm_topk_prob": False}),
    "qwen3-next": Model(GATED | LINEAR_ATTENTION | {"model_type": "qwen3_next"}),
    "qwen3.5": Model(
        GATED | LINEAR_ATTENTION | {"model_type": "qwen3_5_moe_text", "norm_topk_prob": None},
        {"model_type": "qwen3_5_moe", "vision_config": VISION | {"depth": 1, "num_heads": 2}},
    ),
    "olmoe": Model(
        {"model_type": "olmoe", "num_experts": 8, "num_experts_per_tok": 3, "intermediate_size": 96}
    ),
    # It renormalizes whatever the key says.
    "qwen3-vl": qwen3_vl(norm_topk_prob=False),
    "minimax-m2": Model(MINIMAX | {"model_type": "minimax_m2", "shared_intermediate_size": 0}),
    "minimax-m3": Model(
        MINIMAX_M3 | {"model_type": "minimax_m3_vl_text"},
        {
            "model_type": "minimax_m3_vl",
            "vision_config": VISION | {"num_hidden_layers": 1},
            "projector_hidden_size": 32,
        },
    ),
    "minimax-m3-text": Model(
        MINIMAX_M3 | {"model_type": "minimax_m3"}, known_as="minimax_m3_vl_text"
    ),
    "mimo-v2": Model(
        DEEPSEEK
        | {
            "model_type": "mimo_v2_flash",
            "moe_layer_freq": [0, 1, 1],
            "num_key_value_heads": 1,
            "n_shared_experts": None,
            "routed_scaling_factor": None,
        }
    ),
    "kimi-k2.5": Model(
        DEEPSEEK
        | LATENT_ATTENTION
        | {
            "model_type": "kimi_k2",
            "first_k_dense_replace": 1,
            "n_shared_experts": 1,
            "routed_scaling_factor": 2.827,
        },
        {"model_type": "kimi_k25", "vision_config": VISION | {"num_hidden_layers": 1}},
    ),
    "kimi-linear": Model(
        SIGMOID
        | LATENT_ATTENTION
        | {
            "model_type": "kimi_linear",
            "num_experts": 8,
            "num_experts_per_token": 3,
            "num_expert_group": 2,
            "num_shared_experts": 2,
            "moe_renormalize": False,
            "routed_scaling_factor": 2.446,
            "linear_num_heads": 2,
        }
    ),
    "nemotron-3-nano": nemotron(),
    "nemotron-3.5": nemotron(
        hybrid_override_pattern=None, layers_block_type=["attention", "moe", "mlp"]
    ),
    "llama-4": Model(
        {
            "model_type": "llama4_text",
            "num_local_experts": 8,
            "num_experts_per_tok": 1,
            "intermediate_size": 192,
            "intermediate_size_mlp": 64,
            "interleave_moe_layer_step": 2,
        },
        {"model_type": "llama4", "vision_config": VISION | LLAMA_VISION},
    ),
    "step-3.7": step(),
    "ernie-4.5": ernie(),
    "ernie-4.5-unshared": ernie(
        moe_num_shared_experts=0, moe_layer_end_index=-1, moe_layer_interval=2
    ),
    "hunyuan": hunyuan(),
}
