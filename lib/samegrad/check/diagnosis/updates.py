"""Holds the weights, the buffers and the optimizer against each other's replicas, and against the single process's."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass

import torch

from samegrad.agreement.measure import distance, measure
from samegrad.agreement.report import Finding, abbreviate_names
from samegrad.check.diagnosis.pairing import Comparison, Replica, Step, ranks_of
from samegrad.check.diagnosis.record import CodedFinding, name_ranks
from samegrad.check.events import Uninitialised, only
from samegrad.check.probe.aligning.layout import first_values
from samegrad.check.records import Piece

# These move each element by its own gradient alone, so it makes no difference to them how a tensor is sharded.
_ELEMENTWISE = {"SGD", "Adam", "AdamW", "Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop"}
_OPTION_NAMES = {"lr": "learning rate", "weight_decay": "weight decay"}
_NEGLIGIBLE = 1e-8  # for each element of a weight that starts at 0, and has only been moved by rounding
_ROUNDINGS = 2  # units in the last place by which a weight may differ
_NOISE_IN_PARAMETER, _NOISE_IN_MODULE = 1e-3, 1e-4  # of a gradient's RMS


@dataclass(frozen=True)
class _Fault:
    """Faults with the same sentence and ranks become one finding. The sentence has a slot for the largest size."""

    code: str
    key: str
    sentence: str
    ranks: tuple[int, ...]
    size: float = 0.0


def _findings(comparison: Comparison, kind: str, faults: list[_Fault]) -> list[Finding]:
    groups: dict[tuple[str, str, tuple[int, ...]], list[_Fault]] = defaultdict(list)
    for fault in faults:
        groups[fault.code, fault.sentence, fault.ranks].append(fault)
    findings: list[Finding] = []
    for (code, sentence, ranks), members in groups.items():
        message = sentence.replace("{size}", f"{max(each.size for each in members):.2g}")
        names = [comparison.labels[each.key] for each in members]
        findings.append(CodedFinding(kind, names, list(ranks), None, message, code))
    return findings


def is_elementwise(optimizer: str) -> bool:
    return optimizer.rpartition(".")[2] in _ELEMENTWISE


def _norm(tensor: torch.Tensor) -> float:
    return distance(tensor, tensor, 0.0)


def differs_beyond_rounding(gap: float, allowed: float, weight: torch.Tensor) -> bool:
    """Whether a distance exceeds what is allowed, plus the rounding of the weight itself. NaN does."""
    if gap == 0:
        return False
    rounding = _ROUNDINGS * torch.finfo(weight.dtype).eps * _norm(weight) if weight.is_floating_point() else 0.0
    return not gap <= allowed + rounding


def without_noise(comparison: Comparison, step: Step, key: str, *tensors: torch.Tensor) -> list[torch.Tensor]:
    """Blank out the elements whose gradient is mere rounding. Adam moves them a whole step in a random direction."""
    if (gradient := comparison.load(step.single["parameters"][key]["gradient"])) is None or not gradient.numel():
        return list(tensors)
    module = key.rpartition(".")[0]
    siblings = [
        each["gradient"] for other, each in step.single["parameters"].items() if other.rpartition(".")[0] == module
    ]
    largest = max(_rms(comparison.store.get(each)) for each in siblings if each)
    floor = max(_NOISE_IN_PARAMETER * _rms(gradient), _NOISE_IN_MODULE * largest)
    noise = gradient.abs() < floor
    if gradient.ndim > 1:  # in a matrix an exact 0 is an unused row, say; in a bias it may be rounding too
        noise &= gradient != 0
    return [tensor.masked_fill(noise, 0) for tensor in tensors]


def _is_all_noise(comparison: Comparison, step: Step, key: str) -> bool:
    gradient = comparison.load(step.single["parameters"][key]["gradient"])
    return gradient is None or not without_noise(comparison, step, key, gradient)[0].any()


def _rms(tensor: torch.Tensor) -> float:
    return _norm(tensor) / math.sqrt(max(tensor.numel(), 1))


def _apart(replicas: list[Replica], values: list[torch.Tensor | None], allowed: float) -> tuple[tuple[int, ...], float]:
    """The ranks whose value is not the first replica's, and the largest distance relative to that value."""
    if (first := values[0]) is None:
        return (), 0.0
    gaps = [0.0 if value is None or value is first else distance(value, first) for value in values]
    odd = [replica for replica, gap in zip(replicas, gaps) if differs_beyond_rounding(gap, allowed, first)]
    if not odd:
        return (), 0.0
    return tuple(ranks_of(odd)), max(gaps) / max(_norm(value) for value in values if value is not None)


def start_findings(comparison: Comparison) -> list[Finding]:
    """Replicas that begin with different parameters. This needs no single process."""
    faults = []
    for key, info in comparison.single["weights"].items():
        if not info["buffer"] and (replicas := comparison.replicas(key)):
            values = comparison.tensors(replicas, lambda piece: comparison.first_values[piece["rank"]][piece["key"]])
            odd, size = _apart(replicas, values, 0.0)
            what = "weights" if comparison.is_trained(key) else "frozen weights"
            if odd:
                sentence = (
                    f"The replicas start from different {what}: {name_ranks(list(odd))} by up to {{size}}, "
                    f"against {name_ranks(ranks_of(replicas[:1]))}."
                )
                faults.append(_Fault("start_differs", key, sentence, odd, size))
    return _findings(comparison, "unsynced", faults)


def uninitialised_findings(comparison: Comparison) -> list[Finding]:
    found = {rank: own for rank, events in enumerate(comparison.events) if (own := only(Uninitialised, events))}
    names = list(dict.fromkeys(name for own in found.values() for each in own for name in each.names))
    message = (
        f"The script never initialised {abbreviate_names(names)} after to_empty() or torch.empty(). In training "
        "they hold whatever was in that memory."
    )
    return [CodedFinding("update", names, list(found), None, message, "uninitialised")] if found else []


def twin_findings(comparison: Comparison) -> list[Finding]:
    """Different parts of the model that have the same values on different ranks, which the single process's have not.

    Its weights are replaced by the ranks' own, so its gradients cannot show this.
    """
    holders: dict[str, list[tuple[str, Piece]]] = defaultdict(list)
    was_given_draws = any(each["joined"] and not each["in_training"] for each in comparison.single["draws"].values())
    for key in filter(
        comparison.is_trained, comparison.labels if comparison.layout["loaded"] or was_given_draws else ()
    ):
        for piece in next(iter(comparison.replicas(key)), []):
            holders[comparison.first_values[piece["rank"]][piece["key"]]].append((key, piece))
    # The stages of a pipeline get other inputs, so their equal layers soon part.
    has_stages = len({bool(own[0].losses) for own in comparison.activities}) > 1
    faults = []
    for stored, twins in holders.items():
        are_shards, ranks = twins[0][1]["dim"] is not None, tuple(sorted({piece["rank"] for _, piece in twins}))
        if not len(twins) == len(ranks) > 1 or (has_stages and not are_shards):
            continue
        if comparison.store.get(stored).unique().numel() > 1:
            what = "shards" if are_shards else "different layers or experts"
            sentence = f"The {what} on {name_ranks(ranks)} start as exact copies of each other."
            faults += [_Fault("twin_shards", key, sentence, ranks) for key in dict(twins)]
    return _findings(comparison, "update", faults)


def not_given_start_weights(comparison: Comparison) -> list[str]:
    """The parameters that the single process did not have the ranks' values of, at its first step."""
    found = []
    for key, stored in comparison.single["updates"][0]["before"].items():
        if not comparison.single["weights"][key]["buffer"] and (replicas := comparison.replicas(key)):
            [theirs] = comparison.tensors(replicas[:1], lambda p: comparison.first_values[p["rank"]][p["key"]])
            own = comparison.store.get(stored)
            if theirs is not None and distance(theirs.to(own.dtype), own) > comparison.tolerance * _norm(own):
                found.append(comparison.labels[key])
    return found


def one_sided_findings(comparison: Comparison) -> list[Finding]:
    """Parameters that are trained on one side only."""
    faults = []
    for key, info in comparison.single["weights"].items():
        infos = [comparison.info(piece) for piece in comparison.pieces(key)]
        if info["trained"] and info["has_gradient"] and not any(each["trained"] for each in infos):
            sentence = "These parameters are trained on 1 rank, but the ranks freeze them or never step them."
            faults.append(_Fault("trained_on_one_side", key, sentence, tuple(comparison.all_ranks)))
        elif not info["trained"] and any(each["trained"] and each["has_gradient"] for each in infos):
            sentence = "The ranks train these parameters, but on 1 rank they are frozen or never stepped."
            faults.append(_Fault("trained_on_one_side", key, sentence, tuple(ranks_of(comparison.replicas(key)))))
    return _findings(comparison, "missing", faults)


def stale_copy_findings(comparison: Comparison) -> list[Finding]:
    """An optimizer that holds a tensor which is in no model, in place of the model's own parameter of that shape."""
    ranks_by_label = defaultdict(list)
    for rank, record in enumerate(comparison.ranks):
        infos = record["weights"].values()
        stale = [
            each["shape"] for each in infos if each["trained"] and not each["in_model"] and not each["has_gradient"]
        ]
        for info in infos:
            if info["has_gradient"] and not info["trained"] and info["shape"] in stale:
                ranks_by_label[info["label"]].append(rank)
    if not ranks_by_label:
        return []
    message = (
        "These parameters get gradients, but are never updated. In their place the optimizer holds tensors of the same "
        "shape that are no longer in the model."
    )
    ranks = sorted({rank for each in ranks_by_label.values() for rank in each})
    return [CodedFinding("update", list(ranks_by_label), ranks, None, message, "stale_optimizer")]


def step_count_findings(comparison: Comparison) -> list[Finding]:
    """Parameters that one side, or some of the ranks, stepped less often than the others."""
    single, last = comparison.single, comparison.last_step
    counts = Counter(key for update in single["updates"] for key in update["parameters"])
    ranks_ended = all(record["progress"]["ended"] for record in comparison.ranks)
    single_was_cut_short = not single["progress"]["ended"] and single["progress"]["steps"] < last
    # A rank that never steps a parameter may be sent its new value. A second step has shown whether it was.
    fewest = 0 if last == 1 else 1
    faults = []
    for key in filter(comparison.is_trained, counts):
        replicas = comparison.replicas(key)
        if not replicas or not single["weights"][key]["has_gradient"]:
            continue
        theirs = [min(len(comparison.history.updates_of(piece)) for piece in replica) for replica in replicas]
        most, everyone = max(theirs), tuple(ranks_of(replicas))
        if most < counts[key] and (most < last or ranks_ended):
            sentence = f"The ranks stopped stepping these parameters after {_count_steps(most)}, but 1 rank went on."
            faults.append(_Fault("step_count", key, sentence, everyone))
        elif counts[key] < min(most, last) and not single_was_cut_short:
            sentence = f"On 1 rank these parameters took only {_count_steps(counts[key])}, but the ranks went on."
            faults.append(_Fault("step_count", key, sentence, everyone))
        elif behind := ranks_of([each for each, count in zip(replicas, theirs) if fewest <= count < min(most, last)]):
            sentence = f"These parameters are stepped less often on {name_ranks(behind)} than on the other ranks."
            faults.append(_Fault("step_count", key, sentence, tuple(behind)))
    return _findings(comparison, "update", faults)


def _count_steps(count: int) -> str:
    return "1 step" if count == 1 else f"{count} steps"


def drift_findings(comparison: Comparison, step: Step, buffers: bool, against_single: bool) -> list[Finding]:
    """Parameters, or else buffers, that are no longer what they should be when this step comes.

    This sees what the script does between its optimizer's steps: an average of the weights, say, or a clamp.
    """
    faults, starts = [], first_values(comparison.single)
    for key, stored in step.single["before"].items():
        info = comparison.single["weights"][key]
        changes = info["changes"] or any(comparison.info(piece)["changes"] for piece in comparison.pieces(key))
        if info["buffer"] != buffers or not changes:
            continue

        def their_value(piece: Piece, key: str = key) -> str | None:
            """None unless the rank is at the same point for this parameter, or never steps it."""
            if (index := step.ranks.get(piece["rank"])) is None:
                return None
            updates = comparison.history.updates_of(piece)
            if updates and sum(each < index for each in updates) != step.counts.get(key, 0):
                return None
            return comparison.ranks[piece["rank"]]["updates"][index]["before"].get(piece["key"])

        replicas = [replica for replica in comparison.replicas(key) if all(map(their_value, replica))]
        if not replicas:
            continue
        own, values = comparison.store.get(stored), comparison.tensors(replicas, their_value)
        if any(value is None or value.shape != own.shape for value in values):
            continue  # a buffer that has grown
        if buffers:
            allowed = comparison.tolerance * max(_norm(own), 1e-2 * math.sqrt(own.numel())) * own.is_floating_point()
        else:
            allowed = comparison.tolerance * distance(own, comparison.store.get(starts[key]))
            allowed += _NEGLIGIBLE * math.sqrt(own.numel())
        what = "buffers" if buffers else "weights" if comparison.is_trained(key) else "frozen copies"
        odd, size = _apart(replicas, values, allowed)
        if odd:
            sentence = f"The replicas' {what} have parted: those of {name_ranks(list(odd))} are off by up to {{size}}."
            idle = ranks_of([each for each in replicas if not comparison.history.updates_of(each[0])])
            if idle and comparison.is_trained(key):
                sentence += f" No optimizer steps them on {name_ranks(idle)}."
            faults.append(_Fault("buffers_apart" if buffers else "weights_apart", key, sentence, odd, size))
        elif against_single and values[0] is not None:
            gap = distance(values[0], own)
            if differs_beyond_rounding(gap, allowed, own):
                sentence = f"The ranks' {what} differ from the single process's by up to {{size}}."
                if not buffers:
                    sentence += " The script changed them outside the optimizer's step."
                size = gap / max(_norm(own), _norm(values[0]))
                faults.append(_Fault("changed_between_steps", key, sentence, tuple(ranks_of(replicas)), size))
    return _findings(comparison, "update", faults)


def update_findings(comparison: Comparison, step: Step, agreeing: set[str], against_single: bool) -> list[Finding]:
    """What the optimizer did with gradients that agree. `agreeing` has the labels of those that are no mere noise."""
    faults = []
    for key in filter(comparison.is_trained, step.keys):
        found = _option_faults(comparison, step, key, against_single)
        if not found and comparison.labels[key] in agreeing and not _is_all_noise(comparison, step, key):
            found = _state_faults(comparison, step, key, against_single)
        faults += found or _weight_faults(comparison, step, key, against_single)
    return _findings(comparison, "update", faults)


def _number_faults(
    key: str, name: str, replicas: list[Replica], theirs: list[float], own: float | None, tolerance: float, code: str
) -> list[_Fault]:
    """One number of the optimizer's, on each replica and in the single process."""
    what, show = f"The optimizer's {name}", code != "state" or name == "step count"
    odd = [index for index, value in enumerate(theirs) if not math.isclose(value, theirs[0], rel_tol=tolerance)]
    if odd:
        first, other, ranks = theirs[0], theirs[odd[0]], ranks_of([replicas[index] for index in odd])
        places = name_ranks(ranks_of(replicas[:1])), name_ranks(ranks_of([replicas[odd[0]]]))
        sentence = f"{what} differs between {places[0]} and {name_ranks(ranks)}, so the replicas part."
        if show:
            sentence = f"{what} is {first:g} on {places[0]} and {other:g} on {places[1]}, so the replicas part."
        return [_Fault(f"{code}s_apart", key, sentence, tuple(ranks))]
    if own is None or math.isclose(theirs[0], own, rel_tol=tolerance):
        return []
    sentence = f"{what} on the ranks is not the single process's."
    if show:
        sentence = f"{what} is {theirs[0]:g} on the ranks and {own:g} in the single process."
    sentence += " If that is on purpose, pass --gradients-only." * (code == "rate")
    return [_Fault(f"{code}_leaves_single", key, sentence, tuple(ranks_of(replicas)))]


def _option_faults(comparison: Comparison, step: Step, key: str, against_single: bool) -> list[_Fault]:
    shards = [[piece] for replica in comparison.stepped(step, key) for piece in replica]
    options = [comparison.record(step, key, piece)["options"] for [piece] in shards]
    for name, own in step.single["parameters"][key]["options"].items():
        if all(name in each for each in options):
            what, theirs = _OPTION_NAMES.get(name, name), [each[name] for each in options]
            tolerance, code = min(comparison.tolerance, 1e-4), "rate" if name == "lr" else "option"
            faults = _number_faults(key, what, shards, theirs, own if against_single else None, tolerance, code)
            if faults:
                return faults
    return []


def _state_faults(comparison: Comparison, step: Step, key: str, against_single: bool) -> list[_Fault]:
    replicas, single = comparison.stepped(step, key), step.single["parameters"][key]
    states = [[comparison.record(step, key, piece)["state"] for piece in replica] for replica in replicas]
    for name, own in single["state"].items():
        if all(name in state for pieces in states for state in pieces):
            is_count = name == "step"
            theirs = [pieces[0][name] if is_count else math.hypot(*(s[name] for s in pieces)) for pieces in states]
            what = "step count" if is_count else f"state {name}"
            tolerance = 0.0 if is_count else max(4 * comparison.tolerance, 1e-5)  # a state may be a gradient's square
            if faults := _number_faults(
                key, what, replicas, theirs, own if against_single else None, tolerance, "state"
            ):
                return faults
    return []


def _weight_faults(comparison: Comparison, step: Step, key: str, against_single: bool) -> list[_Fault]:
    single, replicas = step.single["parameters"][key], comparison.stepped(step, key)
    before, own = comparison.load(step.single["before"].get(key)), comparison.load(single["after"])
    values = comparison.tensors_of_step(step, key, lambda each: each["after"])
    if before is None or own is None or (theirs := values[0]) is None:
        return []
    allowed = comparison.tolerance * distance(own, before)
    odd, size = _apart(replicas, values, allowed)
    if odd:
        sentence = f"After the update the replicas have parted: {name_ranks(list(odd))} by up to {{size}}."
        return [_Fault("weights_apart", key, sentence, odd, size)]
    against_single &= is_elementwise(step.single["optimizer"]) or not comparison.single.get("sketched")
    if not against_single or not differs_beyond_rounding(distance(theirs, own), allowed, own):
        return []
    # Where the ranks' optimizer reduces the gradients itself, the single process did not get exactly the same bits.
    their_signal, own_signal = without_noise(comparison, step, key, theirs, own)
    if not differs_beyond_rounding(distance(their_signal, own_signal), allowed, own):
        return []
    wide = torch.promote_types(own.dtype, torch.float32)
    error = measure(key, [theirs.to(wide) - before], own.to(wide) - before).ranks[0].error
    sentence = "From the same gradient, the ranks' optimizer makes another update: the error is up to {size}."
    return [_Fault("other_update", key, sentence, tuple(ranks_of(replicas)), error)]
