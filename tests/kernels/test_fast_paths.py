"""The tiled loss, the chunk plan and kept graphs change the cost, and never the result."""

import math
import random
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn

import samegrad
from samegrad.kernels import contrastive_loss, gradcache_step, plan_chunks
from samegrad.workloads import towers
from samegrad.workloads.memory import peak_saved_bytes
from steps import assert_exact, assert_pairs_exact, mine


@pytest.mark.parametrize("seed", range(8))
def test_the_tiled_loss_across_ranks(pool, seed):
    draw = random.Random(seed)
    counts, each, symmetric = draw.sample([9, 0, 4, 1], 3), draw.randint(1, 3), bool(seed % 2)
    queries, docs = towers.make_batch(sum(counts), each)

    def step(tile_rows):
        model = nn.parallel.DistributedDataParallel(towers.TwoTowers())
        embeddings = model(mine(queries, counts), mine(docs, counts, each))
        loss, accuracy = contrastive_loss(*embeddings, symmetric=symmetric, tile_rows=tile_rows, return_accuracy=True)
        (3 * loss).backward()
        return {name: gradient / 3 for name, gradient in towers.gradients(model).items()}, (
            loss.item(),
            accuracy.item(),
        )

    (tiled, values), (_, dense) = (zip(*pool.run(step, tile_rows)) for tile_rows in (draw.randint(1, 3), 100))
    assert_exact(tiled, towers.reference_gradients(queries, docs, symmetric))
    torch.testing.assert_close(values, dense, rtol=1e-13, atol=0)


@pytest.mark.parametrize("scale", [-3.0, 0.0, 400.0])
@pytest.mark.parametrize("learns", ["q", "d", "s", "qds"])
@pytest.mark.parametrize("symmetric", [False, True])
def test_the_tiled_loss_at_any_scale_with_any_part_frozen(scale, learns, symmetric):
    def gradients(loss_fn):
        given = dict(zip("qds", [*towers.make_batch(7), torch.tensor(scale).double()]))
        loss = loss_fn(*(tensor.requires_grad_(name in learns) for name, tensor in given.items()))
        loss.backward()
        return {name: tensor.grad for name, tensor in given.items()} | {"loss": loss.detach()}

    tiled = gradients(lambda *each: contrastive_loss(*each, symmetric=symmetric, tile_rows=2))
    assert_exact(tiled, gradients(lambda *each: towers.whole_batch_loss(*each, symmetric)))


@pytest.mark.slow
def test_the_symmetric_loss_takes_four_matrix_products():
    queries, docs = (torch.randn(8, 4, requires_grad=True) for _ in range(2))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        contrastive_loss(queries, docs, 1.0, symmetric=True, tile_rows=4).backward()
    assert sum(event.name in ("aten::mm", "aten::addmm_") for event in profile.events()) == 4 * 2  # for two tiles


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_tiled_loss_under_autocast(dtype):
    model, batch = towers.TwoTowers().float(), towers.make_batch(40)
    embeddings = model(*(rows.float() for rows in batch))
    with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
        loss = contrastive_loss(*embeddings, tile_rows=16)
    loss.backward()
    samegrad.compare(model, towers.reference_gradients(*batch), dtype=dtype).assert_ok()


def test_the_default_loss_keeps_no_square_and_refuses_a_second_derivative():
    q, d = (torch.randn(4096, 4, requires_grad=True) for _ in range(2))
    assert peak_saved_bytes(lambda: contrastive_loss(q, d, 1.0).backward(), nn.Module()) < 2 * (q.nbytes + d.nbytes)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(contrastive_loss(q, d, 1.0), q, create_graph=True)


@pytest.mark.parametrize("symmetric", [False, True])
def test_a_second_derivative_is_refused_also_on_the_ranks_whose_rows_fit_one_tile(pool, symmetric):
    def attempt():
        q, d = (torch.randn([5, 1, 0][dist.get_rank()], 4, requires_grad=True) for _ in range(2))
        with pytest.raises(RuntimeError, match="no second derivative"):
            torch.autograd.grad(contrastive_loss(q, d, 1.0, symmetric=symmetric, tile_rows=2), d, create_graph=True)
        dense = contrastive_loss(q, d, 1.0, symmetric=symmetric, tile_rows=max(len(q), 1))
        return torch.autograd.grad(dense, d, create_graph=True)[0].requires_grad

    assert all(pool.run(attempt))


class Text(nn.Module):
    def __init__(self, pooling="masked", dropout=0.0):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.position, self.dropout = nn.Embedding(20, 4), nn.Embedding(9, 4), nn.Dropout(dropout)
        self.pooling, self.shapes = pooling, []
        self.double()

    def forward(self, input_ids, attention_mask, position_ids=None):
        self.shapes += [tuple(input_ids.shape)] * self.training
        positions = torch.arange(input_ids.shape[1]) if position_ids is None else position_ids
        hidden = self.dropout((self.embed(input_ids) + self.position(positions)).tanh())
        masked = hidden * attention_mask[..., None]
        options = {"masked": masked.sum(1), "over pads": hidden.mean(1), "per token": masked, "last": hidden[:, -1]}
        return masked.view(len(masked), 36) if self.pooling == "fixed length" else options[self.pooling]


def text_batch(lengths, side="right", positions=False):
    mask = (torch.arange(9) < torch.tensor(lengths)[:, None]).long()
    mask = mask.flip(1) if side == "left" else mask
    ids = torch.randint(20, mask.shape, generator=torch.Generator().manual_seed(sum(lengths)))
    return {"input_ids": ids, "attention_mask": mask} | (
        {"position_ids": mask.cumsum(1).clamp(min=1) - 1} if positions else {}
    )


def ordered_loss(rows):
    return (rows.flatten(1).square().sum(1) * torch.arange(1, len(rows) + 1)).sum()


@pytest.mark.parametrize("pooling", ["masked", "over pads", "per token", "last", "fixed length"])
@pytest.mark.parametrize(("side", "positions"), [("right", False), ("left", False), ("left", True)])
def test_trimming_happens_only_where_it_changes_nothing(pooling, side, positions):
    batch, model, plain = text_batch([9, 1, 5, 2, 7, 3], side, positions), Text(pooling), Text(pooling)
    gradcache_step(model, [batch], ordered_loss, 2, trim=True)
    ordered_loss(plain(**batch)).backward()
    assert_exact(model, plain)
    trimmed = (side, pooling) == ("right", "masked") or (positions and pooling in ("masked", "last"))
    assert model.shapes[-2:] == ([(2, 5), (2, 2)] if trimmed else [(2, 9)] * 2) and model.training


@pytest.mark.parametrize("trim", [False, True])
def test_a_reference_with_the_same_plan_draws_the_same_masks(trim):
    batch, model, plain = text_batch([9, 1, 5, 2, 7]), Text(dropout=0.4), Text(dropout=0.4)
    torch.manual_seed(1)
    gradcache_step(model, [batch], ordered_loss, 2, trim=trim)
    torch.manual_seed(1)
    rows, chunks = zip(*plan_chunks(batch, 2, trim=trim))
    ordered_loss(torch.cat([plain(**chunk) for chunk in chunks])[torch.cat(rows).argsort()]).backward()
    assert_exact(model, plain)


def test_sorted_inputs_are_copied_a_chunk_at_a_time_and_get_their_gradient():
    def encode(inputs_embeds, attention_mask):
        seen.append(weakref.ref(inputs_embeds))
        held.append(sum(each() is not None for each in seen))
        return (inputs_embeds.tanh() * attention_mask[..., None]).sum(1)

    seen, held, mask = [], [], text_batch([9, 1, 5, 2, 7, 3, 4, 8])["attention_mask"]
    features = torch.linspace(-2, 2, 8 * 9 * 3, dtype=torch.float64).view(8, 9, 3).requires_grad_()
    gradcache_step(encode, [{"inputs_embeds": features, "attention_mask": mask}], ordered_loss, 2, trim=True)
    assert max(held) == 1
    (expected,) = torch.autograd.grad(ordered_loss(encode(features, mask)), features)
    torch.testing.assert_close(features.grad, expected, rtol=1e-12, atol=0)


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_only_some_ranks_have_padding(pool, wrapper):
    batches = [text_batch([9, 2, 4, 1, 3]), text_batch([9, 9]), text_batch([3])]

    def step():
        from torch.distributed.fsdp import fully_shard

        model, plain = (fully_shard if wrapper == "fsdp" else nn.parallel.DistributedDataParallel)(Text()), Text()
        for _ in range(2):
            gradcache_step(model, [batches[dist.get_rank()]], ordered_loss, 2, trim=True)
            (sum(ordered_loss(plain(**batch)) for batch in batches) / 3).backward()
        return [(towers.gradients(model), towers.gradients(plain))]

    assert_pairs_exact(pool.run(step))


def test_kept_graphs_replace_second_forwards_within_the_budget():
    def forwards(keep_bytes):
        model = nn.Sequential(nn.Linear(4, 100), nn.Tanh())
        model.register_forward_hook(lambda *_: calls.append(1))
        gradcache_step(model, [torch.ones(16, 4)], ordered_loss, 2)  # the first call has a trial
        calls.clear()
        gradcache_step(model, [torch.ones(16, 4)], ordered_loss, 2, keep_bytes=keep_bytes)
        return len(calls), calls.clear()

    calls, graph = [], 2 * 100 * 4 + 2 * 4 * 4  # the tanh's output, and the chunk's copy of the input
    assert [forwards(each)[0] for each in (0, graph - 1, 3 * graph, math.inf)] == [15, 15, 12, 8]
