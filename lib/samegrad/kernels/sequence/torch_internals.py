"""torch's fused attention, in the forms that the public `scaled_dot_product_attention` does not offer.

Each `attend` gives the output and each query's log-sum-exp. Each `differentiate` takes those over *all* keys, and gives
the gradients of the query, the key and the value. Tensors are (rows, heads, tokens, width).
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

aten = torch.ops.aten
without_dispatch_modes = _disable_current_modes  # such as fake tensors, or a counter of FLOPs


def precise(tensor: Tensor) -> Tensor:
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _tokens_first(*tensors: Tensor) -> list[Tensor]:
    """In the first one's dtype, and with the strides that the GPU kernels' backwards assume."""
    return [each.to(tensors[0].dtype).transpose(1, 2).contiguous().transpose(1, 2) for each in tensors]


class CpuAttention:
    def attend(self, inputs: Sequence[Tensor], causal: bool, scale: float) -> Sequence[Tensor]:
        return aten._scaled_dot_product_flash_attention_for_cpu(*map(precise, inputs), 0.0, causal, scale=scale)

    def differentiate(self, inputs: Sequence[Tensor], log_sum: Tensor, causal: bool, scale: float) -> Sequence[Tensor]:
        """`inputs` are the output's gradient, the query, the key, the value and the output."""
        backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
        return backward(*map(precise, inputs), log_sum, 0.0, causal, scale=scale)


class FlashAttention:
    """For 16-bit tensors, from Ampere on."""

    def attend(self, inputs: Sequence[Tensor], causal: bool, scale: float) -> Sequence[Tensor]:
        return aten._scaled_dot_product_flash_attention(*_tokens_first(*inputs), 0.0, causal, scale=scale)[:2]

    def differentiate(self, inputs: Sequence[Tensor], log_sum: Tensor, causal: bool, scale: float) -> Sequence[Tensor]:
        lengths, seed = (inputs[1].shape[2], inputs[2].shape[2]), log_sum.new_zeros(2, dtype=torch.int64)
        return aten._scaled_dot_product_flash_attention_backward(
            *_tokens_first(*inputs), log_sum.contiguous(), None, None, *lengths, 0.0, causal, seed, seed, scale=scale
        )


class EfficientAttention:
    """Also for float32, and for older cards. Its log-sum-exps are padded to a multiple of 32."""

    def attend(self, inputs: Sequence[Tensor], causal: bool, scale: float) -> Sequence[Tensor]:
        forward = aten._scaled_dot_product_efficient_attention
        output, log_sum, *_ = forward(*_tokens_first(*inputs), None, True, 0.0, causal, scale=scale)
        return output, log_sum[..., : output.shape[2]]

    def differentiate(self, inputs: Sequence[Tensor], log_sum: Tensor, causal: bool, scale: float) -> Sequence[Tensor]:
        *others, output = _tokens_first(*inputs)
        padded = F.pad(log_sum, (0, -log_sum.shape[-1] % 32), value=torch.inf).contiguous()
        seed, wanted = torch.zeros((), dtype=torch.int64, device="cpu"), [True, True, True, False]
        backward = aten._scaled_dot_product_efficient_attention_backward
        return backward(*others, None, output, padded, seed, seed, 0.0, wanted, causal, scale=scale)[:3]


FUSED: dict[str, list[Any]] = {"cpu": [CpuAttention()], "cuda": [FlashAttention(), EfficientAttention()]}


def variable_length_attention(
    inputs: Sequence[Tensor], lengths: list[int], scale: float | None, window: int | None
) -> Tensor:
    """Causal flash attention on all the documents of a stream in one call, with a backward."""
    borders = torch.tensor([0, *accumulate(filter(None, lengths))], dtype=torch.int32, device=inputs[0].device)
    inputs = [each[0].transpose(0, 1).contiguous() for each in inputs]  # (tokens, heads, width)
    band = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
    output, *_ = aten._flash_attention_forward(
        *inputs, borders, borders, max(lengths), max(lengths), 0.0, True, False, scale=scale, **band
    )
    return output.transpose(0, 1)[None]
