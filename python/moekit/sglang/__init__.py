"""The plug-in for SGLang, which finds it by its entry point. It was tested with SGLang 1.0.1.

It makes `--moe-runner-backend moekit` known, and changes nothing for any other backend.
"""

from functools import cache
from typing import Any

from .._engines import NAME

__all__ = ["register"]


@cache
def register() -> None:
    """SGLang calls this in each of its processes, before it has read its arguments."""
    from sglang.srt.arg_groups.choices import add_moe_runner_backend_choices
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    add_moe_runner_backend_choices([NAME])
    HookRegistry.register("sglang.srt.runtime_context.publish", _after_publish, HookType.AFTER)


def _after_publish(context: Any, server_args: Any, **options: Any) -> None:
    """Importing SGLang's MoE layers queries the GPU, so it waits until someone asks for moekit."""
    if NAME in (server_args.moe_runner_backend, server_args.speculative_moe_runner_backend):
        from ._methods import register_runner

        register_runner()
