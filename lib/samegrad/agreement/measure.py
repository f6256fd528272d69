"""The numbers: how far each rank's gradient is from the reference, and the replicas from one another."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch

_BLOCK = 1 << 17  # elements widened to float64 at a time
_QUICK_BLOCK = 1 << 19  # and in float32


@dataclass(frozen=True)
class Measurement:
    """One rank's gradient `a` against the reference `r`. A ratio with a zero denominator is NaN or infinite."""

    error: float  # |a - r| / |r|
    cosine: float
    factor: float  # the f that makes |a - f r| least
    residual: float  # |a - f r| / |a|: what that factor does not explain
    norm: float


@dataclass(frozen=True)
class ParameterResult:
    name: str
    numel: int
    reference_norm: float
    ranks: list[Measurement]
    spread: float  # the largest distance of a replica from the first, relative to the largest norm
    pooled: Measurement | None  # of the replicas' mean, where they differ


def _ratio(top: float, bottom: float) -> float:
    return top / bottom if bottom else math.inf if top > 0 else math.nan


def _blocks(*tensors: torch.Tensor, dtype: torch.dtype = torch.float64) -> Iterator[list[torch.Tensor]]:
    size = _BLOCK if dtype == torch.float64 else _QUICK_BLOCK
    flat = [(torch.view_as_real(t.resolve_conj()) if t.is_complex() else t).reshape(-1) for t in tensors]
    for start in range(0, len(flat[0]), size):
        yield [each[start : start + size].to(flat[0].device, dtype) for each in flat]


def distance(a: torch.Tensor, b: torch.Tensor, factor: float = 1.0) -> float:
    if factor == 1 and (a.device, a.dtype) == (b.device, b.dtype) and torch.equal(a, b):
        return 0.0
    return math.hypot(*(float(torch.sub(x, y, alpha=factor).norm()) for x, y in _blocks(a, b)))


def _nearly_equal(actual: torch.Tensor, reference: torch.Tensor) -> tuple[Measurement, float] | None:
    """The usual case, in one float32 pass. Close numbers subtract exactly, so sums over the gap lose nothing.

    None where that does not hold: a large error, a gap that is nearly a multiple, or squares beyond float32's range.
    """
    if actual.numel() < 1 << 14 or max(actual.dtype.to_real().itemsize, reference.dtype.to_real().itemsize) > 4:
        return None
    terms, scratch = [], actual.new_empty(min(actual.numel() * 2, _QUICK_BLOCK), dtype=torch.float32)
    for a, r in _blocks(actual, reference, dtype=torch.float32):
        gap = torch.sub(a, r, out=scratch[: len(a)])
        terms += [gap.dot(gap), gap.dot(r), r.dot(r)]
    gaps, along, rr = torch.stack(terms).view(-1, 3).double().sum(dim=0).tolist()
    if gaps == 0 and 1e-25 < rr < math.inf and distance(actual, reference) == 0:
        return Measurement(0.0, 1.0, 1.0, 0.0, math.sqrt(rr)), math.sqrt(rr)
    if not (1e-25 < gaps < 1e-2 * rr < math.inf and along**2 < 0.9 * gaps * rr):
        return None
    norm, size = math.sqrt(rr + 2 * along + gaps), math.sqrt(rr)
    residual = math.sqrt(gaps - along**2 / rr) / norm
    return Measurement(math.sqrt(gaps) / size, (rr + along) / norm / size, 1 + along / rr, residual, norm), size


def _against(actual: torch.Tensor, reference: torch.Tensor) -> tuple[Measurement, float]:
    if found := _nearly_equal(actual, reference):
        return found
    sums = torch.zeros(4, dtype=torch.float64, device=actual.device)
    for a, r in _blocks(actual, reference):
        gap = a - r
        sums += torch.stack([a @ a, r @ r, a @ r, gap @ gap])
    aa, rr, ar, gaps = sums.tolist()
    norm, size, error = math.sqrt(aa), math.sqrt(rr), math.sqrt(gaps)
    factor = ar / rr if rr else math.nan
    # Not derived from the sums: that subtraction would lose half the digits.
    residual = distance(actual, reference, factor) if error and math.isfinite(factor) else error
    cosine = ar / norm / size if norm and size else math.nan
    return Measurement(_ratio(error, size) if error else 0.0, cosine, factor, _ratio(residual, norm), norm), size


def measure(name: str, actual: list[torch.Tensor | None], reference: torch.Tensor | None) -> ParameterResult:
    """An absent gradient counts as zeros. At least one must be present."""
    like = next(tensor for tensor in [reference, *actual] if tensor is not None)
    zeros = like.new_zeros(()).expand(like.shape)
    replicas = [zeros if tensor is None else tensor for tensor in actual]
    target = zeros if reference is None else reference
    first, reference_norm = _against(replicas[0], target)
    gaps = [distance(replica, replicas[0]) for replica in replicas[1:]]
    ranks = [first, *(_against(replica, target)[0] if gap else first for replica, gap in zip(replicas[1:], gaps))]
    if not any(gaps):
        return ParameterResult(name, like.numel(), reference_norm, ranks, 0.0, None)
    wide = torch.promote_types(like.dtype, torch.float64)
    mean = sum((replica.to(like.device, wide) for replica in replicas), zeros) / len(replicas)
    spread = _ratio(max(gaps), max(rank.norm for rank in ranks))
    return ParameterResult(name, like.numel(), reference_norm, ranks, spread, _against(mean, target)[0])
