"""Removes padding: a batch, as transformers' collators make it, becomes one stream of documents."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from samegrad.kernels._common.groups import Group, rank_in, size_of
from samegrad.kernels.sequence.blockwise import spans_of

IGNORE = -100
_TOKEN_FIELDS = ("input_ids", "attention_mask", "labels", "position_ids")
_BOUNDARY_FIELDS = ("seq_idx", "cu_seq_lens_q", "cu_seq_lens_k")


@dataclass(frozen=True)
class Packed:
    """A stream of documents, or one rank's shard of it.

    Attributes:
        input_ids: (1, tokens).
        position_ids: (1, tokens), each token's position in its own document.
        targets: (1, tokens). `targets[0, i]` is the token that place i must predict, or -100.
        lengths: The lengths of the documents of the whole stream, also in a shard.
        kept: (rows, length), true at the places of the padded batch that are in the stream.
        zigzag: Whether this is a shard with an early and a late part of the stream, for ring attention.
    """

    input_ids: torch.Tensor
    position_ids: torch.Tensor
    targets: torch.Tensor
    lengths: list[int]
    kept: torch.Tensor
    zigzag: bool = False

    def shard(self, group: Group = None, *, zigzag: bool = False) -> "Packed":
        """This rank's equal share. Filler at the end of the stream is one more document, without targets.

        With `zigzag`, the share is an early and a late part of the stream, as `ring_attention(zigzag=True)` expects.
        """
        size, tokens = size_of(group), sum(self.lengths)
        if self.input_ids.shape[1] != tokens:
            raise ValueError("This is already a shard.")
        per_rank = max(math.ceil(tokens / size), 1)
        filler = per_rank * size - tokens
        spans = spans_of(rank_in(group), [per_rank] * size, zigzag)

        def own_part(stream: torch.Tensor, fill: int) -> torch.Tensor:
            filled = F.pad(stream, (0, filler), value=fill)
            return torch.cat([filled[:, span.start : span.stop] for span in spans], dim=1)

        parts = own_part(self.input_ids, 0), own_part(self.position_ids, 0), own_part(self.targets, IGNORE)
        return Packed(*parts, [*self.lengths, filler] if filler else list(self.lengths), self.kept, zigzag)

    def unpack(self, values: torch.Tensor, fill: float = 0) -> torch.Tensor:
        """Put per-token values of the whole stream, (1, tokens, ...), back in their places: (rows, length, ...).

        The filler that `shard` adds may still be at their end.
        """
        tokens = int(self.kept.sum())
        if self.zigzag:
            raise ValueError("Zigzag shards are not in the stream's order. Restore it, and call the stream's unpack.")
        if values.ndim < 2 or len(values) != 1 or not tokens <= values.shape[1] <= sum(self.lengths) + size_of(None):
            raise ValueError(f"Expected values of shape (1, {tokens}, ...), not {tuple(values.shape)}. Is it a shard?")
        padded = values.new_full((*self.kept.shape, *values.shape[2:]), fill)
        padded[self.kept] = values[0, :tokens]
        return padded


def pack(
    input_ids: torch.Tensor,
    attention_mask: torch.Tensor | None = None,
    labels: torch.Tensor | None = None,
    *,
    keep_padding: bool = False,
    position_ids: torch.Tensor | None = None,
) -> Packed:
    """Lay the documents of a batch end to end, without their padding (Krell et al., 2021).

    The labels are shifted here, while each document is whole, so no target is lost at a shard's border or taken
    from the next document.

    Args:
        input_ids: (rows, length).
        attention_mask: (rows, length), 1 on tokens and 0 on padding, which may be on either side of a row.
        labels: (rows, length), unshifted, with -100 on the prompt, as transformers has them. By default the tokens.
            A document's first token is never a target. A label just after its last token is one.
        keep_padding: Keep the padding in the stream, as documents of its own without targets.
        position_ids: (rows, length) or (1, length), for rows that hold several documents already. A new document
            begins wherever the positions start again. By default each row is one document, numbered from 0.

    Raises:
        ValueError: If the shapes differ, or a row has padding between its tokens, positions that skip forward, or
            a label that only padding could predict.
    """
    real = torch.ones_like(input_ids, dtype=torch.bool) if attention_mask is None else attention_mask.bool()
    shapes = [tuple(each.shape) for each in (input_ids, real, input_ids if labels is None else labels)]
    if input_ids.ndim != 2 or len(set(shapes)) > 1:
        raise ValueError(f"input_ids, attention_mask and labels must share a (rows, length) shape, not {shapes}.")
    if position_ids is not None and position_ids.shape not in (input_ids.shape, (1, input_ids.shape[1])):
        raise ValueError(f"position_ids must have shape {tuple(input_ids.shape)}, not {tuple(position_ids.shape)}.")
    if attention_mask is not None and (attention_mask != real).any():
        raise ValueError(
            "attention_mask must hold only 0 and 1. Give each document a row of its own, or pass position_ids."
        )

    # All of these tensors are (rows, length). A stretch of padding starts a document too, in case it is kept.
    starts = real != real.roll(1, dims=1)
    starts[:, :1] = True
    _refuse_rows((starts & real).sum(1) > 1, "Row {} has padding between its tokens. Pad on the left or on the right.")
    if position_ids is None:
        position_ids = real.cumsum(dim=1) - 1
    else:
        steps = position_ids - position_ids.roll(1, dims=1)
        _refuse_rows(
            (real & ~starts & (steps > 1)).any(dim=1),
            "The position_ids of row {} skip forward, which may or may not mean a new document. "
            "They must count up by 1 within a document, and start again at the next.",
        )
        starts |= real & (steps < 1)
    # Place i predicts label i + 1, as in transformers. That may be under the mask, as when padding is the end token.
    labels = input_ids.masked_fill(~real, IGNORE) if labels is None else labels
    targets = F.pad(labels.masked_fill(starts & real, IGNORE), (0, 1), value=IGNORE)[:, 1:]
    _refuse_rows(
        (~real & (targets != IGNORE)).any(dim=1),
        "Row {} has a label that a padding token would have to predict, and packing removes the padding. "
        "Set the labels of padding to -100, or the attention_mask to 1 on the tokens that you want to learn.",
    )

    kept = torch.ones_like(real) if keep_padding else real
    places = kept.flatten().nonzero().flatten()
    lengths = F.pad(starts.take(places).nonzero().flatten(), (0, 1), value=len(places)).diff()
    tokens, positions, targets = (each.take(places)[None] for each in (input_ids, position_ids * real, targets))
    return Packed(tokens, positions, targets, lengths.tolist(), kept)


def _refuse_rows(flags: torch.Tensor, message: str) -> None:
    if len(rows := flags.nonzero()):
        raise ValueError(message.format(int(rows[0])))


def pack_batch(
    batch: Mapping[str, Any], model_arguments: Collection[str], device: torch.device, keep_padding: bool
) -> Packed:
    """Pack one microbatch. A field that the model would use and `pack` cannot is refused, and others are ignored."""
    if not isinstance(batch, Mapping) or batch.get("input_ids") is None:
        raise ValueError("Each microbatch must be a mapping with input_ids.")
    fields, implied = {}, {}
    for name, value in batch.items():
        if value is None or name == "use_cache":
            continue
        if name in _TOKEN_FIELDS:
            fields[name] = torch.as_tensor(value, device=device)
        elif name in _BOUNDARY_FIELDS:
            implied[name] = _positions_from(name, torch.as_tensor(value, device=device), batch["input_ids"])
        elif name in model_arguments or name == "shift_labels":
            raise ValueError(
                f"A microbatch has {name}, which the model would use but sft_step cannot. "
                f"It takes {', '.join(_TOKEN_FIELDS)}. If {name} does not matter, leave it out."
            )
    if implied:
        fields.setdefault("position_ids", next(iter(implied.values())))
    stream = pack(**fields, keep_padding=keep_padding)
    for name, positions in implied.items():
        if pack(**fields | {"position_ids": positions}, keep_padding=keep_padding).lengths != stream.lengths:
            raise ValueError(f"A microbatch's {name} divides it into other documents than its other fields do.")
    return stream


def _positions_from(name: str, marks: torch.Tensor, input_ids: Any) -> torch.Tensor:
    """Positions that start again at each document, from `seq_idx` or from flash attention's cumulative lengths."""
    shape = torch.as_tensor(input_ids).shape
    fits = marks.shape == shape if name == "seq_idx" else marks.flatten()[-1:].tolist() == [shape.numel()]
    if len(shape) != 2 or not fits:
        raise ValueError(f"A microbatch's {name} does not describe its input_ids, of shape {tuple(shape)}.")
    places = torch.arange(shape.numel(), device=marks.device).view(shape)
    starts = marks != marks.roll(1, dims=1) if name == "seq_idx" else torch.isin(places, marks)
    starts[:, :1] = True
    return places - (places * starts).cummax(dim=1).values
