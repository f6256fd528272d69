"""`compare`: is this the gradient that one process would have computed?"""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist

from samegrad.agreement import collect
from samegrad.agreement.collect import Gradients, Side
from samegrad.agreement.diagnose import diagnose
from samegrad.agreement.measure import distance, measure
from samegrad.agreement.precision import PRECISIONS, coarsest
from samegrad.agreement.report import Finding, Report


def compare(
    actual: Side | Sequence[Side],
    reference: Side,
    *,
    tolerance: float | None = None,
    dtype: torch.dtype | None = None,
    world_size: int | None = None,
) -> Report:
    """Hold `actual` against `reference`. Each is a module (its `.grad`s) or a `{name: gradient}` mapping.

    `actual` may also be a list with one entry a rank, which shows replicas that disagree. Given a single side
    with DTensors, this gathers them, so every rank must call it.

    `tolerance` is the relative L2 error allowed for each parameter. It follows `dtype`, the precision of the
    computation, by default the coarsest among the gradients. Give `dtype` when the step ran under autocast,
    whose gradients are float32. `world_size` only helps to say what a factor matches.
    """
    if tolerance is not None and not 0 <= tolerance < 1:
        raise ValueError(f"tolerance must be at least 0 and below 1, not {tolerance!r}.")
    if dtype is not None and dtype not in PRECISIONS:
        raise ValueError(f"dtype must be one of {', '.join(map(str, PRECISIONS))}, not {dtype!r}.")
    if isinstance(actual, list | tuple):
        sides, ranks, size = list(actual), list(range(len(actual))), len(actual)
    elif dist.is_available() and dist.is_initialized():
        sides, ranks, size = [actual], [dist.get_rank()], dist.get_world_size()
    else:
        sides, ranks, size = [actual], [0], 1
    replicas = [collect.gradients_of(side, "actual") for side in sides]
    expected = collect.gradients_of(reference, "reference")
    dtype = dtype or coarsest({g.dtype for side in [expected, *replicas] for g in side.values() if g is not None})
    tolerance = PRECISIONS[dtype].tolerance if tolerance is None else tolerance

    obstacles = _obstacles(replicas, expected, ranks)
    unfit = {name for finding in obstacles for name in finding.parameters}
    results = []
    for name in expected if replicas else ():
        gradients = [replica.get(name) for replica in replicas]
        if name not in unfit and any(gradient is not None for gradient in [expected[name], *gradients]):
            results.append(measure(name, collect.whole(name, gradients), collect.whole(name, [expected[name]])[0]))
    if obstacles and not results:
        return Report(obstacles, dtype, tolerance, ranks)
    findings, verdicts = diagnose(results, PRECISIONS[dtype], tolerance, ranks, world_size or size)
    if findings and (moved := _different_weights(sides, reference, tolerance)):
        message = "The two sides have different weights, so their gradients need not agree. Start both alike."
        findings = [Finding("setup", moved, ranks, None, message)]
    return Report(obstacles + findings, dtype, tolerance, ranks, {r.name: r for r in results}, verdicts)


def _obstacles(replicas: list[Gradients], expected: Gradients, ranks: list[int]) -> list[Finding]:
    """Names and shapes that do not line up."""
    if not replicas:
        return [Finding("setup", [], [], None, "Nothing to compare: the list of ranks is empty.")]
    names = list(dict.fromkeys(name for replica in replicas for name in replica))
    if names and expected and not set(names) & set(expected):
        message = f"The two sides share no name: {names[0]!r} against the reference's {next(iter(expected))!r}."
        return [Finding("setup", [*names, *expected], ranks, None, message)]

    findings = []
    if strangers := [n for n in names if n not in expected and any(r.get(n) is not None for r in replicas)]:
        findings.append(Finding("setup", strangers, ranks, None, "The reference has no parameters of these names."))
    for name, gradient in expected.items():
        shapes = [(rank, list(g.shape)) for rank, r in zip(ranks, replicas) if (g := r.get(name)) is not None]
        wanted = list(gradient.shape) if gradient is not None else shapes[0][1] if shapes else []
        if odd := {rank: shape for rank, shape in shapes if shape != wanted}:
            message = f"The shapes differ: {next(iter(odd.values()))} against {wanted}. Is it a shard?"
            findings.append(Finding("setup", [name], list(odd), None, message))
    return findings


def _different_weights(sides: list[Side], reference: Side, tolerance: float) -> list[str]:
    expected, moved = collect.weights_of(reference), []
    for name, weight in (item for side in sides for item in collect.weights_of(side).items()):
        target = expected.get(name)
        if weight is not None and target is not None and weight.shape == target.shape:
            gap = distance(weight, target)
            if math.isfinite(gap) and gap > tolerance * distance(target, target, 0.0):
                moved.append(name)
    return list(dict.fromkeys(moved))
