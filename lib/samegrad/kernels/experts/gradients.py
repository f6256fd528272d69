"""Averages and clips the gradients of a model whose experts and other parameters have different replicas."""

import math
from typing import Any

import torch
from torch import nn

from samegrad.kernels._common.exchange import one_verdict
from samegrad.kernels._common.groups import Group, is_sharded, local, size_of
from samegrad.kernels._common.ownership import Owners
from samegrad.kernels.data_parallel.core import reduce_gradients, total_norm
from samegrad.kernels.data_parallel.sync import expect_equal, weights_of
from samegrad.kernels.experts.layer import MixtureOfExperts

_WRONG_RANKS = "It is wrapped over the wrong ranks: average the experts over dp, and all else over dp and ep both."


@torch.no_grad()
def reduce_moe_gradients(
    model: nn.Module,
    *,
    max_norm: float | None = None,
    scaler: torch.amp.GradScaler | None = None,
    optimizer: torch.optim.Optimizer | None = None,
) -> torch.Tensor | None:
    """Average the experts' gradients over dp, and all others over all ranks. Call it after the last backward.

    The result is the gradient of the mean of the ranks' losses. What DDP or FSDP2 has averaged is left as it is.

    Args:
        model: A model that contains a `MixtureOfExperts`, with its outermost wrapper.
        max_norm: Then clips the gradient to this L2 norm, in which each expert counts once. `math.inf` only measures.
        scaler, optimizer: Does `scaler.unscale_(optimizer)` before clipping, which torch cannot do for a mix of
            DTensors and plain tensors. If one rank's experts overflow, `scaler.step` skips the step on all ranks.

    Returns:
        With `max_norm`, the norm before clipping, which is the same on all ranks. Otherwise None.

    Raises:
        ValueError: On all ranks and before any gradient changes, if a wrapper averages a parameter over the wrong
            ranks, if the model has FSDP1 or tensor parallelism, or if the ranks' arguments or replicas differ.
    """
    to_average: dict[Group, list[torch.Tensor]] = {}
    with one_verdict(None) as call:
        if max_norm is not None and not max_norm >= 0:
            raise ValueError(f"max_norm must be at least 0, not {max_norm!r}.")
        if scaler is not None and optimizer is None:
            raise ValueError("With scaler=, pass optimizer= too: a GradScaler keeps its findings by optimizer.")
        modules = model.modules() if isinstance(model, nn.Module) else ()
        if not (layers := [module for module in modules if isinstance(module, MixtureOfExperts)]):
            raise ValueError("Pass a module that contains a MixtureOfExperts. For others, use all_reduce_gradients.")
        # A weight that is divided by expert has its replicas along dp, and every other parameter on all ranks.
        divided = [layer for layer in layers if layer.is_divided]
        replicas = {each: layer.mesh.get_group("dp") for layer in divided for each in layer.experts.parameters()}
        owners = Owners(model, accept_experts=True)
        for parameter in (each for each in model.parameters() if each.requires_grad):
            ownership, group = owners.of(parameter), replicas.get(parameter)
            if ownership.manager == "FSDP1" or (ownership.manager == "DTensor" and group is None):
                raise ValueError(f"{ownership.name} is sharded by FSDP1 or tensor parallelism, which is not supported.")
            if ownership.needs_average(group, _WRONG_RANKS):
                to_average.setdefault(group, []).append(owners.gradient_holder(parameter))
        shapes = [[(each.shape, each.dtype) for each in tensors] for tensors in to_average.values()]
        call.alike(
            [shapes, max_norm and float(max_norm), scaler is None],
            "All ranks must pass the same max_norm and scaler, and train parameters of the same shapes.",
        )
        expect_equal(call, named := weights_of(model, owners), owners)
    for group, tensors in to_average.items():
        reduce_gradients(tensors, group)
    if scaler is not None and optimizer is not None and scaler.is_enabled():
        _unscale(scaler, optimizer)
    if max_norm is None:
        return None
    norm = _norm(trained := [each for each in named.values() if each.requires_grad])
    if max_norm != math.inf:
        nn.utils.clip_grads_with_norm_(trained, max_norm, norm, foreach=False)
    return norm


def _unscale(scaler: torch.amp.GradScaler, optimizer: torch.optim.Optimizer) -> None:
    """Show the scaler the local part of each gradient, and the norm, which is finite only if every rank's parts are."""
    groups = optimizer.param_groups
    parameters = [parameter for group in groups for parameter in group["params"] if parameter.grad is not None]
    stand_ins = []
    for gradient in (_norm(parameters).float(), *(local(parameter.grad) for parameter in parameters)):
        stand_ins.append(gradient.detach())
        stand_ins[-1].grad = gradient
    optimizer.param_groups = [{"params": stand_ins}]
    try:
        scaler.unscale_(optimizer)
    finally:
        optimizer.param_groups = groups


def _norm(parameters: list[Any]) -> torch.Tensor:
    copies = dict.fromkeys(parameters, size_of(None))
    for parameter in filter(is_sharded, parameters):
        for size, placement in zip(parameter.device_mesh.shape, parameter.placements):
            copies[parameter] //= 1 if placement.is_replicate() else size
    return total_norm(copies, parameters[0].device if parameters else None)
