"""Lesson 07."""

import torch
import torch.distributed as dist

from samegrad.exercises.grading import Answer, Outcome, exercise, unfit
from samegrad.kernels import gather_with_grad


def _vector(seed: int, length: int, device: torch.device) -> torch.Tensor:
    return torch.randn(length, generator=torch.Generator().manual_seed(seed), dtype=torch.float64).to(device)


@exercise(ranks=4)
def gradient_slice(answer: Answer, device: torch.device) -> Outcome:
    own = answer(_vector(dist.get_rank(), 10, device))
    mean = torch.stack([_vector(rank, 10, device) for rank in range(4)]).mean(dim=0)
    return unfit(own, (3,)) or ({"flat": gather_with_grad(own)[:10]}, {"flat": mean})


@exercise(ranks=4, noun="value")
def publish(answer: Answer, device: torch.device) -> Outcome:
    master = _vector(0, 12, device).float()
    weights = torch.zeros(12, dtype=torch.bfloat16, device=device)
    answer(master.chunk(4)[dist.get_rank()].clone(), weights)
    return {"weights": weights.float()}, {"weights": master.bfloat16().float()}


@exercise(ranks=4)
def odd_ranks(answer: Answer, device: torch.device) -> Outcome:
    for hashes, expected in (("aaaa", []), ("aaba", [2]), ("baaa", [0]), ("aabb", None)):
        if (found := answer(hashes[dist.get_rank()])) != expected:
            return f"With the hashes {list(hashes)}, the answer is {expected}, not {found}."
    return ""
