"""What peft's adapters add to a model's function, without importing peft.

Adapters are merged in a copy of one layer at a time. Merging and unmerging the trainer's own layer would not give
its weights back in bf16. LoRA is from Hu et al., "LoRA: Low-Rank Adaptation of Large Language Models" (2021).
"""

import json
import operator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from samegrad.kernels._common.autocast import outside_autocast
from samegrad.kernels._common.torch_internals import bare_copy, is_a, own_tensors, pytree, unwrap
from samegrad.kernels._safety.closeness import relative_difference, tolerance, without_tf32
from samegrad.kernels.weights.core import Weight
from samegrad.kernels.weights.shards import gather

_OF_PEFT = ("peft.BaseTunerLayer", "peft.AuxiliaryTrainingWrapper", "peft.PeftModel")
# Their forward merges too, so there is nothing to compare a merge with.
_MERGE_IN_THEIR_FORWARD = ("peft.ParamWrapper", "peft.MultiheadAttention")
# Attributes that do not change a layer's function, or whose effect is all in `scaling`.
_IRRELEVANT = {"training", "kwargs", "ephemeral_gpu_offload", "lora_alpha", "use_rslora"}


def is_adapter_layer(module: nn.Module) -> bool:
    return is_a(module, "peft.BaseTunerLayer")


def has_adapters(model: nn.Module) -> bool:
    return any(is_a(module, *_OF_PEFT) for module in model.modules())


def has_activated_lora(model: nn.Module) -> bool:
    """peft's forward, and not the layer, decides on which tokens such an adapter acts."""
    return any(getattr(each, "alora_invocation_tokens", None) for each in getattr(model, "peft_config", {}).values())


def module_in_use(module: Any) -> nn.Module | None:
    """The module that does the work of one of peft's containers, or None if `module` is not such a container."""
    if is_a(module, "peft.PeftModel"):
        if module.active_peft_config.is_prompt_learning:
            raise ValueError("Prompt-learning adapters cannot be merged into weights.")
        return module.get_base_model()
    if is_a(module, "peft.TrainableTokensWrapper"):
        return module.token_adapter
    if is_a(module, "peft.ModulesToSaveWrapper"):
        active = module.active_adapters
        uses_copy = active and not module.disable_adapters and all(name in module.modules_to_save for name in active)
        return module.modules_to_save[active[0]] if uses_copy else module.original_module
    return None


def nested_layers(layer: Any) -> list[Any]:
    """The adapter layers that wrap one another, outermost first, and last the layer that they adapt."""
    layer = unwrap(layer)
    return [layer, *nested_layers(layer.base_layer)] if is_adapter_layer(layer) else [layer]


def pending_step(layer: Any) -> str | None:
    """The method that would make the base weights compute what this layer's forward computes."""
    if layer.disable_adapters:
        return "unmerge" if layer.merged else None
    # Once any adapter is merged, peft's forward ignores the others, even if they are active.
    return "merge" if layer.active_adapters and not layer.merged else None


def _merge_in_place(layer: nn.Module) -> nn.Module:
    *adapters, base = nested_layers(layer)
    with outside_autocast(next(layer.parameters())):  # or the product of an adapter's matrices is rounded to 16 bits
        for each in reversed(adapters):
            if step := pending_step(each):
                getattr(each, step)()
    return base


@dataclass(frozen=True)
class Merge:
    """Computes the tensor `name` of the layer that `layer` adapts. It is a collective if `layer` holds DTensors."""

    layer: nn.Module
    name: str

    def __call__(self) -> torch.Tensor:
        return operator.attrgetter(self.name)(_merge_in_place(bare_copy(self.layer, gather).eval())).detach()


def check_mergeable(weights: list[Weight]) -> None:
    """Merge one layer of each kind on trial, and raise a ValueError if that fails or changes its output."""
    tried = set()
    for name, layer in ((each.names[0], each.compute.layer) for each in weights if isinstance(each.compute, Merge)):
        *adapters, base = nested_layers(layer)
        tensors = [own for own, tensor, _ in own_tensors(base) if tensor is not None]
        if hasattr(base, "weight") and "weight" not in tensors:
            raise ValueError(f"The adapter of {name} cannot be merged, because its weight is computed or quantised.")
        switches = [[item for item in settings_of(each).items() if "_features" not in item[0]] for each in adapters]
        kind = repr((type(base), tensors, switches))
        if kind in tried:
            continue
        tried.add(kind)
        twin = bare_copy(layer, gather).eval().float()
        try:
            error = _error_of_merging(twin)
        except Exception as cause:  # each kind of adapter refuses in its own way
            raise ValueError(f"The adapter of {name} cannot be merged: {type(cause).__name__}: {cause}") from cause
        if error > tolerance([torch.float32], next(twin.parameters()).device).other_shapes:
            raise ValueError(f"Merging the adapter of {name} changes that layer's output, by {error:.1e} of its norm.")


def _error_of_merging(layer: nn.Module) -> float:
    """Merge `layer`, and give the relative change of its output."""
    with outside_autocast(next(layer.parameters())), without_tf32():
        if is_a(layer, *_MERGE_IN_THEIR_FORWARD):
            _merge_in_place(layer)
            return 0.0
        inputs = _trial_input(nested_layers(layer)[-1])
        outputs = layer(inputs), _merge_in_place(layer)(inputs)
    expected, actual = (pytree.tree_leaves(each)[0] for each in outputs)  # a router returns its choices too
    return float(relative_difference(actual, expected))


def _trial_input(base: Any) -> torch.Tensor:
    generator = torch.Generator().manual_seed(0)  # the trainer's random state must not move
    if isinstance(base, nn.Embedding):
        return torch.randint(len(base.weight), (1, 8), generator=generator).to(base.weight.device)
    if hasattr(base, "kernel_size"):
        shape = (1, base.in_channels, *(2 * size * step for size, step in zip(base.kernel_size, base.dilation)))
    else:  # transformers' Conv1D is a Linear with a transposed weight
        shape = (1, 8, base.weight.shape[0 if is_a(base, "transformers.Conv1D") else -1])
    return torch.randn(shape, generator=generator).to(base.weight)


def settings_of(module: Any) -> dict[str, Any]:
    """What decides the function of one of peft's modules besides its tensors, as JSON. Other modules give nothing."""
    if not is_a(module, *_OF_PEFT):
        return {}
    settings: dict[str, Any] = {"active_adapters": list(module.active_adapters)}
    if is_a(module, "peft.PeftModel"):
        config = module.peft_config.get(module.active_adapter)
        settings["alora_invocation_tokens"] = getattr(config, "alora_invocation_tokens", None)
    else:
        settings["disable_adapters"] = module.disable_adapters
        settings["merged_adapters"] = getattr(module, "merged_adapters", [])
        settings |= {name: each for name, each in vars(module).items() if name[0] != "_" and name not in _IRRELEVANT}
    return json.loads(json.dumps(settings, default=lambda value: type(value).__name__))


def remembers_old_weights(module: Any) -> bool:
    """Whether a merged adapter has cached something of today's weights for its `unmerge`, as DoRA does."""
    return is_adapter_layer(module) and module.merged and bool(getattr(module, "_caches", None))
