"""`experts_implementation="moekit"`, against transformers' own outputs and checkpoints."""

import copy
import gc
import io
import json
import weakref

import pytest
import torch
from reference import same_bits
from safetensors.torch import load_file, save_file
from tiny_models import EXPERTS, TOP_K, VOCABULARY, block_names, tiny_model
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoTokenizer,
    FineGrainedFP8Config,
    GPT2Config,
)
from transformers.integrations.finegrained_fp8 import replace_with_fp8_linear

import moekit
from moekit.nn import MoeLayer
from moekit.transformers import MoekitConfig, replace_moe_blocks
from moekit.transformers._modules import Fp8Experts, Fp8Linear

# Two roundings to E4M3, of the hidden states and of the activations.
WORST_TOKEN = 0.085
WHOLE_BLOCKS = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 256}
FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
TOKENS = torch.arange(2, 20).view(2, 9) * 3 % VOCABULARY
FIRST = "model.layers.0.mlp.experts"
IN_MEMORY = "model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"
ON_DISK = dict.fromkeys(IN_MEMORY, "cpu") | {"model.layers.1": "disk"}


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, experts_implementation="moekit", **options)


@torch.no_grad()
def logits(model):
    return model(TOKENS.to(model.get_input_embeddings().weight.device)).logits


def experts_of(model):
    return [model.get_submodule(f"{name}.experts") for name in block_names(model)]


def routed(hidden):
    weights, ids = torch.rand(20, EXPERTS).topk(TOP_K)
    return torch.randn(20, hidden), ids, weights


def worst_token(got, expected):
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    return ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


@torch.no_grad()
def check_experts(model, reference):
    for ours, theirs in zip(experts_of(model), experts_of(reference), strict=True):
        arguments = routed(model.config.hidden_size)
        assert 0 < worst_token(ours(*arguments), theirs(*arguments)) < WORST_TOKEN


def rewrite(folder, to, change=None, **config):
    tensors = load_file(folder / "model.safetensors")
    if change:
        change(tensors)
    save_file(tensors, to / "model.safetensors", {"format": "pt"})
    settings = json.loads((folder / "config.json").read_text())
    (to / "config.json").write_text(json.dumps(settings | config))
    return to


def publish(tensors, scale_type=torch.float32):
    """Quantizes every projection as Qwen and DeepSeek do, without moekit."""
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        tiles = tensors[key].unflatten(0, (-1, 128)).unflatten(-1, (-1, 128))
        scales = (tiles.abs().amax((1, 3), keepdim=True) / 448).log2().ceil().exp2()
        # Unequal scales show up any that is applied to the wrong block.
        scales *= 2 ** torch.randint(0, 3, scales.shape)
        tensors[key] = (tiles / scales).to(torch.float8_e4m3fn).view(tensors[key].shape)
        tensors[f"{key}_scale_inv"] = scales[:, 0, :, 0].to(scale_type)


def unpublish(tensors):
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        scales = tensors.pop(f"{key}_scale_inv").float()
        tensors[key] = tensors[key].float() * scales.kron(scales.new_ones(128, 128))


@pytest.fixture(scope="module")
def floats(tmp_path_factory):
    torch.manual_seed(1)
    folder = tmp_path_factory.mktemp("floats")
    tiny_model("qwen3_moe", exact=False, **WHOLE_BLOCKS).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def published(floats, tmp_path_factory):
    return rewrite(floats, tmp_path_factory.mktemp("fp8"), publish, quantization_config=FP8)


@pytest.mark.parametrize(
    "model_type", ["qwen3_moe", "granitemoe", "mixtral", "deepseek_v3", "deepseek_v4", "gpt_oss"]
)
def test_float_checkpoints(device, tmp_path, model_type):
    reference = tiny_model(model_type)
    reference.save_pretrained(tmp_path)
    model, report = load(tmp_path, device_map=device, output_loading_info=True)
    assert not any(report.values())
    assert {part.down_proj.dtype for part in experts_of(model)} == {torch.float8_e4m3fn}
    check_experts(model, reference)
    assert model.generate(TOKENS.to(device), max_new_tokens=2).shape == (2, 11)

    switched = copy.deepcopy(reference)
    switched.set_experts_implementation("moekit")
    assert same_bits(logits(switched), logits(model))


def test_the_codes_are_those_of_quantize_experts(floats):
    theirs = AutoModelForCausalLM.from_pretrained(floats).get_submodule(FIRST)
    ours = load(floats).get_submodule(FIRST)
    gate, up, down = moekit.quantize_experts(*theirs.gate_up_proj.chunk(2, 1), theirs.down_proj)
    assert same_bits(ours.gate_up_proj_scale_inv, torch.cat((gate.scales, up.scales), 1))
    assert same_bits(ours.gate_up_proj[:, 256:], up.codes)
    assert same_bits(ours.down_proj, down.codes)


def test_one_float_projection_is_in_memory_at_a_time(floats, monkeypatch):
    seen, quantize = [], Fp8Experts.quantize

    def watch(self, name, weight):
        assert not any(earlier() is not None for earlier in seen)
        seen.append(weakref.ref(weight))
        return quantize(self, name, weight)

    monkeypatch.setattr(Fp8Experts, "quantize", watch)
    load(floats)
    gc.collect()
    assert [earlier() for earlier in seen] == [None] * 4


@pytest.mark.parametrize("scale_type", [torch.float32, torch.bfloat16, torch.float8_e8m0fnu])
def test_fp8_checkpoints_run_as_they_are_stored(device, floats, tmp_path, scale_type):
    scheme = FP8 | {"scale_fmt": "ue8m0" if scale_type == torch.float8_e8m0fnu else "float"}
    with torch.device("cpu"):
        rewrite(floats, tmp_path, lambda t: publish(t, scale_type), quantization_config=scheme)
    stored = load_file(tmp_path / "model.safetensors", device=device)
    model, report = load(tmp_path, device_map=device, output_loading_info=True)
    assert not any(report.values())
    experts = model.get_submodule(FIRST)
    assert same_bits(experts.gate_up_proj[5, 256:], stored[f"{FIRST}.5.up_proj.weight"])

    (plain := tmp_path / "plain").mkdir()
    rewrite(tmp_path, plain, unpublish, quantization_config=None)
    reference = AutoModelForCausalLM.from_pretrained(plain, device_map=device)
    check_experts(model, reference)
    ours, theirs = (m.model.layers[1].self_attn.o_proj for m in (model, reference))
    x = torch.randn(2, 5, ours.in_features)
    assert ours.weight.dtype == torch.float8_e4m3fn
    assert worst_token(ours(x), theirs(x)) < WORST_TOKEN
    assert model.generate(TOKENS.to(device), max_new_tokens=2).shape == (2, 11)

    # No copy stands between the parameters and the kernel.
    experts.down_proj.data.view(torch.uint8).zero_()
    assert not experts(*routed(128)).any()


@pytest.mark.parametrize("widths", [(128, 48), (136, 20)])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_linears_of_any_width(device, widths, dtype):
    ours, theirs = Fp8Linear(*widths, (128, 128), has_bias=True), torch.nn.Linear(*widths)
    codes, scales = moekit.quantize(theirs.weight.detach(), "tile")
    ours.load_state_dict({"weight": codes, "weight_scale_inv": scales, "bias": theirs.bias})
    x = torch.randn(3, 2, widths[0])
    got = ours.to(dtype)(x.to(dtype))
    assert got.dtype == dtype
    assert worst_token(got.float(), theirs(x)) < WORST_TOKEN


def test_transformers_own_fp8_module(published):
    ours = load(published)
    theirs = AutoModelForCausalLM.from_config(ours.config)
    replace_with_fp8_linear(theirs, ["lm_head"], FineGrainedFP8Config())
    theirs.set_experts_implementation("moekit")
    module = theirs.get_submodule(FIRST)
    module.load_state_dict(ours.get_submodule(FIRST).state_dict(), assign=True)
    arguments = routed(128)
    assert same_bits(module(*arguments), ours.get_submodule(FIRST)(*arguments))
    module.activation_scheme = "static"
    with pytest.raises(NotImplementedError, match="static, not dynamic"):
        module(*arguments)


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("model_type", ["qwen3_moe", "mixtral", "deepseek_v3"])
def test_a_saved_model_is_standard_fp8(tmp_path, model_type, stacked):
    source, saved, again = (tmp_path / name for name in ("source", "saved", "again"))
    reference = tiny_model(model_type, **WHOLE_BLOCKS)
    reference.save_pretrained(source, save_original_format=not stacked)
    model = load(source)
    model.save_pretrained(saved)

    config = json.loads((saved / "config.json").read_text())
    assert FP8.items() <= config["quantization_config"].items()
    assert "moekit" not in json.dumps(config)
    tensors = load_file(saved / "model.safetensors")
    codes = {key for key, value in tensors.items() if value.dtype == torch.float8_e4m3fn}
    assert len(codes) == 3 * EXPERTS * len(block_names(model))
    assert {key for key in tensors if "scale" in key} == {f"{key}_scale_inv" for key in codes}

    reloaded = load(saved)
    assert same_bits(logits(reloaded), logits(model))
    reloaded.save_pretrained(again)
    twice = load_file(again / "model.safetensors")
    assert twice.keys() == tensors.keys()
    assert all(same_bits(twice[key], tensors[key]) for key in tensors)

    # Two readers that have none of the code above. The weights are exact in FP8.
    theirs = AutoModelForCausalLM.from_pretrained(
        saved, quantization_config=FineGrainedFP8Config(dequantize=True)
    )
    torch.testing.assert_close(logits(theirs), logits(reference))
    layer = MoeLayer.from_checkpoint(saved, 1)
    assert same_bits(layer.experts.down.codes, experts_of(model)[-1].down_proj)


def test_stacked_experts_are_saved_with_their_scales(tmp_path):
    tiny_model("granitemoe", **WHOLE_BLOCKS).save_pretrained(tmp_path / "source")
    model = load(tmp_path / "source")
    model.save_pretrained(tmp_path / "saved")
    keys = load_file(tmp_path / "saved" / "model.safetensors")
    assert "model.layers.0.block_sparse_moe.input_linear.weight_scale_inv" in keys
    assert same_bits(logits(load(tmp_path / "saved")), logits(model))
    assert same_bits(
        logits(AutoModelForCausalLM.from_pretrained(tmp_path / "saved")), logits(model)
    )


def test_a_saved_model_loads_without_its_head(floats, tmp_path):
    model = load(floats)
    model.save_pretrained(tmp_path)
    base = AutoModel.from_pretrained(tmp_path, experts_implementation="moekit")
    assert same_bits(base(TOKENS).last_hidden_state, model.model(TOKENS).last_hidden_state)


@pytest.mark.parametrize(
    ("model_type", "settings", "reason"),
    [("gpt_oss", WHOLE_BLOCKS, "biases"), ("qwen3_moe", {}, "96 and 160, end inside a block")],
)
def test_what_others_would_misread_is_not_saved(tmp_path, model_type, settings, reason):
    tiny_model(model_type, **settings).save_pretrained(tmp_path / "source")
    with pytest.raises(NotImplementedError, match=reason):
        load(tmp_path / "source").save_pretrained(tmp_path / "saved")
    assert not list(tmp_path.glob("saved/*"))


def test_experts_that_are_not_converted_stay_exact(floats, tmp_path):
    config = MoekitConfig(modules_to_not_convert=[FIRST])
    model = AutoModelForCausalLM.from_pretrained(floats, quantization_config=config)
    assert config.modules_to_not_convert == [FIRST]
    model.save_pretrained(tmp_path)
    theirs, arguments = experts_of(AutoModelForCausalLM.from_pretrained(floats))[0], routed(128)
    for first, second in map(experts_of, (model, load(tmp_path))):
        assert same_bits(first(*arguments), theirs(*arguments))
        assert isinstance(second, Fp8Experts)


@pytest.mark.parametrize("model_type", ["qwen3_moe", "granitemoe", "gpt_oss"])
def test_offloading_while_converting(tmp_path, model_type):
    tiny_model(model_type, exact=False, **WHOLE_BLOCKS).save_pretrained(tmp_path / "source")
    whole = load(tmp_path / "source")
    model = load(tmp_path / "source", device_map=ON_DISK, offload_folder=tmp_path / "disk")
    for _ in range(2):
        assert same_bits(logits(model), logits(whole))
        assert experts_of(model)[1].down_proj.is_meta
    if model_type != "gpt_oss":
        with pytest.warns(UserWarning, match="offloaded"):
            model.save_pretrained(tmp_path / "saved")
        assert same_bits(logits(load(tmp_path / "saved")), logits(whole))


def test_offloading_an_fp8_checkpoint(published, tmp_path):
    whole = load(published)
    model = load(published, device_map=ON_DISK, offload_folder=tmp_path)
    assert same_bits(logits(model), logits(whole))


def test_offloading_float_experts(floats, tmp_path):
    whole = load(floats)
    options = {"device_map": ON_DISK, "offload_folder": tmp_path}
    model = AutoModelForCausalLM.from_pretrained(floats, **options)
    model.set_experts_implementation("moekit")
    assert same_bits(logits(model), logits(whole))


def test_an_automatic_device_map_counts_a_byte_for_each_code(floats):
    # The float experts alone take 6.3 MB.
    model = load(floats, device_map="auto", max_memory={"cpu": "4MB"})
    assert not any(weight.is_meta for weight in model.parameters())


def test_the_meta_device(floats, published):
    with torch.device("meta"):
        config = AutoConfig.from_pretrained(floats)
        empty = AutoModelForCausalLM.from_config(config, experts_implementation="moekit")
    # transformers' downloaded kernels refuse the device.
    options = {"device_map": "meta", "use_kernels": False}
    for model in (empty, load(floats, **options), load(published, **options)):
        with torch.device("meta"):
            out = model.model.layers[0].mlp(torch.empty(2, 9, 128))
        assert (out.is_meta, out.shape) == (True, (2, 9, 128))
    whole = load(published)
    model.load_state_dict(whole.state_dict(), assign=True)
    arguments = routed(128)
    assert same_bits(experts_of(model)[0](*arguments), experts_of(whole)[0](*arguments))


def float_model(folder):
    model = AutoModelForCausalLM.from_pretrained(folder)
    model.set_experts_implementation("moekit")
    return model


def test_float_experts_follow_every_change(floats):
    experts, arguments = float_model(floats).get_submodule(FIRST), routed(128)
    before = experts(*arguments)
    experts.down_proj.data *= 2
    assert same_bits(experts(*arguments), 2 * before)
    experts.act_fn.register_forward_hook(lambda *arguments: None)
    with pytest.raises(NotImplementedError, match="activation has hooks"):
        experts(*arguments)
    experts.act_fn = torch.nn.GELU()
    with pytest.raises(NotImplementedError, match="not SwiGLU"):
        experts(*arguments)


@pytest.mark.parametrize("make", [load, float_model])
def test_hooks_keep_their_effect(floats, make):
    model = make(floats)
    block, x = model.model.layers[0].mlp, torch.randn(1, 5, 128)
    before = block(x)
    block.experts.register_forward_hook(lambda module, inputs, out: out * 2)
    assert same_bits(block(x), before * 2)
    block.gate.register_forward_hook(lambda module, inputs, out: (out[0], out[1] * 2, out[2]))
    torch.testing.assert_close(block(x), before * 4)


def test_gradients_pass_through_an_fp8_checkpoint(published, tmp_path):
    ours = load(published)
    plain = rewrite(published, tmp_path, unpublish, quantization_config=None)
    theirs = AutoModelForCausalLM.from_pretrained(plain)
    for model in (ours, theirs):
        model.to(torch.float32)(TOKENS, labels=TOKENS).loss.backward()
    got, exact = (model.model.embed_tokens.weight.grad for model in (ours, theirs))
    assert (got - exact).norm() < 0.2 * exact.norm()


def test_copies_and_casts_keep_the_codes(published):
    model, file = load(published), io.BytesIO()
    torch.save(model, file)
    file.seek(0)
    for twin in (copy.deepcopy(model), torch.load(file, weights_only=False)):
        assert same_bits(logits(twin), logits(model))
    twin.to(torch.bfloat16)
    for key, value in model.state_dict().items():
        assert "_proj" not in key or same_bits(twin.state_dict()[key], value)
    assert logits(twin).dtype == torch.bfloat16


@pytest.mark.parametrize("make", [load, float_model])
@torch.no_grad()
def test_it_compiles(floats, make):
    experts, arguments = make(floats).get_submodule(FIRST), routed(128)
    compiled = torch.compile(experts, fullgraph=make is load, backend="aot_eager")
    assert same_bits(compiled(*arguments), experts(*arguments))


def test_it_does_nothing_unless_asked(floats, published):
    asked = FineGrainedFP8Config(dequantize=True)
    for model in (
        AutoModelForCausalLM.from_pretrained(floats),
        AutoModelForCausalLM.from_pretrained(published, quantization_config=asked),
    ):
        assert model.config._experts_implementation != "moekit"
        assert not any(type(part).__module__.startswith("moekit") for part in model.modules())


def test_a_converted_model_runs_only_on_moekit(floats):
    model = load(floats)
    with pytest.raises(NotImplementedError, match="loaded as FP8"):
        replace_moe_blocks(model)
    model.set_experts_implementation("eager")
    with pytest.raises(NotImplementedError, match="cannot run as 'eager'"):
        logits(model)


DECLINED = {
    "not SwiGLU": {"hidden_act": "gelu"},
    "multiples of 16": {"moe_intermediate_size": 200},
    "quantized by 'awq'": {"quantization_config": {"quant_method": "awq"}},
    "but are None": {"quantization_config": FP8 | {"weight_block_size": None}},
    r"but are \[1, 32\]": {"quantization_config": FP8 | {"weight_block_size": [1, 32]}},
    "static, not dynamic": {"quantization_config": FP8 | {"activation_scheme": "static"}},
    "FP4": {"quantization_config": FP8, "expert_dtype": "fp4"},
    "no multiple of 128": {"quantization_config": FP8, "moe_intermediate_size": 192},
}


@pytest.mark.parametrize("reason", DECLINED)
def test_declined_before_any_weight_is_read(floats, tmp_path, reason):
    rewrite(floats, tmp_path, **DECLINED[reason])
    (tmp_path / "model.safetensors").write_bytes(b"")
    with pytest.raises(NotImplementedError, match=reason):
        load(tmp_path)


def test_wrong_requests(floats, tmp_path):
    with pytest.raises(ValueError, match="must be a MoekitConfig"):
        load(floats, quantization_config=FineGrainedFP8Config())
    options = {"quantization_config": MoekitConfig(), "experts_implementation": "eager"}
    with pytest.raises(ValueError, match="must be 'moekit'"):
        AutoModelForCausalLM.from_pretrained(floats, **options)
    with pytest.raises(TypeError, match="must be a list"):
        MoekitConfig("lm_head")
    dense = GPT2Config(n_layer=1, n_embd=8, n_head=1, vocab_size=8, n_positions=8)
    AutoModelForCausalLM.from_config(dense).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no experts"):
        load(tmp_path)


def without(part):
    return lambda tensors: [tensors.pop(key) for key in list(tensors) if part in key]


def with_nan(key):
    return lambda tensors: tensors[key][0, 0].fill_(torch.nan)


@pytest.mark.parametrize(
    ("source", "change", "words"),
    [
        ("published", without("down_proj.weight_scale"), "no `.*down_proj_scale_inv"),
        ("published", without("q_proj.weight_scale"), "no `.*weight_scale_inv"),
        ("published", without("experts.7."), "no `.*gate_up_proj|ignore_mismatched_sizes"),
        ("published", with_nan(f"{FIRST}.3.up_proj.weight"), "must be finite"),
        ("floats", without("down_proj"), "no `.*down_proj"),
        # transformers logs the reason, and raises an error of its own.
        ("floats", without("experts.7."), "automatic conversion"),
        ("floats", with_nan(f"{FIRST}.3.up_proj.weight"), "automatic conversion"),
    ],
)
def test_faulty_checkpoints(request, tmp_path, source, change, words):
    with pytest.raises((ValueError, RuntimeError), match=words):
        load(rewrite(request.getfixturevalue(source), tmp_path, change))


@pytest.mark.network
@pytest.mark.slow
def test_granite_answers_after_a_round_trip(tmp_path):
    granite = "ibm-granite/granite-3.1-1b-a400m-instruct"
    load(granite, dtype=torch.float32).save_pretrained(tmp_path)
    model, tokenizer = load(tmp_path), AutoTokenizer.from_pretrained(granite)
    question = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(
        question, add_generation_prompt=True, return_tensors="pt"
    )
    answer = model.generate(**prompt, max_new_tokens=10, do_sample=False)
    assert "The capital of France is Paris." in tokenizer.decode(answer[0])
