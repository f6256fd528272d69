"""How far apart rounding alone can put two results."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from samegrad.kernels._common.graph import nodes_behind
from samegrad.kernels._common.torch_internals import dtypes_made_by


class Tolerance(NamedTuple):
    """The largest relative errors that count as rounding."""

    same_shapes: float  # between outputs of the same kernels on the same shapes
    replayed: float  # between a forward without a graph and one with, which may use other kernels
    other_shapes: float  # between outputs whose sums were taken in another order
    gradients: float


_FLOAT64 = Tolerance(1e-10, 1e-9, 1e-9, 1e-8)
_FLOAT32 = Tolerance(2e-5, 1e-4, 1e-4, 1e-3)
_TF32 = Tolerance(2e-3, 5e-3, 5e-3, 5e-2)
_FLOAT16 = Tolerance(4e-3, 2e-2, 2e-2, 1e-1)
_BFLOAT16 = Tolerance(2e-2, 2e-2, 5e-2, 2e-1)  # and whatever is coarser
_BY_DTYPE = {torch.float64: _FLOAT64, torch.float32: _FLOAT32, torch.float16: _FLOAT16}


def tolerance(dtypes: Iterable[torch.dtype], device: torch.device) -> Tolerance:
    """For the coarsest of the dtypes that a computation used on `device`, under torch's present TF32 settings."""
    rows = [_BY_DTYPE.get(each.to_real(), _BFLOAT16) for each in dtypes if each.is_floating_point or each.is_complex]
    if _FLOAT32 in rows:
        settings = {backend.fp32_precision for backend in _backends(convolutions=device.type != "cpu")}
        rows += [row for name, row in (("tf32", _TF32), ("bf16", _BFLOAT16)) if name in settings]
    return max(rows, default=_FLOAT64)


def tolerance_behind(outputs: Sequence[torch.Tensor]) -> Tolerance:
    """For the coarsest dtype in the outputs' graph."""
    dtypes = {output.dtype for output in outputs}
    for node in nodes_behind(outputs):
        is_compiled = node.name().startswith("CompiledFunction")  # it hides its dtypes
        dtypes |= {torch.float16} if is_compiled else dtypes_made_by(node)
    return tolerance(dtypes, outputs[0].device)


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Inside the block, products of float32 tensors keep all their digits."""
    saved = [(backend, backend.fp32_precision) for backend in _backends(convolutions=torch.cuda.is_initialized())]
    if all(setting in ("ieee", "none") for _, setting in saved):
        yield
        return
    # torch has an old and a new interface to these settings, and raises if it finds them at odds.
    old_setting = "highest"
    with contextlib.suppress(RuntimeError):
        old_setting = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    for backend, _ in saved:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(old_setting)
        for backend, setting in saved:
            backend.fp32_precision = "none"  # if it inherited its setting, it goes on doing so
            if backend.fp32_precision != setting:
                backend.fp32_precision = setting


def _backends(convolutions: bool) -> list[Any]:
    backends: Any = torch.backends
    return [backends.cuda.matmul, backends.mkldnn.matmul] + [backends.cudnn.conv, backends.cudnn.rnn] * convolutions


@torch.no_grad()
def relative_difference(found: torch.Tensor, expected: torch.Tensor) -> torch.Tensor:
    """The largest error of any row, relative to that row's norm, or to a typical row's if that is larger.

    It is infinite for other shapes. It stays on the device, so that nobody waits for it yet. Values that overflowed
    count as zero, because a GradScaler must get the chance to skip such a step.
    """
    if found.shape != expected.shape or found.numel() == 0:
        return torch.tensor(0.0 if found.shape == expected.shape else torch.inf, device=found.device)
    precise, rows = torch.promote_types(expected.dtype, torch.float32), len(found) if found.ndim else 1
    found, expected = (each.to(precise).reshape(rows, -1).nan_to_num(0, 0, 0) for each in (found, expected))
    errors, norms = (found - expected).norm(dim=1), expected.norm(dim=1)
    return (errors / norms.clamp(min=norms.mean() + torch.finfo(precise).tiny)).max().float()
