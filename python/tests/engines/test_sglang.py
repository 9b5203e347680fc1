"""The installed plug-in in SGLang's own MoE layer and FP8 method, on the CPU: `ci/test sglang`."""

import argparse
import subprocess
import sys
from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch
from sglang.srt import runtime_context
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.moe.utils import initialize_moe_config
from sglang.srt.layers.quantization.fp8 import Fp8Config
from sglang.srt.plugins import load_plugins
from sglang.srt.server_args import ServerArgs

import moekit

EXPERTS, HIDDEN, WIDTH, TOP_K = 6, 256, 128, 2
# Two roundings to E4M3, of the hidden states and of the activations.
WORST_TOKEN = 0.085
BLOCKS = {"is_checkpoint_fp8_serialized": True, "weight_block_size": [128, 128]}
ONE_RANK = {"moe_ep_size": 1, "moe_ep_rank": 0, "moe_tp_size": 1, "moe_tp_rank": 0}

load_plugins()


@contextmanager
def server(backend="moekit", **arguments):
    given = ServerArgs(model_path="dummy", moe_runner_backend=backend, **arguments)
    runtime_context.publish(given, role="scheduler")
    with runtime_context.get_parallel().override(**ONE_RANK, tp_group=None):
        initialize_moe_config()
        yield


def build(scheme=BLOCKS, **changes):
    settings = {
        "num_experts": EXPERTS,
        "hidden_size": HIDDEN,
        "intermediate_size": WIDTH,
        "layer_id": 0,
        "top_k": TOP_K,
        "params_dtype": torch.bfloat16,
        "quant_config": scheme and Fp8Config(**scheme),
    }
    return FusedMoE(**settings | changes)


def silu(gate, up):
    return torch.nn.functional.silu(gate) * up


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


@pytest.mark.parametrize("case", LAYERS)
def test_the_layer_runs_on_its_own_weights(case):
    function, settings = LAYERS[case]
    x = torch.randn(30, HIDDEN, dtype=torch.bfloat16)
    weights, ids = torch.rand(30, EXPERTS).topk(TOP_K)
    # Such are the ids of other ranks' experts.
    ids[-5:, 0] = -1
    expected = torch.zeros(30, HIDDEN)
    with server():
        layer = build(**settings)
        for expert in range(EXPERTS):
            gate, up, down = (load(layer, expert, shard) for shard in ("w1", "w3", "w2"))
            out = function(x.float() @ gate.T, x.float() @ up.T) @ down.T
            expected += out * (weights * (ids == expert)).sum(1, keepdim=True)
        layer.quant_method.process_weights_after_loading(layer)
        with patch("moekit._engines.moe_layer", wraps=moekit.moe_layer) as ours:
            got = layer(x, StandardTopKOutput(weights, ids.int(), None))
    expected *= settings.get("routed_scaling_factor", 1)
    assert got.dtype == x.dtype
    assert ((got - expected).norm(dim=1) < WORST_TOKEN * expected.norm(dim=1)).all()
    assert ours.call_args.args[1].gate.codes.data_ptr() == layer.w13_weight.data_ptr()


def load(layer, expert, shard):
    """Gives SGLang's loader a random projection, and returns its values."""
    name, shape = ("w2", (HIDDEN, WIDTH)) if shard == "w2" else ("w13", (WIDTH, HIDDEN))
    stored = moekit.quantize(torch.randn(shape) / 16, "tile")
    for key, tensor in zip((f"{name}_weight", f"{name}_weight_scale_inv"), stored, strict=True):
        layer.weight_loader(getattr(layer, key), tensor, f"experts.{key}", shard, expert)
    return moekit.dequantize(stored, "tile", dtype=torch.float32)


DECLINED = {
    "has UnquantizedFusedMoEMethod": {"scheme": None},
    "128x128 scales": {"scheme": {"is_checkpoint_fp8_serialized": True}},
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
