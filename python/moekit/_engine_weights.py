"""BF16 and 4-bit experts as the parameters of an engine's layer.

vLLM and SGLang load a checkpoint's `<projection>.<name>` into the parameter `w13_<name>` or
`w2_<name>`, by a function that cuts out the rank's share. These parameters are in moekit's layout,
and each tensor is converted on its way to that function. So there is never a second copy, and
nothing is left to do after a load or a reload.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from ._engines import why_not
from ._types import Experts, WeightOnly, WeightOnlyFormat

_Convert: TypeAlias = Callable[[Tensor], Tensor]

# Checkpoints add this to INT4 codes and zero points, which moekit keeps signed.
_OFFSET = 8
_NVFP4_GROUP = 16
# The place of each of eight values among the nibbles of AWQ's words.
_AWQ_NIBBLES = 0, 4, 1, 5, 2, 6, 3, 7


class Scheme(NamedTuple):
    """How a checkpoint stores its experts."""

    format: WeightOnlyFormat
    parts: Mapping[str, tuple[str, _Convert]]
    """For each field of `WeightOnly`, the tensor's name and what brings it to that layout."""
    unused: tuple[str, ...] = ()
    """Other tensors, which the engine has to be able to load."""
    group: int | None = None
    """The codes under one scale, or None for a whole row."""
    scale_type: torch.dtype | None = None
    """By default the model's."""

    def create(
        self,
        layer: torch.nn.Module,
        sizes: tuple[int, int, int],
        dtype: torch.dtype,
        loader: Callable[..., Any],
        bias: str | None,
    ) -> None:
        """Adds the parameters for these experts, hidden size and width. `bias` is a bias's name.

        It raises NotImplementedError if the layer could not run on them.
        """
        count, hidden, width = sizes
        if self.format == "bf16" and dtype != torch.bfloat16:
            raise NotImplementedError(f"its weights are {dtype}, and floats have to be bfloat16")
        if self.group and (width % self.group or hidden % self.group):
            raise NotImplementedError(f"its widths on this rank split a group of {self.group}")
        probe = self._tensors((1, hidden, width), dtype)
        if reason := why_not(self.experts(probe), dtype):
            raise NotImplementedError(reason)

        def add(name: str, values: Tensor, convert: _Convert | None, sharding: str) -> None:
            parameter = torch.nn.Parameter(values, requires_grad=False)
            vars(parameter).update(weight_loader=_loader(loader, convert), quant_method=sharding)
            layer.register_parameter(name, parameter)

        tensors, by_group = self._tensors(sizes, dtype), "group" if self.group else "channel"
        for owner, rows in ("w13", 2 * width), ("w2", hidden):
            for field, (name, convert) in self.parts.items():
                sharding = "tensor" if field == "tensor_scales" else by_group
                add(f"{owner}_{name}", tensors[f"{owner}_{name}"], convert, sharding)
            for name in self.unused:
                add(f"{owner}_{name}", torch.zeros(count), None, "tensor")
            if bias is not None:
                add(f"{owner}_{bias}", torch.zeros(count, rows, dtype=dtype), _same, by_group)

    def experts(self, parameters: Mapping[str, Any]) -> Experts:
        """Views of a layer's parameters."""
        gate, up, down = fields = dict[str, Any](), dict[str, Any](), dict[str, Any]()
        for field, (name, _) in self.parts.items():
            both, down[field] = parameters[f"w13_{name}"], parameters[f"w2_{name}"]
            gate[field], up[field] = both.unbind(1) if both.dim() == 2 else both.chunk(2, 1)
        for of in fields if self.format == "int4" else ():
            of["group"] = self.group or 2 * of["codes"].shape[-1]
        return Experts(*(WeightOnly(format=self.format, **of) for of in fields))

    def _tensors(self, sizes: tuple[int, int, int], dtype: torch.dtype) -> dict[str, Tensor]:
        """They are zeros, since a loader leaves an engine's padding as it is."""
        (count, hidden, width), tensors = sizes, {}
        for owner, rows, k in ("w13", 2 * width, hidden), ("w2", hidden, width):
            groups = k // (self.group or k)
            kinds = {
                "codes": (k, dtype) if self.format == "bf16" else (k // 2, torch.uint8),
                "scales": (groups, self.scale_type or dtype),
                "zero_points": (groups, torch.int8),
            }
            for field, (name, _) in self.parts.items():
                if field in kinds:
                    values = torch.zeros(count, rows, kinds[field][0], dtype=kinds[field][1])
                else:  # The gate's tensor scales have to be contiguous, and so have the up's.
                    pairs = torch.zeros(2, count, dtype=torch.float32)
                    values = pairs.T if owner == "w13" else pairs[0]
                tensors[f"{owner}_{name}"] = values
        return tensors


def _loader(theirs: Callable[..., Any], convert: _Convert | None) -> Callable[..., Any]:
    def load(param: Tensor, loaded_weight: Tensor, *arguments: Any, **options: Any) -> Any:
        return (
            True
            if convert is None
            else theirs(param, convert(loaded_weight), *arguments, **options)
        )

    vars(load)["supports_moe_loading"] = True
    return load


def _same(tensor: Tensor) -> Tensor:
    return tensor


def _transposed(tensor: Tensor) -> Tensor:
    return tensor.mT


def _signed(words: Tensor) -> Tensor:
    """Each word holds eight codes of a row, the first in its lowest bits."""
    return words.contiguous().view(torch.uint8) ^ (_OFFSET | _OFFSET << 4)


def _unpacked(words: Tensor, nibbles: tuple[int, ...] = (*range(8),)) -> Tensor:
    """`words` is `[columns, rows / 8]`. The result is the signed `int8 [rows, columns]`."""
    octets = words.contiguous().view(torch.int8).unflatten(-1, (-1, 4))
    values = torch.stack([octets[..., at // 2] >> 4 * (at % 2) & 15 for at in nibbles], -1)
    return (values.flatten(-2) - _OFFSET).mT


def _awq_values(words: Tensor) -> Tensor:
    return _unpacked(words, _AWQ_NIBBLES)


def _awq_codes(words: Tensor) -> Tensor:
    values = _awq_values(words)
    return (values[..., 0::2] & 15 | values[..., 1::2] << 4).view(torch.uint8)


BF16 = Scheme("bf16", {"codes": ("weight", _same)})
_NVFP4 = Scheme("nvfp4", {}, group=_NVFP4_GROUP, scale_type=torch.float8_e4m3fn)
MODELOPT_NVFP4 = _NVFP4._replace(
    parts={
        "codes": ("weight", _same),
        "scales": ("weight_scale", _same),
        "tensor_scales": ("weight_scale_2", _same),
    },
    unused=("input_scale",),
)
COMPRESSED_NVFP4 = _NVFP4._replace(
    parts={
        "codes": ("weight_packed", _same),
        "scales": ("weight_scale", _same),
        "tensor_scales": ("weight_global_scale", torch.reciprocal),
    },
    unused=("input_global_scale",),
)


def _check_int4(bits: int, is_reordered: bool) -> None:
    if bits != 4:
        raise NotImplementedError(f"its integers have {bits} bits, and not 4")
    if is_reordered:
        raise NotImplementedError("its groups are in the order of the activations")


def compressed_int4(bits: int, group: int | None, symmetric: bool, order: object) -> Scheme:
    """The format "pack-quantized" of compressed-tensors."""
    _check_int4(bits, getattr(order, "value", order) in ("group", "dynamic", True))
    parts: dict[str, tuple[str, _Convert]] = {
        "codes": ("weight_packed", _signed),
        "scales": ("weight_scale", _same),
    }
    if not symmetric:
        parts["zero_points"] = "weight_zero_point", lambda words: _unpacked(words.mT)
    return Scheme("int4", parts, ("weight_shape",), group if group and group > 0 else None)


def gptq_or_awq(config: Mapping[str, Any]) -> Scheme:
    """`config` is the checkpoint's `quantization_config`. Only GPTQ's has `desc_act`."""
    group = config.get("group_size", config.get("q_group_size", -1))
    _check_int4(
        config.get("bits", config.get("w_bit")), config.get("desc_act", False) and group > 0
    )
    if any(not pattern.startswith("-:") for pattern in config.get("dynamic") or ()):
        raise NotImplementedError("its layers have settings of their own")
    scheme = Scheme("int4", {}, group=group if group > 0 else None, scale_type=torch.float16)
    parts: dict[str, tuple[str, _Convert]] = {"scales": ("scales", _transposed)}
    if "desc_act" in config and config.get("sym", True):
        parts["codes"] = "qweight", lambda words: _signed(words.mT)
        return scheme._replace(parts=parts, unused=("qzeros", "g_idx"))
    is_gemm = str(config.get("version", "gemm")).lower() == "gemm"
    if "desc_act" not in config and config.get("zero_point") and is_gemm:
        parts |= {"codes": ("qweight", _awq_codes), "zero_points": ("qzeros", _awq_values)}
        return scheme._replace(parts=parts)
    raise NotImplementedError("its INT4 is neither symmetric GPTQ, nor AWQ's GEMM with zero points")
