"""GradCache's trial: do some rows give the same embeddings and gradients whole as in chunks, or without padding?"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from samegrad.kernels._common.exchange import exchange
from samegrad.kernels._common.graph import has_reentrant_checkpoint
from samegrad.kernels._common.groups import size_of
from samegrad.kernels._common.ownership import communicates
from samegrad.kernels._common.torch_internals import COMPOSABLE_DDP, FSDP1, BatchNorm, is_a, pytree
from samegrad.kernels._safety.trial import Finding, Outcome, Sketches, Trial, mode_of, remembered, sketch_gradients
from samegrad.kernels.gradcache import backbones
from samegrad.kernels.gradcache.chunking import Batch, count_rows
from samegrad.kernels.gradcache.encoder import encode
from samegrad.kernels.gradcache.tower import Tower, Writes, writes_to

_CALLS_BETWEEN_TRIALS = 50
_ROWS_WITH_GRAPH, _MOST_ROWS, _MOST_CHUNKS = 4, 64, 8
_MOST_TELLING = [Outcome.DIFFERENT, Outcome.SAME, Outcome.COULD_NOT_TRY]
_MIXES_ROWS = (
    "The encoder's output or gradient for one row depends on the other rows of its batch, so chunks cannot give the "
    "whole batch's gradient. Move the step that mixes rows, such as subtracting the batch's mean, into loss_fn."
)
_MAY_BE_NOISE = "The parts differ from the whole, but they have also drawn other random numbers."
_KEEPS_STATISTICS = (
    "An encoder's forward writes to the buffer {} what depends on its rows. One process would do that once, for the "
    "whole batch, and GradCache for each chunk. Put that layer in eval mode, or update the buffer in loss_fn."
)
_UNREPEATABLE = (
    "The encoder gave another embedding when it ran the same rows again. Look for state that GradCache cannot replay, "
    "such as a counter. Keep a random generator as an attribute of a module, and not in a closure."
)


def _answers(tower: Tower, question: str) -> list[bool]:
    """Whether the encoder passed its last trial in this mode, once for each call that the answer still stands for."""
    function, modules, plan = tower.encoder.function, tower.encoder.modules, tower.plan
    inputs = tuple(plan.batch) if isinstance(plan.batch, Mapping) else ()
    # A script may make a new lambda at each step, so a function goes by its code and the modules that it runs.
    code = getattr(function, "__code__", None)
    return remembered(next(iter(modules), function), question, code, inputs, plan.chunk_size, mode_of(modules))


def _recall(tower: Tower, question: str) -> bool | None:
    """None if a trial is due."""
    return answers.pop() if (answers := _answers(tower, question)) else None


def require_independent_rows(towers: list[Tower], keep_bytes: float) -> None:
    """The verdict on the first pass. Raises a ValueError on all ranks if chunks would change an encoder's result."""
    with towers[0].step.verdict() as verdict:
        due = [verdict.share(_is_split(tower) and not _recall(tower, "rows")) for tower in towers]
    for tower, on_ranks in zip(towers, due):
        if any(on_ranks) and max(tower.row_counts) > 1:
            if keep_bytes < math.inf:  # the last graph was free to keep only while no other is built
                towers[-1].kept.pop(towers[-1].own_chunks - 1, None)
            outcome, cause = _try_in_chunks(tower)
            if outcome == Outcome.DIFFERENT:
                raise ValueError(cause)
            if outcome == Outcome.COULD_NOT_TRY:
                raise ValueError(
                    "GradCache runs a few rows whole and in two parts, to see that they do not depend on one another. "
                    f"The encoder could not run them: {cause}"
                )
            _answers(tower, "rows")[:] = [True] * _CALLS_BETWEEN_TRIALS


def _is_split(tower: Tower) -> bool:
    """Whether the encoder sees only parts of the batch. If so, it must keep no statistics, or this raises."""
    norms = [each for each in tower.encoder.modules if isinstance(each, BatchNorm)]
    norms = [norm for norm in norms if norm.training or not norm.track_running_stats]
    # SyncBatchNorm sees the whole batch if that is one chunk on each rank.
    is_synced = {isinstance(norm, nn.SyncBatchNorm) and norm.training for norm in norms} == {True}
    if set(tower.chunk_counts) == {1} and (is_synced or size_of(tower.step.group) == 1):
        return False
    if norms:
        raise ValueError(
            f"An encoder has a {type(norms[0]).__name__} that takes its statistics from the batch. BatchNorm would see "
            "one chunk, and give another gradient. Put it in eval mode, or use LayerNorm."
        )
    for buffer, _ in (write for writes in tower.writes for write in writes ^ tower.writes[0]):
        raise ValueError(_KEEPS_STATISTICS.format(buffer))
    return True


def _try_in_chunks(tower: Tower) -> Finding:
    def attempt(check: Callable[..., None], at_end: bool) -> Finding:
        """It is enough if one rank can run one set: many rows may not fit in memory, and a wrapper allow no graph."""
        findings, plan = [], tower.plan
        for most_rows, with_graph in (min(max(2 * plan.chunk_size, 8), _MOST_ROWS), False), (_ROWS_WITH_GRAPH, True):
            count = min(plan.count, most_rows)
            start = plan.count - count if at_end else 0
            cut, stop = start + max(min(plan.chunk_size, count // 2), 1), start + count
            spans = slice(start, stop), slice(start, cut), slice(min(cut, stop - 1), stop)
            whole, *parts = (plan.take(rows, trim=False) for rows in spans)
            findings.append(_on_trial(tower, check, whole, parts, with_graph).finding)
        by_rank = exchange(findings if plan.count > 1 else [], tower.step.group)
        return min((each for found in by_rank for each in found), key=lambda each: _MOST_TELLING.index(each.outcome))

    for at_end in (False, True):  # rounding can tip a ReLU or a router, but hardly twice
        finding = attempt(_compare, at_end)
        if finding.cause == _MAY_BE_NOISE:
            finding = attempt(_compare_despite_noise, at_end)
        if finding.cause != _MIXES_ROWS:
            return finding
    again = attempt(lambda trial, tower, whole, *_: _compare(trial, tower, whole, [whole]), True)
    return Finding(Outcome.DIFFERENT, _UNREPEATABLE) if again.outcome == Outcome.DIFFERENT else finding


def may_trim(tower: Tower, trim: bool | None) -> bool | None:
    """What this rank knows without running the encoder. It is None if a trial is due."""
    may_be_padded = isinstance(tower.plan.batch, Mapping) and "attention_mask" in tower.plan.batch
    if may_be_padded and (trim or (trim is None and backbones.known_backbones(tower.encoder.modules))):
        return _recall(tower, "padding")
    return False


def ignores_padding(tower: Tower, known: Sequence[bool | None], trim: bool | None) -> bool:
    """Whether this rank may trim. `known` is each rank's `may_trim`. All ranks run equally many forwards."""
    plan, group = tower.plan, tower.step.group
    chunks = [plan.chunks[index % len(plan.chunks)] for index in range(max(tower.chunk_counts))]
    two_rows = plan.take(plan.shortest(2))

    def some_rows(trial: Trial, tower: Tower) -> None:
        without_graph = [(rows, False) for rows in chunks[:: math.ceil(len(chunks) / _MOST_CHUNKS)]]
        for rows, with_graph in [(plan.shortest(_ROWS_WITH_GRAPH), True), *without_graph]:
            _compare(trial, tower, plan.take(rows, trim=False), [plan.take(rows)], with_graph, is_sorted=True)

    def all_rows_around_backbones(trial: Trial, tower: Tower) -> None:
        stand_ins = backbones.StandIns(tower.encoder, trial)
        trial.run(stand_ins.encode, two_rows)
        for rows in chunks:
            expected, found = (trial.run(stand_ins.encode, plan.take(rows, trim=cut)) for cut in (False, True))
            for pair in zip(found or [], expected or []):
                trial.expect_close(*pair, trial.tolerance.other_shapes, "It reads its padding.")

    if not isinstance(tower.encoder.function, nn.Module):  # it may call modules that we cannot see until it has run
        with Trial(tower.encoder.modules, tower.devices, keep_autocast=True) as probe, torch.no_grad():
            probe.keep_together(group)
            probe.run(encode, tower.encoder, two_rows, probe.add)
        known = exchange(may_trim(tower, trim), group)
    passed = False not in known
    if passed and None in known:
        passed = _on_trial(tower, some_rows).verdict(group).outcome == Outcome.SAME
        _answers(tower, "padding")[:] = [passed] * _CALLS_BETWEEN_TRIALS
    if not passed or trim or backbones.is_all_library_code(tower.encoder):
        return passed
    return _on_trial(tower, all_rows_around_backbones).finding.outcome == Outcome.SAME  # each rank for its own rows


def _on_trial(tower: Tower, check: Callable[..., None], *arguments: Any) -> Trial:
    """Autocast would hide small differences. Some kernels need it, though, and FSDP allows no second attempt."""
    is_cast = any(torch.is_autocast_enabled(device.type) for device in tower.devices if device.type != "meta")
    for keep_autocast in (False, True) if is_cast and not communicates(tower.encoder.modules) else (True,):
        with Trial(tower.encoder.modules, tower.devices, keep_autocast=keep_autocast) as trial:
            if communicates(tower.encoder.modules):
                trial.keep_together(tower.step.group)
            check(trial, tower, *arguments)
        if trial.finding.outcome != Outcome.COULD_NOT_TRY:
            break
    return trial


def _compare(
    trial: Trial, tower: Tower, whole: Batch, parts: Sequence[Batch], with_graph: bool = False, is_sorted: bool = False
) -> None:
    """Hold the parts' outputs, gradients and buffers against the whole's. All forwards run, whatever they show."""
    if with_graph and any(is_a(each, FSDP1, COMPOSABLE_DDP) for each in tower.encoder.modules):
        return trial.report(Outcome.COULD_NOT_TRY, "Under this wrapper, a trial's backward would leave traces.")
    run = functools.partial(trial.run, _run, trial, tower, with_graph)
    expected, first = run(whole), run(parts[0])
    found = [each for each in (first, *(run(part, first) for part in parts[1:])) if each is not None]
    if expected is None or len(found) < len(parts):
        return

    gradients: Sketches = {}
    for each in found:
        gradients |= {leaf: sketch + gradients.get(leaf, 0) for leaf, sketch in each.gradients.items()}
        for buffer, _ in each.writes ^ expected.writes:
            trial.report(Outcome.DIFFERENT, _KEEPS_STATISTICS.format(buffer))
    cause = _MAY_BE_NOISE if trial.is_random else _MIXES_ROWS
    for tensor, *pieces in zip(expected.outputs, *(each.outputs for each in found)):
        cannot_be_unsorted = is_sorted and len(tensor) != count_rows(whole)
        if cannot_be_unsorted or any(piece.shape[1:] != tensor.shape[1:] for piece in pieces):
            trial.report(Outcome.COULD_NOT_TRY, "the shape of its output depends on more than the number of rows.")
        else:
            trial.expect_close(torch.cat(pieces)[None], tensor[None], trial.tolerance.other_shapes, cause)
    is_large = sum(leaf.numel() for leaf in gradients) > 1e6  # then rounding tips a few ReLUs in every forward
    trial.expect_same_gradients(gradients, expected.gradients, cause, slack=10 if is_large else 1)


def _compare_despite_noise(trial: Trial, tower: Tower, whole: Batch, parts: Sequence[Batch], with_graph: bool) -> None:
    """A forward draws the same numbers only for the same shapes. So the later rows are replaced, and not removed."""
    count = count_rows(whole)
    kept = count // 2

    def replace_later_rows(value: Any) -> Any:
        has_rows = getattr(value, "ndim", 0) and len(value) == count
        return value[[*range(kept), *[0] * (count - kept)]] if has_rows else value

    other = pytree.tree_map(replace_later_rows, whole)
    has_graph = with_graph and not communicates(tower.encoder.modules)
    expected, found = (trial.run(_run, trial, tower, has_graph, each) for each in (whole, other))
    for one, two in zip(found.outputs, expected.outputs) if found and expected else ():
        trial.expect_close(one[:kept][None], two[:kept][None], trial.tolerance.other_shapes, _MIXES_ROWS)
    # That does not show whether a row depends on its place, or on the batch's size. Eval mode may have no noise.
    before, trial.is_random = trial.finding, False
    trial.enter_eval_mode()
    _compare(trial, tower, whole, parts, with_graph)
    if trial.finding.cause == _MAY_BE_NOISE:
        trial.finding = before


class _Run(NamedTuple):
    outputs: list[torch.Tensor]
    gradients: Sketches  # of a fixed mix of the outputs
    writes: Writes


def _run(trial: Trial, tower: Tower, with_graph: bool, rows: Batch, after: _Run | None = None) -> _Run:
    """Run the encoder on rows, which in the whole may stand `after` those of another run."""
    modules = tower.encoder.modules
    with torch.set_grad_enabled(with_graph):
        tensors, _ = encode(tower.encoder, rows, trial.add)
    outputs, upstream = [], []
    for index, tensor in enumerate(tensors):
        if tensor.requires_grad:
            places = torch.arange(tensor.numel(), device="cpu") + (after.outputs[index].numel() if after else 0)
            outputs.append(tensor)
            upstream.append((places.double() + 1).square().sin().view(tensor.shape).to(tensor))
    if communicates(modules) and has_reentrant_checkpoint(*outputs):
        raise NotImplementedError("With reentrant checkpoints, a trial's backward would leave traces.")
    gradients = sketch_gradients(outputs, upstream, modules) if outputs else {}
    return _Run([tensor.detach() for tensor in tensors], gradients, writes_to(trial.state.changed()))
