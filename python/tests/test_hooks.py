"""Whatever hooks, patches or wraps a module keeps its effect, before or after the swap."""

import copy
import functools
import io

import pytest
import torch
from reference import same_bits
from test_transformers import WORST_TOKEN, token_errors, tokens
from tiny_models import EXPERTS, HIDDEN, VOCABULARY, block_names, run_block, tiny_block, tiny_model

from moekit.transformers import replace_moe_blocks
from moekit.transformers._blocks import MoeBlock


def steer(routes):
    logits, weights, ids = routes
    return logits, 2 * weights, (ids + 1) % EXPERTS


def negate(out):
    return (-out[0], *out[1:]) if isinstance(out, tuple) else -out


def changing_result(function, change):
    @functools.wraps(function)
    def changed(*arguments, **options):
        return change(function(*arguments, **options))

    return changed


class Wrapper(torch.nn.Module):
    def __init__(self, inner, change):
        super().__init__()
        self.inner, self.change = inner, change

    def forward(self, *arguments, **options):
        return self.change(self.inner(*arguments, **options))


def hook(parent, name, change):
    getattr(parent, name).register_forward_hook(lambda module, inputs, out: change(out))


def pre_hook(parent, name, change):
    getattr(parent, name).register_forward_pre_hook(lambda _, inputs: (-inputs[0], *inputs[1:]))


def assign(parent, name, change):
    module = getattr(parent, name)
    module.forward = changing_result(module.forward, change)


def subclass(parent, name, change):
    module = getattr(parent, name)
    kind = type(module)
    members = {"forward": changing_result(kind.forward, change), "__module__": kind.__module__}
    module.__class__ = type(kind.__name__, (kind,), members)


def wrap(parent, name, change):
    setattr(parent, name, Wrapper(getattr(parent, name), change))


WAYS = [hook, pre_hook, assign, subclass, wrap]
MODEL_TYPES = ["mixtral", "deepseek_v3", "deepseek_v4", "gpt_oss"]


class Twins:
    """The first MoE block of a model and of a copy. Only the copy is swapped."""

    def __init__(self, model_type):
        original = tiny_model(model_type)
        self.model, name = copy.deepcopy(original), block_names(original)[0]
        self.layers = [it.get_submodule(name.removesuffix(".mlp")) for it in (self.model, original)]
        self.x, self.input_ids = torch.randn(2, 9, HIDDEN), torch.randint(VOCABULARY, (2, 9))
        self.hashed = model_type == "deepseek_v4"
        self.unchanged = self.run(self.layers[1])

    @torch.no_grad()
    def run(self, layer):
        out = layer.mlp(self.x, input_ids=self.input_ids) if self.hashed else layer.mlp(self.x)
        return out[0] if isinstance(out, tuple) else out

    def check(self, change, before):
        if not before:
            replace_moe_blocks(self.model)
        for layer in self.layers:
            change(layer)
        if before:
            replace_moe_blocks(self.model)
        got, expected = map(self.run, self.layers)
        assert token_errors(self.unchanged, expected).median() > 2 * WORST_TOKEN
        assert token_errors(got, expected).max() < WORST_TOKEN


@pytest.mark.parametrize("before", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_on_the_router(model_type, way, before):
    name = "router" if model_type == "gpt_oss" else "gate"
    Twins(model_type).check(lambda layer: way(layer.mlp, name, steer), before)


@pytest.mark.parametrize("before", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("way", WAYS)
def test_on_the_block(way, before):
    Twins("mixtral").check(lambda layer: way(layer, "mlp", negate), before)


@pytest.mark.parametrize("way", WAYS)
def test_on_the_shared_expert(way):
    Twins("deepseek_v3").check(lambda layer: way(layer.mlp, "shared_experts", negate), before=True)


@pytest.mark.parametrize("way", WAYS)
def test_on_the_experts_it_is_refused_before_and_works_after(way):
    twins = Twins("mixtral")
    way(twins.layers[0].mlp, "experts", negate)
    with pytest.raises(NotImplementedError, match=r"has hooks or a patched|common interface"):
        replace_moe_blocks(twins.model)
    Twins("mixtral").check(lambda layer: way(layer.mlp, "experts", negate), before=False)


def test_on_a_child_of_the_router():
    Twins("deepseek_v4").check(lambda it: hook(it.mlp.gate, "score_fn", lambda out: out**8), False)


def test_on_the_class_of_the_router(monkeypatch):
    twins = Twins("mixtral")
    kind = type(twins.layers[0].mlp.gate)
    patched = changing_result(kind.forward, steer)
    twins.check(lambda layer: monkeypatch.setattr(kind, "forward", patched), before=False)


def test_on_every_module():
    twins, handles = Twins("mixtral"), []
    kind = type(twins.layers[0].mlp.gate)

    def add_once(layer):
        if not handles:
            register = torch.nn.modules.module.register_module_forward_hook
            handles.append(register(lambda it, _, out: steer(out) if type(it) is kind else out))

    try:
        twins.check(add_once, before=False)
    finally:
        handles[0].remove()


def test_a_hook_sees_the_inputs_that_it_saw_before_and_its_removal_restores_the_bits():
    for model_type in MODEL_TYPES:
        twins, seen = Twins(model_type), []
        replace_moe_blocks(twins.model)
        expected = twins.run(twins.layers[0])
        for layer in twins.layers:
            parts = [part for name, part in layer.mlp.named_children() if name != "shared_experts"]
            watch = functools.partial(lambda to, _, inputs: to.append(inputs[0].shape), seen)
            handles = [part.register_forward_pre_hook(watch) for part in parts]
            twins.run(layer)
            for handle in handles:
                handle.remove()
        assert len(seen) == 4
        assert seen[:2] == seen[2:]
        assert same_bits(twins.run(twins.layers[0]), expected)


def test_a_state_dict_hook_keeps_the_block_and_an_undone_patch_does_not():
    hooked, undone = (tiny_block("mixtral", "MixtralSparseMoeBlock") for _ in range(2))
    hooked._register_state_dict_hook(lambda module, state, *_: state.update(note=1))
    undone.forward, undone.experts.forward = undone.forward, undone.experts.forward
    holder = torch.nn.Sequential(hooked, undone)
    assert replace_moe_blocks(holder) == ["0.experts", "1"]
    assert holder.state_dict()["note"] == 1


def test_a_model_whose_routers_have_hooks_compiles_whole():
    torch.compiler.reset()
    model, input_ids = tiny_model("mixtral"), tokens()
    model(input_ids, output_router_logits=True)
    replace_moe_blocks(model)
    hook(model.model.layers[0].mlp, "gate", steer)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        expected = model(input_ids, use_cache=False).logits
        assert same_bits(compiled(input_ids, use_cache=False).logits, expected)


def test_a_block_that_was_pickled_without_the_type_of_its_router():
    twins = Twins("deepseek_v4")
    replace_moe_blocks(twins.model)
    block, expected = twins.layers[0].mlp, twins.run(twins.layers[0])
    del block._router_type, block._hashed
    torch.save(block, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert isinstance(loaded, MoeBlock)
    assert same_bits(run_block(loaded, twins.x, twins.input_ids), expected)


def test_the_hooks_of_a_device_map_do_not_count():
    accelerate = pytest.importorskip("accelerate")
    plain, input_ids = tiny_model("deepseek_v3"), tokens()
    mapped = accelerate.dispatch_model(copy.deepcopy(plain), {"": "cpu"}, force_hooks=True)
    assert "forward" in vars(mapped.model.layers[1].mlp.experts)
    assert replace_moe_blocks(mapped) == replace_moe_blocks(plain)
    assert same_bits(mapped(input_ids).logits, plain(input_ids).logits)
