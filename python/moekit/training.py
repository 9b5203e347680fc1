"""Experts whose weights are trained, with every GEMM in block-scaled FP8."""

from __future__ import annotations

from torch import Tensor
from torch.nn import Module, Parameter

from ._backward import float_experts
from ._interop import shape_of
from ._training_weights import may_keep
from ._types import Activation, flatten_activation, flatten_biases
from .nn import _FLOATS, _check_tensor, _checked_tokens, _rows

__all__ = ["TrainableExperts"]

_OP = "TrainableExperts"
_BIASES = "gate_bias", "up_bias", "down_bias"


class TrainableExperts(Module):
    """Routed experts with float parameters, which run by DeepSeek-V3's recipe for FP8 training.

    The parameters are quantized when they are first used, and again only once they have changed.
    The router is the caller's, so its logits are at hand for a balancing loss.

    Args:
        gate_up: `[experts, 2 * intermediate, hidden]`, with the gate's rows first, in `bfloat16`,
            `float16` or `float32`. It becomes the parameter `gate_up_proj`, and is not copied.
        down: `[experts, hidden, intermediate]`, which becomes `down_proj`.
        activation: As in `moekit.moe_layer`, and so are the others. Biases become parameters too.
    """

    def __init__(
        self,
        gate_up: Tensor,
        down: Tensor,
        *,
        activation: Activation = None,
        biases: tuple[Tensor, Tensor, Tensor] | None = None,
        weight_on_input: bool = False,
        power_of_two: bool = False,
        first_expert: int = 0,
        total_experts: int | None = None,
    ) -> None:
        super().__init__()
        held, self.hidden, width = shape_of(_OP, "down", down, 3)
        if (seen := [*shape_of(_OP, "gate_up", gate_up, 3)]) != [held, 2 * width, self.hidden]:
            rule = f"have shape {[held, 2 * width, self.hidden]}"
            raise ValueError(f"{_OP}: `gate_up` must {rule}, but got {seen}")
        if not (width and self.hidden) or width % 16 or self.hidden % 16:
            rule = "have widths that are positive multiples of 16"
            raise ValueError(f"{_OP}: `down` must {rule}, but got {[*down.shape]}")
        self.held_experts = range(first_expert, first_expert + held)
        self.total_experts = first_expert + held if total_experts is None else total_experts
        if first_expert < 0 or self.held_experts.stop > self.total_experts:
            rule = f"lie within 0..{self.total_experts}"
            raise ValueError(f"{_OP}: the held experts must {rule}, but got {self.held_experts}")
        flatten_activation(_OP, activation)
        self.activation, self.power_of_two = activation, power_of_two
        self.weight_on_input = weight_on_input
        self.gate_up_proj, self.down_proj = _parameter("gate_up", gate_up), _parameter("down", down)
        given = [_parameter("biases", bias) for bias in flatten_biases(_OP, biases, 3)]
        for at, name in enumerate(_BIASES):
            self.register_parameter(name, given[at] if given else None)

    def forward(self, hidden_states: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Returns a new tensor like `hidden_states`.

        Args:
            hidden_states: `[..., hidden]`: `bfloat16`, `float16` or `float32`.
            ids: Each token's experts: `[..., top_k]`. Those of no expert here are dropped.
            weights: Their weights, of any float type.
        """
        tokens = _rows("hidden_states", _checked_tokens(_OP, hidden_states, self.hidden))
        projections = [self.gate_up_proj, self.down_proj]
        biases = [getattr(self, name) for name in _BIASES]
        out = float_experts(
            (tokens, _rows("ids", ids), _rows("weights", weights)),
            projections,
            [] if biases[0] is None else biases,
            flatten_activation(_OP, self.activation),
            power_of_two=self.power_of_two,
            first_expert=self.held_experts.start,
            weight_on_input=self.weight_on_input,
            keep=may_keep(self, projections),
        )
        return out.view(hidden_states.shape)

    def extra_repr(self) -> str:
        held = f"experts {self.held_experts.start}..{self.held_experts.stop}"
        return f"{held} of {self.total_experts}, hidden={self.hidden}"


def _parameter(name: str, tensor: Tensor) -> Parameter:
    _check_tensor(name, tensor)
    if tensor.dtype not in _FLOATS:
        raise ValueError(f"{_OP}: `{name}` must be one of {_FLOATS}, but got {tensor.dtype}")
    return tensor if isinstance(tensor, Parameter) else Parameter(tensor.detach())
