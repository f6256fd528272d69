"""What it costs `sft_step` under FSDP2 to announce each collective, so that a rank which fails can keep in step."""

from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import samegrad
from benchmarks.measure import OnLink, race, time_row
from benchmarks.sft import SIZES
from samegrad.kernels import sft_step
from samegrad.kernels._common import wire
from samegrad.workloads.llama import tiny_llama
from samegrad.workloads.mesh import make_mesh
from samegrad.workloads.tokens import VOCABULARY
from samegrad.workloads.towers import gradients


def _on_ranks(rounds: int) -> list[dict[str, list[float]]]:
    device, (alone, _) = samegrad.current_device(), dist.new_subgroups(1)
    ours, plain = (tiny_llama(initializer_range=0.02, **SIZES).float().to(device) for _ in range(2))
    mesh = make_mesh(device, dp=2)
    for unit in (*ours.model.layers, ours, *plain.model.layers, plain):
        fully_shard(unit, mesh=mesh)
    torch.manual_seed(dist.get_rank())
    ids = torch.randint(VOCABULARY, (4, 256), device=device)

    def our_step() -> None:
        ours.zero_grad()
        sft_step(ours, [{"input_ids": ids}], alone)

    def unannounced() -> None:
        with mock.patch.object(wire, "announce", lambda *_: None):
            our_step()

    def own_step() -> None:
        plain.zero_grad()
        plain(ids, labels=ids).loss.backward()

    steps = {"ours": our_step, "unannounced": unannounced, "own": own_step}
    slowed = {name: OnLink(step, 250e6, 0.001) for name, step in steps.items()}
    times = [race(steps, 3 * rounds), race(slowed, 3 * rounds)]
    samegrad.compare(gradients(ours), gradients(plain)).assert_ok()
    return times


def run(rounds: int) -> None:
    with samegrad.Pool(2, guard=False) as pool:
        on_links = pool.run(_on_ranks, rounds)[0]
    for link, times in zip(("", ", at 250 MB/s and 1 ms"), on_links):
        work = f"`sft_step` with FSDP2: the same Llama in 5 units, 4 full rows of 256 tokens a rank{link}"
        time_row(work, times["ours"], "the model's own FSDP2 step", times["own"])
        time_row("the same", times["ours"], "ours without announcing its collectives", times["unannounced"])
