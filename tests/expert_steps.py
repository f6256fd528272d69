"""A small model with a mixture of experts, and its step beside the dense reference. For the workers of any pool."""

import random

import torch
import torch.distributed as dist
from torch import nn

import samegrad
from samegrad.kernels import MixtureOfExperts, reduce_moe_gradients, token_weighted
from samegrad.workloads.experts import dense_mixture
from samegrad.workloads.mesh import make_mesh
from samegrad.workloads.seeding import seeded
from support import whole

WIDTH = 6


class Net(nn.Module):
    def __init__(self, mesh, experts=4, top_k=2, normalize=False, seed=0):
        super().__init__()
        with seeded(seed):
            self.before = nn.Linear(WIDTH, WIDTH)
            self.mixture = MixtureOfExperts(WIDTH, 5, experts, top_k, mesh, normalize=normalize)
        self.to(samegrad.current_device(), torch.float64)

    def forward(self, tokens):
        with torch.autocast(tokens.device.type, enabled=False):  # rounding here could change the router's choice
            hidden = self.before(tokens)
        return self.mixture(hidden)


def mesh_with(ep):
    return make_mesh(samegrad.current_device(), dp=dist.get_world_size() // ep, ep=ep)


def weights_of(model):
    return {name: whole(parameter.detach()).clone() for name, parameter in model.named_parameters()}


def make_tokens(counts, seed=0):
    with seeded(seed):
        return (3 * torch.randn(sum(counts), WIDTH)).to(samegrad.current_device(), torch.float64)


def backward(model, tokens, counts):
    own = tokens.split(counts)[dist.get_rank()]
    output, balance_loss, load = model(own)
    (token_weighted((output - own).square().sum(), len(own)) + 0.5 * balance_loss).backward()
    dist.all_reduce(balance_loss := balance_loss.detach() / dist.get_world_size())
    return {"balance loss": balance_loss, "load": load}


def reference(weights, tokens, top_k=2, normalize=False, max_norm=None):
    weights = {name: each.double().clone().requires_grad_() for name, each in weights.items()}
    mixture = {name.removeprefix("mixture."): each for name, each in weights.items()}
    hidden = tokens @ weights["before.weight"].T + weights["before.bias"]
    output, balance_loss, load = dense_mixture(hidden, mixture, top_k, normalize)
    ((output - tokens).square().sum() / len(tokens) + 0.5 * balance_loss).backward()
    found = {"balance loss": balance_loss.detach(), "load": load}
    if max_norm is not None:
        found["norm"] = nn.utils.clip_grad_norm_(weights.values(), max_norm, foreach=False)
    return found | {name: each.grad for name, each in weights.items()}


def largest_error(ep, seeds):
    """Each seed draws the experts, the options and the ranks' numbers of tokens. So few leave some experts idle."""
    errors, idle_experts = [], 0
    for seed in seeds:
        draw = random.Random(seed)
        experts = ep * draw.randint(2 if ep == 1 else 1, 3)
        top_k = draw.randint(1, 2)
        normalize, max_norm = top_k > 1 and draw.random() < 0.5, draw.choice([0.01, 100.0])
        counts = [draw.choice([0, 0, 1, 4]) for _ in range(dist.get_world_size())]
        counts[draw.randrange(len(counts))] += 1
        model, tokens = Net(mesh_with(ep), experts, top_k, normalize, seed), make_tokens(counts, seed)
        expected = reference(weights_of(model), tokens, top_k, normalize, max_norm)
        actual = backward(model, tokens, counts) | {"norm": reduce_moe_gradients(model, max_norm=max_norm)}
        actual |= {name: whole(parameter.grad) for name, parameter in model.named_parameters()}
        errors += [
            ((actual[name] - want).norm() / want.norm()).nan_to_num(1.0).item() for name, want in expected.items()
        ]
        idle_experts += int((actual["load"] == 0).sum())
    assert idle_experts > 0
    return max(errors)
