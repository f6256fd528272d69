"""One model split by hand. The first argument says how; further words change how it is built, or add a fault."""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.nn.functional import all_reduce

kind, words = sys.argv[1], set(sys.argv[2:])
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
batches = torch.randint(20, (3, 8))


class SumParts(torch.autograd.Function):
    @staticmethod
    def forward(ctx, part):
        return all_reduce(part)

    @staticmethod
    def backward(ctx, gradient):
        return gradient


class ShareInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden):
        return hidden

    @staticmethod
    def backward(ctx, gradient):
        return gradient if "no_sum" in words else all_reduce(gradient)


def own_part(items):
    return items[rank * len(items) // world : (rank + 1) * len(items) // world]


class Gated(nn.Module):
    """A rank has its rows of the gate and its rows of the values in one matrix, so its shard is not one block."""

    def __init__(self):
        super().__init__()
        gate, values, down = torch.randn(3, 96 if "fan_in" in words else 12, 6) / 3
        if "own_seed" in words:
            gate, values, down = torch.empty(3, 12, 6).normal_(0, 0.3, generator=torch.Generator().manual_seed(rank))
        self.is_fused = "fused" in words
        self.weight = nn.Parameter(torch.cat([own_part(gate), own_part(values)]) if self.is_fused else own_part(gate))
        self.bias = nn.Parameter(torch.zeros(len(self.weight)))
        self.down = nn.Parameter(own_part(down).T.clone())
        if "fan_in" in words:
            self.down.data /= self.down.shape[1] ** 0.5

    def forward(self, hidden):
        inner = F.linear(ShareInput.apply(hidden), self.weight, self.bias)
        return SumParts.apply(F.linear(F.glu(inner) if self.is_fused else inner.tanh(), self.down))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        experts = [nn.Sequential(nn.Linear(6, 6), nn.LayerNorm(6)) for _ in range(4)]
        self.numbers = list(range(4))[rank::world]
        self.experts = nn.ModuleList(experts[number] for number in self.numbers)

    def forward(self, hidden):
        hidden = ShareInput.apply(hidden)
        parts = [hidden[:, number, None].sigmoid() * each(hidden) for number, each in zip(self.numbers, self.experts)]
        return SumParts.apply(sum(parts))


if kind == "stages":
    layers = [nn.Embedding(20, 6), nn.Linear(6, 6), nn.LayerNorm(6), nn.Linear(6, 6), nn.LayerNorm(6), nn.Linear(6, 20)]
    if "own_seed" in words:
        torch.manual_seed(1 + rank)
        for layer in layers:
            layer.reset_parameters()
    if "tied" in words:
        layers[-1].weight = layers[0].weight
    layers, whole = own_part(layers), layers
    model = nn.Sequential(*(whole if "keeps_all" in words else layers))
else:
    ends = nn.Embedding(20, 6), nn.Linear(6, 20)
    model = nn.Sequential(ends[0], Gated() if kind == "tensor" else Experts(), ends[1])
if "loads_late" in words:
    saved = model[1].down.detach().clone()
    model[1].down.data *= 100**world
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
if "loads_late" in words:
    model[1].down.data.copy_(saved)

for ids in batches:
    optimizer.zero_grad()
    if kind != "stages":
        F.cross_entropy(model(ids), ids.roll(1)).backward()
    else:
        hidden = entry = ids
        if rank > 0:
            dist.recv(hidden := torch.empty(8, 6), rank - 1)
            entry = hidden.requires_grad_()
        for layer in layers:
            hidden = layer(hidden)
        if rank == world - 1:
            F.cross_entropy(hidden, ids.roll(1)).backward()
        else:
            dist.send(hidden.detach(), rank + 1)
            dist.recv(upstream := torch.empty_like(hidden), rank + 1)
            hidden.backward(upstream / 2 if "halves" in words else upstream)
        if rank > 0:
            dist.send(entry.grad, rank - 1)
        if "tied" in words and "no_sum" not in words:
            dist.all_reduce(whole[0].weight.grad)
    optimizer.step()
