"""Runs a transformers model's Mixture-of-Experts blocks on moekit.

Importing it makes `experts_implementation="moekit"` and `MoekitConfig` known to transformers. A
model that asks for neither loads and runs as before.
"""

from . import _implementation, _quantizer
from ._quantizer import MoekitConfig
from ._replace import replace_moe_blocks

__all__ = ["MoekitConfig", "replace_moe_blocks"]

_implementation.register()
_quantizer.register()
