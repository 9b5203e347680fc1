"""A state dict that a layer refuses leaves it as it was."""

import itertools

import pytest
import torch
from reference import randn, same_bits
from test_formats import FORMATS, experts

import moekit
from moekit.nn import MoeLayer


def layer(format="fp8", shared=True):
    router = moekit.Router(randn(4, 128), 2, correction_bias=randn(4))
    biases = tuple(randn(3, 4, 128))
    return MoeLayer(
        experts(format, 4), router, biases=biases, shared=experts(format) if shared else None
    )


def check_refusal(module, state, error, message, **options):
    before = {key: tensor.clone() for key, tensor in module.state_dict().items()}
    with pytest.raises(error, match=message):
        module.load_state_dict(state, **options)
    assert all(same_bits(tensor, before[key]) for key, tensor in module.state_dict().items())


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(("ours", "theirs"), list(itertools.permutations(FORMATS, 2)))
def test_another_format(device, ours, theirs, assign):
    state = torch.nn.Sequential(layer(theirs)).state_dict()
    module = torch.nn.Sequential(layer(ours))
    # These two have the same shapes, but not the same type of scales.
    message = (
        "`0.gate_scales` must be"
        if {ours, theirs} == {"mxfp4", "int4"}
        else "size mismatch for 0.gate_"
    )
    check_refusal(module, state, RuntimeError, message, assign=assign)


def test_other_keys_are_refused_unless_the_load_is_not_strict(device):
    full, plain = layer(), layer(shared=False)
    check_refusal(full, plain.state_dict(), RuntimeError, "Missing key.*shared_down_codes")
    check_refusal(plain, full.state_dict(), RuntimeError, "Unexpected key.*shared_down_codes")
    assert len(full.load_state_dict(plain.state_dict(), strict=False).missing_keys) == 6
    assert same_bits(full.down_codes, plain.down_codes)


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("must be a tensor", lambda tensor: None),
        ("must be a dense tensor with values", lambda tensor: tensor.to("meta")),
        ("must be torch.uint8, but got torch.float32", lambda tensor: tensor.float()),
    ],
)
def test_a_last_entry_of_the_wrong_kind(device, message, change):
    state = layer("mxfp4").state_dict()
    state["shared_down_scales"] = change(state["shared_down_scales"])
    check_refusal(layer("mxfp4"), state, RuntimeError, f"`shared_down_scales` {message}")


@pytest.mark.parametrize(
    ("format", "key", "value"),
    [
        *(("fp8", "down_codes", byte) for byte in (0x7F, 0xFF)),
        *(("fp8", "up_scales", value) for value in (torch.nan, torch.inf, -torch.inf)),
        ("mxfp8", "shared_gate_codes", 0x7F),
        ("mxfp4", "shared_down_scales", 0xFF),
        ("bf16", "up_codes", torch.inf),
        ("nvfp4", "down_scales", 0x7F),
        ("nvfp4", "gate_tensor_scales", torch.nan),
        ("int4", "shared_up_scales", torch.nan),
        ("fp8", "down_bias", -torch.inf),
        ("fp8", "router_weight", torch.nan),
        ("fp8", "router_correction_bias", torch.nan),
    ],
)
def test_a_value_that_is_not_finite(device, format, key, value):
    state = layer(format).state_dict()
    (state[key].view(torch.uint8) if isinstance(value, int) else state[key]).view(-1)[-2] = value
    check_refusal(layer(format), state, ValueError, f"`{key}` must be finite")


@pytest.mark.parametrize("format", FORMATS)
def test_what_is_accepted_loads_exactly(device, format):
    source, module, x = layer(format), layer(format), randn(5, 128)
    source.router_correction_bias[1] = -torch.inf
    state = {f"old_{key}": tensor for key, tensor in source.state_dict().items()}
    if format.startswith("mx"):
        other_bytes = getattr(torch, "float8_e8m0fnu", torch.int8)
        state["old_up_scales"] = state["old_up_scales"].view(other_bytes)

    def rename(state, *rest):
        for key in list(state):
            state[key.removeprefix("old_")] = state.pop(key)

    module._register_load_state_dict_pre_hook(rename)
    module.load_state_dict(state)
    assert same_bits(module(x), source(x))
    assert len(module._load_state_dict_pre_hooks) == 1


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("format", FORMATS)
def test_quantizing_hides_no_weight_that_is_not_finite(format, value):
    for projection in range(3):
        weights = torch.randn(3, 1, 128, 128) / 12
        weights[projection, 0, 5, 7] = value
        experts = moekit.quantize_experts(*weights, format)
        layer = MoeLayer(experts, moekit.Router(torch.randn(1, 128), 1))
        out = layer(torch.randn(4, 128))[:, 5]
        # BF16 holds an infinity as it is.
        assert (~out.isfinite() if format == "bf16" else out.isnan()).all()
