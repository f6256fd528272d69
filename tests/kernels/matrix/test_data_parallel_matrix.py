"""all_reduce_gradients, the scaling conventions and check_replicas, crossed with wrappers and precisions."""

import copy
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import kernel_matrix as matrix
from samegrad.kernels import (
    Pipeline,
    all_reduce_gradients,
    broadcast_weights,
    check_replicas,
    global_mean,
    token_weighted,
)
from samegrad.kernels.data_parallel import sync
from samegrad.workloads.mesh import make_mesh
from steps import mine
from support import error_on_every_rank

pytestmark = pytest.mark.slow
SHARDING = ("fsdp2", "fsdp1", "fsdp1_orig_params")


def reduction(cell):
    dtype, counts = matrix.dtype_of(cell.precision), random.Random(cell.seed).sample([1, 2, 5], 3)
    plain = nn.Sequential(nn.Linear(6, 9), nn.Tanh(), nn.Linear(9, 3)).to(dtype)
    rows = torch.randn(8, 6, dtype=dtype)
    reference = copy.deepcopy(plain).double()
    reference(rows.double()).square().sum(1).mean().backward()
    model = matrix.wrap(plain, cell.wrapper, inner=[plain[0]])
    with matrix.autocast(cell.precision):
        losses = model(mine(rows, counts)).to(dtype).square().sum(1)
    if cell.convention == "global_mean":
        global_mean(losses.mean(), len(losses)).backward()
    else:
        token_weighted(losses.sum(), len(losses)).backward()

    def run():
        all_reduce_gradients(model if cell.given == "module" else model.parameters())
        assert check_replicas(model).ok
        return matrix.whole_gradients(model)

    refusal = "is sharded over these ranks|FSDP1 has sharded it" if cell.wrapper in SHARDING else None
    return matrix.Case(run, matrix.whole_gradients(reference), lambda: matrix.state_of(model), refusal)


def test_a_reduction_is_right_or_refused(pool):
    axes = {"convention": ["global_mean", "token_weighted"], "given": ["module", "parameters"]}
    chosen = matrix.cells(wrapper=matrix.WRAPPERS, precision=["float64", "bf16 autocast"], **axes)
    matrix.assert_matrix(pool, reduction, chosen)


@pytest.mark.parametrize("wrapper", SHARDING)
def test_shards_are_not_compared_as_replicas(pool, wrapper):
    error_on_every_rank(pool, lambda: check_replicas(matrix.wrap(nn.Linear(6, 6), wrapper)), "is sharded over")


def test_one_rank_s_own_expert_is_not_averaged(pool):
    def reduce():
        model = nn.Sequential(nn.Linear(2, 2))
        DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ["0.bias"])
        nn.init.constant_(model[0].bias, dist.get_rank())
        all_reduce_gradients(DistributedDataParallel(model))

    error_on_every_rank(pool, reduce, "module.0.bias differs between ranks 0 and 1")
    error_on_every_rank(pool, lambda: all_reduce_gradients([], op=["mean", "max", "mean"][dist.get_rank()]), "'max'")
    error_on_every_rank(pool, lambda: token_weighted(torch.ones(()), torch.ones(1 + dist.get_rank())), "of rank 1")


def test_only_equal_replicas_are_averaged(pool):
    def attempt():
        def build():
            torch.manual_seed(0)
            model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.BatchNorm1d(2), nn.Linear(2, 2))
            model.register_buffer("shift", torch.zeros(2))
            model(torch.randn(4, 2) + dist.get_rank()).sum().backward()  # BatchNorm's statistics rightly differ
            return model

        is_odd = dist.get_rank() == 2
        for name in ("0.weight", "2.bias", "shift"):
            model = build()
            model.state_dict(keep_vars=True)[name].data.add_(is_odd)
            before = model[2].weight.grad.clone()
            with pytest.raises(ValueError, match=f"{name} differs between ranks 0 and 2"):
                all_reduce_gradients(model)
            assert model[2].weight.grad.equal(before)
        all_reduce_gradients(model := build())
        torch.optim.SGD(model.parameters()).step()
        with mock.patch.object(sync, "fingerprints", side_effect=AssertionError("a steady step hashes nothing")):
            all_reduce_gradients(model)
        if is_odd:
            model[0].load_state_dict(nn.Linear(2, 2).state_dict())
        with pytest.raises(ValueError, match=r"0\.weight differs"):
            all_reduce_gradients(model)
        with pytest.raises((ValueError, AttributeError), match="requires_grad"):
            all_reduce_gradients(["weight"] if is_odd else build())

    pool.run(attempt)


def test_a_pipeline_s_stages_are_not_taken_for_replicas(pool):
    def attempt():
        torch.manual_seed(0)
        mesh = make_mesh(torch.device("cpu"), dp=1, pp=3)
        pipeline = Pipeline(nn.Sequential(*(nn.Linear(2, 2) for _ in range(3))), mesh, F.mse_loss, microbatches=3)
        stage, before = nn.ParameterList(pipeline.parameters()), pipeline.weights()
        for call, message in [
            (lambda: all_reduce_gradients(pipeline.parameters()), "belongs to the pipeline stage"),
            (lambda: check_replicas(pipeline), "belongs to the pipeline stage"),
            (lambda: broadcast_weights(stage), r"Rank 1: it holds the pipeline stage of ranks \[1\]"),
            (lambda: broadcast_weights(pipeline), r"Load its weights\(\)"),
        ]:
            with pytest.raises(ValueError, match=message):
                call()
        torch.testing.assert_close(pipeline.weights(), before, rtol=0, atol=0)
        return list(check_replicas(pipeline, mesh.get_group("dp")).hashes)

    assert pool.run(attempt) == [[f"{rank}.weight", f"{rank}.bias"] for rank in range(3)]


def test_buffers_are_named_as_unchecked():
    report = check_replicas(nn.BatchNorm1d(2))
    assert report.unchecked == ("running_mean", "running_var", "num_batches_tracked")
    assert "Unchecked buffers: running_mean" in repr(report)
    assert not check_replicas(nn.BatchNorm1d(2).state_dict()).unchecked


@pytest.mark.parametrize("size", [4])
def test_tensor_parallel_shards_are_averaged_over_their_replicas(sized_pool, size):
    def step():
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        from samegrad.kernels import gradcache_step

        torch.manual_seed(0)
        mesh = dist.device_mesh.init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        model, rows = nn.Sequential(nn.Linear(4, 6), nn.Tanh(), nn.Linear(6, 2)).double(), torch.randn(8, 4).double()
        reference, own, group = copy.deepcopy(model), rows.chunk(2)[mesh["dp"].get_local_rank()], mesh.get_group("dp")
        reference(rows).square().mean().backward()
        parallelize_module(model, mesh["tp"], {"0": ColwiseParallel(), "2": RowwiseParallel()})

        model(own).square().mean().backward()
        with pytest.raises(ValueError, match="is sharded over these ranks"):
            all_reduce_gradients(model)
        all_reduce_gradients(model, group)
        torch.testing.assert_close(matrix.whole_gradients(model), matrix.whole_gradients(reference))

        model.zero_grad()
        with pytest.raises(ValueError, match="the data-parallel group"):
            gradcache_step(model, [own], lambda output: output.square().mean(), 2)
        gradcache_step(model, [own], lambda output: output.square().mean(), 2, group=group)
        torch.testing.assert_close(matrix.whole_gradients(model), matrix.whole_gradients(reference))

    sized_pool.run(step)
