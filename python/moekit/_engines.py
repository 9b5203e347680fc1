"""What the plug-ins for serving engines share: the layer, on tensors as engines keep them."""

from __future__ import annotations

import torch
from torch import Tensor

from ._moe import moe_layer
from ._types import BLOCK, Experts, Fp8, Pair

NAME = "moekit"


def fp8_experts(gate_up: Pair, down: Pair) -> Experts:
    """Views of block-FP8 weights whose gate and up are one tensor, gate first."""
    return Experts.from_fused((gate_up[0], gate_up[1].float()), (down[0], down[1].float()))


def fp8_probe(device: torch.device | str, hidden: int) -> Experts:
    """One expert with any values, for `why_not`."""

    def weight(rows: int, columns: int) -> Fp8:
        blocks = -(-rows // BLOCK), -(-columns // BLOCK)
        return Fp8(
            torch.empty(1, rows, columns, dtype=torch.float8_e4m3fn, device=device),
            torch.empty(1, *blocks, dtype=torch.float32, device=device),
        )

    return fp8_experts(weight(2 * BLOCK, hidden), weight(hidden, BLOCK))


def why_not(probe: Experts, dtype: torch.dtype) -> str | None:
    """Has the op itself judge the device, the widths and the type, by a call without tokens."""
    codes = probe.down[0]
    tokens = codes.new_empty(0, codes.shape[1], dtype=dtype)
    ids, weights = (codes.new_empty(0, 1, dtype=kind) for kind in (torch.int32, torch.float32))
    try:
        moe_layer(tokens, probe, ids=ids, weights=weights)
    except (ValueError, NotImplementedError, RuntimeError) as error:
        return str(error)
    return None


def split_biases(
    gate_up: Tensor | None, down: Tensor | None, experts: Experts
) -> tuple[Tensor, Tensor, Tensor] | None:
    """Views of an engine's biases, with zeros for one that it lacks."""
    if gate_up is None and down is None:
        return None
    inward, outward = experts.gate[0], experts.down[0]
    if gate_up is None:
        gate_up = inward.new_zeros(len(inward), 2 * inward.shape[1], dtype=torch.float32)
    if down is None:
        down = outward.new_zeros(outward.shape[:2], dtype=torch.float32)
    gate, up = gate_up.chunk(2, -1)
    return gate, up, down
