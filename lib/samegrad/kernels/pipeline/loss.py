"""Turns each microbatch's loss into a sum over its rows, so that the microbatches add up to the whole batch.

A mean of means is the whole batch's mean only if each is weighted by its count. Cross-entropy, for one, divides by the
targets that it does not ignore, and only its graph knows which those are. So the counts are read from the last few
nodes of the loss's graph, and a trial looks for what those do not show.
"""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from samegrad.kernels._common.exchange import Verdict
from samegrad.kernels._common.graph import has_reentrant_checkpoint, nodes_behind
from samegrad.kernels._safety.trial import Outcome, Trial, gradients_of
from samegrad.kernels.pipeline.torch_internals import LossFunction, saved
from samegrad.kernels.pipeline.trial import axis_of_rows

Number = float | torch.Tensor  # tensors stay on the device until the step has ended
_IGNORE, _MEAN, _SUM = -100, 1, 2  # torch's default `ignore_index`, and its codes for two reductions
_EPSILON_IN_A_DIVISOR = 1e-5  # the relative error that one may cause
_LINEAR = ("Add", "Sub", "Neg", "Mul", "Div", "Sum", "ToCopy", "View", "Squeeze", "Clone", "NanToNum")
_UNEQUAL = (
    "The microbatches have different numbers of targets, or loss_fn divides each by another number, so their losses "
    "do not add up to the whole batch's. Let loss_fn give a plain sum, and pass count= to step()."
)


class _Term(NamedTuple):
    """One term of a loss: a sum, divided by `divisor`, and by `size` if one of torch's own means took it."""

    divisor: Number
    size: Number | None = None
    counts_targets: bool = False
    is_opaque: bool = False  # such as a fused loss, which is taken for a mean over the rows
    is_off: bool = False  # its coefficient is 0


class Means:
    """The microbatches of one step. A row counts as `per_row` where the loss has none of torch's means."""

    def __init__(self, per_row: int) -> None:
        self.per_row, self.whole_count, self._tolerance = per_row, 0.0, 1e-5
        self._microbatches: list[tuple[Number, list[Number]]] = []  # the count, and all that must be proportional to it

    def as_sum(self, loss: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        """The microbatch's mean times its count."""
        size, divisors = _read_divisors(loss, target)
        count = len(target) * self.per_row if size is None else size
        self._microbatches.append((count, divisors))
        self._tolerance = max(self._tolerance, 4 * torch.finfo(loss.dtype).eps)
        total = loss.double() * count  # of no targets the mean is NaN, and the sum 0
        return total.where(torch.as_tensor(count != 0), 0.0) if torch.is_tensor(count) or count == 0 else total

    def check(self, verdict: Verdict) -> None:
        """The verdict sets `whole_count`, or raises if no weight for each microbatch gives the whole batch's mean."""
        marks = []  # numbers that are the same for means that fit together
        for count, divisors in self._microbatches:
            if float(count):
                marks.append(sum(math.log(abs(float(each)) / float(count) or 1e-300) for each in divisors))
            elif any(map(float, divisors)):  # one term of the loss has nothing to average, and another has
                raise ValueError(_UNEQUAL)

        def judge(by_rank: list[Any]) -> None:
            totals, least, greatest, tolerances = zip(*by_rank)
            if max(greatest) - min(least) > max(tolerances):
                raise ValueError(_UNEQUAL)
            self.whole_count = sum(totals)

        total = sum(float(count) for count, _ in self._microbatches)
        verdict.judge((total, min(marks, default=math.inf), max(marks, default=-math.inf), self._tolerance), judge)


def try_loss(
    loss_fn: LossFunction, output: torch.Tensor, target: torch.Tensor, all_targets: torch.Tensor, is_mean: bool
) -> bool:
    """Raise a ValueError unless the loss is a mean (or a sum) over rows. False if these rows had no gradient.

    Half of a microbatch's rows must get the same gradient beside other outputs, and beside any of `all_targets`.
    """
    axis, half = axis_of_rows(output, len(target)), max(len(target) // 2, 1)
    output, target = output.detach().narrow(axis, 0, output.shape[axis] * half // len(target)), target[:half]

    def gradient(outputs: list[torch.Tensor], targets: list[torch.Tensor]) -> tuple[torch.Tensor, torch.Tensor, bool]:
        leaf, joined = output.clone().requires_grad_(), torch.cat([target, *(each.to(target) for each in targets)])
        loss = loss_fn(torch.cat([leaf, *outputs], axis), joined)
        divisors = [float(each) for each in _read_divisors(loss, joined)[1]] if is_mean else []
        has_weights = is_mean and any(each.ndim for node in nodes_behind([loss]) for each in _constants_of(node))
        if has_reentrant_checkpoint(loss):
            found = gradients_of([loss], [torch.ones_like(loss)]).get(leaf, torch.zeros_like(leaf))
        else:  # this leaves alone whatever else the loss reaches, such as a stage's graph
            [found] = torch.autograd.grad(loss, leaf, materialize_grads=True)
        return found, torch.tensor(divisors or [1], dtype=torch.float64), has_weights

    with Trial(getattr(loss_fn, "modules", list)(), [output.device], keep_autocast=True) as trial:
        doubled, beside = trial.run(gradient, [output], [target]), trial.run(gradient, [output / 2], [target])
        if doubled is None or beside is None:
            raise ValueError(f"loss_fn could not be tried on {2 * half} rows ({trial.finding.cause}).")
        (expected, divisors, has_weights), tolerance = doubled, trial.tolerance.other_shapes
        has_gradient = bool(expected.nan_to_num().any())
        cause = (
            "loss_fn is not a mean or a sum over rows, so microbatches would change its gradient. Or it has state that "
            "a trial cannot replay: a count of its calls, or a random generator that is not its attribute."
        )
        trial.expect_close(beside[0], expected, tolerance, cause)
        # A loss that takes only whole microbatches has no other size to disagree with.
        if (alone := trial.run(gradient, [], [])) and not trial.is_random:
            cause = "Without count=, loss_fn must give a mean over the microbatch. With count=, it must give a sum."
            factor, allowed = (2, max(tolerance, _EPSILON_IN_A_DIVISOR)) if is_mean else (1, tolerance)
            trial.expect_close(expected * factor, alone[0], allowed, cause)
        for stop in range(2 * half, len(all_targets) + half, half) if has_gradient else ():
            beside = trial.run(gradient, [output], [all_targets[:stop][-half:]])
            # If the terms were divided by counts that are not in proportion, that is left to `Means`.
            if beside and len(beside[1]) == len(divisors) and (ratios := beside[1] / divisors).allclose(ratios[0]):
                trial.expect_close(beside[0] * float(ratios[0]), expected, tolerance, _UNEQUAL)
    if trial.finding.outcome == Outcome.DIFFERENT:
        raise ValueError(trial.finding.cause)
    if has_weights and len(all_targets) == 1:
        raise ValueError("One row cannot show how loss_fn weighs rows. Let it give a plain sum, and pass count=.")
    return has_gradient


def form_of(loss: torch.Tensor, output: torch.Tensor, is_mean: bool) -> list[object]:
    """The operations between a stage's output and the loss, with their numbers. A trial stands while these stay.

    A mean with weights never has the same form again, since no graph shows whether they were divided by their total.
    """
    form: list[object] = [is_mean]
    for node in nodes_behind([loss], stop=output.grad_fn):
        constants = list(_constants_of(node))
        form += [node.name(), *(float(each) for each in constants if each.is_cpu and each.ndim == 0)]
        form += [object() for each in constants if is_mean and each.ndim]
    return form


def _constants_of(node: Any) -> Iterator[torch.Tensor]:
    for name in ("self", "other") if node.name().startswith(("Mul", "Div")) else ("weight", "pos_weight"):
        value = saved(node, name)
        if isinstance(value, int | float) or (isinstance(value, torch.Tensor) and not value.requires_grad):
            yield torch.as_tensor(value)


def _read_divisors(loss: torch.Tensor, target: torch.Tensor) -> tuple[Number | None, list[Number]]:
    """The count of the loss's mean, if it has one of torch's, and what each of its terms was divided by."""
    terms = list(_terms(loss.grad_fn, 1.0, summed=False))
    terms = [term for term in terms if not term.is_off] or terms
    means = sorted((term for term in terms if term.size is not None), key=lambda term: not term.counts_targets)
    sizes = [term.size if term.size is not None else len(target) if term.is_opaque else 1 for term in terms]
    divisors = [term.divisor * size for term, size in zip(terms, sizes)]
    is_counted = any(term.counts_targets for term in means)
    if any(term.is_opaque for term in terms) and not is_counted and target.dtype == torch.int64:
        divisors.append((target != _IGNORE).sum() / target.numel() * len(target))  # a fused loss hides its count
    return means[0].size if means else None, divisors


def _terms(node: Any, divisor: Number, summed: bool) -> Iterator[_Term]:
    """`summed` says that the walk has passed a sum, below which only common factors still matter."""
    if node is None or (hasattr(node, "variable") and not summed):  # a constant, or a learned offset
        return
    kind = node.name().partition("Backward")[0]
    if kind in _LINEAR and not (summed and kind in ("Add", "Sub")):
        sources, is_off = [source for source, _ in node.next_functions], False
        if kind in ("Mul", "Div") and (len(sources) == 1 or None in sources):
            factor = saved(node, "other" if sources[0] is not None else "self")
            if factor is not None and torch.as_tensor(factor).numel() == 1:
                factor = torch.as_tensor(factor, dtype=torch.float64).reshape(())
                divisor = divisor * factor if kind == "Div" else divisor / factor.where(factor != 0, 1.0)
                is_off = factor.is_cpu and not factor
        for source in sources:
            for term in _terms(source, divisor, summed or kind == "Sum"):
                yield term._replace(is_off=term.is_off or is_off)
    elif kind == "Mean" and not summed:
        yield _Term(divisor, saved(node, "self_sym_numel"))
    elif saved(node, "reduction") == _MEAN and not summed:
        targets = saved(node, "total_weight")
        yield _Term(divisor, saved(node, "self").numel() if targets is None else targets.double(), targets is not None)
    else:
        yield _Term(divisor, is_opaque=not summed and saved(node, "reduction") != _SUM)
