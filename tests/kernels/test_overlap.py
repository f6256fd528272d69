"""How often a steady step makes the ranks wait for one another, and whether its gradients leave during the backward."""

import copy
import random
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from benchmarks import waits
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from samegrad.kernels import Pipeline, ShardedAdamW, contrastive_loss, gather_with_grad, gradcache_step, sft_step
from samegrad.kernels._common.exchange import exchange
from samegrad.kernels.data_parallel import overlap
from samegrad.workloads.llama import tiny_llama
from samegrad.workloads.mesh import make_mesh
from samegrad.workloads.towers import gradients
from steps import assert_pairs_exact
from support import error_on_every_rank


def small_buckets():
    return mock.patch.object(overlap, "_LEAST_BYTES", 1)


def make_layers():
    torch.manual_seed(0)
    return nn.Sequential(*(nn.Linear(4, 4) for _ in range(4))).double()


def rows_of(rank):
    return torch.randn(4, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(rank))


@pytest.mark.slow
@pytest.mark.parametrize("size", [4])
def test_the_small_collectives_of_a_steady_step(sized_pool):
    found = {name: waits.count(sized_pool, name) for name in waits.STEPS}
    assert found == {"gradcache": 4, "trimmed": 4, "experts": 1, "pipeline": 2, "sft": 2, "zero": 1}


def test_records_of_any_length_and_ranks_in_different_kernels(pool):
    def record(rank, length):
        return random.Random(rank).randbytes(length * rank)

    lengths = [0, 1, *range(205, 235, 3), 5000]  # around the end of the first all-gather
    for found in pool.run(lambda: [exchange(record(dist.get_rank(), length), None) for length in lengths]):
        assert found == [[record(rank, length) for rank in range(3)] for length in lengths]
    rows = torch.ones(2, 2)
    error_on_every_rank(
        pool,
        lambda: gather_with_grad(rows) if dist.get_rank() else contrastive_loss(rows, rows, 1),
        "loss.py.*gather.py",
    )


def random_average(seed):
    """Each rank uses its own choice of the tensors, in its own order, and may go on after its "last" backward."""

    def losses_of(rank, layers, table):
        draw = random.Random(f"{seed} {rank}")
        for _ in range(draw.randint(0, 3)):
            hidden = table(torch.tensor([rank, 3])) if draw.random() < 0.5 else rows_of(rank).requires_grad_()
            for layer in draw.choices(layers[:3], k=draw.randint(1, 4)):
                is_hidden = draw.random() < 0.2
                hidden = checkpoint(layer, hidden, use_reentrant=True) if is_hidden else layer(hidden)
            yield hidden.square().sum()

    model = nn.ModuleList([make_layers(), nn.Embedding(4, 4, sparse=True).double()])
    model[0][1].bias.grad = earlier = torch.ones(4, dtype=torch.float64)
    plain = copy.deepcopy(model)
    plain[0][1].bias.grad = earlier.clone()
    with small_buckets():
        average = overlap.Average(list(model.parameters()), None)
    for index, loss in enumerate(losses_of(dist.get_rank(), *model)):
        with average.sending_during([loss]) if index == seed % 2 else torch.enable_grad():
            loss.backward()
    average.send_rest(alarm=seed == dist.get_rank())
    assert average.wait() == (seed < 3)
    average.commit()
    for rank in range(3):
        for loss in losses_of(rank, *plain):
            (loss / 3).backward()
    assert model[0][1].bias.grad is earlier
    torch.testing.assert_close(*([each.grad for each in net[0].parameters()] for net in (model, plain)))
    found, expected = model[1].weight.grad, plain[1].weight.grad
    assert found is expected is None or (found.is_sparse and torch.allclose(found.to_dense(), expected.to_dense()))


def test_an_average_is_right_whatever_each_rank_s_backwards_reach(pool):
    pool.run(lambda: [random_average(seed) for seed in range(12)])


def sent_before_the_last_gradient(step, first_weight):
    """How many all-reduces had started when the backward last came to the model's first weight."""
    counts = []
    first_weight.register_hook(lambda _: counts.append(calls.call_count))
    with small_buckets(), mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as calls:
        step()
    return counts[-1]


@pytest.mark.slow
def test_gradients_leave_during_the_last_backward(pool):
    def run():
        rows, cached, llama = rows_of(dist.get_rank()), make_layers(), tiny_llama()
        cached[3].unused = nn.Parameter(torch.ones(2).double())  # as a BERT's pooler is; it must hold nothing up
        alone, _ = dist.new_subgroups(1)
        pipeline = Pipeline(make_layers(), make_mesh(torch.device("cpu"), dp=3, pp=1), F.mse_loss, microbatches=2)
        batch = {"input_ids": torch.arange(6)[None] + dist.get_rank()}
        steps = [
            (lambda: gradcache_step(DistributedDataParallel(cached), [rows], torch.sum, 2), cached),
            (lambda: sft_step(DistributedDataParallel(llama), [batch, batch], alone), llama),
            (lambda: pipeline.step(rows, rows), pipeline),
        ]
        return [sent_before_the_last_gradient(step, next(model.parameters())) for step, model in steps]

    assert all(count >= 2 for counts in pool.run(run) for count in counts)


def test_a_backward_that_fails_on_one_rank_after_buckets_have_left_changes_nothing(pool):
    def run():
        model, rows = make_layers(), rows_of(dist.get_rank())
        gradcache_step(model, [rows], torch.sum, 2)
        model[3].bias.grad = None
        before, calls = copy.deepcopy(gradients(model)), []
        model[1].weight.register_hook(lambda _: calls.append(1 / (len(calls) < 1 or dist.get_rank() != 1)))
        with small_buckets(), pytest.raises((ValueError, ZeroDivisionError), match="division by zero"):
            gradcache_step(model, [rows], torch.sum, 2)
        assert len(calls) == 2 - (dist.get_rank() == 1)
        torch.testing.assert_close(gradients(model), before, rtol=0, atol=0)

    pool.run(run)


@pytest.mark.parametrize("find_unused", [False, True])
def test_ddp_s_communication_hook_still_reduces(pool, find_unused):
    def run():
        def hook(_, bucket):
            calls.append(None)
            return dist.all_reduce(bucket.buffer().div_(3), async_op=True).get_future().then(lambda it: it.value()[0])

        layers, plain, calls = make_layers(), make_layers(), []
        layers.unused = nn.Parameter(torch.ones(2).double())
        model = DistributedDataParallel(layers, find_unused_parameters=find_unused)
        model.register_comm_hook(None, hook)
        for each in (layers, plain):
            each[1].requires_grad_(False)
        for step in (1, 2):
            gradcache_step(model, [rows_of(dist.get_rank())], torch.sum, 2)
            (plain(torch.cat([rows_of(rank) for rank in range(3)])).sum() / 3).backward()
            assert len(calls) == step
        assert layers.unused.grad is layers[1].weight.grad is None and not layers[1].weight.requires_grad
        return [(gradients(layers), gradients(plain))]

    assert_pairs_exact(pool.run(run))


def test_a_communication_hook_reduces_sparse_gradients_too(pool):
    def run():
        table = nn.Embedding(3, 1, sparse=True)
        model = DistributedDataParallel(table)
        model.register_comm_hook(None, default_hooks.allreduce_hook)
        gradcache_step(model, [torch.tensor([dist.get_rank(), 0, 0])], lambda rows: 3 * rows.sum(), 2)
        return table.weight.grad.is_sparse and table.weight.grad.to_dense().flatten().tolist()

    assert pool.run(run) == [[7, 1, 1]] * 3


def test_sharded_adamw_still_watches_a_gradient_that_has_been_averaged(pool):
    def run():
        optimizer = ShardedAdamW(model := make_layers())
        gradcache_step(model, [rows_of(dist.get_rank())], torch.sum, 2)
        model[0].weight.grad.mul_(1 + dist.get_rank())
        nn.utils.clip_grad_norm_(model.parameters(), 1e-3)
        optimizer.step()

    error_on_every_rank(pool, run, "own gradient of 0.weight was changed")
