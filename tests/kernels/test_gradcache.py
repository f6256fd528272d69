import contextlib
import copy
import functools
import math
import random

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import samegrad
import steps
from samegrad.kernels import contrastive_loss, gradcache_step, plan_chunks
from samegrad.kernels._common.random_state import RandomState
from samegrad.kernels.gradcache import core
from samegrad.workloads import towers
from samegrad.workloads.memory import peak_saved_bytes
from steps import assert_exact, mine
from support import error_on_every_rank


def loss_of(model):
    return lambda q, d: contrastive_loss(q, d, model.log_scale.exp())


@pytest.mark.parametrize("size", [1, *(pytest.param(size, marks=pytest.mark.slow) for size in (2, 3)), 4])
@pytest.mark.parametrize("wrapper", ["plain", "ddp", "ddp_find_unused", "ddp_hidden", "fsdp", "fsdp_hidden"])
def test_any_split_gives_the_one_process_gradient(sized_pool, size, wrapper):
    calls = []
    for seed in range(4):
        plan = random.Random(f"{seed} {size} {wrapper}")
        counts = plan.sample([7, 0, 3, 1][:size], size)
        # The steps, with and without kept graphs, accumulate in one model, which is wrapped and tried only once.
        kept = [math.inf, 1500, 3000, math.inf][(seed + size) % 4]
        keep_bytes = [[0, kept, kept], [kept, 0], [kept, 0], [0, kept]][seed]
        options = {"shared": bool(seed % 2), "dropout": 0.3 * (seed // 2), "keep_bytes": keep_bytes}
        calls.append(functools.partial(steps.cached_step, counts, wrapper, plan.randint(1, 4), **options))
    # In one cell, a collective that has been made before takes the guard's shortcut.
    for on_ranks in zip(*sized_pool.run(lambda: [call() for call in calls])):
        steps.assert_exact_replicas(on_ranks)


def test_a_broken_replay_is_noticed(pool):
    def broken():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(RandomState, "restore", lambda self: None)
            return steps.cached_step([3, 3, 3], "ddp", dropout=0.3)

    error_on_every_rank(pool, broken, "another embedding when it ran a chunk again")


@pytest.mark.parametrize("inside_no_sync", [False, True])
def test_ddp_synchronises_once_even_when_the_last_chunk_misses_parameters(pool, inside_no_sync):
    class Both(towers.TwoTowers):
        def __init__(self):
            super().__init__()
            self.unused = nn.Parameter(torch.ones(2, dtype=torch.float64))

        def forward(self, queries=None, docs=None):
            return self.query(queries) if docs is None else self.doc(docs)

    counts = [7, 2, 3]
    queries, docs = towers.make_batch(12)

    def step():
        model = DistributedDataParallel(Both())
        inputs = [{"queries": mine(queries, counts)}, {"docs": mine(docs, counts)}]
        for index in range(2):
            with model.no_sync() if inside_no_sync and index == 0 else contextlib.nullcontext():
                gradcache_step(model, inputs, lambda q, d: loss_of(model.module)(q, d) / 2, 2)
        assert model.module.unused.grad is None
        return towers.gradients(model)

    assert_exact(pool.run(step), towers.reference_gradients(queries, docs))
    reductions = [event.rank for event in pool.trace().events if event.op == "all_reduce"]
    assert reductions == sorted([0, 1, 2] * (1 if inside_no_sync else 2))


@pytest.mark.parametrize("form", ["module", "function"])
def test_a_frozen_tower_a_bare_tensor_and_any_loss(pool, form):
    queries, docs = towers.make_batch(6)

    def step(cached):
        model, gain = towers.TwoTowers(), torch.ones(8, dtype=torch.float64, requires_grad=True)
        model.doc.requires_grad_(False)
        encoders = [lambda rows: model.query(rows) * gain, model.doc if form == "module" else lambda x: model.doc(x)]

        def loss_fn(q, d):
            return (q - d).square().mean() * model.log_scale

        if cached:
            gradcache_step(encoders, [mine(queries, [2] * 3), mine(docs, [2] * 3)], loss_fn, [1, 2])
        else:
            loss_fn(encoders[0](queries), encoders[1](docs)).backward()
        return towers.gradients(model) | {"gain": gain.grad}

    assert_exact(pool.run(step, True), step(False))


@pytest.mark.parametrize(("dtype", "use_scaler"), [(torch.bfloat16, False), (torch.float16, True)])
def test_autocast_and_grad_scaler(pool, dtype, use_scaler):
    actual, reference, loss_ratio = zip(*pool.run(steps.mixed_precision_step, dtype, use_scaler))
    samegrad.compare(actual, reference[0], dtype=dtype).assert_ok()
    assert loss_ratio[0] == pytest.approx(1, rel=1e-2)


@pytest.mark.slow
def test_lora_on_a_vision_language_model(pool):
    actual, reference = zip(*pool.run(steps.vision_step))
    assert len(reference[0]) == 16 and all(gradient.any() for gradient in reference[0].values())
    assert_exact(actual, reference[0])


def test_the_random_stream_moves_on_as_after_one_forward():
    model, batch = towers.TwoTowers(dropout=0.5), towers.make_batch(6)
    torch.manual_seed(0)
    loss = gradcache_step([model.query, model.doc], batch, loss_of(model), 6)
    after = torch.rand(1)
    torch.manual_seed(0)
    assert loss.item() == pytest.approx(towers.whole_batch_loss(*model(*batch)).item(), rel=1e-12)
    assert torch.rand(1) == after and not loss.requires_grad


@pytest.mark.slow
def test_memory_follows_the_chunk_size():
    model, batch = towers.TwoTowers(hidden=4096), towers.make_batch(64)
    full = peak_saved_bytes(lambda: loss_of(model)(*model(*batch)[:2]).backward(), model)
    step = functools.partial(gradcache_step, [model.query, model.doc], batch, loss_of(model), 8)
    with_trial, cached = (peak_saved_bytes(step, model) for _ in range(2))
    assert with_trial <= cached
    assert full == pytest.approx(128 * 4096 * 8, rel=0.05)
    of_the_loss = (
        full - 128 * 4096 * 8 - sum(rows.nbytes for rows in batch)
    )  # the last chunk's graph is kept while the loss runs
    assert cached == pytest.approx(8 * 4096 * 8 + of_the_loss, rel=0.05)


def test_batch_norm_is_refused_unless_it_sees_the_whole_batch_or_none():
    encoder, rows = nn.Sequential(nn.Linear(10, 4), nn.BatchNorm1d(4)).double(), towers.make_batch(6)[0]
    plain = copy.deepcopy(encoder)
    with pytest.raises(ValueError, match="BatchNorm would see one chunk"):
        gradcache_step(encoder, [rows], lambda rows: rows.pow(3).sum(), 3)
    for training, chunk_size in ((True, 6), (False, 4)):
        gradcache_step(encoder.train(training), [rows], lambda rows: rows.pow(3).sum(), chunk_size)
        plain.train(training)(rows).pow(3).sum().backward()
    assert_exact(encoder, plain)
    torch.testing.assert_close(encoder.state_dict(), plain.state_dict())


@pytest.mark.parametrize("seed", range(4))
def test_the_core_alone(seed):
    model, plain = (towers.TwoTowers(dropout=0.3) for _ in range(2))
    chunks = [rows.split(random.Random(seed).randint(1, 8)) for rows in towers.make_batch(7)]
    torch.manual_seed(seed)
    caches = [
        core.embed(lambda encoder=encoder, chunk=chunk: [encoder(chunk)] for chunk in each)
        for encoder, each in zip((model.query, model.doc), chunks)
    ]
    core.fill_caches(towers.whole_batch_loss(*(core.join(cache)[0] for cache in caches), model.log_scale.exp()))
    for cache in caches:
        core.backpropagate(cache)
    after = torch.get_rng_state()
    torch.manual_seed(seed)
    embeddings = [torch.cat(list(map(encoder, each))) for encoder, each in zip((plain.query, plain.doc), chunks)]
    towers.whole_batch_loss(*embeddings, plain.log_scale.exp()).backward()
    assert_exact(model, plain)
    assert torch.equal(after, torch.get_rng_state())


def test_ragged_patches_follow_their_rows():
    for seed in range(20):
        plan = random.Random(seed)
        images = [[(1, 2 * plan.randint(1, 3), 2) for _ in range(plan.randint(0, 2))] for _ in range(5)] + [[(1, 2, 2)]]
        patches = [sum(h * w for _, h, w in row) for row in images]
        batch = {
            "input_ids": torch.arange(6)[:, None].expand(6, 8),
            "mm_token_type_ids": (torch.arange(8) < torch.tensor(patches)[:, None] // 4).long(),
            "pixel_values": torch.arange(6).repeat_interleave(torch.tensor(patches)),
            "image_grid_thw": torch.tensor([grid for row in images for grid in row]),
            "use_cache": False,
        }
        for _, chunk in plan_chunks(batch, plan.randint(1, 6)):
            rows = chunk["input_ids"][:, 0].tolist()
            assert list(chunk.get("pixel_values", [])) == [row for row in rows for _ in range(patches[row])]
            assert [tuple(g.tolist()) for g in chunk.get("image_grid_thw", [])] == [g for r in rows for g in images[r]]
            assert chunk["use_cache"] is False


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"chunk_size": 0}, "positive whole number"),
        ({"inputs": torch.ones(4, 2)}, "inputs must be a list"),
        ({"encoders": [nn.Linear(2, 2)] * 2}, "2 encoders, 1 inputs"),
        ({"inputs": [torch.ones(0, 2)]}, "no rows on any rank"),
        ({"inputs": [{"input": torch.ones(4, 2), "mask": torch.ones(3)}]}, "Cannot split 'mask'"),
        ({"inputs": [torch.ones(4, 2, requires_grad=True) * 2]}, "Move that into the encoder"),
        ({"encoders": lambda rows: {"mean": rows.mean()}}, r"output\['mean'\] has no rows"),
        ({"encoders": lambda rows: (rows, object())}, r"output\[1\] has the type object"),
        ({"encoders": lambda rows: rows @ rows.T, "chunk_size": 3}, "cannot be joined"),
        ({"loss_fn": lambda rows: rows}, "one element"),
        ({"encoders": nn.Linear(2, 2).requires_grad_(False)}, "nothing trainable"),
    ],
)
def test_bad_input(changes, message):
    arguments = {"encoders": nn.Linear(2, 2), "inputs": [torch.ones(4, 2)], "loss_fn": torch.sum, "chunk_size": 2}
    with pytest.raises((TypeError, ValueError), match=message):
        gradcache_step(**arguments | changes)


def test_a_subgroup_and_a_group_that_does_not_fit(pool):
    queries, docs = towers.make_batch(6)

    def step():
        group = dist.new_group([1, 2])
        if dist.get_rank() == 0:
            return None
        model = towers.TwoTowers()
        encoders = [DistributedDataParallel(each, process_group=group) for each in (model.query, model.doc)]
        inputs = [mine(queries, [0, 5, 1]), mine(docs, [0, 5, 1])]
        with pytest.raises(ValueError, match="Pass that group"):
            gradcache_step(encoders, inputs, loss_of(model), 2)
        gradcache_step(
            encoders, inputs, lambda q, d: contrastive_loss(q, d, model.log_scale.exp(), group), 2, group=group
        )
        return model

    assert_exact(pool.run(step)[1:], towers.reference_gradients(queries, docs))
