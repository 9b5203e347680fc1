"""Tells whether anyone has changed what calling a module does."""

from collections.abc import Callable
from typing import Any

from torch.nn import Module
from torch.nn.modules import module as torch_module


def is_watched(module: Module) -> bool:
    """Whether a call of it runs any hook, or a `forward` that was assigned to it or to a child."""
    return _any_hook(module, lambda hook: True)


def is_steered(module: Module) -> bool:
    """As `is_watched`, but without the hooks by which transformers only records outputs."""
    return _any_hook(module, _may_change_outputs)


def has_global_hooks() -> bool:
    return bool(torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks)


def has_patched_class(module: Module) -> bool:
    """Whether its class's `forward` is from outside transformers, despite `functools.wraps`."""
    home: str = getattr(type(module).forward, "__globals__", {}).get("__name__", "")
    return not home.startswith("transformers.")


def is_customized(module: Module) -> bool:
    """Whether a replacement would lose anything that was added to it or to its children."""
    return any(map(has_own_additions, module.modules()))


def has_own_additions(module: Module) -> bool:
    """As `is_customized`, for the module alone."""
    return _has_assigned_forward(module) or any(
        (
            module._forward_hooks,
            module._forward_pre_hooks,
            module._state_dict_hooks,
            module._state_dict_pre_hooks,
            module._load_state_dict_pre_hooks,
            module._load_state_dict_post_hooks,
        )
    )


def _any_hook(module: Module, counts: Callable[[Any], bool]) -> bool:
    # It runs on every call of a block, where `Module.modules` would take several microseconds.
    if module._forward_pre_hooks or _has_assigned_forward(module):
        return True
    for hook in module._forward_hooks.values():
        if counts(hook):
            return True
    for child in module._modules.values():  # noqa: SIM110
        if child is not None and _any_hook(child, counts):
            return True
    return False


def _may_change_outputs(hook: Any) -> bool:
    return getattr(hook, "__module__", None) != "transformers.utils.output_capturing"


def _has_assigned_forward(module: Module) -> bool:
    state = module.__dict__
    if "forward" not in state:
        return False
    forward = state["forward"]
    # A `device_map` wraps every module, only to move inputs that the layer around it has moved.
    mover = state.get("_hf_hook")
    moves = (
        getattr(getattr(forward, "func", None), "__globals__", {}).get("__name__")
        == "accelerate.hooks"
    )
    if moves and type(mover).__name__ == "AlignDevicesHook" and not getattr(mover, "offload", True):
        forward = state.get("_old_forward")
    # Undoing a patch often leaves the module's own method assigned.
    return not (
        getattr(forward, "__self__", None) is module
        and getattr(forward, "__func__", None) is type(module).forward
    )
