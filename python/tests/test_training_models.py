"""Training transformers models, against the same models on transformers' own experts."""

import copy

import peft
import pytest
import torch
from reference import same_bits
from tiny_models import MODELS, VOCABULARY, tiny_model

from moekit.transformers import replace_moe_blocks

# A gradient passes through about five roundings to E4M3 in each of two layers, of up to 3.6% each.
NOISE = 0.036 * 10**0.5


def pair(model_type, **settings):
    theirs = tiny_model(model_type, **settings).train()
    theirs.set_experts_implementation("eager")
    return copy.deepcopy(theirs), theirs


def gradients(model, **options):
    tokens = torch.arange(2, 98).view(2, -1) * 7 % VOCABULARY
    model.zero_grad()
    model(tokens, labels=tokens, use_cache=False, **options).loss.backward()
    return {name: it.grad for name, it in model.named_parameters() if it.grad is not None}


def assert_close(ours, theirs, *parts):
    """Compares all parameters whose names have each part, together."""
    for part in parts:
        names = [name for name in ours if part in name]
        a, b = (torch.cat([it[name].flatten() for name in names]) for it in (ours, theirs))
        assert (a - b).norm() < NOISE * b.norm(), part


def router_of(model_type):
    return {"granitemoe": "router.", "gpt_oss": "router."}.get(model_type, "mlp.gate.")


# With a limit of 1.5, rounding would move many values across it.
SMOOTH = {"deepseek_v4": {"swiglu_limit": 10.0}}


@pytest.mark.parametrize("model_type", MODELS)
def test_gradients_pass_through_replaced_blocks(model_type):
    ours, theirs = pair(model_type, num_hidden_layers=2, **SMOOTH.get(model_type, {}))
    replace_moe_blocks(ours, "bf16")
    assert_close(gradients(ours), gradients(theirs), "embed", "self_attn", router_of(model_type))


def only_last_layer_routes(model_type):
    """After any rounding in one layer, a second router would choose otherwise for some tokens."""
    settings = {"num_hidden_layers": 1} if model_type != "deepseek_v3" else {}
    return pair(model_type, **settings)


@pytest.mark.parametrize("model_type", ["mixtral", "granitemoe", "deepseek_v3", "gpt_oss"])
def test_float_experts_are_trained(model_type):
    ours, theirs = only_last_layer_routes(model_type)
    ours.set_experts_implementation("moekit")
    ours, theirs = gradients(ours), gradients(theirs)
    assert set(ours) == set(theirs)
    assert_close(
        ours, theirs, "embed", router_of(model_type), *(it for it in ours if ".experts" in it)
    )


@pytest.mark.parametrize("frozen", [False, True])
def test_the_balancing_loss_reaches_the_router(frozen):
    ours, theirs = pair("mixtral", num_hidden_layers=1, router_aux_loss_coef=100.0)
    replace_moe_blocks(ours) if frozen else ours.set_experts_implementation("moekit")
    name, without = "model.layers.0.mlp.gate.weight", gradients(ours)
    ours, theirs = (gradients(it, output_router_logits=True)[name] for it in (ours, theirs))
    assert (ours - theirs).norm() < 0.01 * (ours - without[name]).norm()


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_lora_on_the_experts(model_type):
    ours, theirs = only_last_layer_routes(model_type)
    ours.set_experts_implementation("moekit")
    targets = ["experts.gate_up_proj", "experts.down_proj"]
    config = peft.LoraConfig(target_modules=[], target_parameters=targets, init_lora_weights=False)
    ours, theirs = (peft.get_peft_model(it, copy.deepcopy(config)) for it in (ours, theirs))
    theirs.load_state_dict(ours.state_dict())
    for _ in range(2):
        assert_close(gradients(ours), gradients(theirs), "lora_A", "lora_B")
        for model in (ours, theirs):
            for name, parameter in model.named_parameters():
                parameter.data *= -2 if "lora_B" in name else 1


def test_checkpointing_and_compiling_keep_the_gradients():
    model, _ = pair("mixtral", num_hidden_layers=1)
    model.set_experts_implementation("moekit")
    plain = gradients(model)
    model.gradient_checkpointing_enable()
    assert all(map(same_bits, gradients(model).values(), plain.values()))
    model.gradient_checkpointing_disable()
    torch.compiler.reset()
    model.model.layers[0].mlp.compile(backend="aot_eager")
    torch.testing.assert_close(gradients(model), plain)


def test_autocast():
    ours, theirs = pair("mixtral", num_hidden_layers=1)
    ours.set_experts_implementation("moekit")
    with torch.autocast("cpu"):
        assert_close(gradients(ours), gradients(theirs), "gate_up_proj", "down_proj", "embed")
