"""Gradients through the layer, against PyTorch's. The conformance cases have the tight bounds."""

import copy

import pytest
import torch
from reference import activate, ints, randn, same_bits
from torch.autograd import forward_ad, grad
from torch.utils.checkpoint import checkpoint

import moekit
from moekit import _training_weights
from moekit.nn import MoeLayer
from moekit.training import TrainableExperts

TOKENS, EXPERTS, TOP_K, HIDDEN, WIDTH = 48, 4, 2, 160, 96
FORMATS = ["fp8", "mxfp8", "mxfp4", "bf16", "fp8_row", "nvfp4", "int4"]


def projections(*count):
    """Every format holds these values, or nearly so."""
    shapes = (WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)
    return [torch.randint(-1, 2, (*count, *shape)) / 8 for shape in shapes]


def stored(floats, format):
    """INT4's own scales would not keep the values of `projections`."""
    if format != "int4":
        return moekit.quantize_experts(*floats, format)

    def pack(values):
        codes, scales = (8 * values).int() & 15, torch.full_like(values[..., ::32], 1 / 8)
        packed = (codes[..., ::2] + 16 * codes[..., 1::2]).to(torch.uint8)
        return moekit.WeightOnly(packed, scales.contiguous(), format, group=32)

    return moekit.Experts(*map(pack, floats))


def leaf(*shape, scale=1.0):
    return (torch.randn(shape) * scale).requires_grad_()


def routes(tokens=TOKENS):
    return torch.rand(tokens, EXPERTS).topk(TOP_K).indices, leaf(tokens, TOP_K)


def exact_experts(x, ids, weights, floats, biases=None, activation=None, on_input=False):
    out = 0
    for index, (gate, up, down) in enumerate(zip(*floats, strict=True)):
        own = [bias[index] for bias in biases] if biases else (0, 0, 0)
        for chosen, weight in zip((ids == index).T[..., None], weights.T[..., None], strict=True):
            rows, after = (x * weight, 1) if on_input else (x, weight)
            inner = activate(rows @ gate.T + own[0], rows @ up.T + own[1], activation)
            out = out + chosen * after * (inner @ down.T + own[2])
    return out


def assert_same_gradients(got, exact, inputs):
    """Each has passed through up to five roundings to E4M3, of at most 3.6% each."""
    seed = torch.randn_like(exact)
    ours, theirs = grad(got, inputs, seed.to(got.dtype)), grad(exact, inputs, seed)
    for at, (a, b) in enumerate(zip(ours, theirs, strict=True)):
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        assert (a - b).float().norm() < 0.036 * 5**0.5 * b.float().norm(), f"input {at}"


@pytest.mark.parametrize("format", FORMATS)
def test_gradients_pass_through_frozen_experts(device, format):
    x, weight, bias = leaf(TOKENS, HIDDEN), leaf(EXPERTS, HIDDEN, scale=0.1), leaf(EXPERTS)
    biases, gate = [leaf(EXPERTS, n) for n in (WIDTH, WIDTH, HIDDEN)], leaf(1, HIDDEN, scale=0.1)
    floats, shared = projections(EXPERTS), projections()
    got = moekit.moe_layer(
        x.view(2, -1, HIDDEN),
        stored(floats, format),
        moekit.Router(weight, TOP_K, logit_bias=bias),
        biases=biases,
        shared=stored(shared, format),
        shared_gate=gate,
    )
    logits, ids = (x @ weight.T + bias).topk(TOP_K)
    exact = exact_experts(x, ids, logits.softmax(1), floats, biases)
    first = torch.zeros(TOKENS, 1)
    exact = exact + exact_experts(x, first, (x @ gate.T).sigmoid(), [it[None] for it in shared])
    assert_same_gradients(got.flatten(0, 1), exact, [x, weight, bias, *biases, gate])


@pytest.mark.parametrize("on_input", [False, True])
def test_a_shard_with_given_routes(device, on_input):
    x, (ids, weights), floats = leaf(TOKENS, HIDDEN), routes(), projections(2)
    settings = {"activation": moekit.GptOss(100.0), "weight_on_input": on_input, "first_expert": 1}
    layer = MoeLayer(moekit.quantize_experts(*floats), total_experts=EXPERTS, **settings)
    exact = exact_experts(x, ids - 1, weights, floats, None, moekit.GptOss(100.0), on_input)
    assert_same_gradients(layer(x.bfloat16(), ids, weights), exact, [x, weights])
    [to_weights] = grad(layer(x, ids, weights).sum(), weights)
    assert torch.equal(to_weights != 0, (ids == 1) | (ids == 2))


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "sqrt_softplus"])
def test_the_router_alone(device, scoring, renormalize):
    inputs = x, weight, bias = leaf(9, HIDDEN), leaf(40, HIDDEN, scale=0.1), leaf(40)
    router = moekit.Router(weight, 3, scoring, renormalize, 2.5, 4, 2, bias, leaf(40))
    ids, weights = moekit.route(x, router)
    logits = x @ weight.T + bias
    scores = {
        "softmax": logits.softmax(1),
        "sigmoid": logits.sigmoid(),
        "sqrt_softplus": torch.nn.functional.softplus(logits).sqrt(),
    }[scoring].gather(1, ids.long())
    exact, seed = 2.5 * scores / (scores.sum(1, True) if renormalize else 1), torch.randn(9, 3)
    expected = grad(exact, inputs, seed)
    for got in (weights, moekit.route(x, router, ids=ids.long()).weights):
        torch.testing.assert_close(grad(got, inputs, seed), expected, rtol=1e-3, atol=1e-4)


def frozen_layer():
    router = moekit.Router(randn(EXPERTS, HIDDEN), TOP_K)
    shared = moekit.quantize_experts(*projections())
    layer = MoeLayer(moekit.quantize_experts(*projections(EXPERTS)), router, shared=shared)
    layer.router_weight = torch.nn.Parameter(layer.router_weight / 8)
    return layer


def trainable(dtype=torch.float32, **settings):
    gate, up, down = (it.to(dtype) for it in projections(EXPERTS))
    return TrainableExperts(torch.cat((gate, up), 1), down, **settings)


def test_the_forward_pass_keeps_its_bits_and_saves_only_its_inputs():
    layer, x, saved = frozen_layer(), leaf(TOKENS, HIDDEN), {}
    with torch.autograd.graph.saved_tensors_hooks(
        lambda it: saved.setdefault(it.data_ptr(), it), lambda it: it
    ):
        out = layer(x)
    with torch.no_grad():
        assert same_bits(out, layer(x))
    known = {it.data_ptr() for it in (x, *layer.buffers(), *layer.parameters())}
    assert [it.shape for at, it in saved.items() if at not in known] == [(TOKENS, TOP_K)] * 2


def test_out_gets_the_history_and_is_still_checked():
    layer, x, out = frozen_layer(), leaf(TOKENS, HIDDEN), torch.empty(TOKENS, HIDDEN)
    moekit.moe_layer(x, layer.experts, layer.router, shared=layer.shared, out=out)
    assert same_bits(*(grad(it.sum(), x)[0] for it in (out, layer(x))))
    with pytest.raises(ValueError, match="`out`"):
        moekit.moe_layer(x, layer.experts, layer.router, out=torch.empty(1, HIDDEN))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_compiled_gradients_have_the_same_bits(device, backend):
    torch.compiler.reset()
    layer, experts = frozen_layer(), trainable(torch.bfloat16)

    def block(x, y, ids, weights):
        return layer(x), experts(y, ids, weights)

    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (5, 9):
        x, y, (ids, weights) = leaf(tokens, HIDDEN), leaf(tokens, HIDDEN), routes(tokens)
        inputs, seeds = [x, y, weights, layer.router_weight, *experts.parameters()], [x, y]
        ours, theirs = (grad(it(x, y, ids, weights), inputs, seeds) for it in (compiled, block))
        assert all(map(same_bits, ours, theirs))
        experts.down_proj.data.neg_()


def test_what_has_no_gradient_raises():
    x, (ids, weights), floats = leaf(TOKENS, HIDDEN), routes(), projections(EXPERTS)
    experts = moekit.quantize_experts(floats[0].requires_grad_(), *floats[1:])
    with pytest.raises(NotImplementedError, match="no backward pass"):
        moekit.moe_layer(x, experts, ids=ids, weights=weights).sum().backward()
    [first] = grad(frozen_layer()(x).square().sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError, match="first derivatives"):
        first.sum().backward()
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        trainable()(forward_ad.make_dual(x, x), ids, weights)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_trainable_experts(device, dtype):
    biases = [torch.randn(EXPERTS, n) for n in (WIDTH, WIDTH, HIDDEN)]
    experts, x, (ids, weights) = trainable(dtype, biases=biases), leaf(TOKENS, HIDDEN), routes()
    gate_up, down, *biases = experts.parameters()
    ids[ids == 2] = -1
    exact = exact_experts(x, ids, weights, [*gate_up.float().chunk(2, 1), down.float()], biases)
    assert_same_gradients(experts(x, ids, weights), exact, [x, weights, *experts.parameters()])
    experts(x, ids, weights).sum().backward()
    for parameter in experts.parameters():
        assert parameter.grad.flatten(1).any(1).tolist() == [True, True, False, True]


def test_no_tokens_give_zeros(device):
    experts = trainable()
    experts(leaf(0, HIDDEN), *routes(0)).sum().backward()
    assert not any(parameter.grad.any() for parameter in experts.parameters())


@pytest.mark.parametrize("way", ["checkpoint", "reentrant", "autocast", "copy"])
def test_the_way_of_running_changes_no_bit(device, way):
    experts, arguments = trainable(), (leaf(TOKENS, HIDDEN), *routes())
    experts(*arguments).square().sum().backward()
    once = [parameter.grad.clone() for parameter in experts.parameters()]
    if way == "copy":
        experts = copy.deepcopy(experts)
        experts.gate_up_proj.grad, experts.down_proj.grad = (it.clone() for it in once)
    with torch.autocast(device, enabled=way == "autocast"):
        if way in ("checkpoint", "reentrant"):
            out = checkpoint(experts, *arguments, use_reentrant=way == "reentrant")
        else:
            out = experts(*arguments)
    out.square().sum().backward()
    for parameter, first in zip(experts.parameters(), once, strict=True):
        assert same_bits(parameter.grad, 2 * first)


@pytest.fixture
def quantizations(monkeypatch):
    calls, real = [], _training_weights._quantize
    monkeypatch.setattr(_training_weights, "_quantize", lambda it: calls.append(1) or real(it))
    return calls


@pytest.mark.parametrize("fused", [False, True])
def test_weights_are_quantized_once_for_each_step(device, quantizations, fused):
    experts, arguments = trainable(), (leaf(TOKENS, HIDDEN), *routes())
    optimizer = torch.optim.AdamW(experts.parameters(), fused=fused)
    for step in range(1, 4):
        for _ in range(3):
            checkpoint(experts, *arguments, use_reentrant=False).square().sum().backward()
        assert len(quantizations) == 2 * step
        optimizer.step()
        assert not _training_weights._KEPT


def free_and_refill(weight):
    values, storage = -weight.detach(), weight.untyped_storage()
    storage.resize_(0)
    storage.resize_(values.nbytes)
    weight.data.copy_(values)


CHANGES = {
    "in place": lambda weight: weight.detach().neg_(),
    "data": lambda weight: weight.data.neg_(),
    "new data": lambda weight: setattr(weight, "data", -weight.data),
    "numpy": lambda weight: weight.detach().numpy().__imul__(-1),
    "dlpack": lambda weight: torch.from_dlpack(weight.detach()).neg_(),
    "moekit": lambda weight: moekit.write_slice(weight.data, -weight.data),
    "storage": free_and_refill,
}


@pytest.mark.parametrize("change", CHANGES)
def test_no_change_leaves_them_stale(change):
    experts, arguments = trainable(), (leaf(TOKENS, HIDDEN), *routes())
    before = experts(*arguments)
    CHANGES[change](experts.down_proj)
    assert torch.equal(experts(*arguments), -before)


@pytest.mark.parametrize(
    "alias", [lambda it: it.numpy(), torch.from_dlpack], ids=["numpy", "dlpack"]
)
def test_an_older_alias_leaves_them_stale_for_no_longer_than_a_step(alias):
    experts, arguments = trainable(), (leaf(TOKENS, HIDDEN), *routes())
    values, optimizer = alias(experts.down_proj.detach()), torch.optim.SGD(experts.parameters())
    before = experts(*arguments)
    values *= -1
    if isinstance(values, torch.Tensor):
        optimizer.step()
    assert torch.equal(experts(*arguments), -before)


def test_parameters_in_one_buffer_do_not_hide_each_others_changes():
    flat = torch.randn(3, EXPERTS, WIDTH, HIDDEN)
    experts = TrainableExperts(flat[:2].view(EXPERTS, -1, HIDDEN), flat[2].view(-1, HIDDEN, WIDTH))
    arguments = leaf(TOKENS, HIDDEN), *routes()
    before = experts(*arguments)
    flat.data[2].neg_()
    assert torch.equal(experts(*arguments), -before)


def test_wrong_arguments():
    gate_up, down = trainable().parameters()
    for arguments, settings, message in [
        ((gate_up[:, 1:], down), {}, "`gate_up` must have shape"),
        ((gate_up[..., :8], down[:, :8]), {}, "multiples of 16"),
        ((gate_up.double(), down), {}, "`gate_up` must be one of"),
        ((gate_up, down), {"first_expert": 1, "total_experts": 4}, "lie within"),
    ]:
        with pytest.raises(ValueError, match=message):
            TrainableExperts(*arguments, **settings)
    with pytest.raises(ValueError, match="`hidden_states` must have a last axis of 160"):
        trainable()(randn(2, 32), ints([[0], [1]]), torch.ones(2, 1))


def test_the_benchmark_times_only_right_gradients(run, device, monkeypatch):
    options = "--device", device, "--shapes", "small", "--tokens", "32", "--no-compile"
    status, output = run("benches/training.py", *options)
    assert (status, output.count("times PyTorch's best speed")) == (0, 1), output
    forward = TrainableExperts.forward
    monkeypatch.setattr(TrainableExperts, "forward", lambda *given: 1.2 * forward(*given))
    status, output = run("benches/training.py", *options)
    assert (status, output.count("WRONG")) == (1, 1), output
