"""Lesson 06."""

import torch
import torch.distributed as dist

from samegrad.exercises.grading import Answer, Outcome, exercise, unfit


def _differences(found: torch.Tensor, expected: torch.Tensor, what: str) -> str:
    if problem := unfit(found, expected.shape):
        return problem
    wrong = (found.cpu() != expected).nonzero().tolist()
    if not wrong:
        return ""
    got, wanted = found[tuple(wrong[0])], expected[tuple(wrong[0])]
    return f"{len(wrong)} {what} are wrong. The first is at {wrong[0]}: {got:g}, where {wanted:g} belongs."


@exercise(ranks=4)
def packed_positions(answer: Answer, device: torch.device) -> Outcome:
    expected = torch.tensor([0, 1, 2, 3, 4, 0, 1, 0, 1, 2, 3, 4]).chunk(4)[dist.get_rank()]
    return _differences(answer([5, 2, 5]), expected, "positions")


@exercise(ranks=4)
def shard_targets(answer: Answer, device: torch.device) -> Outcome:
    documents = [torch.arange(start, stop, device=device) for start, stop in ((10, 15), (20, 22), (30, 35))]
    expected = torch.tensor([11, 12, 13, 14, -100, 21, -100, 31, 32, 33, 34, -100]).chunk(4)[dist.get_rank()]
    return _differences(answer(documents), expected, "targets")


@exercise(ranks=4)
def heads_to_tokens(answer: Answer, device: torch.device) -> Outcome:
    table, rank = 100.0 * torch.arange(8)[:, None] + torch.arange(12), dist.get_rank()
    found = answer(table.chunk(4)[rank].to(device))
    return _differences(found, table.chunk(4, dim=1)[rank], "entries (100 × head + token)")
