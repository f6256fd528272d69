"""The one list of the private names of torch, transformers and peft that samegrad uses.

A new release may drop any of them, and code that looks one up with `getattr` would then go wrong without a word. Here
it fails with the name. Another test keeps the list whole. DeepSpeed's and Lightning's are left to their `compat` tests.
"""

import ast
import inspect
import pkgutil
import re

import pytest
import torch

from support import ROOT

FSDP1, FSDP2 = "torch.distributed.fsdp", "torch.distributed.fsdp._fully_shard"

# Where each name lives: a module, or a class. For a name that only instances have, the source must mention it.
PRIVATE_NAMES = {
    "peft.tuners.lora:LoraLayer": "_caches",
    "torch": "_C _disable_dynamo _dynamo _foreach_copy_ _foreach_zero_ _subclasses",
    "torch._C": (
        "_current_graph_task_id _distributed_c10d _get_accelerator _is_alias_of _get_dispatch_mode"
        " _TorchDispatchModeKey _dispatch_has_kernel _dispatch_has_kernel_for_dispatch_key _set_cublas_allow_tf32"
        " _set_cudnn_allow_tf32 _set_onednn_allow_tf32 _set_float32_matmul_precision _set_fp32_precision_setter"
    ),
    "torch._C._distributed_c10d": "_create_work_from_future _unregister_process_group",
    "torch._C._distributed_c10d:Work": "_get_op_type",
    "torch._C._distributed_c10d:Backend.Options": "_timeout",
    "torch._dynamo.eval_frame": "_torchdynamo_orig_callable",
    "torch._dynamo.eval_frame:OptimizedModule": "_orig_mod",
    "torch._ops:OpOverload": "_op_dk _schema",
    "torch:Tensor": "_backward_hooks _base _post_accumulate_grad_hooks _version",
    "torch.amp:autocast": "_enabled",
    "torch.amp:GradScaler": "_init_scale _per_optimizer_states _scale _unscale_grads_",
    "torch.autograd": "_enable_record_function",
    "torch.autograd:Variable": "_execution_engine",
    "torch.autograd.graph:Node": "_input_metadata",
    "torch._C:_functions.MseLossBackward0": "_raw_saved_self _saved_reduction",
    "torch.cuda": "_get_device_index",
    "torch.distributed:ProcessGroup": (
        "_device_types _end_coalescing _register_backend _set_default_backend _start_coalescing"
    ),
    "torch.distributed:ProcessGroupGloo": "_Options",
    "torch.distributed:ProcessGroupGloo._Options": "_devices",
    "torch.distributed:Reducer": "_get_zeros_like_grad_buckets _rebuild_buckets",
    "torch.distributed._functional_collectives": "_c10d_functional",
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper": "_checkpoint_wrapped_module",
    "torch.distributed.autograd": "_init",
    "torch.distributed.checkpoint.state_dict": "_get_fqns",
    "torch.distributed.device_mesh:DeviceMesh": "_layout _rank_map _thread_id",
    "torch.distributed.distributed_c10d": (
        "_coalescing_manager _get_default_group _get_split_source _hash_ranks_to_str _new_group_with_tag _world"
        " _default_pg _group_count _pg_backend_config _pg_group_ranks _pg_map _pg_names _pg_to_tag _tags_to_pg"
    ),
    FSDP1 + ":FullyShardedDataParallel": "_fsdp_wrapped_module _flat_param _handle",
    FSDP1 + "._flat_param": (
        "_fqns _is_padding_mask _local_shard _numels_with_padding _param_infos _params _shapes"
        " _shared_param_infos _shared_params _post_backward_called _saved_grad_shard _use_orig_params"
        " _use_unsharded_grad_views"
    ),
    FSDP1 + "._runtime_utils": "_all_handles _post_backward_final_callback",
    FSDP1 + "._common_utils": "_fsdp_flattened",
    FSDP1 + "._init_utils": "_check_module_states_for_sync_module_states _inter_node_pg",
    FSDP2 + "._fully_shard": "_fsdp_use_orig_params _get_fsdp_state _is_fsdp_managed_module",
    FSDP2 + "._fsdp_param": "_chunk_with_empty",
    FSDP2 + "._fsdp_param:FSDPParam": "_module_info _unsharded_param",
    FSDP2 + "._fsdp_param_group:FSDPParamGroup": "_partial_reduce_output _post_backward_pending _to_sharded",
    FSDP2 + "._fsdp_state:FSDPState": (
        "_comm_ctx _fsdp_param_group _fsdp_param_groups _is_root _modules_to_run_forward _state_ctx _training_state"
    ),
    "torch.distributed.pipelining:PipelineStage": "_get_init_p2p_neighbors_ops",
    "torch.distributed.pipelining.schedules": "_internal_losses _PipelineSchedule _PipelineStageBase",
    "torch.distributed.pipelining.stage": "_gradient_reduction_handle",
    "torch.distributed.rendezvous:": "_create_c10d_store",
    "torch.distributed.rpc": "_is_current_rpc_agent_set",
    "torch.distributed.rpc.api": "_init_rpc_states",
    "torch.distributed.rpc.internal": "_internal_rpc_pickler",
    "torch.distributed.tensor:DTensor": "_local_tensor",
    "torch.jit": "_state",
    "torch.library:Library": "_destroy",
    "torch.multiprocessing.spawn:": "_wrap",
    "torch.nn:Module": (
        "_backward_pre_hooks _buffers _compiled_call_impl _forward_pre_hooks _modules _non_persistent_buffers_set"
        " _apply _parameters _save_to_state_dict"
    ),
    "torch.nn:SyncBatchNorm": "_check_input_dim",
    "torch.nn.modules.batchnorm": "_BatchNorm",
    "torch.nn.modules.conv": "_ConvNd",
    "torch.nn.modules.module": "_global_forward_pre_hooks",
    "torch.nn.parameter:UninitializedTensorMixin": "_allowed_methods",
    "torch.nn.parallel:DistributedDataParallel": (
        "_delay_all_reduce_params _get_ddp_logging_data _module_parameters _passing_sync_batchnorm_handle"
        " _check_reducer_finalized _check_sync_bufs_pre_fwd _pre_forward _sync_buffers _update_process_group"
    ),
    "torch.ops:aten": (
        "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention_for_cpu_backward"
        " _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_backward _flash_attention_forward"
        " _scaled_dot_product_efficient_attention _scaled_dot_product_efficient_attention_backward"
        " _local_scalar_dense _unsafe_view"
    ),
    "torch.ops:c10d": "_allgather_base_ _reduce_scatter_base_",
    "torch.optim:Adam": "_step_supports_amp_scaling",
    "torch.storage:TypedStorage": "_untyped_storage",
    "torch.testing._internal.distributed.fake_pg": "FakeStore",
    "torch.utils._pytree": "tree_map",
    "torch.utils._python_dispatch": "TorchDispatchMode _disable_current_modes",
    "torch.utils._device": "_device_constructors",
    "torch.utils.data": "_utils",
    "torch.utils.data:DataLoader": "_iterator",
    "torch.utils.data._utils.worker": "_worker_info",
    "transformers:PreTrainedConfig": "_attn_implementation",
    "transformers:PreTrainedModel": "_supports_attention_backend _supports_sdpa",
}
# samegrad does without these on other releases.
NEEDED_FROM = {"_fsdp_param_groups": "2.13", "_gradient_reduction_handle": "2.16", "_post_backward_pending": "2.16"}
NEEDED_BEFORE = {"_get_init_p2p_neighbors_ops": "2.15"}

# These belong to Python, to IPython, or to the frameworks that `make compat` tests, or are only parts of names.
NOT_TORCHS = """
    _args _asdict _current_frames _exit _fields _getframe _kwargs _replace _target
    _reloader _repr_markdown_
    _AcceleratorConnector _Connector _do_optimizer_sanity_check _hp_mapping _take_model_step _z3_optimizer
    _accelerator_flag _check_strategy_and_fallback _strategy_flag _validate_launch_command
    _dtensor _extra_state _foreach_ _raw_saved_ _saved_ _SOCKET_IFNAME _features _hooks _inference _runtime _split_sizes
    _leaves_single
"""


@pytest.mark.slow
@pytest.mark.parametrize("home", PRIVATE_NAMES)
def test_this_release_still_has_the_names(home):
    owner = pkgutil.resolve_name(home)
    for name in PRIVATE_NAMES[home].split():
        if not hasattr(owner, name) and NEEDED_FROM.get(name, "0") <= torch.__version__ < NEEDED_BEFORE.get(name, "9"):
            assert re.search(rf"\b{name}\b", inspect.getsource(owner)), f"{home} has lost {name}, which samegrad uses"


def names_in(node):
    """The names that a node of the syntax tree looks up in something else, and those that it defines."""
    match node:
        case ast.Attribute(value=ast.Name(id="self" | "cls"), ctx=context):
            return [], [node.attr] if isinstance(context, ast.Store) else []
        case ast.Attribute(attr=name) | ast.Constant(value=str() as name):
            return [name], []
        case ast.Import(names=aliases):
            return [part for alias in aliases if alias.name.startswith("torch") for part in alias.name.split(".")], []
        case ast.ImportFrom(module=str() as module, names=aliases) if module.startswith(("torch", "transformers")):
            return [*module.split("."), *(alias.name for alias in aliases)], []
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name) | ast.Name(id=name, ctx=ast.Store()):
            return [], [name]
    return [], []


def test_the_list_is_whole():
    used, ours = {}, set()
    for path in (ROOT / "lib").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            looked_up, defined = names_in(node)
            used |= {name: path.name for name in looked_up if re.fullmatch(r"_[A-Za-z]\w*", name)}
            ours.update(defined)
    listed = {name for home, names in PRIVATE_NAMES.items() for name in [*names.split(), *re.split("[.:]", home)]}
    unlisted = {name: file for name, file in used.items() if name not in listed | ours | set(NOT_TORCHS.split())}
    assert not unlisted, "Add these private names to PRIVATE_NAMES, or do without them."
