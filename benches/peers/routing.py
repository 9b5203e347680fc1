"""The right choices of a router whose correction bias is zero, made by PyTorch alone."""

from __future__ import annotations

import torch
from cases import Model
from torch import Tensor


def choose(logits: Tensor, model: Model) -> tuple[Tensor, Tensor]:
    """Each token's experts, and a mask of the experts in the groups that it keeps."""
    grouped = logits.unflatten(1, (model.routing.groups, -1))
    group_scores = grouped.sigmoid().topk(2).values.sum(2)
    kept = _mask(group_scores.topk(model.routing.kept_groups).indices, model.routing.groups)
    allowed = kept.repeat_interleave(grouped.shape[2], 1)
    return logits.where(allowed, -torch.inf).topk(model.top_k).indices, allowed


def routing_weights(logits: Tensor, ids: Tensor, model: Model) -> Tensor:
    scores = logits.softmax(1) if model.routing.scoring == "softmax" else logits.sigmoid()
    chosen = scores.gather(1, ids)
    return chosen / chosen.sum(1, keepdim=True) * model.routing.scale


def is_clear(logits: Tensor, model: Model) -> Tensor:
    """Whether each token keeps its experts however its logits are rounded, even to BF16.

    Libraries may rightly differ on a near tie, so only such tokens let every output be checked.
    """
    ids, allowed = choose(logits, model)
    chosen, doubt = _mask(ids, model.experts), logits.abs() * 2**-8 + 1e-3

    def survives(lowered: Tensor) -> Tensor:
        others, _ = choose(torch.where(lowered, logits - doubt, logits + doubt), model)
        return chosen.gather(1, others).all(1)

    return survives(chosen) & survives(allowed)


def _mask(ids: Tensor, count: int) -> Tensor:
    return ids.new_zeros(len(ids), count, dtype=torch.bool).scatter_(1, ids, True)
