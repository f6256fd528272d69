"""ShardedAdamW and checkpoints, against torch's AdamW in one process on the whole batch."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn

from kernel_matrix import PRECISIONS, WRAPPERS, Case, assert_matrix, autocast, cells, dtype_of, state_of, wrap
from samegrad import kernels

pytestmark = pytest.mark.slow

# With this eps, an update follows the gradient's size. So a wrong factor shows, and rounding is not blown up.
SETTINGS = {"lr": 0.3, "eps": 0.3, "weight_decay": 0.1}
FEATURES = ["groups", "unfrozen", "max_norm", "scaler", "divided", "weighted", "masked", "clamped", "norm", "value"]


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(20, 30), nn.Linear(30, 3)

    def forward(self, rows):
        return self.last(self.first(rows).tanh()).clone()


def movement(model, start):
    """How far each weight has moved, which is a stricter measure than the weight."""
    return {index: (after - before).detach() for index, (after, before) in enumerate(zip(model.parameters(), start))}


def groups_of(model, scale):
    matrices, others = ([each for each in model.parameters() if (each.ndim == 2) is wanted] for wanted in (True, False))
    return [{"params": matrices}, {"params": others, "weight_decay": 0}, {"params": [scale], "lr": 0.01}]


def edit_gradients(feature, model):
    """What scripts do between backward and step. Each is applied to the single process too."""
    if feature == "norm":
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
    elif feature == "value":
        nn.utils.clip_grad_value_(model.parameters(), 0.01)
    elif feature == "masked":
        next(model.parameters()).grad[:7] = 0
    elif feature == "divided":
        for parameter in model.parameters():
            parameter.grad /= 3


def optimizer_case(cell):
    rank, size, dtype, feature = dist.get_rank(), dist.get_world_size(), dtype_of(cell.precision), cell.feature
    alone, data = Net().to(dtype), torch.randn(3, size, 4, 20, dtype=dtype) * torch.arange(1, size + 1).view(-1, 1, 1)
    start, model = [each.detach().clone() for each in alone.parameters()], wrap(copy.deepcopy(alone), cell.wrapper)
    is_ddp, shares = cell.wrapper.startswith("ddp"), torch.arange(1.0, size + 1, dtype=torch.float64) * 2 / (size + 1)

    def train(net, sharded):
        scale = nn.Parameter(torch.tensor(1.5, dtype=dtype))
        first = list(net.parameters())[:2] if feature == "unfrozen" and cell.wrapper == "plain" else []
        for parameter in first:
            parameter.requires_grad_(False)
        groups = groups_of(net, scale) if feature == "groups" else None
        if sharded:
            optimizer = kernels.ShardedAdamW(net, params=groups, **SETTINGS)
        else:
            optimizer = torch.optim.AdamW(groups or net.parameters(), **SETTINGS)
        scaler = torch.amp.GradScaler("cpu", init_scale=64.0, enabled=feature == "scaler")
        for batch in data:
            optimizer.zero_grad()
            for each in [rank] if sharded else range(size):
                weight_now = feature == "weighted" and (is_ddp or not sharded)
                factor = (float(shares[each]) if weight_now else 1) / (1 if sharded else size)
                with autocast(cell.precision):
                    loss = (net(batch[each]).to(dtype) * scale).square().mean()
                scaler.scale(factor * loss).backward()
            for parameter in net.parameters() if feature == "weighted" and not weight_now else ():
                parameter.grad *= float(shares[rank])
            edit_gradients(feature, net)
            if feature == "max_norm" and not sharded:
                nn.utils.clip_grad_norm_(net.parameters(), 0.2)
            scaler.step(optimizer, **({"max_norm": 0.2} if feature == "max_norm" and sharded else {}))
            scaler.update()
            for parameter in first:
                parameter.requires_grad_(True)
            if feature == "clamped":  # as CLIP does to its temperature
                next(net.parameters()).data.clamp_(-0.1, 0.1)
        return movement(net, start) | {"scale": scale.detach() - 1.5}

    refusal = None
    if cell.wrapper.startswith("fsdp"):
        refusal = "is sharded over these ranks"
    elif feature in ("norm", "value") and cell.wrapper == "plain":
        refusal = f"clip_grad_{feature}_.*max_norm"

    def weights_only():
        return {name: tensor for name, tensor in state_of(model).items() if not name.endswith(".grad")}

    return Case(lambda: train(model, True), train(alone, False), weights_only, refusal)


def test_sharded_adamw(pool):
    chosen = cells(0, wrapper=["plain"], precision=["float64"], feature=FEATURES)
    chosen += cells(1, wrapper=["plain", "ddp"], precision=list(PRECISIONS), feature=["scaler", "norm"])
    chosen += cells(2, wrapper=["fsdp2", "fsdp1", "fsdp1_orig_params"], precision=["float32"], feature=["divided"])
    assert_matrix(pool, optimizer_case, chosen)


def checkpoint_case(folder, cell):
    rank, size, dtype = dist.get_rank(), dist.get_world_size(), dtype_of(cell.precision)
    alone, data = Net().to(dtype), torch.randn(3, size, 4, 20, dtype=dtype)

    def train(net, optimizer, batches):
        for rows in batches:
            optimizer.zero_grad()
            with autocast(cell.precision):
                loss = net(rows).to(dtype).square().mean()
            loss.backward()
            optimizer.step()
        return {"output": net(data[0, 0]).detach()}

    def prepare(net):
        model = wrap(net, cell.wrapper)
        if cell.wrapper == "plain":
            return model, kernels.ShardedAdamW(model, **SETTINGS)
        return model, torch.optim.AdamW(model.parameters(), **SETTINGS)

    first = copy.deepcopy(alone)

    def save_and_resume():
        model, optimizer = prepare(first)
        train(model, optimizer, data[:2, rank])
        kernels.save_checkpoint(folder / str(cell.seed), model, optimizer, 2)
        model, optimizer = prepare(Net().to(dtype))
        step = kernels.load_checkpoint(folder / str(cell.seed), model, optimizer)
        return train(model, optimizer, data[step:, rank])

    return Case(save_and_resume, train(alone, torch.optim.AdamW(alone.parameters(), **SETTINGS), data.flatten(1, 2)))


def test_checkpoints(pool, tmp_path):
    chosen = cells(0, wrapper=WRAPPERS, precision=["float64"])
    chosen += cells(1, wrapper=["plain", "fsdp2"], precision=["bf16 autocast"])
    assert_matrix(pool, functools.partial(checkpoint_case, tmp_path), chosen)
