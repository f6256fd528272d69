"""The lessons' steps, as functions that run on the workers of any pool, whatever its device."""

import itertools
import random

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import samegrad
from samegrad.kernels import all_reduce_gradients, broadcast_weights, contrastive_loss, gradcache_step, token_weighted
from samegrad.workloads import tokens, towers
from support import whole


def mine(rows, counts, each=1):
    return rows.split([count * each for count in counts])[dist.get_rank()]


def assert_exact(actual, reference):
    samegrad.compare(actual, reference, tolerance=1e-12).assert_ok()


def assert_pairs_exact(on_ranks):
    """Each rank gives a list of (actual, reference) pairs."""
    for pairs in zip(*on_ranks):
        assert_exact([actual for actual, _ in pairs], pairs[0][1])


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def contrastive_step(counts, docs_per_query=1, symmetric=False, tile_rows=None):
    device = samegrad.current_device()
    queries, docs = towers.make_batch(sum(counts), docs_per_query, device=device)
    model = DistributedDataParallel(towers.TwoTowers().to(device))
    embeddings = model(mine(queries, counts), mine(docs, counts, docs_per_query))
    loss, accuracy = contrastive_loss(*embeddings, symmetric=symmetric, tile_rows=tile_rows, return_accuracy=True)
    loss.backward()
    return towers.gradients(model), loss.item(), accuracy.item()


def token_step(lengths, counts, microbatches=1):
    device = samegrad.current_device()
    inputs, targets = (mine(rows, counts) for rows in tokens.make_token_batch(lengths, device=device))
    model = tokens.make_language_model().to(device)
    for x, y in zip(inputs.tensor_split(microbatches), targets.tensor_split(microbatches)):
        summed = torch.nn.functional.cross_entropy(model(x).flatten(0, 1), y.flatten(), reduction="sum")
        token_weighted(summed, (targets != tokens.IGNORE).sum()).backward()
    all_reduce_gradients(model)
    return towers.gradients(model)


def token_reference(lengths):
    model, (inputs, targets) = tokens.make_language_model(), tokens.make_token_batch(lengths)
    tokens.whole_batch_token_loss(model(inputs), targets).backward()
    return model


def wrapped(encoder, wrapper):
    if wrapper == "plain":
        return encoder
    if wrapper.startswith("fsdp"):
        from torch.distributed.fsdp import fully_shard

        mesh = dist.device_mesh.init_device_mesh(samegrad.current_device().type, (dist.get_world_size(),))
        fully_shard(encoder.hidden, mesh=mesh)
        encoder = fully_shard(encoder, mesh=mesh)
    else:
        encoder = DistributedDataParallel(encoder, find_unused_parameters=wrapper == "ddp_find_unused")
    return (lambda rows: encoder(rows)) if wrapper.endswith("hidden") else encoder


def cached_step(counts, wrapper, chunk_size=2, shared=False, dropout=0.0, keep_bytes=(0,)):
    """The summed gradients of a GradCache step for each of `keep_bytes`, and one process's with the same masks."""
    device = samegrad.current_device()
    queries, docs = towers.make_batch(sum(counts), 2, device=device)
    model, plain = (towers.TwoTowers(dropout=dropout).to(device) for _ in range(2))
    names = ("query", "query") if shared else ("query", "doc")
    encoders = {name: wrapped(getattr(model, name), wrapper) for name in dict.fromkeys(names)}
    for step, kept in enumerate(keep_bytes):
        torch.manual_seed(100 * step + dist.get_rank())
        gradcache_step(
            [encoders[name] for name in names],
            [mine(queries, counts), mine(docs, counts, 2)],
            lambda q, d: contrastive_loss(q, d, model.log_scale.exp()),
            chunk_size,
            keep_bytes=kept,
        )
        parts = [], []
        for rank, (start, stop) in enumerate(itertools.pairwise([0, *itertools.accumulate(counts)])):
            torch.manual_seed(100 * step + rank)
            for part, name, rows in zip(parts, names, (queries[start:stop], docs[2 * start : 2 * stop])):
                part += [getattr(plain, name)(chunk) for chunk in rows.split(chunk_size)]
        towers.whole_batch_loss(*map(torch.cat, parts), plain.log_scale.exp()).backward()
    return {name: whole(gradient) for name, gradient in towers.gradients(model).items()}, towers.gradients(plain)


def assert_cached_step_exact(pool, *args, **options):
    assert_exact_replicas(pool.run(cached_step, *args, **options))


def assert_exact_replicas(on_ranks):
    actual, reference = zip(*on_ranks)
    assert_exact(actual, reference[0])
    for name, first in actual[0].items():
        assert all(first is other[name] is None or torch.equal(first, other[name]) for other in actual), name


def mixed_precision_step(dtype, use_scaler):
    """GradCache under autocast, and the plain step under the same autocast."""
    device = samegrad.current_device()
    queries, docs = (rows.float() for rows in towers.make_batch(12, device=device))
    counts = [12 // dist.get_world_size()] * dist.get_world_size()
    model, plain = (towers.TwoTowers().float().to(device) for _ in range(2))
    scaler = torch.amp.GradScaler(device.type, init_scale=64.0) if use_scaler else None
    with torch.autocast(device.type, dtype):
        loss = gradcache_step(
            [DistributedDataParallel(model.query), model.doc],
            [mine(queries, counts), mine(docs, counts)],
            lambda q, d: contrastive_loss(q, d, model.log_scale.exp()),
            2,
            scaler=scaler,
        )
        embeddings = plain(queries, docs)
    (expected := towers.whole_batch_loss(*(each.float() for each in embeddings))).backward()
    if scaler:
        scaler.unscale_(torch.optim.SGD(model.parameters()))
    dist.all_reduce(loss)
    return towers.gradients(model), towers.gradients(plain), loss.item() / len(counts) / expected.item()


def vision_step(count=7):
    from samegrad.workloads.vision import VisionLanguageEncoder, shape_pairs

    model, plain = (VisionLanguageEncoder().to(samegrad.current_device()) for _ in range(2))
    pairs = shape_pairs(count)
    texts, images = zip(*pairs[dist.get_rank() :: dist.get_world_size()])
    inputs = [model.text_batch(texts), model.image_batch(images)]
    gradcache_step(DistributedDataParallel(model), inputs, lambda q, d: contrastive_loss(q, d, 10.0), 2)
    texts, images = zip(*pairs)
    towers.whole_batch_loss(plain(**plain.text_batch(texts)), plain(**plain.image_batch(images)), 10.0).backward()
    return towers.gradients(model), towers.gradients(plain)


def state_of(model):
    return {name: whole(tensor).clone() for name, tensor in model.state_dict().items()}


def random_module(seed, rank):
    """The same shapes on every rank, but other values and other layouts in memory."""
    shared, own, module = random.Random(seed), random.Random(f"{seed} {rank}"), torch.nn.Module()
    flat, used = torch.zeros(4000), 0
    generator = torch.Generator().manual_seed(rank)
    for index in range(12):
        dtype = shared.choice([torch.float32, torch.float32, torch.bfloat16, torch.float64, torch.int64, torch.bool])
        shape = shared.choice([(), (0,), (1,), (3,), (5, 7), (16, 16)])
        tensor = (9 * torch.randn(shape, generator=generator)).clamp(min=0).to(dtype)
        if len(shape) == 2 and own.random() < 0.3:
            tensor = tensor.T.contiguous().T
        elif dtype == torch.float32 and own.random() < 0.8:
            tensor = flat[used : (used := used + tensor.numel())].view(shape).copy_(tensor)
        if dtype.is_floating_point:
            module.register_parameter(f"p{index}", torch.nn.Parameter(tensor))
        else:
            module.register_buffer(f"b{index}", tensor)
    module.register_buffer("own", torch.tensor(rank), persistent=False)
    return module


def broadcast_step(seed, src, bucket_bytes):
    module = random_module(seed, dist.get_rank()).to(samegrad.current_device())
    places = [tensor.data_ptr() for tensor in module.state_dict().values()]
    broadcast_weights(module, src, bucket_bytes=bucket_bytes, keep_buffers=["own"])
    assert places == [tensor.data_ptr() for tensor in module.state_dict().values()] and module.own == dist.get_rank()
    return state_of(module)


def engine_update():
    from samegrad.serving import Engine, WeightSender
    from samegrad.workloads.llama import tiny_llama

    old, new = (tiny_llama(seed).to(samegrad.current_device()) for seed in range(2))
    with Engine(old) as engine, WeightSender([engine], changes_only=True) as sender:
        sender.send(new)
        new.model.norm.weight.data[0] += 1
        sender.send(new)
        assert sender.last_update.bytes == 12
        assert engine.generate(input_ids=[1, 2])["meta_info"] == {"weight_version": 2}
    return state_of(old), state_of(new)


class Recomputed(torch.nn.Module):
    """A home-made checkpoint, as in a RevNet. No graph shows the inner weights, whose `.grad` its backward writes."""

    class Function(torch.autograd.Function):
        @staticmethod
        def forward(ctx, rows, inner):
            ctx.rows, ctx.inner = rows.detach(), inner
            return inner(rows)

        @staticmethod
        def backward(ctx, gradient):
            with torch.enable_grad():
                ctx.inner(rows := ctx.rows.detach().requires_grad_()).backward(gradient)
            return rows.grad, None

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, rows):
        return self.Function.apply(rows, self.inner)
