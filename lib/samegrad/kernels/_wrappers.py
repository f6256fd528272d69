"""What GradCache must know about the modules behind an encoder: who reduces which gradient, and when."""

import contextlib
import sys
import warnings
from collections.abc import Iterable, Iterator

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel

from samegrad.kernels._group import Group, exchange, size_of


@contextlib.contextmanager
def modules_run_by(encoder: object) -> Iterator[list[nn.Module]]:
    """Collects every module behind an encoder. A plain function can hide a DDP model, so watch what it calls."""
    owner = getattr(encoder, "__self__", encoder)
    found: list[nn.Module] = list(owner.modules()) if isinstance(owner, nn.Module) else []
    if isinstance(encoder, nn.Module):
        yield found
        return

    def note(module: nn.Module, _: object) -> None:
        if module not in found:
            found.extend(each for each in module.modules() if each not in found)

    with nn.modules.module.register_module_forward_pre_hook(note):
        yield found


def communicates_in_forward(module: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    sharded = fsdp is not None and isinstance(module, fsdp.FSDPModule | fsdp.FullyShardedDataParallel)
    return sharded or (isinstance(module, nn.SyncBatchNorm) and module.training)


def batch_norms(modules: Iterable[nn.Module]) -> list[nn.Module]:
    return [m for m in modules if isinstance(m, _BatchNorm) and (m.training or not m.track_running_stats)]


def check(modules: Iterable[nn.Module], group: Group) -> None:
    for module in modules:
        if isinstance(module, DistributedDataParallel):
            if module.static_graph:
                raise ValueError("GradCache runs many backwards a step, which DDP's static_graph=True does not allow.")
            if size_of(module.process_group) != size_of(group):
                ranks = dist.get_process_group_ranks(module.process_group)
                raise ValueError(f"An encoder is replicated over ranks {ranks}. Pass that group as `group`.")


def warn_of_batch_norm(modules: Iterable[nn.Module]) -> None:
    if norms := batch_norms(modules):
        warnings.warn(
            f"An encoder has {type(norms[0]).__name__} in training mode. BatchNorm takes its statistics from one "
            "chunk, so the gradient will differ from the whole batch's. Put it in eval mode, or use LayerNorm.",
            stacklevel=3,
        )


def leaves_of(output: torch.Tensor) -> list[torch.Tensor]:
    """The tensors whose `.grad` a backward from `output` fills, in an order that depends only on the graph."""
    leaves, seen, stack = [], set(), [output.grad_fn]
    while stack:
        node = stack.pop()
        if node is not None and node not in seen:
            seen.add(node)
            stack.extend(child for child, _ in node.next_functions)
            if hasattr(node, "variable"):
                leaves.append(node.variable)
    return leaves


@contextlib.contextmanager
def completing(replica: DistributedDataParallel) -> Iterator[None]:
    """Make the backward inside this block complete DDP's all-reduce.

    DDP reduces nothing until every parameter has had a gradient in the synchronising backward. That is only the
    last chunk's, which misses a shared model's other tower, say, or a temperature that only the loss uses.
    """
    if replica.find_unused_parameters or not replica.require_backward_grad_sync:
        yield
        return
    parameters = [parameter for parameter in replica.parameters() if parameter.requires_grad]
    reached: set[torch.Tensor] = set()
    with contextlib.ExitStack() as hooks:
        for parameter in parameters:
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(reached.add))
        yield
    used = [parameter.grad is not None for parameter in parameters]
    if missed := [parameter for parameter in parameters if parameter not in reached]:
        torch.autograd.backward(missed, [torch.zeros_like(parameter) for parameter in missed])
    for parameter, used_on in zip(parameters, zip(*exchange(list(used), replica.process_group))):
        if not any(used_on):
            parameter.grad = None  # as in one process, so that weight decay leaves it alone
