"""The gather, the loss, the scaling conventions and the all-reduce, each against one process."""

import math
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import samegrad
import steps
from samegrad.kernels import (
    LogitScale,
    MixtureOfExperts,
    all_reduce_gradients,
    contrastive_loss,
    gather_with_grad,
    global_mean,
    reduce_moe_gradients,
    sum_over_ranks,
)
from samegrad.workloads import towers
from steps import assert_exact, mine

every_size = pytest.mark.parametrize("size", [1, 2, 3, 4])


def uneven(seed, size):
    plan = random.Random(seed)
    counts = [plan.randint(0, 4) for _ in range(size)]
    counts[plan.randrange(size)] += 2
    return counts


def in_one_cell(pool, function, cases):
    """For each case, the ranks' results. A collective that a cell has made before takes the guard's shortcut."""
    return zip(*pool.run(lambda: [function(*case) for case in cases]))


def test_kernels_work_without_a_process_group():
    rows = torch.ones(2, 3)
    assert gather_with_grad(rows) is rows and gather_with_grad(torch.tensor(2.0)).tolist() == [2]
    queries, docs = towers.make_batch(5, 3)
    model = towers.TwoTowers()
    sum_over_ranks(global_mean(contrastive_loss(*model(queries, docs)), 5)).backward()
    all_reduce_gradients(model)
    assert_exact(model, towers.reference_gradients(queries, docs))


@every_size
def test_gather_of_any_shape(sized_pool, size):
    def step(whole, weights, counts):
        local = mine(whole, counts).transpose(0, -1).contiguous().transpose(0, -1).requires_grad_()
        gathered = gather_with_grad(local)
        (gathered * weights[dist.get_rank()]).sum().backward()
        return gathered.detach(), local.grad

    cases = []
    for seed in range(8):
        counts = uneven(seed, size) if seed else [0] * size
        torch.manual_seed(seed)
        whole = torch.randn(sum(counts), *[(), (3,), (2, 3)][seed % 3], dtype=torch.float64)
        cases.append((whole, torch.randn(size, *whole.shape, dtype=torch.float64), counts))
    for (whole, weights, _), on_ranks in zip(cases, in_one_cell(sized_pool, step, cases), strict=True):
        gathered, grads = zip(*on_ranks)
        assert all(torch.equal(each, whole) for each in gathered)
        torch.testing.assert_close(torch.cat(grads), weights.sum(0), rtol=0, atol=1e-14)


def test_gather_of_scalars_in_a_subgroup_and_its_second_derivative(pool):
    def step():
        group = dist.new_group([1, 2])
        x = torch.tensor(dist.get_rank() + 1.0, requires_grad=True)
        if dist.get_rank() == 0:
            with pytest.raises(ValueError, match="not a member"):
                gather_with_grad(x, group)
            return None
        gathered = gather_with_grad(x, group)
        (first,) = torch.autograd.grad(gathered.pow(3).sum(), x, create_graph=True)
        return gathered.tolist(), first.item(), torch.autograd.grad(first, x)[0].item()

    assert pool.run(step) == [None, ([2, 3], 24, 24), ([2, 3], 54, 36)]


def test_a_rank_whose_rows_need_no_gradient_still_sends_its_share(pool):
    def step():
        rows = torch.ones(dist.get_rank(), requires_grad=dist.get_rank() > 0)
        gather_with_grad(rows).sum().backward()
        return rows.grad is not None and rows.grad.tolist()

    assert pool.run(step) == [False, [3], [3, 3]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda odd: gather_with_grad(torch.ones(2, 3 + odd)), r"only in their number of rows.*\[2, 4\]"),
        (lambda odd: gather_with_grad(torch.ones(2).to([torch.float32, torch.int32][odd])), "int32"),
        (lambda odd: contrastive_loss(torch.ones(2, 3), torch.ones(4 + odd, 3), 1.0), "2 queries and 5 documents"),
        (lambda odd: contrastive_loss(torch.ones(2, 3), torch.ones(2 + 6 * odd, 3), 1.0), "do not divide"),
        (lambda odd: contrastive_loss(torch.ones(2, 3), torch.ones(2, 3 + odd), 1.0), "one width.*rank 1"),
        (lambda odd: contrastive_loss(torch.ones(0, 3), torch.ones(0, 3), 1.0), "no queries"),
        (lambda odd: contrastive_loss(torch.ones(2, 3), torch.ones(2, 3), torch.tensor(1.0 + odd)), "different scales"),
        (lambda odd: contrastive_loss(torch.ones(2, 3), torch.ones(2, 3), 1.0, symmetric=odd), "symmetric=1"),
        (lambda odd: torch.set_grad_enabled(not odd)(gather_with_grad)(nn.Linear(2, 2).weight), "1 has grad mode off"),
        (lambda odd: global_mean(torch.ones(()), 1 - 2 * odd), "whole number.*rank 1"),
        (lambda odd: all_reduce_gradients(nn.Linear(2, 2 + odd)), "same shapes"),
    ],
)
def test_bad_input_on_one_rank_raises_on_all(pool, call, message):
    def attempt():
        with pytest.raises(ValueError, match=message):
            call(int(dist.get_rank() == 1))
        return "raised"

    assert pool.run(attempt) == ["raised"] * 3


@every_size
def test_contrastive_loss_gives_the_global_mean(sized_pool, size):
    cases = [(uneven(seed, size), seed % 3 + 1, bool(seed % 2)) for seed in range(8)]
    results = in_one_cell(sized_pool, steps.contrastive_step, cases)
    for (counts, docs_per_query, symmetric), on_ranks in zip(cases, results, strict=True):
        grads, losses, accuracies = zip(*on_ranks)
        queries, docs = towers.make_batch(sum(counts), docs_per_query)
        assert_exact(grads, towers.reference_gradients(queries, docs, symmetric))
        q, d, scale = towers.TwoTowers()(queries, docs)
        assert sum(losses) / size == pytest.approx(towers.whole_batch_loss(q, d, scale, symmetric).item(), rel=1e-12)
        hits = [int((d @ row).argmax()) == index * docs_per_query for index, row in enumerate(q)]
        assert accuracies == pytest.approx([sum(hits) / len(hits)] * size)


@every_size
def test_token_weighting(sized_pool, size):
    cases = []
    for seed in range(4):
        counts = uneven(seed, size)
        cases.append(([9, *random.Random(seed).choices(range(9), k=sum(counts) - 1)], counts, seed % 2 + 1))
    for (lengths, *_), on_ranks in zip(cases, in_one_cell(sized_pool, steps.token_step, cases), strict=True):
        assert_exact(on_ranks, steps.token_reference(lengths))


@pytest.mark.parametrize(
    ("convention", "counts", "kind", "factor"),
    [
        (lambda loss, rows: global_mean(loss, rows), [5, 0, 1], None, None),
        (lambda loss, rows: loss, [3, 2, 1], "direction", None),
        (lambda loss, rows: sum_over_ranks(loss), [2, 2, 2], "scale", 3),
    ],
)
def test_conventions_for_a_mean_loss(pool, convention, counts, kind, factor):
    rows = towers.make_batch(6)[0]

    def step():
        model = towers.TwoTowers().query
        local = mine(rows, counts)
        loss = convention(model(local)[:, 0].mean(), len(local))
        loss.backward()
        assert loss.isfinite()
        all_reduce_gradients(model)
        return model

    reference = towers.TwoTowers().query
    reference(rows)[:, 0].mean().backward()
    findings = samegrad.compare(pool.run(step), reference, tolerance=1e-12).findings
    assert [(f.kind, f.factor and round(f.factor, 9)) for f in findings] == ([(kind, factor)] if kind else [])


@pytest.mark.parametrize(("op", "bucket_bytes", "calls"), [("mean", 1 << 20, 2), ("sum", 1, 5)])
def test_all_reduce_of_awkward_gradients(pool, op, bucket_bytes, calls):
    def step():
        rank = dist.get_rank()
        shapes = {"all": (2,), "some": (2,), "none": (2,), "strided": (2, 3), "sparse": (3, 1), "double": ()}
        p = {name: torch.zeros(shape, requires_grad=True) for name, shape in shapes.items()}
        p["double"] = torch.zeros((), dtype=torch.float64, requires_grad=True)
        p["all"].grad = torch.full((2,), 3.0 * rank)
        p["some"].grad = torch.full((2,), 6.0) if rank == 1 else None
        p["strided"].grad = (3 * torch.arange(6.0).view(3, 2)).T
        p["double"].grad = torch.tensor(3.0, dtype=torch.float64)
        (3 * F.embedding(torch.tensor(rank), p["sparse"], sparse=True)).sum().backward()
        all_reduce_gradients([*p.values(), p["all"]], op=op, bucket_bytes=bucket_bytes)
        assert p["sparse"].grad.is_sparse and p.pop("none").grad is None
        return {name: (each.grad.to_dense() / (3 if op == "sum" else 1)).flatten().tolist() for name, each in p.items()}

    expected = {"all": [3, 3], "some": [2, 2], "strided": [0, 6, 12, 3, 9, 15], "sparse": [1, 1, 1], "double": [3]}
    assert pool.run(step) == [expected] * 3
    assert sum(event.op == "all_reduce" and event.rank == 0 for event in pool.trace().events) == calls


def test_the_norm_of_a_large_gradient_is_exact(pool):
    def norm():
        torch.manual_seed(0)
        model = nn.ModuleList([MixtureOfExperts(2, 2, 2), nn.ParameterList([torch.zeros(2500, 2000)])])
        model[1][0].grad = torch.full_like(model[1][0], 0.3)
        found = reduce_moe_gradients(model, max_norm=math.inf)
        return float(found / model[1][0].grad[0, 0].double())

    assert pool.run(norm) == pytest.approx([math.sqrt(2500 * 2000)] * 3, rel=1e-9)


def test_the_logit_scale_is_clamped_after_the_step_and_can_come_back():
    scale = LogitScale()
    assert scale().item() == pytest.approx(1 / 0.07) and scale.log_scale.item() == pytest.approx(math.log(1 / 0.07))
    scale.log_scale.data.fill_(9)
    scale.clamp_()
    assert scale().item() == pytest.approx(100)
    scale().backward()
    assert scale.log_scale.grad.item() == pytest.approx(100)
    with pytest.raises(ValueError, match="above 0"):
        LogitScale(0)
