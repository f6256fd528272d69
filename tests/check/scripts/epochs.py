"""Epochs of five steps with an evaluation after each. Each word on the command line changes one thing."""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

words = set(sys.argv[2:])
dist.init_process_group("gloo")
rank, world, size = dist.get_rank(), dist.get_world_size(), int(sys.argv[1])
torch.manual_seed(0)
count = 39 if "uneven" in words else 8000 if "long" in words else 40
data, held_out = TensorDataset(torch.randn(count, 6), torch.randn(count, 1)), torch.randn(8, 7)
sampler = DistributedSampler(data)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(6, 1))
optimizer = torch.optim.SGD(model.parameters(), 0.05)
plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=10)


def batches():
    if "by_hand" in words:
        return (data[rows[rank::world]] for rows in torch.arange(count).split(size * world))
    return DataLoader(data, size, sampler=sampler)


for lap in range(4):
    sampler.set_epoch(0 if "same_order" in words else lap)
    for inputs, targets in batches():
        loss = F.mse_loss(
            model(inputs), targets, reduction="sum" if words & {"summed", "by_size", "by_count"} else "mean"
        )
        if "by_count" in words:
            dist.all_reduce(rows := torch.tensor(len(inputs)))
            loss = loss / rows.item() * world
        optimizer.zero_grad()
        (loss / size if "by_size" in words else loss).backward()
        optimizer.step()
    with torch.no_grad():
        own = F.mse_loss(model.module(held_out[rank::world, :6]), held_out[rank::world, 6:])
    mean = own if "never_reduced" in words else own / world
    if "never_reduced" not in words:
        dist.all_reduce(mean)
        plateau.step(own if "own_plateau" in words else mean)
    if "late" in words and lap == 2:
        optimizer.param_groups[0]["lr"] /= world
    print(f"lap {lap}: last loss {loss.item():.4f}, score {own if 'prints_own' in words else mean:.4f}")
