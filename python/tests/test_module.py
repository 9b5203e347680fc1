"""`moekit.nn.MoeLayer`, and the weights that it is made from."""

import families
import pytest
import torch
from reference import ints, randn, random_experts, same_bits

import moekit
from moekit.nn import MoeLayer

HIDDEN = 256


def layer(**options):
    router = moekit.Router(randn(4, HIDDEN), 2, correction_bias=randn(4, dtype=torch.float32))
    return MoeLayer(random_experts(4), router, **options)


@pytest.mark.parametrize("format", ["fp8", "mxfp8", "mxfp4"])
def test_quantize_experts_takes_any_strides(device, format):
    fused, down = randn(3, 96, 320).mT, randn(3, 160, 96).mT
    views = fused[:, ::2], fused[:, 1::2], down
    copies = moekit.quantize_experts(*(view.contiguous() for view in views), format)
    for got, expected in zip(moekit.quantize_experts(*views, format), copies, strict=True):
        assert all(map(same_bits, got[:2], expected[:2]))
    assert [weight[2:] for weight in MoeLayer(copies).experts] == [weight[2:] for weight in copies]
    with pytest.raises(ValueError, match=r"`down` must have shape \[3, 96, 160\]"):
        moekit.quantize_experts(*views[:2], down.mT, format)


@pytest.mark.parametrize("shape", [(), (0,), (5,), (2, 0), (2, 3)], ids=str)
def test_is_the_function_on_any_leading_axes(device, shape):
    biases = randn(4, 128), randn(4, 128), randn(4, HIDDEN)
    options = {"activation": moekit.GptOss(), "biases": biases, "shared": random_experts()}
    module, x = layer(power_of_two=True, **options), randn(*shape, 2 * HIDDEN)[..., ::2]
    rows = x.reshape(-1, HIDDEN).contiguous()
    expected = moekit.moe_layer(rows, module.experts, module.router, power_of_two=True, **options)
    assert same_bits(module(x), expected.view(x.shape))


def test_a_shard_without_a_router_may_hold_fewer_experts_than_a_token_has(device):
    x, experts = randn(1, HIDDEN), random_experts(2)
    routes = {"ids": ints([[5, 1, 0]]), "weights": torch.rand(1, 3)}
    assert same_bits(MoeLayer(experts)(x, **routes), moekit.moe_layer(x, experts, **routes))


@pytest.mark.parametrize(
    "cast", [torch.nn.Module.half, torch.nn.Module.double, lambda module: module.type(torch.half)]
)
def test_casts_change_nothing(device, cast):
    module, x = layer(shared=random_experts()), randn(5, HIDDEN)
    expected, types = module(x), [buffer.dtype for buffer in module.buffers()]
    assert [buffer.dtype for buffer in cast(module).buffers()] == types
    assert same_bits(module(x), expected)
    moved = module.to("meta", torch.bfloat16).buffers()
    assert [(buffer.is_meta, buffer.dtype) for buffer in moved] == [(True, it) for it in types]


def test_moves_between_devices(gpu):
    module, x = layer(), randn(5, HIDDEN)
    expected = module(x)
    assert module.cpu()(x.cpu()).device.type == "cpu"
    assert same_bits(module.to(gpu)(x), expected)


def test_the_output_may_be_written_before_it_is_differentiated():
    x, module = randn(2, 3, HIDDEN).requires_grad_(), layer()
    plain, written = (
        torch.autograd.grad(out.sum(), x)[0] for out in (module(x), module(x).add_(1))
    )
    assert plain.any()
    assert same_bits(written, plain)


@pytest.mark.parametrize("family", ["deepseek-v3", "deepseek-v4-hashed", "gpt-oss", "qwen2"])
def test_shards_hold_only_their_experts_and_add_up(device, tmp_path, family):
    tiny = families.RELEASED[family]()
    folder = tiny.save(tmp_path, shards=3)
    whole = MoeLayer.from_checkpoint(folder, families.LAYER)
    assert whole.format == ("fp8" if family in ("deepseek-v3", "qwen2") else "mxfp4")
    assert whole.power_of_two == (family == "deepseek-v4-hashed")
    x, input_ids = torch.randn(9, tiny.hidden), torch.randint(families.VOCABULARY, (9,))
    total = torch.zeros_like(x)
    for held in (range(3), range(3, 3), range(3, whole.total_experts)):
        shard = MoeLayer.from_checkpoint(folder, families.LAYER, experts=held)
        assert (shard.held_experts, shard.total_experts) == (held, whole.total_experts)
        assert same_bits(shard.experts.down[0], whole.experts.down[0][held.start : held.stop])
        total += shard(x, input_ids=input_ids)
    expected = whole(x, input_ids=input_ids)
    assert ((total - expected).norm(dim=1) < 2**-8 * expected.norm(dim=1)).all()


def test_the_state_of_another_shard_is_refused():
    first, second = (MoeLayer(random_experts(2), first_expert=start) for start in (0, 2))
    before = first.experts.gate[0].clone()
    with pytest.raises(ValueError, match=r"range\(0, 2\), but got range\(2, 4\)"):
        first.load_state_dict(second.state_dict())
    assert same_bits(first.experts.gate[0], before)


def test_what_cannot_be_loaded(tmp_path):
    folder = families.deepseek_v3().save(tmp_path / "model")
    for message, arguments, options in [
        ("No such file", (tmp_path / "absent", 1), {}),
        ("layer 0 is dense", (folder, 0), {}),
        ("`layer` must not be negative", (folder, -1), {}),
        ("`format` must be one of", (folder, 1, "fp6"), {}),
        (r"lie within 0\.\.16", (folder, 1), {"experts": range(8, 17)}),
        ("`experts` must not be negative", (folder, 1), {"experts": range(-1, 2)}),
        (r"distinct and in 0\.\.16", (folder, 1), {"experts": range(0, 18, 2)}),
        ("distinct ids", (folder, 1), {"experts": [0, 1, 0]}),
        ("`device` must be a CPU or a GPU", (folder, 1), {"device": "meta"}),
    ]:
        with pytest.raises(ValueError, match=message):
            MoeLayer.from_checkpoint(*arguments, **options)


def test_wrong_arguments():
    with pytest.raises(ValueError, match=r"`biases.gate` must have shape"):
        layer(biases=(randn(3, 128), randn(4, 128), randn(4, HIDDEN)))
    with pytest.raises(TypeError, match="`biases` must be a tuple of 3 tensors, but got 2"):
        layer(biases=(randn(4, 128), randn(4, 128)))
    with pytest.raises(TypeError, match=r"`router` must be a moekit.Router"):
        MoeLayer(random_experts(2), randn(2, HIDDEN))
    with pytest.raises(ValueError, match="`held_experts` must lie within"):
        layer(first_expert=1)
    with pytest.raises(ValueError, match="must have a last axis of 256"):
        layer()(randn(4, 128))
    with pytest.raises(ValueError, match="`router` must be given"):
        MoeLayer(random_experts(2))(randn(1, HIDDEN))
    with pytest.raises(ValueError, match="`ids` must be given with `weights`"):
        layer()(randn(1, HIDDEN), weights=torch.ones(1, 2))
    with pytest.raises(TypeError, match=r"`ids` must be a torch.Tensor"):
        layer()(randn(1, HIDDEN), [[0, 1]])
    hashed = layer(token_table=ints([[0, 1], [2, 3]]))
    with pytest.raises(ValueError, match="`input_ids` must be given"):
        hashed(randn(1, HIDDEN))
    for token in (-1, 2):
        with pytest.raises(IndexError):
            hashed(randn(1, HIDDEN), input_ids=ints([token]))


@pytest.mark.parametrize("strict", [False, True])
def test_torch_export(strict):
    module, x = layer(), randn(5, HIDDEN)
    program = torch.export.export(module, (x,), strict=strict)
    assert same_bits(program.module()(x), module(x))
