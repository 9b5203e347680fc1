"""What the plug-ins for serving engines share: the layer, on tensors as engines keep them."""

from __future__ import annotations

import torch
from torch import Tensor

from ._moe import moe_layer
from ._types import BLOCK, Activation, Experts, Pair

NAME = "moekit"


def why_not_on(device: torch.device | str, hidden: int, dtype: torch.dtype) -> str | None:
    """Has the op itself judge the device, the width and the type, by a call without tokens."""

    def weight(rows: int, columns: int) -> Pair:
        blocks = -(-rows // BLOCK), -(-columns // BLOCK)
        return (
            torch.empty(1, rows, columns, dtype=torch.float8_e4m3fn, device=device),
            torch.empty(1, *blocks, dtype=torch.float32, device=device),
        )

    tokens = torch.empty(0, hidden, dtype=dtype, device=device)
    ids, weights = tokens.new_empty(0, 1, dtype=torch.int32), tokens.new_empty(0, 1)
    try:
        run_fused(tokens, weight(2 * BLOCK, hidden), weight(hidden, BLOCK), ids, weights)
    except (ValueError, NotImplementedError, RuntimeError) as error:
        return str(error)
    return None


def run_fused(
    hidden_states: Tensor,
    gate_up: Pair,
    down: Pair,
    ids: Tensor,
    weights: Tensor,
    activation: Activation = None,
    biases: tuple[Tensor | None, Tensor | None] = (None, None),
    out: Tensor | None = None,
) -> Tensor:
    """The layer on views of block-FP8 weights whose gate and up are one tensor, gate first.

    `ids` count the experts that are held here, and any other id is dropped. Nothing is kept between
    calls, so an engine may reload or rearrange the weights in place.
    """
    all_biases = None
    if biases[0] is not None or biases[1] is not None:
        inward, outward = (
            hidden_states.new_zeros(codes.shape[:2]) if bias is None else bias
            for bias, (codes, _) in zip(biases, (gate_up, down), strict=True)
        )
        gate, up = inward.chunk(2, -1)
        all_biases = gate.contiguous(), up.contiguous(), outward
    return moe_layer(
        hidden_states.contiguous(),
        Experts.from_fused((gate_up[0], gate_up[1].float()), (down[0], down[1].float())),
        ids=ids.contiguous(),
        weights=weights.float().contiguous(),
        activation=activation,
        biases=all_biases,
        out=out,
    )
