"""Lesson 04."""

import torch
import torch.distributed as dist
import torch.nn.functional as F

from samegrad.exercises.grading import Answer, Outcome, exercise, unfit
from samegrad.kernels import all_reduce_gradients
from samegrad.workloads.mlp import make_mlp, make_rows, mlp_reference
from samegrad.workloads.towers import gradients


@exercise(ranks=4)
def stage_backward(answer: Answer, device: torch.device) -> Outcome:
    model, (inputs, targets), rank = make_mlp().to(device), make_rows(device=device), dist.get_rank()
    with torch.no_grad():
        stage_input = model[: 2 * rank](inputs).clone()
    output = model[2 * rank : 2 * rank + 2](stage_input.requires_grad_())
    answer(stage_input, F.mse_loss(output, targets) if rank == 3 else output)
    all_reduce_gradients(model, op="sum")
    return gradients(model), mlp_reference()


@exercise(ranks=4)
def microbatch_loss(answer: Answer, device: torch.device) -> Outcome:
    model = make_mlp().to(device)
    for inputs, targets in zip(*(rows.split([3, 9, 20]) for rows in make_rows(device=device))):
        loss = answer(F.mse_loss(model(inputs), targets), len(inputs), 32)
        if problem := unfit(loss, ()):
            return problem
        loss.backward()
    return gradients(model), mlp_reference()


@exercise(ranks=4)
def clip_stages(answer: Answer, device: torch.device) -> Outcome:
    whole = {name: gradient.to(device) for name, gradient in mlp_reference().items() if gradient is not None}
    found = {name: gradient * (int(name[0]) // 2 == dist.get_rank()) for name, gradient in whole.items()}
    answer([gradient for gradient in found.values() if gradient.any()], 0.5)
    for gradient in found.values():
        dist.all_reduce(gradient)
    norm = torch.cat([gradient.flatten() for gradient in whole.values()]).norm()
    return found, {name: gradient * 0.5 / norm for name, gradient in whole.items()}
