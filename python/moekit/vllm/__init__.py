"""The plug-in for vLLM, which finds it by its entry point. It was tested with vLLM 0.35.0.

It makes `--moe-backend moekit` and `--quantization moekit` known, and changes nothing else.
"""

from functools import cache

__all__ = ["register"]


@cache
def register() -> None:
    """vLLM calls this in each of its processes, some of them more than once."""
    from ._registration import register_backend, register_methods, register_quantization

    register_backend()
    register_methods()
    register_quantization()
