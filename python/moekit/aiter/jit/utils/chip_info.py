"""Which chip PyTorch is using."""

import torch

__all__ = ["get_gfx_runtime"]


def get_gfx_runtime() -> str:
    """The current AMD GPU's architecture, such as "gfx1250", or "none" if there is no such GPU."""
    if torch.version.hip is None or not torch.cuda.is_available():
        return "none"
    target: str = torch.cuda.get_device_properties(torch.cuda.current_device()).gcnArchName
    return target.partition(":")[0].partition("-")[0]
