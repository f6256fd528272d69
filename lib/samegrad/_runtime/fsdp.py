"""Makes FSDP usable again after a forward or backward that was cut short."""

import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import nn


def groups_of(state: Any) -> list[Any]:
    """The parameter groups of an FSDP2 unit's state."""
    groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
    return [group for group in groups if group is not None]


def prepare_reset(modules: Iterable[nn.Module], copy: bool = False) -> Callable[[], None]:
    """A function that makes these modules' FSDP units idle, and gives them back the gradients that they have now.

    For FSDP1, that is only those which have not been reduced yet. Pass `copy` if a backward may add to them meanwhile.
    """
    if (fsdp := sys.modules.get("torch.distributed.fsdp")) is None:
        return lambda: None
    units: list[Any] = [each for each in modules if isinstance(each, fsdp.FSDPModule | fsdp.FullyShardedDataParallel)]
    states = [unit._get_fsdp_state() for unit in units if isinstance(unit, fsdp.FSDPModule)]
    saved = {(id(owner), name): getattr(owner, name, None) for owner, name in _places_of_gradients(states)}
    saved = {place: each.clone() if copy else each for place, each in saved.items() if each is not None}
    handles = [unit._handle for unit in units if not isinstance(unit, fsdp.FSDPModule) and unit._handle is not None]
    restorers = [_prepare_unreduced(each, copy) for each in handles if _has_unreduced(each)]

    def reset() -> None:
        for unit in units:
            if isinstance(unit, fsdp.FSDPModule):
                reset_fsdp2(unit)
            elif unit._is_root:
                _reset_fsdp1(unit)
        for owner, name in _places_of_gradients(states):
            setattr(owner, name, saved.get((id(owner), name)))
        for restore in restorers:
            restore()

    return torch.no_grad()(reset)


def _places_of_gradients(states: list[Any]) -> Iterator[tuple[Any, str]]:
    for group in (group for state in states for group in groups_of(state)):
        yield group, "_partial_reduce_output"
        for parameter in group.fsdp_params:
            yield parameter.sharded_param, "grad"
            if hasattr(parameter, "_unsharded_param"):
                yield parameter._unsharded_param, "grad"
            if hasattr(parameter, "to_accumulated_grad_if_needed"):  # before torch 2.16
                yield parameter, "unsharded_accumulated_grad"


def _has_unreduced(handle: Any) -> bool:
    """Whether an FSDP1 unit holds a gradient of the whole parameter's size, as it does after `no_sync()`."""
    flat = handle.flat_param
    return flat.grad is not None and hasattr(flat, "_local_shard") and flat.grad.numel() > flat._local_shard.numel()


def _prepare_unreduced(handle: Any, copy: bool) -> Callable[[], None]:
    flat = handle.flat_param
    found = flat.grad, getattr(flat, "_saved_grad_shard", None)  # the second is from steps that did reduce
    whole, shard = (each.clone() if copy and each is not None else each for each in found)

    def restore() -> None:
        flat.grad = torch.empty_like(flat)
        flat.grad.data = whole  # an assignment to .grad would check the size
        vars(flat).pop("_saved_grad_shard", None)
        if shard is not None:
            flat._saved_grad_shard = shard
        if handle._use_orig_params:
            handle._use_unsharded_grad_views()

    return restore


def _reset_fsdp1(root: Any) -> None:
    from torch.distributed.fsdp._runtime_utils import _post_backward_final_callback

    for handle in root._all_handles:  # torch expects every gradient to have been reduced by now
        flat = handle.flat_param
        if _has_unreduced(handle):
            flat.grad = None
        if not hasattr(flat, "_saved_grad_shard"):
            flat._post_backward_called = False
    _post_backward_final_callback(root, root)
    for handle in root._all_handles:  # after a finished forward, the root would not gather its weights again
        handle.reshard(free_unsharded_flat_param=handle.uses_sharded_strategy)


def reset_fsdp2(unit: Any) -> None:
    """A root resets all of its units, and may drop their gradients. Any other unit does nothing."""
    if not (state := unit._get_fsdp_state())._is_root:
        return
    groups = [group for each in state._state_ctx.all_states for group in groups_of(each)]
    if hasattr(unit, "reset_iter_state"):
        unit.reset_iter_state()
    else:
        _reset_older_fsdp2(state, groups)
    for parameter in (parameter for group in groups for parameter in group.fsdp_params):
        parameter.to_sharded()  # the stop may have come when only some of a group's parameters were swapped


def _reset_older_fsdp2(state: Any, groups: list[Any]) -> None:
    """What `reset_iter_state` does where torch has it. FSDP2's own end-of-backward code clears the same state."""
    idle = type(state._training_state).IDLE
    for each in state._state_ctx.all_states:
        each._modules_to_run_forward.clear()
        each._training_state = idle
    for group in groups:
        group.finalize_backward()
        group._partial_reduce_output = None
        group._training_state = idle
        group._to_sharded()
    state._comm_ctx.all_gather_state = state._comm_ctx.reduce_scatter_state = None
    state._comm_ctx.post_forward_order.clear()
    state._state_ctx.iter_forward_root = None
    state._state_ctx.post_backward_final_callback_queued = False
