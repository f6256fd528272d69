"""Learns whether packing changes what a language model computes: from its settings, and by a trial on a few tokens.

No list of families can be complete: one numbers its positions from 2, another ignores `position_ids`, and a hook or
an adapter can mix tokens anywhere.
"""

import inspect
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from samegrad.kernels._common.autocast import autocast_dtype
from samegrad.kernels._common.exchange import Verdict, one_verdict
from samegrad.kernels._common.groups import Group, size_of
from samegrad.kernels._common.ownership import Owners, communicates
from samegrad.kernels._common.torch_internals import FSDP1, FSDP2, BatchNorm, is_a
from samegrad.kernels._safety.closeness import tolerance
from samegrad.kernels._safety.trial import Outcome, Trial, mode_of, remembered
from samegrad.kernels.data_parallel.sync import expect_equal, weights_of
from samegrad.kernels.sequence import hf_attention
from samegrad.kernels.sequence.hf_attention import unsupported
from samegrad.kernels.sequence.packing import IGNORE, Packed, pack
from samegrad.kernels.weights.adapters import has_activated_lora

_TOKENS, _NEIGHBOUR = 8, 3  # the lengths of a trial's stream, and of the shorter of its two documents
_ATTEMPTS = 3  # rounding can tip a router's choice of experts, but hardly on each of several inputs
_OTHER_POSITIONS = "other logits than its own forward's when it is given position_ids that count from 0"
_MIXES_DOCUMENTS = "logits that depend on a document's neighbours or on its place in the stream"


def expect_ready(call: Verdict, model: nn.Module, owners: Owners, streams: list[Packed], with_loss: bool) -> None:
    """Have the verdict raise unless the ranks hold replicas of a model that can take these streams. Ask this last.

    If the model is new or has changed, the verdict tries it and switches it to our attention.
    """
    core, modules = hf_attention.transformers_model_in(model), list(model.modules())
    has_fsdp = any(is_a(each, FSDP1, FSDP2) for each in modules)
    for feature, present in _unsupported_features(modules, core, with_loss).items():
        if present:
            raise unsupported(core, feature)
    for stream in streams:
        _require_known_tokens(core, stream, has_fsdp, with_loss)
    layers = [(type(each).__name__, each.training and vars(each).get("gradient_checkpointing")) for each in modules]
    learning = [] if has_fsdp else [parameter.requires_grad for parameter in model.parameters()]
    call.alike(
        [layers, learning, torch.is_grad_enabled(), autocast_dtype(next(model.parameters()))],
        "The ranks' models differ in their layers, wrappers, frozen weights or activation checkpointing, or the ranks "
        "in grad mode or autocast. They would make different collectives, so set these alike on all.",
    )
    expect_equal(call, weights_of(model, owners), owners)

    def passes() -> list[bool]:
        # A trial under FSDP needs ranks that a subgroup cannot ask, so only a change that all must share starts one.
        mode = core.training if has_fsdp and size_of(call.group) < size_of(None) else mode_of(modules)
        return remembered(model, "packing", mode, with_loss)

    def try_unless_passed(passed_on_ranks: list[bool]) -> None:
        if all(passed_on_ranks):
            return
        original = core.config._attn_implementation
        try:
            with one_verdict(call.group):
                _switch_and_try(model, core, streams[0].input_ids.device, call.group, with_loss)
        except BaseException:
            core.set_attn_implementation(original)
            raise
        passes().append(True)

    is_switched = core.config._attn_implementation == hf_attention.IMPLEMENTATION
    call.judge(is_switched and any(passes()), try_unless_passed)


def _require_known_tokens(core: Any, stream: Packed, has_fsdp: bool, with_targets: bool) -> None:
    """An embedding's own error would reach only the rank that holds the token, and leave the others waiting."""
    config, table = core.config.get_text_config(), core.get_input_embeddings()
    rows = 0 if has_fsdp else len(getattr(table, "weight", ()))
    vocabulary = max(config.vocab_size, getattr(table, "num_embeddings", 0), rows)
    limits = {"token id": (stream.input_ids, vocabulary)}
    if with_targets:
        limits["label"] = stream.targets[stream.targets != IGNORE], vocabulary
    if config.model_type in ("gpt2", "gpt_bigcode", "opt"):  # they learn a vector for each position
        limits["position"] = stream.position_ids, config.max_position_embeddings
    for name, (values, limit) in limits.items():
        if len(outside := values[(values < 0) | (values >= limit)]):
            raise ValueError(f"The batch has the {name} {int(outside[0])}, but the model knows only 0 to {limit - 1}.")


@torch.no_grad()
def _switch_and_try(model: nn.Module, core: Any, device: torch.device, group: Group, with_loss: bool) -> None:
    """Raise a NotImplementedError unless each packed document gets the logits of the model's own forward.

    `core` is the transformers model inside `model`. `with_loss`, its own loss must also be the plain cross-entropy.
    """
    hf_attention.switch(core)
    replicas = [each for each in model.modules() if isinstance(each, DistributedDataParallel)]
    bare = replicas[0].module if replicas and core in replicas[0].modules() else model
    vocabulary, generator = core.config.get_text_config().vocab_size, torch.Generator().manual_seed(0)
    low, high = vocabulary // 4 + 1, vocabulary * 3 // 4 + 1  # special tokens stand at the ends of a vocabulary
    findings = []
    for tokens in torch.randint(low, high, (_ATTEMPTS, 1, _TOKENS), generator=generator, device="cpu").to(device):
        with Trial(model.modules(), [device]) as trial:
            trial.keep_together(group)
            trial.wake_weights()
            _compare(trial, bare, core, tokens, with_loss)
        findings.append(trial.verdict(group))
        if findings[-1].outcome == Outcome.SAME and not communicates(model.modules()):  # FSDP may span other ranks
            break
    if all(finding.outcome != Outcome.SAME for finding in findings):
        raise unsupported(core, findings[0].cause)


def _unsupported_features(modules: list[nn.Module], core: Any, with_loss: bool) -> dict[str, object]:
    """What a trial on a few tokens in one process might not show, and what deserves a more exact message."""
    config = core.config.get_text_config()
    other_layers = set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}
    rope = str(getattr(config, "rope_parameters", ""))
    # A router's loss is not a sum over tokens, so its parts on ranks and microbatches do not add up to the batch's.
    coefficient = getattr(core, "router_aux_loss_coef", getattr(config, "router_aux_loss_coef", None))
    has_router_loss = with_loss and coefficient and getattr(config, "output_router_logits", False)
    text_modules = list(core.get_decoder().modules())  # without a vision or audio tower
    return {
        f"layers of type {', '.join(sorted(other_layers))}": other_layers,
        "chunked attention": getattr(config, "attention_chunk_size", None),
        "soft-capped attention logits": getattr(config, "attn_logit_softcapping", None),
        "attention that is not causal": core.config.is_encoder_decoder or not getattr(config, "is_causal", True),
        "rotary angles that depend on the sequence's length": "dynamic" in rope or "longrope" in rope,
        "a temperature that depends on a token's place in its row": getattr(config, "attn_temperature_tuning", None),
        "convolutions along the sequence": any(isinstance(module, nn.Conv1d) for module in text_modules),
        "BatchNorm in training mode": any(isinstance(m, BatchNorm) and m.training for m in modules),
        "layers that are skipped at random (layerdrop)": core.training and getattr(config, "layerdrop", None),
        "a learned prompt before each row": any("prompt_encoder" in dict(m.named_children()) for m in modules),
        "an activated LoRA, which follows its row's last invocation": has_activated_lora(core),
        "an auxiliary loss (to train without it, set config.output_router_logits = False)": has_router_loss,
        "an attention of its own": not (core._supports_attention_backend and core._supports_sdpa),
        "no position_ids argument": "position_ids" not in inspect.signature(core.forward).parameters,
    }


def _compare(trial: Trial, model: nn.Module, core: Any, tokens: torch.Tensor, with_loss: bool) -> None:
    """Each comparison is between forwards of the same shape, so that they usually agree to the last bit."""

    def run(function: Callable[..., Any], *arguments: Any) -> Any:
        result = trial.run(function, *arguments)
        if isinstance(trial.error, NotImplementedError | torch.OutOfMemoryError):
            raise trial.error
        if trial.error is not None:
            raise unsupported(core, f"a forward that fails on {_TOKENS} tokens ({trial.error!r})") from trial.error
        return result

    def logits_of(*documents: torch.Tensor) -> torch.Tensor:
        positions = torch.cat([torch.arange(document.shape[1], device=tokens.device) for document in documents])
        stream = pack(torch.cat(documents, dim=1), position_ids=positions[None])
        return run(hf_attention.forward_shard, model, stream, None)

    def expect_same(found: torch.Tensor, expected: torch.Tensor, cause: str) -> None:
        # A model may hide some tokens with -inf, and its logits may share a large offset that says nothing.
        offset = expected.double().nan_to_num(neginf=0.0).mean(dim=-1, keepdim=True)
        trial.expect_close(found - offset, expected - offset, trial.tolerance.same_shapes, cause)

    own = run(lambda: model(input_ids=tokens, use_cache=False, **{"labels": tokens} if with_loss else {}))
    as_one_document = logits_of(tokens)
    if not own.logits.shape[:2] == as_one_document.shape[:2] == tokens.shape:
        raise unsupported(core, "logits for other tokens than those that it is given")
    if changed := [buffer for buffer in trial.changed_buffers if buffer.is_persistent]:
        raise unsupported(core, f"a buffer that each forward changes ({changed[0]})")
    expect_same(as_one_document, own.logits, _OTHER_POSITIONS)

    neighbour, document = tokens.split([_NEIGHBOUR, _TOKENS - _NEIGHBOUR], dim=1)
    as_last = logits_of(neighbour, document)[:, _NEIGHBOUR:]
    if trial.is_random:  # noise follows a token's place, so only its neighbours can be changed in this mode
        expect_same(logits_of(neighbour - 1, document)[:, _NEIGHBOUR:], as_last, _MIXES_DOCUMENTS)
        trial.enter_eval_mode()
        as_last = logits_of(neighbour, document)[:, _NEIGHBOUR:]
    expect_same(logits_of(document, neighbour - 1)[:, :-_NEIGHBOUR], as_last, _MIXES_DOCUMENTS)

    if with_loss and getattr(own, "loss", None) is not None and trial.finding.outcome == Outcome.SAME:
        plain = float(F.cross_entropy(own.logits[0, :-1].double(), tokens[0, 1:]))
        allowed = tolerance([own.loss.dtype, torch.float32], tokens.device).same_shapes * max(plain, 1.0)
        if abs(float(own.loss) - plain) > allowed:
            raise NotImplementedError(
                f"{type(core).__name__}'s own loss is {float(own.loss):.6g} where the cross-entropy of the next token "
                f"is {plain:.6g}, so it has an auxiliary loss or a loss of its own. sft_step computes only the "
                "cross-entropy. Turn the other terms off, or compute your loss from packed_logits."
            )
