"""The private names of torch that the kernels rely on. Only pipelines and fused attention keep theirs elsewhere."""

import copy
import functools
import sys
import traceback
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree

from samegrad._runtime.fsdp import groups_of

FSDP1, FSDP2, COMPOSABLE_DDP = "torch.FullyShardedDataParallel", "torch.FSDPModule", "torch.DDP"  # for `is_a`
Function = TypeVar("Function", bound=Callable[..., Any])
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


def is_a(module: object, *kinds: str) -> bool:
    """Like `isinstance`, for a class that is optional or slow to import, such as "peft.PeftModel"."""
    kind: type = type(module)
    return not bases_of(kind).isdisjoint(kinds)


@functools.lru_cache(maxsize=1024)
def bases_of(kind: type) -> frozenset[str]:
    return frozenset(f"{base.__module__.partition('.')[0]}.{base.__name__}" for base in kind.__mro__)


def is_managed_by_fsdp(module: nn.Module) -> bool:
    """Whether the module is an FSDP unit, or lies inside one."""
    return bool(getattr(module, "_is_fsdp_managed_module", False))


def is_flattened_by_fsdp1(tensor: torch.Tensor) -> bool:
    return bool(getattr(tensor, "_fsdp_flattened", False))


def fsdp1_unit(module: Any) -> Fsdp1Unit | None:
    """None unless the module is a FullyShardedDataParallel wrapper with parameters of its own."""
    if not is_a(module, FSDP1) or (handle := module._handle) is None:
        return None
    flat = handle.flat_param
    tensors = [flat, *(flat._params or []), *(flat._shared_params or [])]
    if not handle.uses_sharded_strategy:
        return Fsdp1Unit(tensors, None, module.process_group)
    return Fsdp1Unit(tensors, module.process_group, getattr(module, "_inter_node_pg", None))


def fsdp2_parameters(module: Any) -> Iterator[Fsdp2Parameter]:
    """The parameters of a `fully_shard` unit, without those of the units inside it. Other modules have none."""
    for group, parameter in fsdp2_records(module):
        gathered = getattr(parameter, "_unsharded_param", None)
        yield Fsdp2Parameter(parameter.sharded_param, gathered, parameter.mesh_info.mesh, group.reduce_grads)


def reshard(modules: Iterable[nn.Module]) -> None:
    """FSDP2 leaves the root's parameters gathered after a forward. They have no mesh, and writes to them are lost."""
    for module in (each for each in modules if is_a(each, FSDP2)):
        module.reshard()  # type: ignore[operator]


def fsdp2_records(module: Any) -> Iterator[tuple[Any, Any]]:
    if is_a(module, FSDP2):
        yield from ((group, each) for group in groups_of(module._get_fsdp_state()) for each in group.fsdp_params)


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


def version_of(tensor: torch.Tensor) -> int:
    """A counter that every in-place operation on the tensor, or on a view of it, increases."""
    return 0 if tensor.is_inference() else tensor._version


def base_of(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor that this one is a view of, or itself."""
    return tensor if tensor._base is None else tensor._base


def persistent_buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    """The buffers that `state_dict` holds. Calling that would be a collective under FSDP1."""
    return {
        name: buffer
        for prefix, module in model.named_modules()
        for name, buffer in module.named_buffers(prefix, recurse=False)
        if name.rpartition(".")[2] not in module._non_persistent_buffers_set
    }


def has_communication_hook(replica: DistributedDataParallel) -> bool:
    return bool(replica._get_ddp_logging_data().get("comm_hook"))


def delays_all_reduce(replica: DistributedDataParallel) -> bool:
    return bool(replica._delay_all_reduce_params)


def catch_up(replica: DistributedDataParallel) -> None:
    """Make the collectives that DDP would make in its next forward: agree on new buckets, and broadcast the buffers."""
    replica.reducer._rebuild_buckets()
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


def plain_key(model: nn.Module, key: str) -> str:
    """What torch's `get_model_state_dict` calls a key of the model's own `state_dict`."""
    from torch.distributed.checkpoint.state_dict import _get_fqns  # slow to import

    return min(_get_fqns(model, key))


def may_be_compiling() -> bool:
    """False if nothing in this process can have been compiled. Asking the compiler would import it, which is slow."""
    return "torch._dynamo" in sys.modules


def uncompiled(function: Function) -> Function:
    """`torch.compiler.disable` as a decorator that does not import the compiler."""
    disabled = torch._disable_dynamo(function)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return (disabled if may_be_compiling() else function)(*args, **kwargs)

    return cast(Function, call)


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


def own_tensors(module: nn.Module) -> Iterator[tuple[str, torch.Tensor | None, bool]]:
    """The name and value of each of the module's own parameters and buffers, and whether it is persistent."""
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        yield name, tensor, name not in module._non_persistent_buffers_set


def other_state(module: nn.Module) -> dict[str, Any]:
    """What the module puts in a state dict besides parameters and buffers: extra state, or quantised weights."""
    kind = type(module)
    saves_as_usual = kind._save_to_state_dict is nn.Module._save_to_state_dict
    if saves_as_usual and kind.get_extra_state is nn.Module.get_extra_state:
        return {}
    state: dict[str, Any] = {}
    module._save_to_state_dict(state, "", True)
    return {name: value for name, value in state.items() if name not in module._parameters | module._buffers}


def is_gathered_by_fsdp1(module: Any) -> bool:
    """Whether this is an FSDP1 wrapper inside `summon_full_params`."""
    return is_a(module, FSDP1) and module.training_state.name == "SUMMON_FULL_PARAMS"


def bare_copy(module: nn.Module, whole: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """A copy without wrappers or hooks, with each tensor made `whole`. FSDP does not allow `copy.deepcopy`."""
    module = unwrap(module)
    kind = next(kind for kind in type(module).__mro__ if FSDP2 not in bases_of(kind))
    twin: Any = object.__new__(kind)
    for name, value in vars(module).items():
        if name not in ("forward", "_compiled_call_impl"):  # these would call the original
            vars(twin)[name] = copy.copy(value) if isinstance(value, list | dict | set) else value
    nn.Module.__init__(twin)  # empties its tensors, children and hooks
    for name, parameter in module._parameters.items():
        twin._parameters[name] = None if parameter is None else nn.Parameter(whole(parameter).clone(), False)
    for name, buffer in module._buffers.items():
        twin._buffers[name] = None if buffer is None else whole(buffer).clone()
    for name, child in children(module):
        twin._modules[name] = bare_copy(child, whole)
    return twin


class ScalesItsOwnGradients:
    """Makes GradScaler call `step` on every rank, and leave unscaling and skipping to the optimizer.

    During that call the optimizer has two more attributes: `found_inf`, and `grad_scale`, which is None if the script
    has already called `unscale_`. torch's fused optimizers use the same protocol.
    """

    _step_supports_amp_scaling = True


def tell_scaler(optimizer: torch.optim.Optimizer, overflowed: bool) -> None:
    """Replace what the GradScaler that is stepping `optimizer` found on this rank by what all ranks found.

    Otherwise only the rank that overflowed would lower its scale. GradScaler hands the optimizer a copy of its finding,
    and has deprecated passing itself, so the call stack is the only place where it can be found.
    """
    for frame, _ in traceback.walk_stack(None):
        caller: Any = frame.f_locals.get("self") if frame.f_code.co_name == "step" else None
        if isinstance(caller, torch.amp.GradScaler) and caller._scale is not None:
            found = torch.full_like(caller._scale, float(overflowed))
            caller._per_optimizer_states[id(optimizer)]["found_inf_per_device"] = {found.device: found}
            return


def tell_scaler_without_gradients(scaler: Any, overflowed: torch.Tensor) -> None:
    """A GradScaler looks only at gradients, and raises for an optimizer that has none. Give it a finding for that."""

    def unscale(*arguments: Any) -> dict[torch.device, torch.Tensor]:
        return type(scaler)._unscale_grads_(scaler, *arguments) or {overflowed.device: overflowed}

    scaler._unscale_grads_ = unscale


def own_groups() -> dict[Any, Any]:
    """The process groups of which this rank is a member, by name."""
    return {name: group for group, name in torch.distributed.distributed_c10d._world.pg_names.items()}


def group_named(name: Any) -> Any:
    """Raises a KeyError unless this rank is a member."""
    return own_groups()[name]


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1
