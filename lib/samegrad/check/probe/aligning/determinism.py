"""Removes what would make two correct runs differ. Each change that takes effect is noted for the report."""

from collections.abc import Callable
from typing import Any

import torch

from samegrad.check.probe import torch_internals
from samegrad.check.probe.patches import wrap

_LOSS_SCALE = 1024.0


def make_repeatable(conditions: set[str]) -> None:
    def make_scaler(original: Callable[..., Any], scaler: Any, /, *args: Any, **kwargs: Any) -> None:
        original(scaler, *args, **kwargs)
        if torch_internals.lower_initial_scale(scaler, _LOSS_SCALE):
            conditions.add(
                f"GradScaler started at {_LOSS_SCALE:g}, so that neither run skips steps that the other takes."
            )

    def compile_nothing(original: Callable[..., Any], /, model: Any = None, **options: Any) -> Any:
        """The compiler takes seconds to import. Only a module needs its wrapper, which shows in its state dict."""
        conditions.add("torch.compile was switched off on both sides.")
        torch.compiler.set_stance("force_eager")
        if model is None:  # a decorator with options
            return torch.compile
        return original(model, backend="eager") if isinstance(model, torch.nn.Module) else model

    torch_internals.keep_tf32_off(
        lambda: conditions.add("The script asks for TF32, or for less. Float32 kept all its digits on both sides.")
    )
    wrap(torch.amp.GradScaler, "__init__", make_scaler)
    wrap(torch, "compile", compile_nothing)
    torch_internals.switch_off_torchscript()  # it cannot compile our wrappers
