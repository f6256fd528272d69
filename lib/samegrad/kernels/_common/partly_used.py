"""Parameters under FSDP2 that only some ranks' rows use, as happens with experts."""

from collections.abc import Container

import torch
from torch import nn

from samegrad.kernels._common import torch_internals
from samegrad.kernels._common.exchange import exchange
from samegrad.kernels._common.groups import Group, size_of


def give_zeros_to_partly_used(model: nn.Module, used: Container[torch.Tensor], group: Group) -> None:
    """Give a gradient of zeros to each parameter that another rank has `used`, and this rank has not.

    FSDP2 reduces whichever gradients a rank has, laid end to end. Ranks that have different ones would wait for
    one another, or add up unrelated gradients. Call this on all ranks, between a forward and its backward.
    """
    gathered = [each.gathered for module in model.modules() for each in torch_internals.fsdp2_parameters(module)]
    if not gathered or size_of(group) == 1:
        return
    used_on_ranks = zip(*exchange([parameter in used for parameter in gathered], group))
    for parameter, used_on in zip(gathered, used_on_ranks):
        if any(used_on) and parameter is not None and parameter not in used and parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter, dtype=parameter.grad_dtype)


def even_out_fsdp2_gradients(unit: nn.Module, group: Group) -> None:
    """The same for a unit that has run its backwards without reducing. Call it on all ranks before it reduces."""
    if not torch_internals.is_fsdp2(unit):
        return
    torch_internals.expect_fsdp2_reduction(unit)
    if size_of(group) > 1:
        give_zeros_to_partly_used(unit, torch_internals.settle_fsdp2_gradients(unit), group)
        torch_internals.settle_fsdp2_gradients(unit)
