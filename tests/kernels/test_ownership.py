import copy
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import kernel_matrix
from samegrad import kernels
from samegrad.kernels._common import ownership as marks
from samegrad.kernels._common.autocast import without_weight_cache
from samegrad.kernels._common.exchange import one_verdict
from samegrad.kernels._common.graph import leaves_of
from samegrad.kernels._common.ownership import Owners, differing_tensors, fingerprints
from samegrad.kernels._safety.transaction import Transaction
from support import error_on_every_rank


def answers(owners, tensor, group=None):
    ownership = owners.of(tensor)
    return ownership.manager, ownership.over(group), ownership.needs_average(group)


@pytest.mark.slow
def test_each_wrapper_is_recognised_on_parameters_and_on_a_graph(pool):
    def ask(wrapper):
        plain = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 3))
        reference = copy.deepcopy(plain)
        model = kernel_matrix.wrap(plain, wrapper, inner=[plain[0]])
        found = {answers(Owners(model), parameter) for parameter in model.parameters()}
        output = model(torch.ones(2, 6))
        found |= {answers(Owners(model), leaf) for leaf in leaves_of(output)}
        output.sum().backward()
        assert kernel_matrix.whole_gradients(model).keys() == dict(reference.named_parameters()).keys()
        return found

    for wrapper, expected in {
        "plain": ("nobody", "replicated", True),
        "ddp": ("DDP", "replicated", False),
        "fsdp2": ("FSDP2", "sharded", False),
        "hsdp": ("FSDP2", "replicated", False),  # three replicas of one shard
        "fsdp1": ("FSDP1", "sharded", False),
        "fsdp1_orig_params": ("FSDP1", "sharded", False),
    }.items():
        assert pool.run(ask, wrapper) == [{expected}] * 3, wrapper


@pytest.mark.slow
def test_what_ddp_leaves_out_and_dtensors(pool):
    def ask():
        from torch.distributed.tensor import DTensor, Partial, Shard

        model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2).requires_grad_(False))
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["0.bias"])
        owners = Owners(DistributedDataParallel(model))
        model[1].requires_grad_()
        assert answers(owners, model[0].bias) == ("ignored by DDP", "replicated", True)
        assert answers(owners, model[1].weight) == ("nobody", "replicated", True)
        tensors = {"same": model[0].weight, "own": torch.full((3,), dist.get_rank(), dtype=torch.bfloat16)}
        assert differing_tensors(tensors, None) == ["own"]

        mesh = dist.device_mesh.init_device_mesh("cpu", (3, 1), mesh_dim_names=("dp", "tp"))
        shard = DTensor.from_local(torch.ones(2), mesh["tp"], [Shard(0)])
        assert answers(owners, shard) == ("DTensor", "replicated", True)
        assert owners.of(DTensor.from_local(torch.ones(2), mesh["dp"], [Partial()])).over(None) == "partial"
        with pytest.raises(ValueError, match="Pass that group"):
            owners.of(model[0].weight).needs_average(mesh.get_group("tp"))
        with pytest.raises(ValueError, match="FSDP1 has sharded it"):
            Owners().of(next(kernel_matrix.wrap(nn.Linear(3, 3), "fsdp1").parameters()))

    pool.run(ask)


def test_a_stage_s_parameters_are_not_replicas_of_another_stage_s(pool):
    def ask():
        torch.manual_seed(0)
        model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(3)))
        model[2].weight = model[0].weight
        mesh = dist.device_mesh.init_device_mesh("cpu", (1, 3), mesh_dim_names=("dp", "pp"))
        pipeline = kernels.Pipeline(model, mesh, nn.functional.mse_loss, microbatches=3)
        [weight] = pipeline.parameters()
        with pytest.raises(ValueError, match="belongs to the pipeline stage on ranks"):
            kernels.all_reduce_gradients(pipeline.parameters())
        assert answers(Owners(), weight, mesh.get_group("dp")) == ("Pipeline", "replicated", False)
        assert marks.stage_groups[pipeline._core.stages[dist.get_rank()][0]]() is mesh.get_group("dp")
        assert model[0] not in marks.stage_groups
        ownership = Owners().of(weight)
        return ownership.name, ownership.over(None), ownership.stage.is_first_copy

    assert pool.run(ask) == [
        ("0.weight", "sharded", True),
        ("1.weight", "sharded", True),
        ("0.weight", "sharded", False),
    ]


def test_an_error_reaches_ranks_that_have_gone_on_into_another_kernel(pool):
    def fail_on_one():
        with one_verdict(None):
            kernels.gather_with_grad(torch.ones(2, 2) * (1 / (dist.get_rank() - 1)))

    error_on_every_rank(pool, fail_on_one, "^(On rank 1: )?division by zero")


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bfloat16, torch.float32, torch.complex128])
def test_a_fingerprint_sees_order_and_sign_but_no_stride(dtype):
    tensor = (torch.arange(600_000) % 251).view(1000, 600).to(dtype)
    others = [tensor.flip(0), tensor.roll(1), -tensor, tensor.index_fill(0, torch.tensor(999), 0)]
    assert len(set(fingerprints([tensor, tensor.mT.contiguous().mT, *others]))) == 5


@pytest.mark.parametrize(("mark", "value"), [("allreduce", False), ("tensor_model_parallel", True), ("ds_id", 0)])
def test_another_library_s_shard_is_refused(mark, value):
    model = nn.Linear(2, 2)
    setattr(model.weight, mark, value)
    with pytest.raises(ValueError, match="Cannot tell which ranks hold the same weight"):
        Owners(model).of(model.weight)


def test_leaves_inside_a_reentrant_checkpoint_are_seen_before_their_gradient_changes():
    outer, hidden = torch.ones(2, requires_grad=True), torch.ones(2, requires_grad=True)
    outer.grad = torch.full((2,), 5.0)
    output = checkpoint(lambda rows: rows * hidden, outer * 2, use_reentrant=True).sum()
    assert [id(leaf) for leaf in leaves_of(output)] == [id(outer)]
    with pytest.raises(KeyError), Transaction() as step:
        step.watch([output])
        output.backward()
        assert hidden.grad is not None and outer.grad.tolist() == [7, 7]
        raise KeyError
    assert hidden.grad is None and outer.grad.tolist() == [5, 5]


def test_a_weight_is_cast_afresh_for_each_forward():
    layer, rows = nn.Linear(2, 2, bias=False), torch.ones(1, 2)

    def cast_of_weight():
        return layer(rows).grad_fn.next_functions[1][0].next_functions[0][0]

    with torch.autocast("cpu"):
        with without_weight_cache():
            assert cast_of_weight() is not cast_of_weight()
        assert cast_of_weight() is cast_of_weight()


ENDS_AFTER_A_COLLECTIVE = """
import atexit, sys, weakref, torch, torch.distributed as dist
atexit.register(lambda: print(tensor() is None))  # it runs after the kernels' own
import samegrad.kernels
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
mesh = dist.device_mesh.init_device_mesh("cpu", (1,))
values = torch.ones(1 << 22)
tensor = weakref.ref(values)
sys.setswitchinterval(100)  # gloo's thread gets the GIL only when this one lets go, as on a busy machine
dist.all_reduce(values, async_op=True)
del values
"""


@pytest.mark.slow
def test_gloo_s_threads_let_go_of_their_tensors_before_the_interpreter_ends():
    ended = subprocess.run([sys.executable, "-c", ENDS_AFTER_A_COLLECTIVE], capture_output=True, text=True)
    lines = [line for line in ended.stdout.splitlines() if not line.startswith("[Gloo]")]  # torch 2.10 prints those
    assert (ended.returncode, lines) == (0, ["True"]), ended.stderr
