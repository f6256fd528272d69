"""Lesson 04's steps, for the workers of any pool."""

import torch
import torch.nn.functional as F

import samegrad
from samegrad import kernels
from samegrad.workloads import mlp, tokens
from samegrad.workloads.llama import tiny_llama
from samegrad.workloads.mesh import make_mesh
from samegrad.workloads.towers import gradients

LENGTHS = [9, 1, 4, 7, 2, 0, 0, 3, 9, 9, 8, 5, 6, 9, 1, 9]


def mlp_pipeline(shape, schedule, mode="ddp", layers=8, microbatches=8, **options):
    mesh, model = make_mesh(samegrad.current_device(), dp=shape[0], pp=shape[1]), mlp.make_mlp(layers)
    if mode == "bf16":
        policy = torch.distributed.fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.float32)
        model, mode, options = model.float(), "fsdp", {"mp_policy": policy}

    def loss_fn(output, target):
        return F.mse_loss(output.double(), target)

    options |= {"microbatches": microbatches, "schedule": schedule, "data_parallel": mode}
    return kernels.Pipeline(model, mesh, loss_fn, **options), mesh


def mlp_step(shape, schedule, mode="ddp", rows=32, **options):
    """Two steps, because DDP and torch's stages change after their first. The gradients are doubled at once."""
    pipeline, mesh = mlp_pipeline(shape, schedule, mode, **options)
    for _ in range(2):
        pipeline.zero_grad()
        loss = pipeline.step(*(each.chunk(shape[0])[mesh["dp"].get_local_rank()] for each in mlp.make_rows(rows)))
        for parameter in pipeline.parameters():
            parameter.grad.mul_(2)
    return {name: gradient / 2 for name, gradient in pipeline.gradients().items()}, loss.item()


def summed_loss(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")


def llama_training(shape, schedule, mode, **settings):
    """Two optimizer steps, each accumulated over two pipeline steps of different lengths, and clipped."""
    mesh = make_mesh(samegrad.current_device(), dp=shape[0], pp=shape[1])
    model = tiny_llama(num_hidden_layers=5, **settings)
    options = {"schedule": schedule, "data_parallel": mode, "layers": kernels.llama_layers(model)}
    pipeline = kernels.Pipeline(model, mesh, summed_loss, microbatches=4, **options)
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.5) for each in (pipeline, model)]
    batches = [tokens.make_token_batch(LENGTHS), tokens.make_token_batch([min(n, 6) for n in LENGTHS[::-1]], seed=2)]
    own = [[each.chunk(shape[0])[mesh["dp"].get_local_rank()] for each in batch] for batch in batches]
    found = []
    for _ in range(2):
        count = sum((targets != tokens.IGNORE).sum() for _, targets in own)
        loss = sum(pipeline.step(*batch, count=count) for batch in own)
        logits = torch.cat([model(inputs).logits.flatten(0, 1) for inputs, _ in batches])
        expected = tokens.whole_batch_token_loss(logits, torch.cat([targets.flatten() for _, targets in batches]))
        expected.backward()
        norms = pipeline.clip_grad_norm_(0.1), torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        scalars = [{"loss": a.detach().cpu(), "norm": b.cpu()} for a, b in zip((loss, expected), norms)]
        found.append((pipeline.gradients() | scalars[0], gradients(model) | scalars[1]))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return [*found, (pipeline.weights(), {name: p.detach() for name, p in model.named_parameters()})]
