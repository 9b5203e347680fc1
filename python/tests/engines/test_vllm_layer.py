"""The installed plug-in in vLLM's own MoE layer, on a GPU if there is one: `ci/test vllm`."""

import os
from contextlib import contextmanager

import torch

if torch.cuda.is_available():
    # With scales that are powers of two, the Triton path would quantize its input differently.
    os.environ |= {"VLLM_USE_DEEP_GEMM_E8M0": "0", "VLLM_HOST_IP": "127.0.0.1"}
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
else:
    import vllm_on_cpu  # noqa: F401  It sets the environment that vLLM reads as it is imported.

import pytest
import stored
from stored import EXPERTS, HIDDEN, TOP_K, WIDTH
from vllm import distributed
from vllm.config import KernelConfig, VllmConfig, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.fused_moe import FusedMoEFactory
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.plugins import load_general_plugins
from vllm.v1.worker import workspace

import moekit

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
NAMES = {"gptq": "auto_gptq", "awq": "auto_awq", "modelopt": "modelopt_fp4"}

load_general_plugins()


@pytest.fixture(scope="module", autouse=True)
def one_rank(tmp_path_factory):
    with set_current_vllm_config(VllmConfig()):
        place = (tmp_path_factory.mktemp("vllm") / "rendezvous").as_uri()
        backend = "nccl" if DEVICE == "cuda" else "gloo"
        distributed.init_distributed_environment(1, 0, place, 0, backend)
        distributed.ensure_model_parallel_initialized(1, 1)
    yield
    distributed.destroy_model_parallel()
    distributed.destroy_distributed_environment()


def routes(hidden_states, gating_output, topk, **rest):
    weights, ids = gating_output.float().topk(topk)
    return weights.softmax(1), ids.int()


@contextmanager
def built(backend, stores, **changes):
    """Yields vLLM's layer for a checkpoint with this `quantization_config`."""
    config = VllmConfig(kernel_config=KernelConfig(moe_backend=backend))
    name = stores and NAMES.get(stores["quant_method"], stores["quant_method"])
    settings = {
        "intermediate_size": WIDTH,
        "params_dtype": torch.bfloat16,
        "quant_config": stores and get_quantization_config(name).from_config(dict(stores)),
        "custom_routing_function": routes,
        "prefix": "mlp.experts",
    }
    workspace.init_workspace_manager(torch.device(DEVICE))
    try:
        with set_current_vllm_config(config), torch.device(DEVICE), torch.no_grad():
            layer = FusedMoEFactory(EXPERTS, TOP_K, HIDDEN, **settings | changes)
            with set_forward_context(None, config):
                yield layer
    finally:
        workspace.reset_workspace_manager()


def load(layer, tensors):
    held = layer.routed_experts
    loaded = set(held.load_weights((".".join(map(str, key)), it) for key, it in tensors.items()))
    assert len(loaded) == 2 * len({name for *_, name in tensors})
    held.quant_method.process_weights_after_loading(held)


def batch(tokens):
    return torch.randn(tokens, HIDDEN).bfloat16(), torch.randn(tokens, EXPERTS)


def check(kind, layer, values, tokens):
    x, logits = batch(tokens)
    weights, ids = routes(x, logits, TOP_K)
    stored.assert_close(kind, layer(x.clone(), logits), stored.layer(values, x, ids, weights))


@pytest.mark.parametrize("kind", stored.CONFIGS)
def test_a_checkpoint_runs_in_place_and_can_be_loaded_again(kind):
    with built("moekit", stored.CONFIGS[kind]) as layer:
        held = {name: it.data_ptr() for name, it in layer.routed_experts.named_parameters()}
        for tokens in (30, 3) if kind != "fp8" else (30,):
            tensors, values = stored.checkpoint(kind)
            load(layer, tensors)
            check(kind, layer, values, tokens)
            assert moekit.last_plan().op == "moe_layer"
        assert held == {name: it.data_ptr() for name, it in layer.routed_experts.named_parameters()}


@pytest.mark.parametrize(("kind", "width"), [("bf16", 360), ("nvfp4", 48)])
def test_a_width_that_ends_inside_a_block(kind, width):
    with built("moekit", stored.CONFIGS[kind], intermediate_size=width) as layer:
        tensors, values = stored.checkpoint(kind, width)
        load(layer, tensors)
        check(kind, layer, values, 9)


DECLINED = {reason: (stores, {}) for reason, stores in stored.DECLINED.items()} | {
    "have to be bfloat16": (None, {"params_dtype": torch.float16}),
    "GELU activation": (None, {"activation": "gelu"}),
    "splits a group of 64": (stored.CONFIGS["int4"], {"intermediate_size": 96}),
}


@pytest.mark.parametrize("reason", DECLINED)
def test_what_it_cannot_run_is_declined_as_the_layer_is_built(reason):
    stores, changes = DECLINED[reason]
    with pytest.raises(ValueError, match=f"moekit.*{reason}"), built("moekit", stores, **changes):
        pass


def test_it_does_nothing_unless_asked():
    with built("auto", None) as layer:
        assert "moekit" not in type(layer.routed_experts.quant_method).__module__


@pytest.mark.parametrize("kind", ["fp8", "bf16"])
def test_it_gives_the_triton_result_eagerly_and_in_a_graph(gpu, kind):
    tensors, values = stored.checkpoint(kind)
    batches = [batch(tokens) for tokens in (2000, 1, 16, 130)]
    with built("triton", stored.CONFIGS[kind]) as layer:
        load(layer, tensors)
        theirs = [layer(x.clone(), logits) for x, logits in batches]
    with built("moekit", stored.CONFIGS[kind]) as layer:
        load(layer, tensors)
        # As in the engine, the pool is locked after the largest batch.
        check(kind, layer, values, 2048)
        workspace.lock_workspace()
        for (x, logits), expected in zip(batches, theirs, strict=True):
            eager = layer(x.clone(), logits)
            stored.assert_close(kind, eager, expected)
            assert torch.equal(stored.replayed(layer, x, logits), eager)
