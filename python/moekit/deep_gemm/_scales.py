"""UE8M0 scales as bytes, as `float32` and packed four to an `int32`. Nothing here reads a value."""

import torch
from torch import Tensor
from torch.nn.functional import pad

MANTISSA_BITS = 23

_PER_WORD = 4
_ONE, _NAN = 127, 255


def check_sizes(name: str, *sizes: int) -> None:
    """For sizes that are divided by."""
    for size in sizes:
        if size < 1:
            raise ValueError(f"deep_gemm: `{name}` must be at least 1, but got {size}")


def to_bytes(scales: Tensor) -> Tensor:
    """A `float32` that is no power of two gives NaN, since a rounded scale would go unnoticed.

    Zero gives the smallest scale, 2^-127.
    """
    if scales.dtype == torch.int32:
        return scales.unsqueeze(-1).view(torch.uint8).flatten(-2)
    if scales.dtype == torch.float32:
        bits = scales.view(torch.int32)
        exact = ((bits & ~(_NAN << MANTISSA_BITS)) == 0) | (bits == 1 << (MANTISSA_BITS - 1))
        return torch.where(exact, bits >> MANTISSA_BITS, _NAN).to(torch.uint8)
    if str(scales.dtype) not in ("torch.uint8", "torch.float8_e8m0fnu"):
        rule = "UE8M0 scales must be float32, int32, uint8 or float8_e8m0fnu"
        raise ValueError(f"deep_gemm: {rule}, but got {scales.dtype}")
    return scales.view(torch.uint8)


def to_floats(scales: Tensor) -> Tensor:
    exponents = to_bytes(scales).int()
    # The first bit of the mantissa makes 2^-127 of a zero, and NaN of an infinity.
    special = ((exponents == 0) | (exponents == _NAN)).int() << (MANTISSA_BITS - 1)
    return ((exponents << MANTISSA_BITS) | special).view(torch.float32)


def to_words(scales: Tensor) -> Tensor:
    """Row-major, with each row's last word filled with scales of 1."""
    data = to_bytes(scales)
    data = pad(data, (0, -data.shape[-1] % _PER_WORD), value=_ONE)
    return data.flatten().view(torch.int32).view(*data.shape[:-1], data.shape[-1] // _PER_WORD)


def shape_for(scales: Tensor, mn: int, k: int, block: tuple[int, int]) -> tuple[int, int]:
    """The last two sizes that scales of this type have, for blocks of an `[mn, k]` matrix."""
    columns = block[1] * (_PER_WORD if scales.dtype == torch.int32 else 1)
    return -(-mn // block[0]), -(-k // columns)


def spread(scales: Tensor, mn: int, rows: int, columns: int = 1) -> Tensor:
    """Repeats each scale for this many rows and columns, down to row `mn`."""
    if rows > 1:
        scales = scales.repeat_interleave(rows, -2)[..., :mn, :]
    return scales.repeat_interleave(columns, -1) if columns > 1 else scales
