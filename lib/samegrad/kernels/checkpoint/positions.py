"""Pipelines' checkpoints from before stages had names, which list each rank's parameters by position.

They do not say which schedule dealt the layers to the ranks, and under another one layers of equal shapes would get one
another's weights. But trained weights stay correlated with those that they started from, and the checkpoint has both.
"""

import ast
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING

import torch

from samegrad.kernels._common.exchange import exchange
from samegrad.kernels._common.ownership import stage_of
from samegrad.kernels.checkpoint.stored import State, Stored
from samegrad.kernels.checkpoint.trained import Trained

if TYPE_CHECKING:
    from samegrad.kernels.pipeline.whole_model import StagedModel


def is_by_position(stored: Stored, staged: "StagedModel") -> bool:
    """Whether the stored optimizer knows none of its parameters by the model's names."""
    tree = stored.find("optimizer")
    if "param_groups" in tree:
        names = [name for each in stored.take(tree["param_groups"]) for name in each["params"]]
    else:
        names = [name for each in tree.values() for name in ast.literal_eval(stored.take(each["layout"]))]
    known = {prefix + key for key in staged.keys for prefix in ("", "model.", "module.", "_orig_mod.")}
    return bool(names) and known.isdisjoint(names)


@torch.no_grad()
def require_same_order(stored: Stored, staged: "StagedModel", trained: Trained, weights: State) -> None:
    """Raise a ValueError unless the stored `weights` clearly come from this order's start, and from no other's."""
    start = {**staged.originals, **weights["model"]}
    found = {each: weights["model"][name] for each, name in trained.names.items() if name in weights["model"]}
    found |= zip(trained.outside, weights["outside"].values())
    values = {stage.name: value for each, value in found.items() if (stage := stage_of(each))}
    kinds = {staged.kinds[name] for name in values}

    def by_kind(names: Iterable[str]) -> list[str]:
        """Scripts sort parameters into groups by shape and by requires_grad, so only those of one kind can swap."""
        return sorted((name for name in names if staged.kinds[name] in kinds), key=staged.kinds.__getitem__)

    own, evidence = by_kind(stage.name for stage in map(stage_of, staged.core.parameters()) if stage), []
    for order in map(by_kind, staged.possible_orders()):
        is_possible = [staged.kinds[name] for name in own] == [staged.kinds[name] for name in order]
        swaps = [(name, rival) for name, rival in zip(own, order) if is_possible and name != rival and name in values]
        sums = torch.zeros(4, dtype=torch.float64)
        for name, rival in (pair for pair in swaps if start.keys() >= set(pair)):
            mine, theirs, end = torch.stack([start[name].cpu(), start[rival].cpu(), values[name].cpu()]).real.double()
            apart, moved = (mine - theirs).flatten(), (end - (mine + theirs) / 2).flatten()
            if apart.any():  # unlike the zeros that many biases start from
                sums += torch.stack([moved @ apart, moved @ moved, apart @ apart, (apart != 0).sum().double()])
        evidence.append((is_possible, bool(swaps), sums))
    for on_ranks in zip(*exchange(evidence, stored.group)):
        possible, differing, all_sums = zip(*on_ranks)
        product, moved_square, apart_square, numbers = torch.stack(all_sums).sum(dim=0).tolist()
        # Without such a tie, the cosine would be about 1 / sqrt(numbers) by chance.
        is_clear = product > min(0.7, 4 / math.sqrt(numbers or 1)) * math.sqrt(moved_square * apart_square)
        if all(possible) and any(differing) and not is_clear:
            raise stored.misfit(
                "it lists each rank's layers by position, and they may have been dealt by another schedule. Load it "
                "with the schedule and stages_per_rank that saved it, with same_schedule=True if they are these, and "
                "save it again. It then loads under any schedule"
            )
