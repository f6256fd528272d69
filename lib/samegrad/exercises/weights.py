"""Lesson 05."""

import torch
import torch.distributed as dist
from torch import nn

from samegrad.exercises.grading import Answer, Outcome, exercise, unfit


def _model(seed: int, device: torch.device) -> nn.Module:
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 2))
    model(torch.randn(8, 4))
    return model.to(device)


@exercise(ranks=2, noun="value")
def send_everything(answer: Answer, device: torch.device) -> Outcome:
    answer(model := _model(dist.get_rank(), device))
    return dict(model.state_dict()), dict(_model(0, device).state_dict())


@exercise(ranks=2, noun="value")
def send_bucket(answer: Answer, device: torch.device) -> Outcome:
    own, sent = ({n: p.detach() for n, p in _model(seed, device).named_parameters()} for seed in (dist.get_rank(), 0))
    answer(list(own.values()))
    return own, sent


@exercise(ranks=2, noun="value")
def merged_weight(answer: Answer, device: torch.device) -> Outcome:
    torch.manual_seed(0)
    weight, a, b = (torch.randn(*shape, dtype=torch.float64, device=device) for shape in ((6, 6), (2, 6), (6, 2)))
    before, rows = weight.clone(), torch.eye(6, dtype=torch.float64, device=device)
    merged = answer(weight, a, b, 2.0)
    if not torch.equal(weight, before):
        return "The trainer's weight was changed. Its next forward would apply the adapter twice."
    return unfit(merged, (6, 6)) or ({"weight": merged}, {"weight": (rows @ weight.T + 2.0 * rows @ a.T @ b.T).T})
