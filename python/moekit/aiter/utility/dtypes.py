"""AITER's names for element types."""

import torch

__all__ = [
    "bf16",
    "fp4x2",
    "fp8",
    "fp8_e8m0",
    "fp16",
    "fp32",
    "i8",
    "i16",
    "i32",
    "i64",
    "str2tuple",
    "u8",
]

bf16 = torch.bfloat16
fp8 = torch.float8_e4m3fn
fp16 = torch.float16
fp32 = torch.float32
i8, i16, i32, i64, u8 = torch.int8, torch.int16, torch.int32, torch.int64, torch.uint8
# As in AITER, these are plain bytes where PyTorch is too old to have them.
fp4x2: torch.dtype = getattr(torch, "float4_e2m1fn_x2", u8)
fp8_e8m0: torch.dtype = getattr(torch, "float8_e8m0fnu", u8)


def str2tuple(v: str) -> tuple[int, ...]:
    """Reads integers such as "2,16,128", for argparse. Unlike AITER's, it reads "2" as `(2,)`."""
    return tuple(int(part) for part in v.strip("()").split(",") if part.strip())
