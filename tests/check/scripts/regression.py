"""Three steps of two small models with two optimizers. Each word on the command line changes one thing."""

import contextlib
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import dropout, scaled_dot_product_attention
from torch.nn.parallel import DistributedDataParallel

words = set(sys.argv[1:])
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()
print('{"noise": "from the script"}')


class Attend(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(4, 4, 2, dropout=0.5, batch_first=True)
        self.layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)

    def forward(self, rows):
        hidden = self.layer(self.rnn(rows.view(-1, 2, 4))[0])
        return dropout(scaled_dot_product_attention(hidden, hidden, hidden, dropout_p=0.5), 0.5).flatten(1)


torch.manual_seed(world if "seed_by_world" in words else 0)
encoder, decoder = Attend() if "dropouts" in words else nn.Linear(8, 8), nn.Linear(8, 8)
offset = torch.zeros(8, requires_grad=True)
if "markup" in words:
    encoder.register_parameter("<script>$x$", nn.Parameter(torch.ones(8)))
    encoder.register_forward_hook(lambda module, _, output: output * getattr(module, "<script>$x$"))
if "manual" not in words and (world > 1 or "wrap_if_distributed" not in words):
    encoder, decoder = DistributedDataParallel(encoder), DistributedDataParallel(decoder)
if "compile" in words:
    encoder = torch.compile(encoder, mode="max-autotune")
    assert torch.compile(dynamic=False)(torch.sin)(offset).sum() == 0
    assert all(name.startswith("_orig_mod.") for name in encoder.state_dict())
first = torch.optim.Adam([*encoder.parameters(), offset], lr=0.1, fused="fused" in words)
if "zero" in words:
    from torch.distributed.optim import ZeroRedundancyOptimizer

    second = ZeroRedundancyOptimizer(decoder.parameters(), torch.optim.Adam)
else:
    second = torch.optim.SGD(decoder.parameters(), lr=0.1)
if "loader" in words:
    torch.multiprocessing.set_start_method("fork")
    assert len(list(torch.utils.data.DataLoader(range(2), num_workers=1))) == 2
scaler = torch.amp.GradScaler("cpu", enabled="scaler" in words)

for step in range(3):
    data = torch.randn(
        12 * (world if "unscaled_batch" in words else 1), 8, generator=torch.Generator().manual_seed(step)
    )
    rows = data[: 12 // world] if "same_rows" in words else data.chunk(world)[rank]
    with decoder.no_sync() if "no_sync" in words else contextlib.nullcontext():
        with torch.autocast("cpu", torch.float16, enabled="scaler" in words):
            loss = (decoder(encoder(rows).tanh()) + offset - rows).square().mean()
        scaler.scale(loss * (world if "late" in words and step == 1 else 1)).backward()
    for tensor in [offset, *encoder.parameters(), *decoder.parameters()] if "manual" in words else [offset]:
        dist.all_reduce(tensor.grad, dist.ReduceOp.SUM if "sum" in words else dist.ReduceOp.AVG)
    for optimizer in (first, second):
        scaler.step(optimizer)
        optimizer.zero_grad()
    scaler.update()

if rank == 0:
    torch.save(decoder.state_dict(), "model.pt")
dist.barrier()
