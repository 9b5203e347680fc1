"""The installed plug-in in vLLM's own engine and layers, on the CPU: `ci/test vllm`."""

import vllm_on_cpu  # isort: skip  It sets the environment that vLLM reads as it is imported.

import json
from dataclasses import replace

import pytest
import stored
import torch
from reference import same_bits
from tiny_models import tiny_model
from transformers import AutoModelForCausalLM
from vllm import EngineArgs, SamplingParams
from vllm.config import KernelConfig, VllmConfig, set_current_vllm_config
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import (
    FusedMoEConfig,
    FusedMoEParallelConfig,
    RoutingMethodType,
)
from vllm.model_executor.layers.fused_moe.modular_kernel import FusedMoEKernel
from vllm.model_executor.layers.fused_moe.oracle import fp8
from vllm.model_executor.layers.fused_moe.prepare_finalize import (
    MoEPrepareAndFinalizeNoDPEPModular as NoExchange,
)
from vllm.model_executor.layers.fused_moe.prepare_finalize.batched import BatchedPrepareAndFinalize
from vllm.model_executor.layers.quantization.utils import quant_utils as keys
from vllm.platforms import current_platform
from vllm.plugins import load_general_plugins
from vllm.utils.argparse_utils import FlexibleArgumentParser

import moekit
import moekit.transformers
from moekit.vllm._experts import experts_for

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
EXPERTS, HIDDEN, WIDTH, TOP_K = 6, 256, 128, 2
BLOCKS = keys.kFp8Static128BlockSym, keys.kFp8Dynamic128Sym
ALONE = FusedMoEParallelConfig.make_no_parallel()
# Two roundings to E4M3, of the hidden states and of the activations.
WORST_TOKEN = 0.085

load_general_plugins()


def asking_for(backend):
    return set_current_vllm_config(VllmConfig(kernel_config=KernelConfig(moe_backend=backend)))


def select(scheme=BLOCKS, **changes):
    settings = {
        "num_experts": EXPERTS,
        "experts_per_token": TOP_K,
        "hidden_dim": HIDDEN,
        "intermediate_size": WIDTH,
        "num_local_experts": EXPERTS,
        "num_logical_experts": EXPERTS,
        "activation": MoEActivation.SILU,
        "device": "cpu",
        "routing_method": RoutingMethodType.Renormalize,
        "moe_parallel_config": ALONE,
        "in_dtype": torch.bfloat16,
        "moe_backend": "moekit",
    }
    config = FusedMoEConfig(**settings | changes)
    return config, *fp8.select_fp8_moe_backend(config, *scheme)


def silu(gate, up):
    return torch.nn.functional.silu(gate) * up


def clamped(gate, up):
    return silu(gate.clamp(max=0.5), up.clamp(-0.5, 0.5))


def gpt_oss(gate, up):
    gate = gate.clamp(max=0.5)
    return gate * torch.sigmoid(1.5 * gate) * (up.clamp(-0.5, 0.5) + 1)


OAI = {"activation": MoEActivation.SWIGLUOAI_UNINTERLEAVE, "swiglu_limit": 0.5, "swiglu_alpha": 1.5}
LAYERS = {
    "plain": {},
    "clamped": {"function": clamped, "config": {"swiglu_limit": 0.5}},
    "biases": {"function": gpt_oss, "config": OAI | {"swiglu_beta": 1.0}, "biased": True},
    "round robin": {"held": [1, 3, 5]},
    "weight on input": {"on_input": True},
}


@pytest.mark.parametrize("case", LAYERS)
def test_the_modular_kernel(case):
    with asking_for("moekit"):
        check_layer(**LAYERS[case])


def check_layer(function=silu, config=None, biased=False, held=None, on_input=False):
    local = held or list(range(EXPERTS))
    w1, w2 = (
        moekit.quantize(torch.randn(len(local), *shape) / 16, "tile")
        for shape in ((2 * WIDTH, HIDDEN), (HIDDEN, WIDTH))
    )
    b1, b2 = (biased * torch.randn(len(local), rows) / 4 for rows in (2 * WIDTH, HIDDEN))
    moe, backend, experts = select(**config or {})
    biases = {"w1_bias": b1, "w2_bias": b2} if biased else {}
    scheme = fp8.make_fp8_moe_quant_config(
        backend, w1.scales, w2.scales, None, None, block_shape=[128, 128], **biases
    )
    kernel = fp8.make_fp8_moe_kernel(scheme, moe, experts, backend)

    x = torch.randn(30, HIDDEN, dtype=torch.bfloat16)
    weights, ids = torch.rand(30, EXPERTS).topk(1 if on_input else TOP_K)
    ids[-1] = -1
    places = torch.tensor([local.index(e) if e in local else -1 for e in range(EXPERTS)]).int()
    got = kernel.apply(
        x,
        w1.codes,
        w2.codes,
        weights,
        ids.int(),
        activation=moe.activation,
        global_num_experts=EXPERTS,
        expert_map=places if held else None,
        apply_router_weight_on_input=on_input,
    )

    expected = torch.zeros(30, HIDDEN)
    inward, outward = (moekit.dequantize(w, "tile", dtype=torch.float32) for w in (w1, w2))
    for at, expert in enumerate(local):
        weight = (weights * (ids == expert)).sum(1, keepdim=True)
        rows = x.float() * (weight if on_input else 1)
        out = function(*(rows @ inward[at].T + b1[at]).chunk(2, 1)) @ outward[at].T + b2[at]
        expected += out * (weight > 0 if on_input else weight)
    assert ((got - expected).norm(dim=1) <= WORST_TOKEN * expected.norm(dim=1)).all()


@pytest.mark.parametrize("batched", [False, True])
def test_fp8_tokens_as_an_all_to_all_backend_leaves_them(monkeypatch, calls, batched):
    """vLLM's own steps round the experts run here, with moekit's quantization for its kernel."""
    values = stored.checkpoint("fp8")[1]
    w1 = moekit.quantize(torch.stack([torch.cat(three[:2]) for three in values]), "tile")
    w2 = moekit.quantize(torch.stack([three[2] for three in values]), "tile")
    for module in "batched", "no_dp_ep":
        name = f"vllm.model_executor.layers.fused_moe.prepare_finalize.{module}"
        monkeypatch.setattr(
            f"{name}.moe_kernel_quantize_input", lambda x, *_, **__: moekit.quantize(x)
        )
    with asking_for("moekit"):
        moe, backend, _ = select()
        scheme = fp8.make_fp8_moe_quant_config(
            backend, w1.scales, w2.scales, None, None, block_shape=[128, 128]
        )
        sending = "deepep_low_latency" if batched else "deepep_high_throughput"
        moe = replace(moe, moe_parallel_config=replace(SPREAD, all2all_backend=sending))
        kind = experts_for(moe)
        assert kind.is_supported_config(kind, moe, *BLOCKS, moe.activation_format) == (True, None)
        experts = kind(moe, scheme, *[32, 1] * batched)
        assert not experts.expects_unquantized_inputs
        steps = BatchedPrepareAndFinalize(32, EXPERTS, 1, 0) if batched else NoExchange()
        x, (weights, ids) = torch.randn(30, HIDDEN).bfloat16(), torch.rand(30, EXPERTS).topk(TOP_K)
        got = FusedMoEKernel(steps, experts).apply(
            x, w1.codes, w2.codes, weights, ids, moe.activation, EXPERTS, None, False
        )
    stored.assert_close("fp8", got, stored.layer(values, x, ids, weights))
    assert len(calls) == 1


SPREAD = replace(ALONE, use_ep=True, dp_size=2, ep_size=2)
DECLINED = {
    "GELU activation": {"activation": MoEActivation.GELU},
    "SWIGLUOAI activation": {"activation": MoEActivation.SWIGLUOAI},
    "beta 0.5": OAI | {"swiglu_beta": 0.5},
    "quantization scheme": {"scheme": (keys.kFp8StaticTensorSym, keys.kFp8DynamicTensorSym)},
    "LoRA": {"is_lora_enabled": True},
    "multiple of 16": {"hidden_dim": 200},
    "parallel config": {
        "moe_parallel_config": replace(SPREAD, all2all_backend="flashinfer_nvlink_one_sided")
    },
}


@pytest.mark.parametrize("reason", DECLINED)
def test_what_it_cannot_run_is_declined(reason):
    with asking_for("moekit"), pytest.raises(ValueError, match=f"(?s)moekit.*{reason}"):
        select(**DECLINED[reason])


def test_it_does_nothing_unless_asked():
    with asking_for("auto"):
        assert current_platform.get_moe_backends() == {}
        assert "moekit" not in repr(select(moe_backend="auto")[2])
    # One layer of a model, such as a draft model's, may have a backend of its own.
    with asking_for("moekit"):
        assert "moekit" not in repr(select(moe_backend="auto")[2])


def test_the_command_line_takes_both_names():
    parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
    given = parser.parse_args(["--moe-backend", "moekit", "--quantization", "moekit"])
    assert (given.moe_backend, given.quantization) == ("moekit", "moekit")


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A tiny model, as `save_pretrained` writes it with moekit's experts."""
    torch.manual_seed(0)
    floats, folder = tmp_path_factory.mktemp("floats"), tmp_path_factory.mktemp("fp8")
    # With more layers, the roundings to FP8 of two runs would add up past one layer's tolerance.
    sizes = {"hidden_size": 128, "moe_intermediate_size": 256, "num_hidden_layers": 1}
    tiny_model("qwen3_moe", exact=False, **sizes).half().save_pretrained(floats)
    model = AutoModelForCausalLM.from_pretrained(floats, experts_implementation="moekit")
    model.save_pretrained(folder)
    return folder, model


@pytest.fixture
def calls(monkeypatch):
    """The weights of each call of the layer."""
    seen = []

    def watched(hidden_states, experts, **options):
        seen.append(experts)
        assert options["workspace"] is not None
        return moekit.moe_layer(hidden_states, experts, **options)

    monkeypatch.setattr("moekit.vllm._experts.moe_layer", watched)
    return seen


def test_the_engine_serves_an_fp8_checkpoint_in_place(checkpoint, calls):
    folder, model = checkpoint
    llm = vllm_on_cpu.engine(folder, moe_backend="moekit", skip_tokenizer_init=True)
    settings = SamplingParams(temperature=0, max_tokens=8, detokenize=False)
    for prompt in [5, 9, 2, 44, 17], [8, 3]:
        (result,) = llm.generate({"prompt_token_ids": prompt}, settings)
        got = torch.cat(vllm_on_cpu.LOGITS[-8:]).float()
        # A near tie may go either way, so transformers is given vLLM's tokens.
        tokens = torch.tensor([[*prompt, *result.outputs[0].token_ids[:-1]]])
        expected = model(tokens).logits[0, -8:].float()
        assert ((got - expected).norm(dim=1) < WORST_TOKEN * expected.norm(dim=1)).all()

    (held,) = llm.apply_model(lambda theirs: theirs.model.layers[0].mlp.experts.routed_experts)
    assert calls[-1].gate.codes.data_ptr() == held.w13_weight.data_ptr()
    assert calls[-1].down[1].data_ptr() == held.w2_weight_scale_inv.data_ptr()
    assert same_bits(held.w13_weight, model.model.layers[0].mlp.experts.gate_up_proj)


@pytest.mark.parametrize(
    ("scheme", "options", "reason"),
    [
        ({"weight_block_size": None}, {"moe_backend": "moekit"}, "quantization scheme"),
        (None, {"moe_backend": "moekit"}, "have to be bfloat16"),
        (None, {"quantization": "moekit", "moe_backend": "triton"}, "cannot go with"),
        ({}, {"quantization": "moekit"}, "does not match"),
    ],
)
def test_the_engine_declines_before_it_reads_weights(checkpoint, tmp_path, scheme, options, reason):
    config = json.loads((checkpoint[0] / "config.json").read_text())
    stored = config.pop("quantization_config")
    if scheme is not None:
        config["quantization_config"] = stored | scheme
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=reason):
        vllm_on_cpu.engine(tmp_path, skip_tokenizer_init=True, **options)


@pytest.mark.network
@pytest.mark.parametrize(
    ("flag", "dtype"), [("quantization", torch.float8_e4m3fn), ("moe_backend", torch.bfloat16)]
)
def test_granite_answers(calls, flag, dtype):
    llm = vllm_on_cpu.engine(GRANITE, **{flag: "moekit"})
    question = [{"role": "user", "content": "What is the capital of France?"}]
    (result,) = llm.chat(question, SamplingParams(temperature=0, max_tokens=12))
    assert result.outputs[0].text.startswith("The capital of France is Paris.")
    assert len({experts.gate.codes.data_ptr() for experts in calls}) == 24
    assert calls[-1].gate.codes.dtype == dtype


def test_situ_is_vllms():
    from vllm.model_executor.layers.activation import SituAndMul

    gate_up = torch.randn(9, 512) * 20
    with asking_for("auto"):
        expected = SituAndMul(4.0, 25.0, compile_native=False).forward_native(gate_up)
    torch.testing.assert_close(moekit.swiglu(gate_up, activation=moekit.Situ(4, 25)), expected)
