"""A transformers Llama as a list of layers, for `Pipeline`."""

from typing import Any

import torch
from torch import nn

from samegrad.kernels.pipeline.trial import LayerTrial, passes_of
from samegrad.kernels.weights.adapters import has_activated_lora

_FAMILIES = ("llama", "mistral", "qwen2", "qwen3")


class _Block(nn.Module):
    """Only hidden states travel between stages, so each block works out its positions and its mask again."""

    def __init__(self, layer: nn.Module, rotary: nn.Module, is_eager: bool, window: int | None) -> None:
        super().__init__()
        self.layer, self.rotary, self.is_eager, self.window = layer, rotary, is_eager, window

    def forward(self, hidden: torch.Tensor) -> torch.Tensor:
        length = hidden.shape[1]
        window = min(self.window or length, length)
        mask = None
        if self.is_eager or window < length:  # without a mask sdpa is causal, but eager attention sees the future
            hide_all = hidden.new_full((1, 1, length, length), torch.finfo(hidden.dtype).min)
            mask = hide_all.triu(1) + hide_all.tril(-window)
        angles = self.rotary(hidden, torch.arange(length, device=hidden.device)[None])
        return self.layer(hidden, attention_mask=mask, position_embeddings=angles)


def llama_layers(model: Any) -> list[nn.Module]:
    """The layers of a transformers causal language model, tried once against its own forward.

    Args:
        model: A Llama, Mistral, Qwen 2 or Qwen 3 with sdpa or eager attention. peft may wrap it.

    Returns:
        One layer for each block. The embedding joins the first and the head the last, so together they turn token
        ids, (rows, length), into logits. They take no mask: pad on the right, and give each document its own row.

    Raises:
        TypeError: For a model of another family.
        ValueError: For another kind of attention, or if the model's own forward gives other logits.
    """
    core = model.get_base_model() if hasattr(model, "get_base_model") else model
    config: Any = getattr(core, "config", None)
    if getattr(config, "model_type", None) not in _FAMILIES or not hasattr(core, "lm_head"):
        families = ", ".join(_FAMILIES)
        raise TypeError(f"Expected a causal language model of type {families}, not a {type(model).__name__}.")
    attention = config._attn_implementation
    if attention not in ("sdpa", "eager"):
        raise ValueError(f"llama_layers needs sdpa or eager attention, not {attention}.")
    if has_activated_lora(core):
        raise ValueError("An activated LoRA needs the token ids in every layer, and only hidden states travel.")

    body = core.model
    layers: list[nn.Module] = [
        _Block(layer, body.rotary_emb, attention == "eager", _window_of(config, index))
        for index, layer in enumerate(body.layers[: config.num_hidden_layers])
    ]
    layers[0] = nn.Sequential(body.embed_tokens, layers[0])
    layers[-1] = nn.Sequential(layers[-1], body.norm, core.lm_head)

    if core.device.type != "meta":
        tokens = torch.linspace(0, config.vocab_size - 1, 8, dtype=torch.float64).long().view(2, 4)
        trial = LayerTrial(model, layers, core.device, own_forward=True, independent_rows=True)
        trial.check([tokens], together=False)
        passes_of(model, layers).append(not trial.graphs)  # if a term was kept, the step must see who takes it
    return layers


def _window_of(config: Any, index: int) -> int | None:
    """Mistral has its sliding window in every layer, and Qwen in those that `layer_types` marks."""
    if config.model_type == "llama":
        return None
    slides = config.model_type == "mistral" or config.layer_types[index] == "sliding_attention"
    return config.sliding_window if slides else None
