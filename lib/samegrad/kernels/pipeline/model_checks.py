"""What `Pipeline` refuses as soon as it sees the model, before there are any rows to try it on."""

import copy
from collections.abc import Sequence

from torch import nn

from samegrad.kernels._common.ownership import Owners
from samegrad.kernels._common.torch_internals import BatchNorm
from samegrad.kernels.pipeline.torch_internals import has_backward_hooks


def layers_of_sequential(model: nn.Module) -> list[nn.Module]:
    """The layers of an nn.Sequential whose forward, with its hooks, does nothing but call them in order."""
    name = type(model).__name__
    if not isinstance(model, nn.Sequential):
        raise TypeError(f"Pipeline needs an nn.Sequential, but got a {name}. For other models, pass layers=.")
    try:
        hollow = copy.deepcopy(model, {id(layer): _StandIn() for layer in model})
        only_calls_layers = hollow((None,)) == (None, *hollow)
    except Exception:  # it computed with what a layer returned
        only_calls_layers = False
    if not only_calls_layers:
        raise ValueError(
            f"This {name} has a forward or hooks of its own, which do more than call its layers in order, and a "
            "pipeline would skip that. Move that work into layers, and pass them as layers=."
        )
    return list(model)


class _StandIn(nn.Module):
    def forward(self, calls: tuple[object, ...]) -> tuple[object, ...]:
        """In place of a tensor, the stand-ins pass on the list of those that have been called."""
        return (*calls, self)


def check_model(model: nn.Module, layers: Sequence[nn.Module], stages: int, batch_is_split: bool) -> None:
    """Raise a ValueError if the model is not its layers, is wrapped, or has BatchNorm or hooks that would be lost."""
    if stages > len(layers):
        raise ValueError(f"Cannot make {stages} stages from {len(layers)} layers. Use fewer ranks or stages a rank.")
    placed = {parameter for layer in layers for parameter in layer.parameters()}
    if foreign := placed - set(model.parameters()):
        raise ValueError(f"The layers have {len(foreign)} parameters that are not the model's.")
    owners = Owners(model, accept_experts=True)
    for name, parameter in model.named_parameters():
        ownership = owners.of(parameter, name)
        if ownership.manager != "nobody":
            advice = "Build the experts with mesh=None" if ownership.is_expert else "Pass the plain model"
            raise ValueError(
                f"{name} is already spread over ranks ({ownership.manager}). {advice}, and choose data_parallel=."
            )
        if parameter.requires_grad and parameter not in placed:
            raise ValueError(f"No layer holds the trainable parameter {name}.")
        if has_backward_hooks(parameter):
            raise ValueError(
                f"{name} has a gradient hook, which its copy in a stage would lose. "
                "Change the gradients of pipeline.parameters() after each step instead."
            )
    in_layers = {module for layer in layers for module in layer.modules()}
    for name, module in model.named_modules():
        label = name or "The model"
        if module not in in_layers and has_backward_hooks(module):
            raise ValueError(
                f"{label} has a backward hook, but a pipeline calls only its layers. Put it on one of them."
            )
        is_batch_norm = module in in_layers and isinstance(module, BatchNorm)
        if batch_is_split and is_batch_norm and (module.training or module.running_mean is None):
            raise ValueError(
                f"{label} is a {type(module).__name__} that takes its statistics from the batch. BatchNorm would see "
                "one microbatch at a time, so the gradient would not be the whole batch's. Put it in eval mode, with "
                "running statistics, or use LayerNorm or GroupNorm."
            )
