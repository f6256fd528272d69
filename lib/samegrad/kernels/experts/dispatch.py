"""Takes each token to the rank that holds its expert, and the result back, with an uneven all-to-all each way."""

import torch

from samegrad.kernels._common.all_to_all import AllToAll
from samegrad.kernels._common.groups import Group
from samegrad.kernels.experts.weights import Experts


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
