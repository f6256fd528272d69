"""Each rank of an ep group holds a run of the experts. Tokens go to theirs and back by an uneven all-to-all."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from samegrad.kernels._common.groups import AllToAll, Group, is_sharded, local
from samegrad.kernels._common.ownership import EXPERT_MARK


def draw_weight(outputs: int, inputs: int, generator: torch.Generator | None = None) -> torch.Tensor:
    """The distribution of `nn.Linear`. It is drawn on the CPU, so one seed gives the same weights on any device."""
    return torch.empty(outputs, inputs, device="cpu").uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)


class Experts(nn.Module):
    """Gated MLPs, `down(silu(gate(x)) * up(x))`, whose weights are stacked along a first dimension of experts.

    Over several ranks the stacks are DTensors, sharded along that dimension. So torch knows that they are no
    replicas: a checkpoint stores every expert, and a tool that cannot handle shards fails instead of mixing them.
    """

    gate: nn.Parameter
    up: nn.Parameter
    down: nn.Parameter

    def __init__(self, width: int, hidden: int, count: int, ep_mesh: Any, generator: torch.Generator) -> None:
        super().__init__()
        self.ranks: int = 1 if ep_mesh is None else ep_mesh.size()
        rank = 0 if ep_mesh is None else ep_mesh.get_local_rank()
        for name, shape in {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}.items():
            # Every rank draws every expert, one at a time, so that the weights do not depend on the mesh.
            drawn = (draw_weight(*shape, generator) for _ in range(count))
            stack = torch.stack([each for index, each in enumerate(drawn) if index * self.ranks // count == rank])
            if self.ranks > 1:
                from torch.distributed.tensor import DTensor, Shard  # slow to import

                stack = DTensor.from_local(stack, ep_mesh, [Shard(0)])
            self.register_parameter(name, nn.Parameter(stack))

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> "Experts":
        """`to()` and its relatives drop a DTensor's attributes. The layer's own first `to()` sets the marks."""
        super()._apply(fn, recurse)
        for parameter in filter(is_sharded, self.parameters()):
            setattr(parameter, EXPERT_MARK, True)
        return self

    def forward(self, rows: torch.Tensor, load: list[int]) -> torch.Tensor:
        """Give the first `load[0]` rows to this rank's first expert, and so on.

        An expert without rows runs too. That keeps this rank in the graph, whose backward the others will wait for.
        """
        stacks = [_with_share_of_gradient(local(each), self.ranks) for each in (self.gate, self.up, self.down)]
        results = [
            F.linear(F.silu(F.linear(own_rows, gate)) * F.linear(own_rows, up), down)
            for own_rows, gate, up, down in zip(rows.split(load), *stacks, strict=True)
        ]
        return torch.cat(results)


def _with_share_of_gradient(weight: torch.Tensor, ranks: int) -> torch.Tensor:
    """A view whose gradient is divided by the ep size.

    The all-to-all's backward has *summed* the gradients of the ep group's losses in each expert, where every other
    parameter gets their mean. The gradient of the tokens is not divided, since it returns to the rank of its loss.
    """
    view = weight.view_as(weight)
    if view.grad_fn is not None and ranks > 1:
        view.register_hook(lambda gradient: gradient / ranks)
    return view


def dispatch(
    experts: Experts, tokens: torch.Tensor, choices: torch.Tensor, counts: torch.Tensor, rank: int, group: Group
) -> torch.Tensor:
    """The result of each choice, (tokens, top_k, width).

    Args:
        experts: This rank's.
        tokens: (tokens, width), this rank's.
        choices: (tokens, top_k), the experts that each token goes to.
        counts: (ranks, experts) on the CPU, how many tokens each rank of `group` has for each expert.
        rank: This rank's place in `group`.
        group: The ranks between which the experts are divided, in equal runs. Unused if `counts` has one row.
    """
    ranks = len(counts)
    counts = counts.view(ranks, ranks, -1)  # (sender, receiver, the receiver's experts)
    arriving = counts[:, rank]
    sent, received = counts[rank].sum(dim=1).tolist(), arriving.sum(dim=1).tolist()

    # 1. Send a copy of each token to each of its experts.
    leaving_order = choices.flatten().argsort(stable=True)
    rows = tokens.index_select(0, leaving_order // choices.shape[1])
    rows = AllToAll.apply(rows, sent, received, group) if ranks > 1 else rows
    # 2. They arrive sorted by sender, and the experts need them sorted by expert.
    expert_of_row = torch.arange(arriving.shape[1], device="cpu").repeat(ranks).repeat_interleave(arriving.flatten())
    working_order = expert_of_row.argsort(stable=True).to(choices.device)
    results = experts(rows.index_select(0, working_order), arriving.sum(dim=0).tolist())
    # 3. The results go back the same way.
    results = results.index_select(0, working_order.argsort())
    results = AllToAll.apply(results, received, sent, group) if ranks > 1 else results
    return results.index_select(0, leaving_order.argsort()).unflatten(0, choices.shape)
