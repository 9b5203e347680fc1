"""The installed plug-in in SGLang's own MoE layer, on the CPU and on any GPU: `ci/test sglang`."""

import argparse
import subprocess
import sys
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import stored
import torch
from sglang.srt import runtime_context
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.layers.quantization import get_quantization_config
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs
from stored import EXPERTS, HIDDEN, TOP_K, WIDTH, silu

import moekit

BLOCKS = stored.CONFIGS["fp8"]
NAMES = {"gptq": "gptq_marlin", "awq": "awq_marlin", "modelopt": "modelopt_fp4"}
ONE_RANK = {"moe_ep_size": 1, "moe_ep_rank": 0, "moe_tp_size": 1, "moe_tp_rank": 0}

load_plugins()


@pytest.fixture(autouse=True)
def any_device_for_awq(monkeypatch):
    """Its config asks the GPU whether Marlin could run the dense layers, and there are none."""
    name = "sglang.srt.layers.quantization.awq.awq.verify_marlin_supported"
    monkeypatch.setattr(name, lambda *arguments, **options: None)


@contextmanager
def server(backend="moekit", **arguments):
    given = ServerArgs(model_path="dummy", moe_runner_backend=backend, **arguments)
    runtime_context.publish(given, role="scheduler")
    with runtime_context.get_parallel().override(**ONE_RANK, tp_group=None):
        initialize_moe_config()
        yield


def build(scheme=BLOCKS, **changes):
    name = scheme and NAMES.get(scheme["quant_method"], scheme["quant_method"])
    settings = {
        "num_experts": EXPERTS,
        "hidden_size": HIDDEN,
        "intermediate_size": WIDTH,
        "layer_id": 0,
        "top_k": TOP_K,
        "params_dtype": torch.bfloat16,
        "quant_config": scheme and get_quantization_config(name).from_config(dict(scheme)),
        "prefix": "mlp.experts",
    }
    return FusedMoE(**settings | changes)


def clamped(gate, up):
    return silu(gate.clamp(max=0.5), up.clamp(-0.5, 0.5))


def gpt_oss(gate, up):
    gate = gate.clamp(max=0.5)
    return gate * torch.sigmoid(1.5 * gate) * (up.clamp(-0.5, 0.5) + 1)


OAI = {"gemm1_alpha": 1.5, "gemm1_clamp_limit": 0.5}
LAYERS = {
    "plain": (silu, {}),
    "scaled": (silu, {"routed_scaling_factor": 2.5}),
    "clamped": (clamped, {"swiglu_limit": 0.5}),
    "as in gpt-oss": (gpt_oss, OAI | {"gate_up_interleaved": False}),
}


def batch(tokens):
    weights, ids = torch.rand(tokens, EXPERTS).topk(TOP_K)
    # Such are the ids of other ranks' experts.
    ids[25:30, 0] = -1
    return torch.randn(tokens, HIDDEN, dtype=torch.bfloat16), ids.int(), weights


def loaded(kind, tensors, **settings):
    """Returns SGLang's layer, and a function that runs it."""
    layer = build(stored.CONFIGS[kind], **settings)
    for (expert, projection, part), tensor in tensors.items():
        name = f"{'w2' if projection == 'down_proj' else 'w13'}_{part}"
        held, shard = getattr(layer, name), stored.SHARDS[projection]
        held.weight_loader(held, tensor, f"experts.{name}", shard_id=shard, expert_id=expert)
    layer.quant_method.process_weights_after_loading(layer)
    return layer, lambda x, ids, weights: layer(x.clone(), StandardTopKOutput(weights, ids, None))


@pytest.mark.parametrize(
    ("kind", "case"),
    [("fp8", case) for case in LAYERS] + [(kind, "scaled") for kind in list(stored.CONFIGS)[1:]],
)
def test_the_layer_runs_on_its_own_weights(device, kind, case):
    (function, settings), (tensors, values) = LAYERS[case], stored.checkpoint(kind)
    inputs = batch(30)
    with server():
        layer, run = loaded(kind, tensors, **settings)
        with patch("moekit.sglang._runner.moe_layer", wraps=moekit.moe_layer) as ours:
            got = run(*inputs)
    expected = stored.layer(values, *inputs, function) * settings.get("routed_scaling_factor", 1)
    assert got.dtype == torch.bfloat16
    stored.assert_close(kind, got, expected)
    x, experts = ours.call_args.args
    assert experts.gate[0].data_ptr() in [held.data_ptr() for held in layer.parameters()]
    assert got.data_ptr() == x.data_ptr()


@pytest.mark.parametrize("kind", ["fp8", "bf16"])
def test_it_gives_the_triton_result_eagerly_and_in_a_graph(gpu, kind):
    tensors, batches = stored.checkpoint(kind)[0], [batch(tokens) for tokens in (1, 16, 130, 2000)]
    # Its Triton kernels skip an id of -1 only under expert parallelism.
    batches = [(x, ids.abs(), weights) for x, ids, weights in batches]
    with server("triton"):
        run = loaded(kind, tensors)[1]
        theirs = [run(*inputs) for inputs in batches]
    with server():
        run = loaded(kind, tensors)[1]
        for inputs, expected in zip(batches, theirs, strict=True):
            eager = run(*inputs)
            stored.assert_close(kind, eager, expected)
            assert torch.equal(stored.replayed(run, *inputs), eager)


DECLINED = {
    **{reason: {"scheme": scheme} for reason, scheme in stored.DECLINED.items()},
    "have to be bfloat16": {"scheme": None, "params_dtype": torch.float16},
    "`intermediate` must be a multiple of 16": {"scheme": None, "intermediate_size": 360},
    "128x128 scales": {"scheme": BLOCKS | {"weight_block_size": None}},
    "gelu, is not SwiGLU": {"activation": "gelu"},
    "interleaved": OAI,
    "clamped in another way": {"gemm1_clamp_limit": 7.0},
    "to the input": {"apply_router_weight_on_input": True},
    "apart": {"no_combine": True, "inplace": False},
    "multiple of 16": {"hidden_size": 200},
}


@pytest.mark.parametrize("reason", DECLINED)
def test_what_it_cannot_run_is_declined_as_the_layer_is_built(reason):
    with server(), pytest.raises(NotImplementedError, match=f"moekit cannot run.*{reason}"):
        build(**DECLINED[reason])


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [({"moe_a2a_backend": "deepep"}, "all-to-all"), ({"enable_lora": True}, "LoRA")],
)
def test_servers_that_it_cannot_run_in(arguments, reason):
    with server(**arguments), pytest.raises(NotImplementedError, match=reason):
        build()


@pytest.mark.parametrize("scheme", [BLOCKS, None])
def test_it_does_nothing_unless_asked(scheme):
    with server("auto"):
        assert build(scheme).runner.runner_backend.is_triton()


def test_it_imports_no_layer_unless_asked():
    program = """
import sys
from sglang.srt import plugins, runtime_context, server_args
plugins.load_plugins()
runtime_context.publish(server_args.ServerArgs(model_path="dummy"), role="detokenizer")
assert "moekit.sglang" in sys.modules and "sglang.srt.layers.quantization.fp8" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_command_line_takes_the_name():
    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    given = parser.parse_args(["--model-path", "any", "--moe-runner-backend", "moekit"])
    assert given.moe_runner_backend == "moekit"
