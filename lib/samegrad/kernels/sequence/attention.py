"""Attention within the documents of a packed stream: the check of a call, and one process's part in linear memory."""

import functools
import numbers
import warnings
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F

from samegrad.kernels._common.autocast import as_autocast_would, autocast_dtype
from samegrad.kernels._common.exchange import one_verdict
from samegrad.kernels._common.groups import Group
from samegrad.kernels._safety.closeness import relative_difference, tolerance, without_tf32
from samegrad.kernels.sequence.torch_internals import precise, variable_length_attention, without_dispatch_modes

Inputs = Sequence[torch.Tensor]  # a query, a key and a value
HEADS, TOKENS = 1, 2  # dimensions of a query, a key or a value: (1, heads, tokens, width)
_QUERIES_AT_A_TIME = 512  # under a sliding window
VARIABLE_LENGTH = {"cuda": variable_length_attention}
Attention = Callable[[Inputs, list[int], float | None, int | None], torch.Tensor]  # with lengths, scale and window
_LENGTHS = [5, 1, 70]


def check_call(
    tensors: Inputs, lengths: list[int], group: Group, window: int | None, options: object, causal: bool = True
) -> list[int]:
    """Raise a ValueError on all ranks unless they hold shards of one stream. Returns each rank's number of tokens."""
    query, key, value = tensors
    with one_verdict(group) as call:
        shapes = ", ".join(str(tuple(each.shape)) for each in tensors)
        if any(each.ndim != 4 or 0 in (len(each), each.shape[HEADS], each.shape[-1]) for each in tensors):
            raise ValueError(f"The query, key and value must each be (1, heads, tokens, width). Got {shapes}.")
        if key.shape[:3] != value.shape[:3] or (len(key), *key.shape[TOKENS:]) != (len(query), *query.shape[TOKENS:]):
            raise ValueError(f"The key must have the query's tokens and width, and the value's heads. Got {shapes}.")
        if query.shape[HEADS] % key.shape[HEADS]:
            raise ValueError(f"{query.shape[HEADS]} query heads cannot share {key.shape[HEADS]} key-value heads.")
        kinds = [f"{autocast_dtype(each)} on {each.device}" for each in tensors]
        if len(set(kinds)) > 1 or not query.is_floating_point():
            raise ValueError(f"The query, key and value must share a floating dtype and a device. Got {kinds}.")
        if not all(isinstance(length, numbers.Integral) and length >= 0 for length in lengths):
            raise ValueError(f"lengths must be a list of whole numbers of at least 0, not {lengths!r:.60}.")
        if window is not None and (not isinstance(window, int) or window < 1 or not causal):
            raise ValueError(f"window must be None or, in causal attention, a positive whole number, not {window!r}.")
        layout = [(each.shape[:TOKENS], each.shape[-1], autocast_dtype(each)) for each in tensors]
        call.alike(
            [layout, list(map(int, lengths)), window, bool(causal), options],
            "All ranks must pass the same lengths and options, and tensors of one kind. Only in a ring may their "
            "numbers of tokens differ.",
        )
        backwards = call.share(torch.is_grad_enabled() and any(each.requires_grad for each in tensors))
        shard_sizes = call.share(query.shape[TOKENS])
    if len(set(backwards)) > 1:
        raise ValueError(f"The tensors need no gradient on rank {backwards.index(False)}, but they do on others.")
    if sum(shard_sizes) != sum(lengths):
        raise ValueError(f"The ranks hold {shard_sizes} tokens, but the lengths add up to {sum(lengths)}.")
    return shard_sizes


def packed_attention(
    inputs: Inputs, lengths: list[int], scale: float | None, window: int | None, dropout: float = 0.0
) -> torch.Tensor:
    """All documents in one fused call, where there is one that fits. See `ulysses_attention`."""
    inputs = [as_autocast_would(each) for each in inputs]
    kinds = {(each.device, each.dtype, each.shape[-1]) for each in inputs}
    fits_kernel = len(kinds) == len(inputs[0]) == 1 and any(lengths) and not dropout and (scale is None or scale > 0)
    fused = VARIABLE_LENGTH.get(inputs[0].device.type)
    if fits_kernel and fused and agrees("variable-length attention", fused, _attend_by_document, *kinds.pop()):
        return fused(inputs, lengths, scale, window)
    return _attend_by_document(inputs, lengths, scale, window, dropout)


def _attend_by_document(
    inputs: Inputs, lengths: list[int], scale: float | None, window: int | None, dropout: float = 0.0
) -> torch.Tensor:
    """One document at a time, so that no mask between documents is needed."""
    # sdpa's own enable_gqa may fall back to a kernel with quadratic memory.
    query, key, value = (repeat_heads(each, inputs[0].shape[HEADS]) for each in inputs)
    sdpa = functools.partial(F.scaled_dot_product_attention, dropout_p=dropout, scale=scale)
    window = min(window or max(lengths), max(lengths))
    # In this additive mask, row i sees the columns from i to i + window - 1. The last of them is its own key.
    most = min(max(lengths) - window, _QUERIES_AT_A_TIME)
    hidden = query.new_full((most, window + most), -torch.inf)
    band, outputs = hidden.tril(-1) + hidden.triu(window), []
    for q, k, v in zip(*(each.split(lengths, dim=TOKENS) for each in (query, key, value))):
        # The first `window` tokens see all that came before them.
        outputs.append(sdpa(q[:, :, :window], k[:, :, :window], v[:, :, :window], is_causal=True))
        # Each later block of queries needs only its own keys, and the window - 1 keys before them.
        for start in range(window, q.shape[TOKENS], _QUERIES_AT_A_TIME):
            stop = min(start + _QUERIES_AT_A_TIME, q.shape[TOKENS])
            seen, mask = slice(start - window + 1, stop), band[: stop - start, : stop - start + window - 1]
            outputs.append(sdpa(q[:, :, start:stop], k[:, :, seen], v[:, :, seen], mask))
    return torch.cat(outputs, dim=TOKENS)


def repeat_heads(tensor: torch.Tensor, heads: int) -> torch.Tensor:
    """Give each of `heads` query heads its own copy of the key or value head that it shares, if it shares one."""
    return tensor if tensor.shape[HEADS] == heads else tensor.repeat_interleave(heads // tensor.shape[HEADS], HEADS)


@functools.cache
def agrees(name: str, fused: Attention, plain: Attention, device: torch.device, dtype: torch.dtype, width: int) -> bool:
    """Whether both give the same on random tensors, since a fused kernel may first run on the user's own card."""

    def results(attend: Attention, grad: torch.Tensor, *inputs: torch.Tensor) -> list[torch.Tensor]:
        leaves = [each.detach().requires_grad_() for each in inputs]
        outputs = [attend(leaves, _LENGTHS, 0.7 / width**0.5, window) for window in (None, 3)]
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
        except RuntimeError:  # a card or a dtype that the kernel lacks is no reason for a warning
            return False
        error = max(float(relative_difference(*pair)) for pair in zip(found, results(plain, *map(precise, tensors))))
        allowed = tolerance([dtype], device).other_shapes
    if error > allowed:
        message = f"torch's {name} is off by {error:.1e} for {dtype} on {device}, so it is not used."
        warnings.warn(message, stacklevel=2)
    return error <= allowed
