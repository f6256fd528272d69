"""Runs an unmodified transformers causal model on a shard of a packed stream, through its attention interface.

Our attention for the shard reaches each attention layer as a keyword. The model is also given an empty attention
mask, which `_make_mask` answers with an empty tensor whose last dimension is the sliding window, or 0. So each layer
has the window of the mask that its own forward would have built, and no mask takes any memory.
"""

from typing import Any

import torch
from torch import nn

from samegrad.kernels._common.autocast import without_weight_cache
from samegrad.kernels._common.groups import Group, size_of
from samegrad.kernels._common.torch_internals import is_a
from samegrad.kernels.sequence.blockwise import RingLayout
from samegrad.kernels.sequence.packing import Packed
from samegrad.kernels.sequence.ring import attend_around_ring
from samegrad.kernels.sequence.ulysses import attend_over_ranks

IMPLEMENTATION = "samegrad_packed"
# Arguments that a model hands down to its attention layers, and that do not change what those compute.
_ABOUT_OUTPUTS = ("output_hidden_states", "output_router_logits", "return_dict", "logits_to_keep")
_HARMLESS_OPTIONS = ("position_ids", "use_cache", "cache_position", "is_causal", *_ABOUT_OUTPUTS)


def unsupported(module: nn.Module, feature: str) -> NotImplementedError:
    return NotImplementedError(f"{type(module).__name__} has {feature}, which packed attention does not support.")


def transformers_model_in(model: nn.Module) -> Any:
    for module in model.modules():
        if is_a(module, "transformers.PreTrainedModel"):
            return module
    raise TypeError(f"Expected a transformers causal language model, not a {type(model).__name__}.")


def switch(core: Any) -> None:
    """From now on the model's attention is ours. An ordinary forward then uses sdpa."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register(IMPLEMENTATION, _attend)
    AttentionMaskInterface.register(IMPLEMENTATION, _make_mask)
    core.set_attn_implementation(IMPLEMENTATION)


@without_weight_cache()
def forward_shard(model: nn.Module, shard: Packed, group: Group) -> torch.Tensor:
    """The logits of a model that has been switched, for a whole stream or for shards that are known to fit together."""
    core, dropouts = transformers_model_in(model), []  # one for each call of an attention layer
    config = core.config.get_text_config()

    def attend(inputs: tuple[Any, Any, Any], scale: float | None, dropout: float, window: int | None) -> torch.Tensor:
        dropouts.append(dropout)
        if not shard.zigzag:
            return attend_over_ranks(inputs, shard.lengths, group, scale, window, dropout)
        sizes = [shard.input_ids.shape[1]] * size_of(group)
        return attend_around_ring(inputs, RingLayout(shard.lengths, sizes, True, True, window), group, scale)

    output = model(
        input_ids=shard.input_ids,
        position_ids=shard.position_ids,
        attention_mask=shard.input_ids.new_ones((1, 0)),
        use_cache=False,
        samegrad_attend=attend,
        **{"output_router_logits": False} if getattr(config, "output_router_logits", False) else {},
    )
    if len(dropouts) < config.num_hidden_layers:
        raise unsupported(core, "layers that mix tokens outside the attention interface")
    if shard.zigzag and any(dropouts):  # raised only now, because FSDP2 does not recover from a broken forward
        raise NotImplementedError(
            f"{type(core).__name__} drops attention weights (p={max(dropouts)}), which ring attention does not "
            "support. Set the model's attention dropout to 0, or use Ulysses."
        )
    return output.logits


def _make_mask(**arguments: Any) -> torch.Tensor | None:
    """What transformers calls to build a mask. Ordinary forwards get sdpa's."""
    from transformers import AttentionMaskInterface

    padding = arguments.get("attention_mask")
    if padding is None or padding.shape[-1] > 0:
        return AttentionMaskInterface()["sdpa"](**arguments)
    window = arguments.get("local_size")
    if arguments.get("use_vmap") or not _is_causal_within(arguments["mask_function"], window, padding.device):
        raise NotImplementedError(
            "The model's attention is not causal, or has a mask of its own, which packed attention does not support."
        )
    return torch.ones(1, 1, 0, window or 0, dtype=torch.bool, device=padding.device)


def _is_causal_within(mask_function: Any, window: int | None, device: torch.device) -> bool:
    """Ask the model's rule about the keys at the two edges of what one late query should see."""
    query = 1 << 24
    oldest = 0 if window is None else query - window + 1
    keys, zero = [max(oldest - 1, 0), oldest, query, query + 1], torch.zeros((), dtype=torch.int64, device=device)
    seen = mask_function(zero, zero, zero + query, zero.new_tensor(keys))
    return seen.tolist() == [oldest <= key <= query for key in keys]


def _attend(
    module: nn.Module, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, attention_mask: Any, **options: Any
) -> tuple[torch.Tensor, None]:
    """What transformers calls in each attention layer. Ordinary forwards get sdpa."""
    attend = options.pop("samegrad_attend", None)
    mask_is_ours = attention_mask is not None and attention_mask.ndim == 4 and attention_mask.numel() == 0
    if attend is None and not mask_is_ours:
        from transformers import AttentionInterface

        return AttentionInterface()["sdpa"](module, query, key, value, attention_mask, **options)
    if attend is None or not mask_is_ours:
        raise unsupported(module, "a mask of its own, or drops the arguments that describe the documents")
    if not getattr(module, "is_causal", True) or options.get("is_causal") is False:
        raise unsupported(module, "attention that is not causal")
    window = attention_mask.shape[-1] or None
    if options.pop("sliding_window", None) not in (None, 0, window):
        raise unsupported(module, "a sliding window that is not its mask's")
    scale, dropout = options.pop("scaling", None), options.pop("dropout", 0.0)
    for name, option in options.items():
        if name not in _HARMLESS_OPTIONS and option is not None and option is not False:
            raise unsupported(module, f"the attention option {name}")
    return attend((query, key, value), scale, dropout, window).transpose(1, 2).contiguous(), None
