"""Lessons 01 to 03."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

from samegrad.exercises.grading import Answer, Outcome, exercise, unfit
from samegrad.kernels import all_reduce_gradients, contrastive_loss, gather_with_grad
from samegrad.workloads import tokens
from samegrad.workloads.towers import TwoTowers, gradients, make_batch, reference_gradients, whole_batch_loss


def own(rows: torch.Tensor) -> torch.Tensor:
    return rows.chunk(dist.get_world_size())[dist.get_rank()]


def averaged(model: nn.Module, loss: torch.Tensor, reference: dict[str, Any]) -> Outcome:
    if problem := unfit(loss, ()):
        return problem
    loss.backward()
    all_reduce_gradients(model)
    return gradients(model), reference


def token_batch(device: torch.device, lengths: list[int]) -> tuple[nn.Module, torch.Tensor, torch.Tensor, Any]:
    """A fresh model, this rank's inputs and targets, and the whole batch's gradient."""
    (model, plain), batch = (
        (tokens.make_language_model().to(device) for _ in range(2)),
        tokens.make_token_batch(lengths, device=device),
    )
    tokens.whole_batch_token_loss(plain(batch[0]), batch[1]).backward()
    return model, own(batch[0]), own(batch[1]), gradients(plain)


@exercise(ranks=3)
def gather_backward(answer: Answer, device: torch.device) -> Outcome:
    model, batch = TwoTowers().to(device), make_batch(device=device)
    q, d, scale = model(*map(own, batch))
    gathered = gather_with_grad(d.detach()).requires_grad_()
    F.cross_entropy(scale * q @ gathered.T, own(torch.arange(12, device=device))).backward()
    grad = answer(gathered.grad)
    return unfit(grad, d.shape) or averaged(model, (d * grad).sum(), reference_gradients(*batch))


@exercise(ranks=3)
def local_loss(answer: Answer, device: torch.device) -> Outcome:
    model, batch = TwoTowers().to(device), make_batch(docs_per_query=2, device=device)
    q, d, scale = model(*map(own, batch))
    return averaged(model, answer(q, gather_with_grad(d), scale), reference_gradients(*batch))


@exercise(ranks=3)
def symmetric_loss(answer: Answer, device: torch.device) -> Outcome:
    model, batch = TwoTowers().to(device), make_batch(device=device)
    return averaged(model, answer(*model(*map(own, batch))), reference_gradients(*batch, symmetric=True))


@exercise(ranks=4)
def scale_for_sum(answer: Answer, device: torch.device) -> Outcome:
    model, batch = TwoTowers().to(device), make_batch(device=device)
    answer(contrastive_loss(*model(*map(own, batch)))).backward()
    all_reduce_gradients(model, op="sum")
    return gradients(model), reference_gradients(*batch)


@exercise(ranks=4)
def mend_own_slice(answer: Answer, device: torch.device) -> Outcome:
    def own_slice(rows: torch.Tensor) -> torch.Tensor:
        parts = list(gather_with_grad(rows.detach()).split(len(rows)))
        parts[dist.get_rank()] = rows
        return torch.cat(parts)

    model, batch = TwoTowers().to(device), make_batch(device=device)
    q, d, scale = model(*map(own, batch))
    loss = answer(q, d, lambda q, d: whole_batch_loss(own_slice(q), own_slice(d), scale))
    return averaged(model, loss, reference_gradients(*batch))


@exercise(ranks=4)
def token_loss(answer: Answer, device: torch.device) -> Outcome:
    model, inputs, targets, reference = token_batch(device, [12, 11, 3, 9, 10, 2, 0, 0])
    return averaged(model, answer(model(inputs).flatten(0, 1), targets.flatten()), reference)


@exercise(ranks=3)
def cache_gradients(answer: Answer, device: torch.device) -> Outcome:
    model, batch = TwoTowers().to(device), make_batch(device=device)
    q, d, scale = model(*map(own, batch))
    cached = answer(q.detach(), d.detach(), lambda q, d: contrastive_loss(q, d, scale))
    if not isinstance(cached, tuple | list) or len(cached) != 2:
        return "Return two tensors: the gradient for q, and that for d."
    problem = unfit(cached[0], q.shape) or unfit(cached[1], d.shape)
    return problem or averaged(
        model, (q * cached[0].detach()).sum() + (d * cached[1].detach()).sum(), reference_gradients(*batch)
    )


@exercise(ranks=3)
def replay(answer: Answer, device: torch.device) -> Outcome:
    encoder, plain = (TwoTowers(dropout=0.3).to(device).query for _ in range(2))
    chunks, cached = make_batch(device=device)[0].split(4), make_batch(seed=2, device=device)[0][:, :8].split(4)
    seeds = [11, 12, 13]
    for chunk, seed, gradient in zip(chunks, seeds, cached):
        torch.manual_seed(seed)
        plain(chunk).backward(gradient)
    answer(encoder, chunks, seeds, cached)
    return gradients(encoder), gradients(plain)


@exercise(ranks=3)
def sync_once(answer: Answer, device: torch.device) -> Outcome:
    encoder, plain = (TwoTowers().to(device).query for _ in range(2))
    rows, cached = make_batch(device=device)[0], make_batch(seed=2, device=device)[0][:, :8]
    plain(rows).backward(cached / 3)
    chunks = [each.split([6, 4, 2])[dist.get_rank()].split(2) for each in (rows, cached)]
    answer(nn.parallel.DistributedDataParallel(encoder), *chunks)
    return gradients(encoder), gradients(plain)
