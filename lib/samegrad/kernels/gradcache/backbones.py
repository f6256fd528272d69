"""Text models that are known to ignore padding, and stand-ins for them.

An encoder is usually such a backbone with some pooling of the user's own, which may read the padding of any row.
With a stand-in for the backbone, running that code costs so little that it can be tried on every row at every step.
"""

import contextlib
import functools
import inspect
import re
from collections.abc import Callable, Iterable
from typing import Any
from unittest.mock import patch

import torch
from torch import nn

from samegrad.kernels._common.torch_internals import pytree
from samegrad.kernels._safety.trial import Outcome, Trial
from samegrad.kernels.gradcache.chunking import tensors_of
from samegrad.kernels.gradcache.encoder import Watched, encode, is_sentence_transformer

# transformers' model types whose tokens meet only in masked attention. FNet's and ConvBERT's, for example, do not.
_MODEL_TYPES = re.compile(
    "albert|bert|camembert|clip_text_model|deberta(-v2)?|distilbert|electra|eurobert|gemma2?|gemma3_text|gpt2|"
    "gpt_neox?|granite|llama|mistral|modernbert|mpnet|m?t5|nomic_bert|olmo2?|opt|phi3?|qwen(2|2_5|3)(_vl)?|"
    "(xlm-)?roberta|smollm3"
)
_LIBRARIES = ("torch", "transformers", "sentence_transformers", "peft", "bitsandbytes")


def known_backbones(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """Those of the modules that are transformers' text models without a head, and have no foreign layers."""
    found: list[nn.Module] = []
    for module in modules:
        config = vars(module).get("config")
        if _MODEL_TYPES.fullmatch(getattr(config, "model_type", "")) and getattr(module, "base_model", None) is module:
            rope = str(getattr(config, "rope_parameters", ""))
            is_plain = "dynamic" not in rope and "longrope" not in rope and all(map(_is_library_code, module.modules()))
            if is_plain and not any(module in outer.modules() for outer in found):
                found.append(module)
    return found


def is_all_library_code(encoder: Watched) -> bool:
    return is_sentence_transformer(encoder.function) and all(map(_is_library_code, encoder.modules))


def _is_library_code(module: nn.Module) -> bool:
    return type(module).forward.__module__.partition(".")[0] in _LIBRARIES


class StandIns:
    """Runs an encoder whose backbones each run only once. After that they make up an output of the same form."""

    def __init__(self, encoder: Watched, trial: Trial) -> None:
        self._encoder, self._trial = encoder, trial
        self._examples: dict[nn.Module, Any] = dict.fromkeys(known_backbones(encoder.modules))

    def encode(self, chunk: Any) -> list[torch.Tensor]:
        with contextlib.ExitStack() as stack, torch.no_grad():
            for backbone in self._examples:
                stand_in = functools.partial(self._forward, backbone, backbone.forward, chunk["attention_mask"] != 0)
                stack.enter_context(patch.object(backbone, "forward", functools.wraps(backbone.forward)(stand_in)))
            return encode(self._encoder, chunk, self._trial.add)[0]

    def _forward(self, backbone: nn.Module, forward: Callable, real: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if self._examples[backbone] is None:
            self._examples[backbone] = forward(*args, **kwargs)
            return self._examples[backbone]
        per_token = [each for each in tensors_of([args, kwargs]) if each.shape[:2] == real.shape]
        given = (dict(zip(inspect.signature(forward).parameters, args)) | kwargs).get("attention_mask")
        if given is None or not torch.equal(given.to(real.device) != 0, real):
            self._trial.report(Outcome.DIFFERENT, "The backbone is not given the batch's attention mask.")
        # A token's made-up state depends on its own inputs alone, and is not zero where it is padding.
        seeds = sum(each.reshape(*real.shape, -1).float().mean(dim=-1).sin() for each in per_token)

        def made_up(example: torch.Tensor) -> torch.Tensor:
            if example.ndim < 3:  # one for each row
                return example[:1].expand(len(real), *example.shape[1:]).clone()
            features = torch.arange(example.shape[-1], device=example.device)
            return (torch.as_tensor(seeds, device=example.device)[..., None] + features).cos().to(example.dtype)

        return pytree.tree_map_only(torch.Tensor, made_up, self._examples[backbone])
