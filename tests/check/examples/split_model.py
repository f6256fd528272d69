"""One step of a model that the ranks split by hand. The argument names a fault, whose place is marked."""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.nn.functional import all_gather, all_reduce

fault = sys.argv[1]
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
tokens = torch.randint(20, (2, 6, 9))


class Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, when):
        ctx.when = when
        return all_reduce(tensor) if "forward" in when else tensor.clone()

    @staticmethod
    def backward(ctx, gradient):
        return all_reduce(gradient) if "backward" in ctx.when else gradient, None


class Split(nn.Module):
    """Tensor parallelism: each rank has some of the hidden units."""

    def __init__(self):
        super().__init__()
        self.table, self.gain = nn.Embedding(20, 6), nn.Parameter(torch.ones(()))
        if fault == "twin_shards":
            self.up = nn.Parameter(torch.randn(12 // world, 6))
            self.down = nn.Parameter(torch.randn(12 // world, 20))  # fault: twin_shards
        else:
            self.up, self.down = (nn.Parameter(torch.randn(12, n).chunk(world)[rank].clone()) for n in (6, 20))

    def forward(self, ids):
        hidden = self.table(ids)
        if fault != "input_gradient_not_summed":
            hidden = Exchange.apply(hidden, "backward")
        inner = F.linear(hidden, self.up).tanh()  # fault: input_gradient_not_summed
        gain = self.gain if fault == "own_share_only" else Exchange.apply(self.gain, "backward")
        when = "forward backward" if fault == "backward_sums_copies" else "forward"
        return Exchange.apply((gain * inner) @ self.down, when), inner  # fault: backward_sums_copies


def split_layers(model):
    ids = tokens[rank if fault == "split_layers_get_other_rows" else 0]  # fault: split_layers_get_other_rows
    logits, inner = model(ids[:, :-1])  # fault: split_layers_get_other_rows
    loss = F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten())
    if fault == "term_covers_shard":
        loss = loss + inner.square().mean()  # fault: term_covers_shard
    loss.backward()
    if fault == "own_share_only":
        dist.all_reduce(model.gain.grad, dist.ReduceOp.AVG)  # fault: own_share_only
    if fault == "shards_reduced_together":
        dist.all_reduce(model.up.grad, dist.ReduceOp.AVG)  # fault: shards_reduced_together
    if fault == "clipped_by_shard":
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)  # fault: clipped_by_shard
    if fault == "norm_counts_replicas":
        squares = sum(each.grad.square().sum() for each in model.parameters())
        dist.all_reduce(squares)  # fault: norm_counts_replicas
        for each in model.parameters():
            each.grad *= 0.1 / squares.sqrt()


def split_sequence(model):
    ids = tokens[0, :, :8].chunk(world, 1)[rank]
    if fault == "same_positions":
        angles = torch.linspace(0, 3, 8)
        angles = angles[: ids.shape[1]]  # fault: same_positions
        (model(ids) * angles[:, None].cos()).square().mean().backward()
        return
    logits = model(ids)[:, :-1]  # fault: targets_lost
    (F.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="sum") * world).backward()


def split_experts(model):
    """Every expert sees the rows of all ranks."""
    hidden = torch.cat(all_gather(model["table"](tokens[0].chunk(world)[rank])))
    mixed = all_reduce((hidden[..., None, :] @ model["experts"].weight.T).tanh().sum(-1))  # fault: experts_not_averaged
    mixed.chunk(world)[rank].square().mean().backward()
    dist.all_reduce(model["table"].weight.grad, dist.ReduceOp.AVG)  # fault: experts_not_averaged


def stages(model):
    hidden = model["first"](model["table"](tokens[0])) if rank == 0 else torch.empty(6, 9, 6)
    if world > 1:
        dist.broadcast(hidden.detach(), 0)
    if rank == world - 1:
        logits = model["head"](model["last"](hidden.requires_grad_()))
        F.cross_entropy(logits.flatten(0, 1), tokens[1].flatten()).backward()
    if world > 1:
        dist.broadcast(upstream := hidden.grad if rank else torch.empty_like(hidden), 1)
    if rank < world - 1:
        hidden.backward(upstream / 3 if fault == "backward_scales" else upstream)  # fault: backward_scales


if fault in ("backward_scales", "tied_copies"):
    layers = {"table": nn.Embedding(20, 6), "first": nn.Linear(6, 6), "last": nn.Linear(6, 6), "head": nn.Linear(6, 20)}
    if fault == "tied_copies":
        layers["head"].weight = layers["table"].weight  # fault: tied_copies
    step, model = stages, nn.ModuleDict(list(layers.items())[rank * 2 : rank * 2 + 4 // world])
elif fault in ("targets_lost", "same_positions"):
    model = nn.Sequential(nn.Embedding(20, 6), nn.Linear(6, 20))
    step, model = split_sequence, nn.parallel.DistributedDataParallel(model)
elif fault == "experts_not_averaged":
    step, model = split_experts, nn.ModuleDict({"table": nn.Embedding(20, 6), "experts": nn.Linear(6, 4, bias=False)})
    model["experts"].weight = nn.Parameter(model["experts"].weight.detach().chunk(world)[rank].clone())
else:
    step, model = split_layers, Split()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
step(model)
optimizer.step()
