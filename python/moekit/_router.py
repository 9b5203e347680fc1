"""The router of a block that gives it another input than its experts."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ._moe import route
from ._state import LoadsWhole, keeping_type
from ._types import Router, Routes, flatten_routing


class SeparateRouter(LoadsWhole):
    """`MoeLayer.separate_router`. It returns the ids and the weights to give the layer."""

    weight: Tensor

    def __init__(self, router: Router, expert_scales: Tensor | None) -> None:
        super().__init__()
        self._rule = router.top_k, *flatten_routing(router)
        self.register_buffer("weight", router.weight)
        parts = {
            "logit_bias": router.logit_bias,
            "correction_bias": router.correction_bias,
            "expert_scales": expert_scales,
        }
        # torch.export miscounts the buffers if one that is None comes before one that is not.
        for name in sorted(parts, key=lambda name: parts[name] is None):
            self.register_buffer(name, parts[name])

    def forward(self, states: Tensor) -> Routes:
        """`states` is `[..., hidden]`, and both results are `[tokens, top_k]`."""
        logit_bias, correction_bias, scales = [
            getattr(self, name) for name in ("logit_bias", "correction_bias", "expert_scales")
        ]
        router = Router(self.weight, *self._rule, logit_bias, correction_bias)
        ids, weights = route(torch.atleast_2d(states).flatten(0, -2).contiguous(), router)
        return Routes(ids, weights if scales is None else weights * scales[ids])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> SeparateRouter:
        super()._apply(keeping_type(fn), recurse)  # type: ignore[no-untyped-call]
        return self
