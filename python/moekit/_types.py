"""The values that ops take and return, and their flat forms in the native functions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, NamedTuple, NoReturn, TypeAlias, get_args

from ._interop import is_torch, shape_of

if TYPE_CHECKING:
    from torch import Tensor

Pair: TypeAlias = "tuple[Tensor, Tensor]"

BLOCK = 128
MX_BLOCK = 32
E2M1_MAGNITUDES = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0
E2M1_VALUES = *E2M1_MAGNITUDES, *(-magnitude for magnitude in E2M1_MAGNITUDES)


class Fp8(NamedTuple):
    """`float8_e4m3fn` codes, and a `float32` scale for each block. Ops take any such pair."""

    codes: Tensor
    scales: Tensor

    @property
    def mT(self) -> Fp8:
        """Both with their last two axes swapped. No data moves."""
        return Fp8(self.codes.mT, self.scales.mT)


MxLayout: TypeAlias = Literal["row_major", "shuffled_scales", "shuffled_a", "shuffled_b"]


class Mx(NamedTuple):
    """MXFP8 or MXFP4: codes with a power-of-two scale for every 32 along a row."""

    codes: Tensor
    """`float8_e4m3fn`, or bytes that hold two E2M1 codes each, the first in the low nibble."""
    scales: Tensor
    """`uint8` or `float8_e8m0fnu`."""
    layout: MxLayout = "row_major"
    """How both are arranged. `mx_shuffle` changes it."""
    extent: tuple[int, int] | None = None
    """The rows and the `k` of each matrix, if the layout has padded them."""


WeightOnlyFormat: TypeAlias = Literal["bf16", "fp8_row", "nvfp4", "int4"]


class WeightOnly(NamedTuple):
    """Row-major weights that multiply BF16 activations, with a leading axis if there are experts.

    A value is `(code - zero point) * scale * tensor scale`, with whichever of those it has.
    """

    codes: Tensor
    """`bfloat16` or `float8_e4m3fn` `[n, k]`, or bytes that hold two 4-bit codes each, the first in
    the low nibble. INT4's are signed."""
    scales: Tensor | None = None
    """For "fp8_row", `float32 [n, 1]`. For "nvfp4", `float8_e4m3fn [n, k / 16]`. For "int4", any
    float type, and `[n, ceil(k / group)]`."""
    format: WeightOnlyFormat = "bf16"
    tensor_scales: Tensor | None = None
    """For "nvfp4": one `float32` for each matrix."""
    zero_points: Tensor | None = None
    """Optional for "int4": `int8` from -64 to 64, in the shape of the scales."""
    group: int | None = None
    """For "int4": the codes under one scale. It is a power of two from 32 up, or at least `k`."""


class RowIds(NamedTuple):
    """The group of each row: `int32 [m]`.

    A row whose id is out of range belongs to no group. Its output is zeroed if its aligned block of
    128 rows holds a row that does belong to one.
    """

    ids: Tensor


class Spans(NamedTuple):
    """Each group's first row and number of rows, as `permute` makes them: `int32 [groups]`."""

    starts: Tensor
    sizes: Tensor


class PrefixSums(NamedTuple):
    """Each group's end: `int32 [groups]`. The next starts there, rounded up to `alignment`."""

    ends: Tensor
    alignment: int = 1


class Masked(NamedTuple):
    """Each group has a matrix of its own, and this many leading rows in use: `int32 [groups]`."""

    counts: Tensor


Groups: TypeAlias = RowIds | Spans | PrefixSums | Masked


class Clamped(NamedTuple):
    """`silu(min(gate, limit)) * clamp(up, -limit, limit)`."""

    limit: float


class GptOss(NamedTuple):
    """`g * sigmoid(alpha * g) * (clamp(up, -limit, limit) + 1)`, where `g = min(gate, limit)`."""

    limit: float = 7.0
    alpha: float = 1.702


@dataclass(frozen=True)
class ReGlu:
    """`relu(gate) * up`. With the same weights for both, it is a squared ReLU."""


@dataclass(frozen=True)
class GeGlu:
    """`gelu(gate) * up`, with GELU's tanh approximation."""


@dataclass(frozen=True)
class Situ:
    """`soft(gate) * sigmoid(gate) * soft(up)`, where `soft(x) = limit * tanh(x / limit)`."""

    gate_limit: float = 4.0
    up_limit: float = 25.0


@dataclass(frozen=True)
class ClampedSilu:
    """`min(silu(gate), limit) * clamp(up, -limit, limit)`."""

    limit: float
    shared_limit: float | None = None
    """That of a layer's shared expert, if it has another."""


Activation: TypeAlias = Clamped | GptOss | ReGlu | GeGlu | Situ | ClampedSilu | None
Scoring: TypeAlias = Literal["softmax", "sigmoid", "sqrt_softplus"]


class Router(NamedTuple):
    """A router's parameters, each `bfloat16`, `float16` or `float32`, and its rule."""

    weight: Tensor
    """`[experts, hidden]`."""
    top_k: int
    scoring: Scoring = "softmax"
    renormalize: bool = True
    """Whether the chosen scores are divided by their sum."""
    scale: float = 1.0
    """The factor that the weights are multiplied by last."""
    groups: int = 1
    """The number of equal, consecutive groups that the experts form."""
    kept_groups: int = 1
    """How many groups a token may use: those with the largest sum of their two best scores."""
    logit_bias: Tensor | None = None
    """`[experts]`, added to the logits."""
    correction_bias: Tensor | None = None
    """`[experts]`, added to the scores to rank them. The weights do not include it."""


# The top-k and the flat rule that stand for a router where the routes are given.
NO_ROUTER = 0, "softmax", True, 1.0, 1, 1


class Routes(NamedTuple):
    """Each token's experts, `int32`, and their `float32` weights: `[tokens, top_k]`."""

    ids: Tensor
    weights: Tensor


class Permuted(NamedTuple):
    """What `permute` makes. Slot `token * top_k + j` is the token's `j`th choice."""

    rows: Tensor
    """The sorted rows: `[capacity, hidden]`."""
    padded_offsets: Tensor
    """Each expert's first row: `int32 [experts]`."""
    padded_sizes: Tensor
    """Each expert's rows, padding included: `int32 [experts]`."""
    offsets: Tensor
    """The number of slots before each expert's, then their total: `int64 [experts + 1]`."""
    slot_rows: Tensor
    """Each slot's row, or -1 if it was dropped: `int32 [tokens * top_k]`."""

    @property
    def spans(self) -> Spans:
        """The groups of `rows`, for `grouped_gemm`."""
        return Spans(self.padded_offsets, self.padded_sizes)


WeightFormat: TypeAlias = Literal["fp8", "mxfp8", "mxfp4", WeightOnlyFormat]

_MX_FORMATS: dict[str, Literal["mxfp8", "mxfp4"]] = {
    "torch.float8_e4m3fn": "mxfp8",
    "torch.float4_e2m1fn_x2": "mxfp4",
    "torch.uint8": "mxfp4",
    "torch.int8": "mxfp4",
    "uint8": "mxfp4",
    "int8": "mxfp4",
}


class Experts(NamedTuple):
    """Quantized projections: FP8 with 128x128 scales, `Mx` in "shuffled_b", or `WeightOnly`.

    Routed experts have a leading axis of experts.
    """

    gate: Pair | Mx | WeightOnly
    """`[intermediate, hidden]`."""
    up: Pair | Mx | WeightOnly
    """`[intermediate, hidden]`."""
    down: Pair | Mx | WeightOnly
    """`[hidden, intermediate]`."""

    @staticmethod
    def from_fused(gate_up: Pair, down: Pair) -> Experts:
        """Views the first half of `gate_up`'s rows as the gate, and the second as the up."""
        codes, scales = unpack("from_fused", "gate_up", gate_up)
        rows = codes.shape[-2]
        if rows % 2 or (scales.shape[-2] != rows and rows % (2 * BLOCK)):
            rule = "have halves that share no scale block"
            raise ValueError(f"from_fused: `gate_up` must {rule}, but got {rows} rows")
        gate, up = zip(codes.chunk(2, -2), scales.chunk(2, -2), strict=True)
        return Experts(Fp8(*gate), Fp8(*up), down)


def unpack(op: str, name: str, pair: Pair | Mx) -> Pair:
    if not isinstance(pair, (tuple, list)) or len(pair) != 2:
        kind = type(pair).__name__
        raise TypeError(f"{op}: `{name}` must be a pair of codes and scales, but got {kind}")
    return pair[0], pair[1]


def check_format(op: str, name: str, format: WeightFormat) -> None:
    formats = get_args(WeightFormat)
    if format not in formats:
        raise ValueError(f"{op}: `{name}` must be one of {list(formats)}, but got {format!r}")


def unhandled_format(format: NoReturn) -> NoReturn:
    """Ends each `match` on a format, so that mypy finds every one that lacks a new format."""
    raise NotImplementedError(f"the Python package cannot hold weights in the format {format!r}")


def width_multiple(format: WeightFormat) -> int:
    """What a layer's hidden size and the width of its experts are multiples of."""
    match format:
        case "fp8" | "bf16" | "fp8_row":
            return 16
        case "mxfp8" | "mxfp4" | "nvfp4" | "int4":
            return 32
        case _:
            return unhandled_format(format)


def mx_format(op: str, name: str, codes: Tensor) -> Literal["mxfp8", "mxfp4"]:
    # Older releases of PyTorch cannot compile `getattr` of a tensor with a default.
    seen = str(codes.dtype if is_torch(codes) else getattr(codes, "dtype", type(codes).__name__))
    format = _MX_FORMATS.get(seen)
    if format is None:
        rule = "have codes of float8_e4m3fn, or of bytes that hold two FP4 codes"
        raise ValueError(f"{op}: `{name}` must {rule}, but got {seen}")
    return format


def flatten_groups(op: str, groups: Groups) -> tuple[Tensor, Tensor | None, str, int]:
    if isinstance(groups, RowIds):
        return groups.ids, None, "row_ids", 1
    if isinstance(groups, Spans):
        return groups.starts, groups.sizes, "spans", 1
    if isinstance(groups, PrefixSums):
        return groups.ends, None, "prefix_sums", groups.alignment
    if isinstance(groups, Masked):
        return groups.counts, None, "masked", 1
    kind = type(groups).__name__
    raise TypeError(f"{op}: `rows` must be RowIds, Spans, PrefixSums or Masked, but got {kind}")


def flatten_activation(op: str, activation: Activation) -> tuple[float | None, float | None]:
    """A limit and an alpha. No sigmoid has a negative alpha, so that marks the other formulas."""
    if activation is None:
        return None, None
    if isinstance(activation, Clamped):
        return activation.limit, None
    if isinstance(activation, GptOss):
        if isinstance(activation.alpha, (int, float)) and activation.alpha < 0:
            raise _refused(op, activation, "a positive limit and a finite, positive alpha")
        return activation.limit, activation.alpha
    if isinstance(activation, GeGlu):
        return None, -math.inf
    if isinstance(activation, Situ):
        if not (activation.gate_limit > 0 and activation.up_limit > 0):
            raise _refused(op, activation, "finite, positive limits")
        return -activation.gate_limit, -activation.up_limit
    if isinstance(activation, ClampedSilu):
        shared = activation.limit if activation.shared_limit is None else activation.shared_limit
        if not (activation.limit > 0 and shared > 0):
            raise _refused(op, activation, "positive limits")
        return activation.limit, -shared
    if isinstance(activation, ReGlu):
        # A ReLU is a SiLU with an infinitely steep sigmoid.
        return None, math.inf
    rule = "be Clamped, GptOss, ReGlu, GeGlu, Situ, ClampedSilu or None"
    raise TypeError(f"{op}: `activation` must {rule}, but got {activation!r}")


def _refused(op: str, activation: Activation, needs: str) -> ValueError:
    return ValueError(f"{op}: `activation` must have {needs}, but got {activation!r}")


def unflatten_activation(limit: float | None, alpha: float | None) -> Activation:
    if alpha is not None and alpha < 0:
        if limit is None:
            return GeGlu()
        return Situ(-limit, -alpha) if limit < 0 else ClampedSilu(limit, -alpha)
    if limit is None:
        return None if alpha is None else ReGlu()
    return Clamped(limit) if alpha is None else GptOss(limit, alpha)


def flatten_shared(
    op: str, shared: Experts | None, gate: Tensor | None
) -> tuple[list[Tensor], WeightFormat | None]:
    """The tensors of the shared expert, with its gate last, and its format."""
    if shared is None:
        if gate is not None:
            raise ValueError(f"{op}: `shared` must be given with `shared_gate`, but got None")
        return [], None
    parts, format = flatten_experts(op, "shared", shared)
    return parts if gate is None else [*parts, gate], format


def check_router(op: str, router: Router) -> None:
    if not isinstance(router, Router):
        raise TypeError(f"{op}: `router` must be a moekit.Router, but got {type(router).__name__}")


def flatten_biases(op: str, biases: Sequence[Tensor] | None, count: int) -> list[Tensor]:
    if biases is None:
        return []
    if not isinstance(biases, (tuple, list)) or len(biases) != count:
        seen = len(biases) if isinstance(biases, (tuple, list)) else type(biases).__name__
        raise TypeError(f"{op}: `biases` must be a tuple of {count} tensors, but got {seen}")
    return [*biases]


def flatten_routing(router: Router) -> tuple[Scoring, bool, float, int, int]:
    return router.scoring, router.renormalize, router.scale, router.groups, router.kept_groups


def int4_group(codes: Tensor, scales: Tensor) -> int:
    """The one power of two that gives this many scales, so that the flat form needs no more."""
    group, k = 32, 2 * codes.shape[-1]
    while group * max(scales.shape[-1], 1) < k:
        group *= 2
    return group


def flatten_weight_only(
    op: str, name: str, weight: WeightOnly
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The codes, the scales, and the tensor scales or zero points. BF16 gets empty scales."""
    codes, scales, format, tensor_scales, zero_points, group = weight
    if format not in ("bf16", "fp8_row", "nvfp4", "int4"):
        rule = f"be one of {list(get_args(WeightOnlyFormat))}"
        raise ValueError(f"{op}: `{name}.format` must {rule}, but got {format!r}")
    *rows, columns = shape_of(op, name, codes, 2, 3)
    for part, given, needed in (
        ("scales", scales, format != "bf16"),
        ("tensor_scales", tensor_scales, format == "nvfp4"),
        ("zero_points", zero_points, format == "int4" and zero_points is not None),
        ("group", group, format == "int4"),
    ):
        if (given is not None) != needed:
            rule, seen = "be given" if needed else "be None", type(given).__name__
            raise ValueError(f'{op}: `{name}.{part}` must {rule} for "{format}", but got {seen}')
    if scales is None:
        return codes, codes.new_empty((*rows, 0)), None
    if group is not None:
        shape_of(op, f"{name}.scales", scales, 2, 3)
        if min(group, 2 * columns) != min(int4_group(codes, scales), 2 * columns):
            rule = "be a power of two from 32 up, or at least `k`, and fit the shape of the scales"
            raise ValueError(f"{op}: `{name}.group` must {rule}, but got {group}")
    return codes, scales, zero_points if tensor_scales is None else tensor_scales


def unflatten_weight_only(
    codes: Tensor, scales: Tensor, extra: Tensor | None, format: WeightOnlyFormat
) -> WeightOnly:
    if format == "int4":
        return WeightOnly(codes, scales, format, zero_points=extra, group=int4_group(codes, scales))
    return WeightOnly(codes, None if format == "bf16" else scales, format, extra)


def flatten_experts(op: str, name: str, experts: Experts) -> tuple[list[Tensor], WeightFormat]:
    """The codes and scales of the gate, the up and the down projection, and their format.

    Any tensor scales or zero points follow those six.
    """
    if not isinstance(experts, (tuple, list)) or len(experts) != 3:
        raise TypeError(
            f"{op}: `{name}` must be a moekit.Experts, but got {type(experts).__name__}"
        )
    gate, up, down = experts
    if isinstance(gate, WeightOnly) or isinstance(up, WeightOnly) or isinstance(down, WeightOnly):
        return _flatten_three(op, name, experts)
    if not isinstance(gate, Mx):
        return [*unpack(op, name, gate), *unpack(op, name, up), *unpack(op, name, down)], "fp8"
    if not (
        isinstance(up, Mx)
        and isinstance(down, Mx)
        and gate.layout == up.layout == down.layout == "shuffled_b"
    ):
        layouts = [weight.layout if isinstance(weight, Mx) else "FP8" for weight in experts]
        rule = 'all be in the layout "shuffled_b"'
        raise ValueError(f"{op}: `{name}` must {rule}, but got {layouts}")
    # Padding could make the stored shapes agree where the values' do not.
    inward, same, outward = gate.extent, up.extent, down.extent
    if inward and same and outward and not inward == same == outward[::-1]:
        rule = "have a gate and an up of one extent, and a down of its transpose"
        raise ValueError(f"{op}: `{name}` must {rule}, but got {[inward, same, outward]}")
    return [gate[0], gate[1], up[0], up[1], down[0], down[1]], mx_format(op, name, gate[0])


def _flatten_three(op: str, name: str, experts: Experts) -> tuple[list[Tensor], WeightFormat]:
    weights = [weight for weight in experts if isinstance(weight, WeightOnly)]
    flat = [flatten_weight_only(op, name, weight) for weight in weights]
    extras = [extra for *_, extra in flat if extra is not None]
    formats = [weight.format for weight in weights]
    if formats != formats[:1] * 3 or len(extras) not in (0, 3):
        rule = "be three of one format, and have zero points in all or none"
        raise ValueError(f"{op}: `{name}` must {rule}, but got {formats} and {len(extras)} extras")
    return [part for codes, scales, _ in flat for part in (codes, scales)] + extras, formats[0]


def unflatten_experts(parts: Sequence[Tensor], format: WeightFormat) -> Experts:
    gate, up, down = (parts[0], parts[1]), (parts[2], parts[3]), (parts[4], parts[5])
    match format:
        case "fp8":
            return Experts(Fp8(*gate), Fp8(*up), Fp8(*down))
        case "mxfp8" | "mxfp4":
            # Widths are multiples of 32, so only `k` is padded, and the other's rows tell it.
            inward = gate[0].shape[-2], down[0].shape[-2]
            return Experts(
                Mx(*gate, "shuffled_b", inward),
                Mx(*up, "shuffled_b", inward),
                Mx(*down, "shuffled_b", inward[::-1]),
            )
        case "bf16" | "fp8_row" | "nvfp4" | "int4":
            extras = parts[6:9] or (None, None, None)
            three = zip((gate, up, down), extras, strict=True)
            return Experts(*(unflatten_weight_only(*pair, extra, format) for pair, extra in three))
        case _:
            return unhandled_format(format)
