"""Two next-token steps in bfloat16, on rows of nearly equal length. Each word on the command line changes one thing."""

import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

words = set(sys.argv[1:])
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(0)
# Casts can be undone for a run in float32. `torch.tensor` in bfloat16 cannot, so the noise has to be measured.
dtype = torch.bfloat16 if words & {"cast", "created"} else torch.float32
net = nn.Sequential(nn.Embedding(50, 16), nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 50)).to(dtype)
if "created" in words:
    net[2].register_forward_hook(lambda *call: call[-1] @ torch.tensor(torch.eye(32).tolist(), dtype=dtype))
if "asserts" in words:  # as a script for GPUs may
    assert torch.cuda.device_count() and net[0].weight.dtype == torch.bfloat16
model = DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), 0.1)

for tokens in torch.randint(50, (2, 6, 17)):
    targets = tokens[:, 1:].clone()
    targets[0, -(12 if "very_uneven" in words else 1) :] = -100
    tokens, targets = tokens.chunk(world)[rank], targets.chunk(world)[rank]
    count = (targets != -100).sum() / 1
    if "mean_of_means" not in words:
        dist.all_reduce(count, dist.ReduceOp.AVG)
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.float32):
        logits = model(tokens[:, :-1])
    if "offset" in words and world > 1:  # exact in real numbers, but it leaves bfloat16 no digits for the logits
        logits = (logits + 128) - 128
    optimizer.zero_grad()
    (F.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), reduction="sum") / count).backward()
    optimizer.step()
