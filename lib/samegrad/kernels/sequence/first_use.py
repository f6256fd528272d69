"""A fused GPU kernel may first run on the user's own card, so it is held against the plain path before it is used."""

import warnings
from collections.abc import Callable

import torch

from samegrad.kernels._safety.closeness import relative_difference, tolerance, without_tf32
from samegrad.kernels.sequence.torch_internals import precise, without_dispatch_modes

Attention = Callable[..., torch.Tensor]  # of a query, a key, a value, the documents' lengths, a scale and a window
_LENGTHS = [5, 1, 70]


def agrees(name: str, fused: Attention, plain: Attention, device: torch.device, dtype: torch.dtype, width: int) -> bool:
    """Whether both give the same on random tensors. A card or a dtype that `fused` lacks is no reason for a warning."""

    def results(attend: Attention, grad: torch.Tensor, *inputs: torch.Tensor) -> list[torch.Tensor]:
        leaves = [each.detach().requires_grad_() for each in inputs]
        outputs = [attend(*leaves, _LENGTHS, 0.7 / width**0.5, window) for window in (None, 3)]
        return [*outputs, *torch.autograd.grad((torch.stack(outputs) * grad).sum(), leaves)]

    with (
        without_dispatch_modes(),
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autograd.graph.saved_tensors_hooks(torch.detach, torch.detach),  # hides it from activation checkpointing
        torch.autocast(device.type, enabled=False),
        without_tf32(),
    ):
        generator = torch.Generator().manual_seed(0)
        shapes = [(1, heads, sum(_LENGTHS), width) for heads in (4, 4, 2, 2)]
        tensors = [torch.randn(shape, generator=generator, device="cpu").to(device, dtype) for shape in shapes]
        try:
            found = results(fused, *tensors)
        except torch.OutOfMemoryError:  # which says nothing about the next call
            raise
        except RuntimeError:
            return False
        error = max(float(relative_difference(*pair)) for pair in zip(found, results(plain, *map(precise, tensors))))
        allowed = tolerance([dtype], device).other_shapes
    if error > allowed:
        message = f"torch's {name} is off by {error:.1e} for {dtype} on {device}, so it is not used."
        warnings.warn(message, stacklevel=2)
    return error <= allowed
