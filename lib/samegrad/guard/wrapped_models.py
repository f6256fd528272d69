"""Resets DDP, FSDP2 and pipeline schedules after a step that was cut short."""

import functools
import gc
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from samegrad._runtime import fsdp
from samegrad._runtime.patching import wrap
from samegrad.guard import torch_internals

_UNREDUCED = "samegrad_unreduced"  # an attribute of a shard's gradient
# torch empties these as a pipeline's step goes on. The next step would take what is left in them for its own.
_PIPELINE_CONTAINERS = (
    *("_internal_losses", "backward_counter", "fwd_recv_ops", "bwd_recv_ops", "unshard_ops", "unsharded_stages"),
    *("bwd_cache", "backward_state", "dw_runner"),
)


def reset_all() -> None:
    """These keep state between a forward and the end of its backward, and the ranks stopped at different points."""
    resets: dict[type, Callable[[Any], None]] = {DistributedDataParallel: _reset_ddp}
    if sharding := sys.modules.get("torch.distributed.fsdp"):
        resets[sharding.FSDPModule] = _reset_fsdp_module
    if schedules := sys.modules.get("torch.distributed.pipelining.schedules"):
        resets |= {schedules._PipelineSchedule: _empty_containers, schedules._PipelineStageBase: _reset_stage}
    things = gc.get_objects()
    types = set(map(type, things))
    wanted = {each: reset for base, reset in resets.items() for each in types if base in each.__mro__}
    for thing in [thing for thing in things if type(thing) in wanted]:
        wanted[type(thing)](thing)


def _empty_containers(schedule_or_stage: Any) -> None:
    for name in _PIPELINE_CONTAINERS:
        getattr(schedule_or_stage, name, []).clear()


def _reset_stage(stage: Any) -> None:
    _empty_containers(stage)
    if getattr(stage, "_gradient_reduction_handle", None) is not None:  # the reset of FSDP2 makes it void
        stage._gradient_reduction_handle = None
    by_microbatch = [*getattr(stage, "args_recv_info", {}).values(), *getattr(stage, "grad_recv_info", {}).values()]
    for receive in [receive for receives in by_microbatch for receive in receives]:
        if hasattr(receive, "take_buffer"):  # newer torch refuses to go on while a recv may be in flight, and none is
            receive.buffer = None


def _reset_ddp(model: Any) -> None:
    if not hasattr(model, "reducer") or not torch_internals.is_registered(model.process_group):
        return
    model._update_process_group(model.process_group)  # this also resets the reducer
    # A forward under no_sync or no_grad switches the next broadcast of buffers off, but only on ranks that finished it.
    model.require_forward_param_sync = True


def _reset_fsdp_module(module: Any) -> None:
    # A loop that accumulates gradients switches these off for all but its last microbatch, which never came.
    module.set_requires_gradient_sync(True, recurse=False)
    module.set_reshard_after_backward(True, recurse=False)
    module.set_is_last_backward(True)
    if (state := module._get_fsdp_state())._is_root:
        _reset_fsdp_root(module, state)


def _reset_fsdp_root(root: Any, state: Any) -> None:
    groups = [group for each in state._state_ctx.all_states for group in fsdp.groups_of(each)]
    parameters = [parameter for group in groups for parameter in group.fsdp_params]
    gradients = [(parameter.sharded_param.grad, _take_unreduced(parameter)) for parameter in parameters]
    fsdp.reset_fsdp2(root)
    for parameter, (gradient, unreduced) in zip(parameters, gradients):
        parameter.sharded_param.grad = gradient  # torch 2.16's reset drops it, even from a model that did not fail
        if unreduced is not None:
            _keep_until_zeroed(parameter, unreduced)


def _take_unreduced(parameter: Any) -> torch.Tensor | None:
    """Remove and return the gradient that FSDP2 holds on the gathered parameter, where `zero_grad` cannot reach it."""
    gathered = getattr(parameter, "_unsharded_param", None)
    if gathered is None:
        return None
    parts, gathered.grad = [gathered.grad], None
    if parameter.unsharded_accumulated_grad is not None:  # before torch 2.16, a sum in the dtype of the reduction
        parts.append(parameter.unsharded_accumulated_grad)
        parameter.unsharded_accumulated_grad = None
    parts = [part for part in parts if part is not None]
    return sum(parts[1:], parts[0]) if parts and gathered.requires_grad else None


def _keep_until_zeroed(parameter: Any, unreduced: torch.Tensor) -> None:
    """As in one process, the next backward adds to what earlier ones left, unless `zero_grad` has come between.

    The unreduced gradient hangs on the shard's `.grad`, and counts only if that is still there and unchanged.
    """
    shard = parameter.sharded_param
    if shard.grad is None:
        shard.grad = torch.zeros_like(shard)
    setattr(shard.grad, _UNREDUCED, (unreduced, torch_internals.times_modified(shard.grad)))
    _watch_zero_grad()

    def add_once(gradient: torch.Tensor | None) -> torch.Tensor | None:
        handle.remove()
        if shard.grad is None or gradient is None:
            return None
        kept, version = vars(shard.grad).pop(_UNREDUCED, (None, None))
        return (gradient + kept).to(gradient.dtype) if version == torch_internals.times_modified(shard.grad) else None

    handle = parameter._unsharded_param.register_hook(add_once)


@functools.cache  # once in a process
def _watch_zero_grad() -> None:
    """With `foreach` or `fused`, an optimizer zeroes a DTensor in a way that its version counter misses."""

    def zero_grad(original: Callable[..., None], optimizer: Any, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        for shard in [each for group in optimizer.param_groups for each in group["params"] if each.grad is not None]:
            vars(shard.grad).pop(_UNREDUCED, None)

    wrap(torch.optim.Optimizer, "zero_grad", zero_grad)
