"""AITER's names for element types."""

import torch

__all__ = ["bf16", "fp8", "fp16", "fp32", "str2tuple"]

bf16 = torch.bfloat16
fp8 = torch.float8_e4m3fn
fp16 = torch.float16
fp32 = torch.float32


def str2tuple(v: str) -> tuple[int, ...]:
    """Reads integers such as "2,16,128", for argparse."""
    return tuple(int(part) for part in v.strip("()").split(",") if part.strip())
