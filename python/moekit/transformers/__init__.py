"""Runs a loaded transformers model's Mixture-of-Experts blocks on moekit."""

from ._replace import replace_moe_blocks

__all__ = ["replace_moe_blocks"]
