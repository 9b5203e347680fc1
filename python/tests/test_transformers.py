"""`replace_moe_blocks` against transformers' own outputs."""

import copy
import gc
import io
import weakref

import pytest
import torch
from reference import same_bits
from tiny_models import (
    HIDDEN,
    MODELS,
    TOP_K,
    VOCABULARY,
    block_names,
    run_block,
    tiny_block,
    tiny_model,
)
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoModelForCausalLM, AutoTokenizer

from moekit.nn import MoeLayer
from moekit.transformers import _blocks, replace_moe_blocks

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
FORMATS = ["fp8", "mxfp8", "mxfp4"]
# Two roundings to E4M3, of the hidden states and of the activations: the weights here are exact.
WORST_TOKEN = 0.085

WHOLE = {
    "aria": "AriaTextMoELayer",
    "bailing_hybrid": "BailingHybridMoE",
    "deepseek_v3": "DeepseekV3MoE",
    "deepseek_v32": "DeepseekV32MoE",
    "deepseek_v4": "DeepseekV4SparseMoeBlock",
    "dots1": "Dots1MoE",
    "exaone_moe": "ExaoneMoeSparseMoEBlock",
    "flex_olmo": "FlexOlmoSparseMoeBlock",
    "glm4_moe": "Glm4MoeMoE",
    "glm4_moe_lite": "Glm4MoeLiteMoE",
    "glm4v_moe": "Glm4vMoeTextMoE",
    "glm5_next": "Glm5NextTextMoE",
    "glm_moe_dsa": "GlmMoeDsaMoE",
    "gpt_oss": "GptOssMLP",
    "granitemoe": "GraniteMoeMoE",
    "granitemoe_swa": "GraniteMoeSWAMoE",
    "granitemoehybrid": "GraniteMoeHybridMoE",
    "granitemoeshared": "GraniteMoeSharedMoE",
    "kimi_linear": "KimiLinearMoE",
    "mellum": "MellumSparseMoeBlock",
    "mimo_v2_flash": "MiMoV2FlashMoE",
    "minimax": "MiniMaxSparseMoeBlock",
    "mixtral": "MixtralSparseMoeBlock",
    "olmoe": "OlmoeSparseMoeBlock",
    "qwen3_moe": "Qwen3MoeSparseMoeBlock",
    "qwen3_omni_moe": "Qwen3OmniMoeThinkerTextSparseMoeBlock",
    "qwen3_vl_moe": "Qwen3VLMoeTextSparseMoeBlock",
    "solar_open": "SolarOpenMoE",
}
EXPERTS_ONLY = {
    "a gated shared expert": ("qwen3_next", "Qwen3NextSparseMoeBlock", {}),
    "groups ranked by their best": (
        "deepseek_v2",
        "DeepseekV2Moe",
        {"topk_method": "group_limited_greedy"},
    ),
    "another router": ("phimoe", "PhimoeSparseMoeBlock", {"num_experts_per_tok": 2}),
    "gpt-oss's activation, not interleaved": ("minimax_m3_vl", "MiniMaxM3VLSparseMoeBlock", {}),
    "a shared expert with biases": ("deepseek_v4", "DeepseekV4SparseMoeBlock", {"mlp_bias": True}),
    "other scores": ("deepseek_v4", "DeepseekV4SparseMoeBlock", {"scoring_func": "sigmoid"}),
    "no shared expert": ("deepseek_v3", "DeepseekV3MoE", {"n_shared_experts": 0}),
}


def token_errors(got, expected):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    got, expected = got.float(), expected.float()
    return (got - expected).norm(dim=-1) / expected.norm(dim=-1)


def swapped(model_type, format="fp8", **settings):
    model = tiny_model(model_type, **settings)
    replace_moe_blocks(model, format)
    return model


def tokens():
    return torch.randint(2, VOCABULARY, (2, 9))


def need_newer_transformers():
    """Earlier releases lack the model, or keep its experts outside the common interface."""
    pytest.importorskip("transformers", minversion="5.27")


def check_block(block, replaced):
    holder, x = torch.nn.Sequential(block), torch.randn(2, 20, HIDDEN)
    expected = run_block(block, x)
    assert replace_moe_blocks(holder) == [replaced]
    assert token_errors(run_block(holder[0], x), expected).max() < WORST_TOKEN


def test_every_known_block_is_tested():
    assert sorted(WHOLE.values()) == sorted(_blocks._RULES)


@pytest.mark.parametrize("model_type", WHOLE)
def test_whole_blocks(device, model_type):
    if model_type in ("aria", "bailing_hybrid"):
        need_newer_transformers()
    check_block(tiny_block(model_type, WHOLE[model_type]), "0")


@pytest.mark.parametrize("case", EXPERTS_ONLY)
def test_other_blocks_keep_all_but_their_routed_experts(device, case):
    model_type, class_name, changes = EXPERTS_ONLY[case]
    check_block(tiny_block(model_type, class_name, **changes), "0.experts")


def hook_the_block(block):
    block.register_forward_hook(lambda module, arguments, output: 2 * output)


def wrap_the_router(block):
    block.gate = torch.nn.Sequential(block.gate)


def change_the_shared_activation(block):
    block.shared_experts.act_fn = torch.nn.ReLU()


@pytest.mark.parametrize("change", [hook_the_block, wrap_the_router, change_the_shared_activation])
def test_changes_to_a_known_block_are_kept(change):
    block = tiny_block("deepseek_v3", "DeepseekV3MoE")
    change(block)
    check_block(block, "0.experts")


def test_a_block_that_layers_share_stays_shared():
    block = tiny_block("mixtral", "MixtralSparseMoeBlock")
    holder = torch.nn.Sequential(block, block)
    assert replace_moe_blocks(holder) == ["0", "1"]
    assert holder[0] is holder[1]
    assert isinstance(holder[1].experts, MoeLayer)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("model_type", MODELS)
def test_models(device, model_type, format):
    original, input_ids = tiny_model(model_type), tokens()
    model, x = copy.deepcopy(original), torch.randn(*input_ids.shape, HIDDEN)
    names, suffix = block_names(original), ".experts" if model_type == "qwen2_moe" else ""
    assert replace_moe_blocks(model, format) == [name + suffix for name in names]
    for name in names:
        outputs = [run_block(it.get_submodule(name), x, input_ids) for it in (model, original)]
        assert token_errors(*outputs).max() < WORST_TOKEN
        assert model.get_submodule(name).experts.format == format
    # In a later layer, a few tokens go to other experts.
    assert token_errors(model(input_ids).logits, original(input_ids).logits).median() < WORST_TOKEN


@pytest.mark.parametrize("model_type", MODELS)
def test_generate_picks_what_a_forward_pass_would(device, model_type):
    model, prompt = swapped(model_type), tokens()
    generated = model.generate(
        prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=4, do_sample=False
    )
    assert generated.shape == (2, 13)
    logits = model(generated).logits[:, 8:-1]
    chosen = logits.gather(2, generated[:, 9:, None]).squeeze(2)
    assert (logits.amax(2) - chosen <= WORST_TOKEN * logits.std(2)).all()


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("model_type", [name for name in MODELS if name != "qwen2_moe"])
def test_the_loader_makes_the_same_layer(device, tmp_path, model_type, format):
    model, input_ids = tiny_model(model_type, exact=False), tokens()
    model.save_pretrained(tmp_path)
    x = torch.randn(*input_ids.shape, HIDDEN)
    for name in replace_moe_blocks(model, format):
        layer = MoeLayer.from_checkpoint(tmp_path, int(name.split(".")[2]), format)
        expected = run_block(model.get_submodule(name), x, input_ids)
        assert same_bits(layer(x, input_ids=input_ids), expected)


@pytest.mark.parametrize("model_type", ["granitemoe", "deepseek_v4", "gpt_oss", "qwen2_moe"])
def test_the_float_weights_are_freed(model_type):
    model = tiny_model(model_type)
    experts = {
        name: StorageWeakRef(weight.untyped_storage())
        for name, weight in model.named_parameters()
        if "experts." in name and "bias" not in name
    }
    last = weakref.ref(model.get_submodule(block_names(model)[-1]).experts)
    gc.disable()
    try:
        replace_moe_blocks(model)
        assert [name for name, storage in experts.items() if not storage.expired()] == []
        assert last() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("hooked_before", [False, True])
@pytest.mark.parametrize("model_type", ["mixtral", "deepseek_v4", "gpt_oss", "qwen2_moe"])
def test_router_logits_are_transformers_own(model_type, hooked_before):
    model, input_ids = tiny_model(model_type), tokens()
    original = model if hooked_before else copy.deepcopy(model)
    expected = original(input_ids, output_router_logits=True)
    replace_moe_blocks(model)
    logits, output = model(input_ids).logits, model(input_ids, output_router_logits=True)
    assert same_bits(output.logits, logits)
    assert len(output.router_logits) == len(expected.router_logits) > 0
    for got, wanted in zip(output.router_logits, expected.router_logits, strict=True):
        assert token_errors(got, wanted).median() < WORST_TOKEN
    assert torch.allclose(output.aux_loss, expected.aux_loss, rtol=0.05)


def test_gpt_oss_also_returns_its_routing_weights():
    holder, x = torch.nn.Sequential(tiny_block("gpt_oss", "GptOssMLP")), torch.randn(1, 5, HIDDEN)
    expected = holder(x)[1]
    replace_moe_blocks(holder)
    assert expected.shape == (5, TOP_K)
    assert torch.allclose(holder(x)[1], expected, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("model_type", ["deepseek_v3", "qwen2_moe"])
def test_casting_before_or_after_gives_the_same_model(device, model_type, dtype):
    before, input_ids = tiny_model(model_type), tokens()
    after = copy.deepcopy(before)
    replace_moe_blocks(before.to(dtype))
    replace_moe_blocks(after)
    logits = after.to(dtype)(input_ids).logits
    assert logits.dtype == dtype
    assert logits.isfinite().all()
    assert same_bits(logits, before(input_ids).logits)


def test_state_dict_copy_and_pickle():
    model, input_ids = swapped("deepseek_v3", "mxfp4"), tokens()
    other, file = swapped("deepseek_v3", "mxfp4"), io.BytesIO()
    expected = model(input_ids).logits
    assert not same_bits(other(input_ids).logits, expected)
    other.load_state_dict(model.state_dict())
    torch.save(model, file)
    file.seek(0)
    for twin in (other, copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert same_bits(twin(input_ids).logits, expected)
    with pytest.raises(RuntimeError, match="Missing key"):
        tiny_model("deepseek_v3").load_state_dict(model.state_dict())
    with pytest.raises(RuntimeError, match="size mismatch"):
        swapped("deepseek_v3", "mxfp8").load_state_dict(model.state_dict())


def test_save_pretrained_is_refused(tmp_path):
    model = swapped("mixtral")
    for part in (model, model.model, copy.deepcopy(model)):
        with pytest.raises(NotImplementedError, match="save the model before"):
            part.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("model_type", "format"), [("mixtral", "fp8"), ("gpt_oss", "mxfp4")])
def test_a_model_compiles_whole(device, model_type, format):
    torch.compiler.reset()
    model, input_ids = swapped(model_type, format, num_hidden_layers=1), tokens()
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        expected = model(input_ids, use_cache=False).logits
        assert same_bits(compiled(input_ids, use_cache=False).logits, expected)


def last_experts(change):
    def make():
        model = tiny_model("mixtral")
        change(model.model.layers[1].mlp.experts)
        return model

    return make


def held(*block, **changes):
    return lambda: torch.nn.Sequential(tiny_block(*block, **changes))


STEP = {"swiglu_limits": [1.5], "share_expert_dim": 32, "moe_router_scaling_factor": 1.0}
REFUSED = {
    "layers.1.mlp.experts.*activation is not": last_experts(
        lambda experts: setattr(experts, "act_fn", torch.nn.GELU())
    ),
    "offloaded": last_experts(lambda experts: experts.to("meta")),
    "float8_e4m3fn: load the model unquantized": last_experts(
        lambda experts: experts.to(torch.float8_e4m3fn)
    ),
    "has the tensors.*'scale'": last_experts(
        lambda experts: experts.register_buffer("scale", torch.ones(1))
    ),
    "has hooks": last_experts(lambda experts: experts.register_forward_hook(lambda *_: None)),
    "sharded": last_experts(lambda experts: setattr(experts, "_is_expert_parallel", True)),
    "multiple of 16, but got 40": lambda: tiny_model("mixtral", hidden_size=40),
    "`biases.gate` must have shape": lambda: tiny_model("gpt_oss", intermediate_size=40),
    "Llama4TextExperts.*common interface": held("llama4", "Llama4TextMoe"),
    "no gate": held("nemotron_h", "NemotronHMoE", moe_latent_size=None, mlp_hidden_act="relu2"),
    # It clamps after the activation.
    "Step3p7Experts.*activation is not": held(
        "step3p7", "Step3p7SparseMoeBlock", limit_after_act=True, **STEP
    ),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_block_that_cannot_run_leaves_the_model_unchanged(reason):
    if reason.startswith("Step3p7"):
        need_newer_transformers()
    model = REFUSED[reason]()
    modules, attributes = list(model.modules()), set(vars(model))
    with pytest.raises(NotImplementedError, match=reason):
        replace_moe_blocks(model)
    assert (list(model.modules()), set(vars(model))) == (modules, attributes)


def test_wrong_arguments():
    with pytest.raises(ValueError, match="`format` must be one of"):
        replace_moe_blocks(tiny_model("mixtral"), "fp6")
    with pytest.raises(TypeError, match="`model` must be a torch"):
        replace_moe_blocks("granite")
    with pytest.raises(ValueError, match="but Linear has none"):
        replace_moe_blocks(torch.nn.Linear(2, 2))
    with pytest.raises(ValueError, match=r"must have float experts, but got \['fp8'\]"):
        replace_moe_blocks(swapped("mixtral"), "mxfp4")


def test_a_second_call_finishes_an_interrupted_one():
    model = tiny_model("mixtral")
    replace_moe_blocks(model.model.layers[0])
    assert replace_moe_blocks(model) == ["model.layers.1.mlp"]


def test_the_benchmark_times_only_right_outputs(run, device, monkeypatch):
    options = "--device", device, "--small", "--tokens", "12", "--seconds", "0.01"
    status, output = run("benches/transformers_block.py", *options)
    assert (status, output.count("times the speed of")) == (0, len(FORMATS)), output
    monkeypatch.setattr(_blocks.MoeBlock, "forward", lambda self, x: x)
    status, output = run("benches/transformers_block.py", *options, "--formats", "fp8")
    assert (status, output.count("WRONG"), output.count("times the speed of")) == (1, 1, 0), output


@pytest.mark.network
def test_granite_generates(device):
    """It downloads 2.7 GB from huggingface.co, once."""
    tokenizer = AutoTokenizer.from_pretrained(GRANITE)
    model = AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.bfloat16).to(device)
    assert len(replace_moe_blocks(model)) == 24
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    generated = model.generate(**prompt, max_new_tokens=3, do_sample=False)
    assert "Paris" in tokenizer.decode(generated[0])


@pytest.mark.network
@pytest.mark.slow
def test_granite_keeps_its_perplexity(run, device):
    options = "--model", GRANITE, "--device", device, "--formats", "fp8", "--within", "3"
    status, output = run("python/examples/perplexity.py", *options)
    assert status == 0, output
    assert int(output.split()[0]) >= 1000
    assert "Paris" in output


@pytest.mark.parametrize("value", [torch.nan, -torch.inf])
@pytest.mark.parametrize(
    "name", ["experts.down_proj", "gate.weight", "shared_experts.up_proj.weight"]
)
def test_a_weight_that_is_not_finite_leaves_the_model_unchanged(name, value):
    model = tiny_model("deepseek_v3", first_k_dense_replace=0)
    model.get_parameter(f"model.layers.1.mlp.{name}").detach().view(-1)[-3] = value
    modules = list(model.modules())
    with pytest.raises(ValueError, match=f"`model.layers.1.mlp.{name}` must be finite"):
        replace_moe_blocks(model)
    assert list(model.modules()) == modules


def test_a_block_that_refuses_a_state_keeps_its_router():
    ours, theirs = (swapped("mixtral", format).model.layers[0].mlp for format in ("fp8", "mxfp8"))
    before = ours.gate.weight.clone()
    with pytest.raises(RuntimeError, match="size mismatch"):
        torch.nn.Sequential(ours).load_state_dict(torch.nn.Sequential(theirs).state_dict())
    assert torch.equal(ours.gate.weight, before)
