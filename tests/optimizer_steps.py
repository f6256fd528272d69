"""Lesson 07's steps, for the workers of any pool."""

import random

import torch
import torch.distributed as dist

import samegrad
from samegrad import kernels
from samegrad.workloads import gpt
from samegrad.workloads.mesh import make_mesh
from support import whole


def build(kind="sharded", tp=1, mesh=None, **sizes):
    device = samegrad.current_device()
    mesh, model = mesh or make_mesh(device, dp=dist.get_world_size() // tp, tp=tp), gpt.GPT(**sizes).to(device)
    if tp > 1:
        model.split_over(mesh["tp"])
    if kind == "sharded":
        return model, kernels.ShardedAdamW(model, mesh.get_group("dp")), mesh
    if kind == "fsdp":
        from torch.distributed.fsdp import fully_shard

        return fully_shard(model, mesh=mesh["dp"]), torch.optim.AdamW(model.parameters()), mesh
    replica = torch.nn.parallel.DistributedDataParallel(model, process_group=mesh.get_group("dp"))
    return replica, torch.optim.AdamW(model.parameters()), mesh


def run(model, optimizer, mesh, steps, **options):
    for step in steps:
        optimizer.zero_grad()
        gpt.step_loss(model, step, mesh["dp"].get_local_rank(), mesh["dp"].size()).backward()
        optimizer.step(**options)
    return weights(model)


def weights(model):
    return {name: whole(parameter.detach()).clone() for name, parameter in model.named_parameters()}


def sliced_transfers(seed):
    """Whether both equal torch's own, bit for bit, for one random shape, dtype, root and subgroup."""
    draw, size = random.Random(seed), dist.get_world_size()
    group = draw.choice(
        [None, make_mesh(samegrad.current_device(), a=size // 2, b=2).get_group("a") if size % 2 == 0 else None]
    )
    members, shape = (
        dist.get_process_group_ranks(group),
        draw.choice([(), (0,), (3, 0), (1,), (37,), (5, 7), (2, 3, 11)]),
    )
    root, dtype = members[draw.randrange(12) % len(members)], draw.choice([torch.float32, torch.bfloat16, torch.int64])
    strided, options = draw.random() < 0.5 and len(shape) > 1, {"slice_bytes": draw.choice([8, 24, 100, 1 << 20])}
    torch.manual_seed(100 * seed + dist.get_rank())

    def fresh(count=None):
        if count is not None:
            return [fresh() for _ in range(count)] if dist.get_rank() == root else None
        values = (100 * torch.randn(shape)).to(dtype)
        return values.mT.contiguous().mT if strided else values

    def plain(tensors):
        return tensors and [each.to(samegrad.current_device(), copy=True).contiguous() for each in tensors]

    same = []
    for ours, theirs in ((kernels.sliced_gather, dist.gather), (kernels.sliced_scatter, dist.scatter)):
        own, parts = fresh(), fresh(len(members))
        [expected], expected_parts = plain([own]), plain(parts)
        ours(own, parts, root, group, **options)
        theirs(expected, expected_parts, root, group)
        same += [torch.equal(a, b.cpu()) for a, b in zip([own, *(parts or [])], [expected, *(expected_parts or [])])]
    return all(same)
