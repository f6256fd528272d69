"""The private names of torch that the shared tools and GradCache rely on, in one place."""

import functools
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree

BatchNorm = _BatchNorm
pytree = _pytree  # walks over nested tuples, lists and dictionaries, and over transformers' outputs
# For each of torch's wrappers, the attribute that holds the module inside it.
_WRAPPED_IN = {
    "DistributedDataParallel": "module",
    "OptimizedModule": "_orig_mod",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
}
_bucketed: weakref.WeakKeyDictionary[nn.Module, set[torch.Tensor]] = weakref.WeakKeyDictionary()


class Fsdp1Unit(NamedTuple):
    """One FullyShardedDataParallel wrapper's flat parameter, the parameters that are views of it, and its groups."""

    tensors: list[torch.Tensor]
    shard_group: Any  # None under NO_SHARD
    replica_group: Any  # None unless the strategy is hybrid or NO_SHARD


class Fsdp2Parameter(NamedTuple):
    """One parameter under `fully_shard`."""

    shard: torch.Tensor  # the DTensor that receives the gradient
    gathered: torch.Tensor | None  # what forwards use in its place; it exists once one has run
    mesh: Any  # the mesh over which the gradient is averaged
    reduces: bool  # False after set_requires_gradient_sync(False)


def device_types_of(group: Any) -> list[torch.device]:
    return list(group._device_types)


def _is_a(package: str, name: str, module: nn.Module) -> bool:
    """The wrappers' packages are slow to import, and no model can use one before it is imported."""
    return package in sys.modules and isinstance(module, getattr(sys.modules[package], name))


is_fsdp1 = functools.partial(_is_a, "torch.distributed.fsdp", "FullyShardedDataParallel")
is_fsdp2 = functools.partial(_is_a, "torch.distributed.fsdp", "FSDPModule")
is_composable_ddp = functools.partial(_is_a, "torch.distributed._composable.replicate", "DDP")


def is_managed_by_fsdp(module: nn.Module) -> bool:
    """Whether the module is an FSDP unit, or lies inside one."""
    return bool(getattr(module, "_is_fsdp_managed_module", False))


def is_flattened_by_fsdp1(tensor: torch.Tensor) -> bool:
    return bool(getattr(tensor, "_fsdp_flattened", False))


def fsdp1_unit(module: Any) -> Fsdp1Unit | None:
    """None unless the module is a FullyShardedDataParallel wrapper with parameters of its own."""
    if not is_fsdp1(module) or (handle := module._handle) is None:
        return None
    flat = handle.flat_param
    tensors = [flat, *(flat._params or []), *(flat._shared_params or [])]
    if not handle.uses_sharded_strategy:
        return Fsdp1Unit(tensors, None, module.process_group)
    return Fsdp1Unit(tensors, module.process_group, getattr(module, "_inter_node_pg", None))


def fsdp2_parameters(module: Any) -> Iterator[Fsdp2Parameter]:
    """The parameters of a `fully_shard` unit, without those of the units inside it. Other modules have none."""
    for group, parameter in _fsdp2_records(module):
        gathered = getattr(parameter, "_unsharded_param", None)
        yield Fsdp2Parameter(parameter.sharded_param, gathered, parameter.mesh_info.mesh, group.reduce_grads)


def reshard(modules: Iterable[nn.Module]) -> None:
    """FSDP2 leaves the root's parameters gathered after a forward. They have no mesh, and writes to them are lost."""
    for module in filter(is_fsdp2, modules):
        module.reshard()  # type: ignore[operator]


def settle_fsdp2_gradients(module: Any) -> set[torch.Tensor]:
    """Put the unit's unreduced gradients into the dtype of its reduction. Returns the gathered parameters with one."""
    found = set()
    for _, parameter in _fsdp2_records(module):
        if (gathered := getattr(parameter, "_unsharded_param", None)) is not None:
            if hasattr(parameter, "to_accumulated_grad_if_needed"):  # newer releases keep them all in `.grad`
                parameter.accumulate_unsharded_grad_if_needed()
                parameter.to_accumulated_grad_if_needed()
            if gathered.grad is not None or getattr(parameter, "unsharded_accumulated_grad", None) is not None:
                found.add(gathered)
    return found


def expect_fsdp2_reduction(module: Any) -> None:
    """Leave the unit as a finished backward does. torch 2.16 skips or refuses the reduction after one that failed."""
    state = module._get_fsdp_state()
    state._state_ctx.post_backward_final_callback_queued = False
    state._training_state = type(state._training_state).IDLE
    for group, _ in _fsdp2_records(module):
        group._post_backward_pending = True


def _fsdp2_records(module: Any) -> Iterator[tuple[Any, Any]]:
    if is_fsdp2(module):
        state = module._get_fsdp_state()
        groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
        yield from ((group, parameter) for group in groups if group is not None for parameter in group.fsdp_params)


def reduced_by_ddp(replica: DistributedDataParallel) -> set[torch.Tensor]:
    """The parameters in DDP's buckets. They are fixed when DDP is built, so one that is unfrozen later is missing."""
    if replica not in _bucketed:  # asking allocates a copy of the buckets, so ask once
        _bucketed[replica] = _bucketed_parameters(replica) if hasattr(replica, "reducer") else set()
    return _bucketed[replica] | set(replica._delay_all_reduce_params)  # if all are delayed, there is no reducer


def _bucketed_parameters(replica: Any) -> set[torch.Tensor]:
    if not sparse_parameters(replica):
        return {each for bucket in replica.reducer._get_zeros_like_grad_buckets() for each in bucket.parameters()}
    # DDP cannot list buckets with sparse gradients. It can only say how many parameters they hold.
    trainable = {parameter for parameter in replica._module_parameters if parameter.requires_grad}
    if len(trainable) != int(replica._get_ddp_logging_data()["num_parameter_tensors"]):
        raise ValueError(
            "Parameters were frozen or unfrozen after a model with sparse embeddings was wrapped in DDP. "
            "Wrap it in DDP again."
        )
    return trainable


def sparse_parameters(model: nn.Module) -> set[torch.Tensor]:
    """The parameters for which DDP expects a sparse gradient."""
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag)]
    return {table.weight for table in tables if table.sparse}


def rebuild_buckets(replica: DistributedDataParallel) -> None:
    """A collective that DDP runs once, at its first forward with a graph after a reduction."""
    replica.reducer._rebuild_buckets()


def version_of(tensor: torch.Tensor) -> int:
    """A counter that every in-place operation on the tensor, or on a view of it, increases."""
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def persistent_buffer_names(model: nn.Module) -> list[str]:
    """The buffers that `state_dict` holds. Calling that would be a collective under FSDP1."""
    return [
        name
        for prefix, module in model.named_modules()
        for name, _ in module.named_buffers(prefix, recurse=False)
        if name.rpartition(".")[2] not in module._non_persistent_buffers_set
    ]


def has_communication_hook(replica: DistributedDataParallel) -> bool:
    return bool(replica._get_ddp_logging_data().get("comm_hook"))


def delays_all_reduce(replica: DistributedDataParallel) -> bool:
    return bool(replica._delay_all_reduce_params)


def broadcast_buffers(replica: DistributedDataParallel) -> None:
    """Do now what DDP would do at the start of its next forward: give all ranks the first rank's buffers."""
    if replica._check_sync_bufs_pre_fwd():
        replica._sync_buffers()
        replica.require_forward_param_sync = False


def unwrap(module: Any) -> Any:
    """The module inside any wrappers of DDP, FSDP1, `torch.compile` and activation checkpointing."""
    for kind in type(module).__mro__:
        if kind.__name__ in _WRAPPED_IN:
            return unwrap(getattr(module, _WRAPPED_IN[kind.__name__]))
    return module


def children(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Unlike `named_children`, this lists a shared child under each of its names."""
    return [(name, child) for name, child in module._modules.items() if child is not None]


def modules_of(model: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Every module without its wrappers, with the prefix that its tensors' names have in the plain model."""
    module = unwrap(model)
    yield prefix, module
    for name, child in children(module):
        yield from modules_of(child, f"{prefix}{name}.")


def may_be_compiling() -> bool:
    """False if nothing in this process can have been compiled. Asking the compiler would import it, which is slow."""
    return "torch._dynamo" in sys.modules


def hides_calls_from_hooks(target: object) -> bool:
    """Whether this is a compiled function, or a module after `module.compile()`. Hooks are traced there, not run."""
    if isinstance(target, nn.Module):
        return target._compiled_call_impl is not None
    return hasattr(target, "_torchdynamo_orig_callable")


def global_forward_pre_hooks() -> dict[Any, Any]:
    """The public way to add one gives it a new key each time, and compiled code is recompiled when the keys change."""
    return nn.modules.module._global_forward_pre_hooks


def dtypes_made_by(node: Any) -> set[torch.dtype]:
    """The dtypes of the results of the operation that this node of a graph differentiates."""
    return {metadata.dtype for metadata in node._input_metadata}
