"""Tiny checkpoints in the layouts that models are released in.

Each has a float twin with the same tensor names. transformers loads the twin, so what a name means
(which half is the gate, which bias is which) is decided by transformers and not here.
"""

import itertools
import json
from dataclasses import dataclass, field
from functools import partial

import torch
from quantizers import fp8, mxfp4
from safetensors.torch import save_file

LAYER = 1
VOCABULARY = 64
E8M0 = torch.float8_e8m0fnu
NAMED = ("gate_proj", "up_proj", "down_proj")
NUMBERED = ("w1", "w3", "w2")
BLOCK_FP8 = {
    "quant_method": "fp8",
    "fmt": "e4m3",
    "activation_scheme": "dynamic",
    "weight_block_size": [128, 128],
}
QUARK_WEIGHT = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}
QUARK = {"quant_method": "quark", "global_quant_config": {"weight": QUARK_WEIGHT}}


@dataclass
class Tiny:
    config: dict
    prefix: str
    tensors: dict = field(default_factory=dict)
    twin: dict = field(default_factory=dict)

    @property
    def hidden(self):
        return self.config["hidden_size"]

    def add(self, name, stored, meaning=None):
        self.tensors[self.prefix + name] = stored
        self.twin[self.prefix + name] = stored if meaning is None else meaning

    def linear(self, name, weight, quantize=None, scale="weight_scale_inv"):
        if quantize is None:
            self.add(f"{name}.weight", weight.bfloat16())
        else:
            *parts, values = quantize(weight)
            parts = parts[0] if len(parts) == 1 else {"weight": parts[0], scale: parts[1]}
            self.tensors |= {f"{self.prefix}{name}.{part}": it for part, it in parts.items()}
            self.twin[f"{self.prefix}{name}.weight"] = values

    def expert(self, name, projections, width, gain=1.0, **storage):
        gate, up, down = (f"{name}.{projection}" for projection in projections)
        self.linear(gate, matrix(width, self.hidden) * gain, **storage)
        self.linear(up, matrix(width, self.hidden) * gain, **storage)
        self.linear(down, matrix(self.hidden, width), **storage)

    def experts(self, count, projections, width, **options):
        for index in range(count):
            self.expert(f"experts.{index}", projections, width, **options)

    def save(self, folder, shards=1):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "config.json").write_text(json.dumps(self.config, indent=2))
        if shards == 1:
            save_file(self.tensors, folder / "model.safetensors", {"format": "pt"})
            return folder
        # Dealt out in turn, so that weights and their scales land in different shards.
        files = [f"model-{n + 1:05}-of-{shards:05}.safetensors" for n in range(shards)]
        places = {name: files[n % shards] for n, name in enumerate(sorted(self.tensors))}
        for file in files:
            part = {name: self.tensors[name] for name in places if places[name] == file}
            save_file(part, folder / file, {"format": "pt"})
        index = {"metadata": {}, "weight_map": places}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        return folder


def matrix(*shape):
    return torch.randn(shape) / shape[-1] ** 0.5


def start(model_type, block="mlp", root="model.", hidden=256, layer=LAYER, **config):
    torch.manual_seed(0)
    common = {
        "model_type": model_type,
        "hidden_size": hidden,
        "hidden_act": "silu",
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 2,
        "vocab_size": VOCABULARY,
        "pad_token_id": 0,
    }
    return Tiny(common | config, f"{root}layers.{layer}.{block}.")


def granite(hidden=256, width=192, experts=8):
    sizes = {"num_local_experts": experts, "num_experts_per_tok": 2, "intermediate_size": width}
    tiny = start("granitemoe", "block_sparse_moe", hidden=hidden, **sizes)
    tiny.linear("router.layer", matrix(experts, hidden))
    tiny.linear("input_linear", matrix(experts, 2 * width, hidden))
    tiny.linear("output_linear", matrix(experts, hidden, width))
    return tiny


def mixtral():
    sizes = {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 384}
    tiny = start("mixtral", "block_sparse_moe", **sizes)
    tiny.linear("gate", matrix(8, tiny.hidden))
    tiny.experts(8, NUMBERED, 384)
    return tiny


def qwen3(quantize=fp8, hidden=256, **config):
    sizes = {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 192}
    released = {"intermediate_size": 64, "norm_topk_prob": True, "quantization_config": BLOCK_FP8}
    tiny = start("qwen3_moe", hidden=hidden, **sizes | released | config)
    tiny.linear("gate", matrix(8, hidden))
    tiny.experts(8, NAMED, 192, quantize=quantize)
    return tiny


def qwen2():
    tiny = qwen3(shared_expert_intermediate_size=64)
    tiny.config["model_type"] = "qwen2_moe"
    tiny.expert("shared_expert", NAMED, 64, quantize=fp8)
    tiny.linear("shared_expert_gate", matrix(1, tiny.hidden))
    return tiny


def llama4():
    sizes = {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 192}
    tiny = start("llama4_text", "feed_forward", **sizes)
    tiny.linear("router", matrix(8, tiny.hidden))
    tiny.add("experts.gate_up_proj", matrix(8, 384, tiny.hidden).mT.contiguous().bfloat16())
    tiny.add("experts.down_proj", matrix(8, tiny.hidden, 192).mT.contiguous().bfloat16())
    tiny.expert("shared_expert", NAMED, 192)
    return tiny


def deepseek_v3(model_type="deepseek_v3", routed=None, shared=None, **config):
    released = {
        "n_routed_experts": 16,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 192,
        "intermediate_size": 64,
        "n_shared_experts": 1,
        "n_group": 4,
        "topk_group": 2,
        "first_k_dense_replace": 1,
        "routed_scaling_factor": 2.5,
        "norm_topk_prob": True,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
        "quantization_config": BLOCK_FP8,
    }
    tiny = start(model_type, **released | config)
    tiny.linear("gate", matrix(16, tiny.hidden))
    tiny.add("gate.e_score_correction_bias", torch.randn(16) / 4 - 1)
    tiny.experts(16, NAMED, 192, **routed or {"quantize": fp8})
    width = 192 * tiny.config["n_shared_experts"]
    tiny.expert("shared_experts", NAMED, width, **shared or {"quantize": fp8})
    return tiny


def quark(excluded=(), code_dtype=torch.uint8):
    storage = {"quantize": partial(mxfp4, code_dtype=code_dtype), "scale": "weight_scale"}
    exclude = ["*mlp.gate"] + [f"*.{name}.*" for name in excluded]
    scheme = QUARK | {"exclude": exclude}
    tiny = deepseek_v3(routed=storage, shared=storage, quantization_config=scheme)
    for name in excluded:
        tiny.expert(name, NAMED, 192)
        for projection in NAMED:
            del tiny.tensors[f"{tiny.prefix}{name}.{projection}.weight_scale"]
    return tiny


def quark_gpt_oss():
    """Quark splits the stacks by expert, and leaves gate and up interleaved."""
    tiny = gpt_oss()
    tiny.config["quantization_config"] = QUARK
    parts = {"blocks": "weight", "scales": "weight_scale", "bias": "bias"}
    for projection, (old, new) in itertools.product(["gate_up_proj", "down_proj"], parts.items()):
        for index, part in enumerate(tiny.tensors.pop(f"{tiny.prefix}experts.{projection}_{old}")):
            part = part.flatten(1) if old == "blocks" else part
            tiny.tensors[f"{tiny.prefix}experts.{index}.{projection}.{new}"] = part.clone()
    return tiny


def deepseek_v4(hashed=False):
    config = {
        "n_routed_experts": 8,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 192,
        "n_shared_experts": 1,
        "num_hash_layers": 2 if hashed else 1,
        "routed_scaling_factor": 1.5,
        "scoring_func": "sqrtsoftplus",
        "swiglu_limit": 10.0,
        "expert_dtype": "fp4",
        "quantization_config": BLOCK_FP8 | {"scale_fmt": "ue8m0"},
    }
    tiny = start("deepseek_v4", "ffn", root="", **config)
    tiny.linear("gate", matrix(8, tiny.hidden))
    if hashed:
        tiny.add("gate.tid2eid", torch.rand(VOCABULARY, 8).topk(3).indices.contiguous())
    else:
        tiny.add("gate.bias", torch.randn(8) / 4)
    # The gain makes a fifth of the activations reach the limit.
    storage = {"gain": 8.0, "scale": "scale"}
    routed = partial(mxfp4, code_dtype=torch.int8, scale_dtype=E8M0)
    tiny.experts(8, NUMBERED, 192, quantize=routed, **storage)
    tiny.expert("shared_experts", NUMBERED, 192, quantize=partial(fp8, scale_dtype=E8M0), **storage)
    return tiny


def gpt_oss(size=320, experts=8, packed=True):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    config = {"num_local_experts": experts, "num_experts_per_tok": 2, "intermediate_size": size}
    if packed:
        config["quantization_config"] = {"quant_method": "mxfp4"}
    tiny = start("gpt_oss", hidden=size, swiglu_limit=7.0, **config)
    tiny.linear("router", matrix(experts, size))
    tiny.add("router.bias", torch.randn(experts).bfloat16())
    for name, rows, gain in [("gate_up_proj", 2 * size, 5.0), ("down_proj", size, 1.0)]:
        name, weight = f"experts.{name}", matrix(experts * rows, size) * gain
        tiny.add(f"{name}_bias", (torch.randn(experts, rows) * 3).bfloat16())
        if not packed:
            tiny.add(name, weight.view(experts, rows, size).mT.contiguous().bfloat16())
            continue
        codes, scales, _ = mxfp4(weight)
        codes, scales = codes.view(experts, rows, -1, 16), scales.view(experts, rows, -1)
        tiny.tensors |= {
            f"{tiny.prefix}{name}_blocks": codes,
            f"{tiny.prefix}{name}_scales": scales,
        }
        tiny.twin[tiny.prefix + name] = convert_moe_packed_tensors(codes, scales)
    return tiny


ONE_GROUP = {"n_group": 1, "topk_group": 1}
MXFP8 = {"quant_method": "mxfp8", "weight_block_size": [1, 32]}
RELEASED = {
    "granite": granite,
    "mixtral": mixtral,
    "llama-4": llama4,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3-bf16-scales": lambda: qwen3(partial(fp8, scale_dtype=torch.bfloat16), hidden=320),
    "qwen3-f16-scales": lambda: qwen3(partial(fp8, scale_dtype=torch.float16)),
    "qwen3-e8m0-scales": lambda: qwen3(partial(fp8, scale_dtype=E8M0)),
    "qwen3-unnormalized": lambda: qwen3(norm_topk_prob=False),
    "qwen3-mxfp8": lambda: qwen3(
        partial(fp8, block=(1, 32), scale_dtype=torch.uint8), quantization_config=MXFP8
    ),
    "deepseek-v3": deepseek_v3,
    "deepseek-v3-two-shared": lambda: deepseek_v3(n_shared_experts=2),
    "deepseek-v3.2": lambda: deepseek_v3("deepseek_v32"),
    "kimi-k2": lambda: deepseek_v3("kimi_k2", routed_scaling_factor=2.827, **ONE_GROUP),
    "glm-4.5": lambda: deepseek_v3("glm4_moe", **ONE_GROUP),
    "glm-4.7-flash": lambda: deepseek_v3("glm4_moe_lite", **ONE_GROUP),
    "glm-5": lambda: deepseek_v3("glm_moe_dsa", **ONE_GROUP),
    "deepseek-v4": deepseek_v4,
    "deepseek-v4-hashed": lambda: deepseek_v4(hashed=True),
    "gpt-oss": gpt_oss,
    "gpt-oss-2880": lambda: gpt_oss(size=2880, experts=2),
    "gpt-oss-bf16": lambda: gpt_oss(packed=False),
    "quark": quark,
    "quark-f4": lambda: quark(code_dtype=torch.float4_e2m1fn_x2),
    "quark-exclusions": lambda: quark(excluded=["shared_experts", "experts.3"]),
    "quark-gpt-oss": quark_gpt_oss,
}
