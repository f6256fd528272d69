"""Lesson 06's steps, for the workers of any pool."""

import torch
import torch.distributed as dist

import samegrad
from samegrad.kernels import sft_step
from samegrad.workloads.llama import tiny_llama
from samegrad.workloads.mesh import make_mesh
from samegrad.workloads.sft import make_sft_batch, padded_step
from samegrad.workloads.towers import gradients
from support import whole

LENGTHS = [[7, 2, 11], [5, 0, 3], [1, 1, 1], [9, 4, 6], [3, 8, 2], [2, 2, 12], [4, 1, 5], [6, 6, 6]]


def train(
    sp, wrapper="fsdp", side="right", keep_padding=False, steps=4, checkpointing=False, attention="ulysses", **settings
):
    """For each optimizer step, our gradients and microbatch losses, and those of the plain padded step."""
    device, dp = samegrad.current_device(), dist.get_world_size() // sp
    mesh = make_mesh(device, dp=dp, sp=sp)
    model, plain = (tiny_llama(**settings).to(device) for _ in range(2))
    if checkpointing:
        model.gradient_checkpointing_enable()
    if wrapper == "fsdp":
        from torch.distributed.fsdp import fully_shard

        for module in (*model.model.layers, model):
            fully_shard(module, mesh=make_mesh(device, everyone=dp * sp))
    elif wrapper == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizers, found = [torch.optim.SGD(each.parameters(), lr=0.1) for each in (model, plain)], []
    for step in range(steps):
        plan = [(LENGTHS[(step + index) % 8], 10 * step + index) for index in range(2 * dp)]
        own = [make_sft_batch(*each, side) for each in plan[mesh["dp"].get_local_rank() :: dp]]
        losses = sft_step(model, own, mesh.get_group("sp"), keep_padding=keep_padding, attention=attention)
        expected = padded_step(plain, [make_sft_batch(*each) for each in plan]).view(2, dp).sum(dim=1)
        ours = {name: whole(gradient) for name, gradient in gradients(model).items()}
        found.append((ours | dict(zip("01", losses)), gradients(plain) | dict(zip("01", expected))))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    return found
