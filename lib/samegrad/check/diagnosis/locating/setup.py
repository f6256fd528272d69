"""Finds a fault outside the step's computation: in the data, the start weights, or the update."""

import linecache
import re
from collections.abc import Iterator

from samegrad.agreement.report import abbreviate_names
from samegrad.check.diagnosis.locating import forward
from samegrad.check.diagnosis.locating.matching import Matched
from samegrad.check.diagnosis.locating.nodes import Suspect, Value
from samegrad.check.diagnosis.places import own_frames
from samegrad.check.diagnosis.record import Diagnosis, Phase, name_ranks
from samegrad.check.tracing import records
from samegrad.check.tracing.operations import GRAD, INPUT
from samegrad.check.tracing.records import Call, Frame, Stack

_NO_OPTIMIZERS = ("Distributed", "DataLoader", "Fully", "FSDP", "GradScaler", "Schedule", "BatchSampler", "_")
_ABOUT_START = ("start_differs", "twin_shards", "uninitialised", "trained_on_one_side")


def at(call: Call, phase: Phase, kind: str, detail: str) -> Suspect:
    return Suspect(call.stack, phase, kind, detail)


def lines_of(calls: list[Call]) -> set[tuple[object, ...]]:
    return {(call.name, *(frame[:2] for frame in call.stack[:1])) for call in calls}


def assignments(matched: Matched, target: str) -> Iterator[Stack]:
    """An assignment calls nothing, so it is looked for in the text of the user's files that lead to the optimizer."""
    stacks = [call.stack for call in matched.calls(records.STEPS)]
    for file in dict.fromkeys(frame.file for stack in stacks for frame in own_frames(stack)):
        for number, text in enumerate(linecache.getlines(file), 1):
            if re.search(rf"{target}\s*[*/]?=[^=]", text):
                yield (Frame(file, number, 0),)


def uneven_calls(matched: Matched, phase: Phase, *endings: str) -> Iterator[Suspect]:
    """The calls with such names that only some ranks make, or only the single process."""
    everywhere = [lines_of(trace.calls) for trace in matched.traces]
    for call in matched.calls(*endings):
        ranks = [rank for rank, lines in enumerate(everywhere) if lines_of([call]) <= lines]
        if len(ranks) < matched.world_size:
            yield at(call, phase, "some_ranks", f"This call is made only on {name_ranks(ranks)}.")
    for call in matched.single.calls:
        if call.name.endswith(endings) and call.name not in {each.name for each in matched.calls(call.name)}:
            yield at(call, phase, "some_ranks", "Only the single process makes this call.")


def loss_scales_differ(matched: Matched) -> bool:
    steps = [call for trace in matched.traces for call in trace.calls if call.name == records.SCALER_STEPS]
    return any(len({call.numbers["scale"] for call in steps if call.stack == each.stack}) > 1 for each in steps)


def loss_scalers(matched: Matched) -> Iterator[Suspect]:
    for call in matched.calls("GradScaler.update", "GradScaler.unscale_", "GradScaler.step")[::-1]:
        yield at(call, "update", "update", "Each rank's GradScaler goes by the overflows that it has seen itself.")


def data_sources(matched: Matched) -> Iterator[Suspect]:
    for call in matched.calls("DistributedSampler.__init__", "random_split", "Subset.__init__", "DataLoader.__init__"):
        yield at(call, "data", "related", f"`{call.name.partition('.')[0]}` decides here which rows a rank reads.")


def _seeds(matched: Matched, phase: Phase) -> Iterator[Suspect]:
    for call in matched.calls("manual_seed")[-1:]:
        yield at(call, phase, "related", "The ranks' random draws follow from this seed.")


def data(matched: Matched) -> Iterator[Suspect]:
    differences = [node for node in forward.harmful_differences(matched) if forward.phase_of(matched, node) == "data"]
    differences.sort(key=lambda node: node.started)  # here even indices are known to matter
    traced, sources = list(forward.suspects(matched, differences)), list(data_sources(matched))
    yield from [*traced[:1], *sources[:1]] if differences and differences[0].operation != INPUT else sources[:2]
    yield from [*traced[:2], *_seeds(matched, "data"), *traced, *sources]
    for node in reversed(matched.nodes):
        if node.operation.startswith("rand") and not node.first.module:
            yield node.suspect("data", "related", "Random numbers are drawn here.")


def weights(matched: Matched, diagnosis: Diagnosis) -> Iterator[Suspect]:
    """For runs whose gradients agree, or were not compared because the weights differ."""
    if not diagnosis.has(*_ABOUT_START):
        yield from _updates(matched, diagnosis)
        return
    yield from uneven_calls(matched, "forward", ".load_state_dict", records.SETS_REQUIRES_GRAD)
    for call in matched.calls(records.SETS_REQUIRES_GRAD) if diagnosis.has("trained_on_one_side") else []:
        if call.weights & diagnosis.parameters:
            yield at(call, "forward", "related", "This decides whether they are trained.")
    makers = [call for call in matched.calls(records.MAKES_PARAMETER) if call.weights & diagnosis.parameters]
    for call in makers[-1:]:
        yield at(call, "forward", "related", f"This line makes {abbreviate_names(sorted(call.weights))}.")
    for call in [each for each in matched.calls("manual_seed") if makers and each.started < makers[-1].started][-1:]:
        yield at(call, "forward", "related", "This is the last seed before they are made.")
    yield from forward.suspects(matched, forward.harmful_differences(matched))


def _updates(matched: Matched, diagnosis: Diagnosis) -> Iterator[Suspect]:
    yield from uneven_calls(matched, "update", ".load_state_dict", ".step", ".add_param_group")
    theirs = {(call.name, call.stack): call.numbers for call in matched.single.calls}
    for call in (each for each in matched.calls(".__init__") if not each.name.startswith(_NO_OPTIMIZERS)):
        for name, number in theirs.get((call.name, call.stack), {}).items():
            if (ours := call.numbers.get(name, number)) != number:
                yield at(call, "update", "update", f"`{name}` is {ours:.6g} on the ranks, and {number:.6g} on 1 rank.")
    builds = [
        at(call, "update", "update", "The optimizer is built here.") for call in matched.calls("Optimizer.__init__")
    ]
    if diagnosis.has("rates_apart", "rate_leaves_single"):
        for stack in assignments(matched, r"""\[["']lr["']\]"""):
            yield Suspect(stack, "update", "update", "This sets the learning rate by hand.")
        for call in matched.calls("LRScheduler.__init__", "LRScheduler.step", "ReduceLROnPlateau.step"):
            yield at(call, "update", "update", "The scheduler sets the learning rate.")
    yield from builds if diagnosis.has("rates_apart", "rate_leaves_single", "stale_optimizer") else ()
    began = min((node.started for node in matched.nodes if node.results_with_gradient), default=0.0)
    changes = [
        n for n in matched.nodes if n.first.in_place and not n.has_graph and (n.started > began or n.first.module)
    ]
    owners = {name.rpartition(".")[0] for name in diagnosis.parameters} - {""}
    for node in matched.nodes if diagnosis.has("buffers_apart", "changed_between_steps") else []:
        if node.first.module in owners and node.operation.endswith("_norm"):
            yield node.suspect("update", "update", "This updates the buffers that differ, from the rank's own rows.")
    wrong = [n for n in changes if n.value in (Value.DIFFERENT, Value.PARTS) and (n.first.module or not n.is_number)]
    for first in [node for node in forward.first_differences(wrong) if node.operation != GRAD][:1]:
        yield forward.describe(first, "update")
        yield from list(forward.leads_behind(first, "update"))[:1]
    for node in [each for each in wrong if not each.changed_gradients][-1:]:
        yield node.suspect("update", "related", f"`{node.operation}` writes the result that differs here.")
    for node in changes:
        if node.first.communicates and not node.changed_gradients and not node.is_number:
            yield node.suspect("update", "related", f"`{node.operation}` exchanges values after the backward.")
    for call in matched.calls(records.STEPS):
        yield at(call, "update", "update", "The gradients agree, and the weights or the state differ after this step.")
    yield from builds
