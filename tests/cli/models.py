"""Tiny models that transformers itself builds and saves, from configs in their publishers' keys."""

import copy
import json
from dataclasses import dataclass, field

import torch
from families import LAYER, VOCABULARY, matrix
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText
from twins import run_block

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

    def create(self):
        config = copy.deepcopy(self.config)
        config["model_type"] = self.known_as or config["model_type"]
        auto = AutoModelForImageTextToText if self.outer else AutoModelForCausalLM
        return auto.from_config(AutoConfig.for_model(**config), dtype=torch.float32)

    def build(self):
        torch.manual_seed(0)
        model = self.create()
        model.set_experts_implementation("eager")
        for block in blocks(model).values():
            for name, tensor in block.state_dict().items():
                # The gain takes activations past the limit of a model that has one.
                limited = {"swiglu_limit", "activation_situ_beta"} & set(self.text)
                gain = 4 if "up_proj" in name and limited else 1
                if "bias" in name:
                    tensor.copy_(torch.randn(tensor.shape) / 8)
                elif tensor.dim() == 1:
                    tensor.copy_(2 ** (2 * torch.rand(tensor.shape) - 1))
                else:
                    tensor.copy_(matrix(*tensor.shape) * gain)
        return model.eval()

    def save(self, model, folder, original_format=True):
        """In the original format, the config too is as its publisher spells it."""
        model.save_pretrained(folder, save_original_format=original_format)
        if original_format:
            (folder / "config.json").write_text(json.dumps(self.config))
        return folder

    def case(self, model, inputs):
        """What moekit is to be given for these hidden states, and what it should return."""
        return inputs, run_block(block(model), inputs)


class Split(Model):
    """The router and the experts get what they get in a run of transformers' own model."""

    def case(self, model, inputs):
        seen, moe = {}, block(model)
        router = moe.router if hasattr(moe, "router") else moe.gate
        hooks = [
            router.register_forward_pre_hook(lambda _, it: seen.update(router_states=it[0])),
            moe.experts.register_forward_hook(
                lambda _, it, out: seen.update(hidden_states=it[0], output=out.clone())
            ),
        ]
        with torch.no_grad():
            if hasattr(moe, "router"):
                model.get_decoder()(inputs_embeds=inputs["hidden_states"].float()[None])
                # Gemma's router starts with this norm, which is left to the caller.
                seen["router_states"] = torch.rms_norm(seen["router_states"], [256], eps=1e-6)
            else:
                run_block(moe, inputs)
        for hook in hooks:
            hook.remove()
        seen = {name: tensor.flatten(0, -2).contiguous() for name, tensor in seen.items()}
        return seen, seen.pop("output")


def situ(gate_up):
    """vLLM's `SituAndMul`, with which `ci/test vllm` compares moekit directly."""
    gate, up = gate_up.chunk(2, -1)
    return 4 * torch.tanh(gate / 4) * torch.sigmoid(gate) * 25 * torch.tanh(up / 25)


class KimiK3(Model):
    """transformers lacks it, so this is its Kimi Linear, changed as vLLM's model code has it."""

    def create(self):
        model = Model(self.text | {"hidden_act": "silu"}).create()
        latent = copy.deepcopy(model.config)
        latent.hidden_size, latent._experts_implementation = 128, "eager"
        for moe in blocks(model).values():
            moe.experts = type(moe.experts)(latent)
            moe.routed_expert_down_proj = torch.nn.Linear(256, 128, bias=False)
            moe.routed_expert_norm = torch.nn.RMSNorm(128)
            moe.routed_expert_up_proj = torch.nn.Linear(128, 256, bias=False)
        return model

    def case(self, model, inputs):
        moe, states = block(model), inputs["hidden_states"].float()
        with torch.no_grad():
            _, weights, ids = moe.gate(states)
            latent = moe.routed_expert_down_proj(states)
            # transformers' experts call the activation with the gate alone.
            activated = situ(torch.einsum("tkoi,ti->tko", moe.experts.gate_up_proj[ids], latent))
            out = torch.einsum("tkoi,tki,tk->to", moe.experts.down_proj[ids], activated, weights)
        return {"hidden_states": latent, "router_states": states}, out

    def save(self, model, folder, original_format=True):
        super().save(model, folder, original_format)
        config = {"model_type": "kimi_k3", "text_config": self.config}
        (folder / "config.json").write_text(json.dumps(config))
        return folder


def blocks(model):
    """The MoE block of each layer that has one. In Gemma, that is the layer itself."""
    decoder = model.get_decoder()
    layers = enumerate(getattr(decoder, "model", decoder).layers)
    modules = [(index, it) for index, layer in layers for it in (layer, *layer.children())]
    return {index: module for index, module in modules if hasattr(module, "experts")}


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
    kind = Split if changes.get("moe_latent_size") else Model
    return kind({key: value for key, value in (text | changes).items() if value is not None})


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
KIMI_LINEAR = (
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
)
GEMMA = {
    "model_type": "gemma4_text",
    "enable_moe_block": True,
    "num_experts": 8,
    "top_k_experts": 3,
    "moe_intermediate_size": 192,
    "intermediate_size": 64,
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size_per_layer_input": 0,
    "global_head_dim": 32,
}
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
    "kimi-linear": Model(KIMI_LINEAR),
    "kimi-k3": KimiK3(
        KIMI_LINEAR
        | {
            "hidden_act": "situ",
            "activation_situ_beta": 4.0,
            "activation_situ_linear_beta": 25.0,
            "routed_expert_hidden_size": 128,
            "latent_moe_use_norm": True,
            "moe_renormalize": True,
            "routed_scaling_factor": 1.0,
        }
    ),
    "gemma-4": Split(GEMMA, {"model_type": "gemma4"}),
    "nemotron-3-super": nemotron(moe_latent_size=128),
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
    "step-3.7-limits": step(swiglu_limits=[0, 0.5, 0], swiglu_limits_shared=[0, 1.25, 0]),
    "step-3.7-routed-limit": step(swiglu_limits=[0, 0.5, 0]),
    "ernie-4.5": ernie(),
    "ernie-4.5-unshared": ernie(
        moe_num_shared_experts=0, moe_layer_end_index=-1, moe_layer_interval=2
    ),
    "hunyuan": hunyuan(),
}
