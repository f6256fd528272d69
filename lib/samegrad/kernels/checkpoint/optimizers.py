"""How an optimizer's state goes into a checkpoint and comes back, under its parameters' names.

For torch's optimizers, the keys are those of `get_optimizer_state_dict`. That function takes a trial step to find out
what state there would be, which some optimizers cannot do and which step hooks would notice. Here the checkpoint itself
says so. Only FSDP1's state passes through torch's functions, since nothing else can take its flat tensors apart.

For `ShardedAdamW`, each data-parallel group stores its flat buffer whole, with the names and shapes in it. A rank reads
its parameters' stretches by those names, from whichever group had them, so the slices and the stages may be cut anew.
"""

import ast
import contextlib
import copy
import itertools
import re
import warnings
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

from samegrad.kernels._common.exchange import digest, exchange
from samegrad.kernels._common.groups import Group, is_sharded, ranks_of
from samegrad.kernels._common.torch_internals import pytree
from samegrad.kernels.checkpoint.stored import State, Stored
from samegrad.kernels.checkpoint.trained import Trained
from samegrad.kernels.zero.core import PARTS
from samegrad.kernels.zero.flat_buffer import FlatBuffer, Piece, numbers_of
from samegrad.kernels.zero.optimizer import ShardedAdamW
from samegrad.kernels.zero.replicas import LATER_COPY

_WRAPPER = re.compile(r"(^|(?<=\.))(module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


def state_of(trained: Trained, group: Group) -> State:
    """What is stored under "optimizer". It is a collective."""
    if isinstance(optimizer := trained.optimizer, ShardedAdamW):
        return _sharded_state(trained, optimizer, group)
    has_outside = any(exchange(bool(trained.outside), group))
    if (holder := _fsdp1_holder(trained, has_outside)) is not None:
        return _fsdp1_state(trained, holder)
    names = _names(trained, "model." * has_outside)
    groups = [_settings_of(each) | {"params": [names[p] for p in each["params"]]} for each in optimizer.param_groups]
    state: State = {"state": {}, "param_groups": groups}
    if trained.staged is not None:
        on_ranks = exchange(groups, group)
        if len({digest([_settings_of(each) for each in found]) for found in on_ranks}) > 1:
            state["param_groups"] = tuple(groups)  # torch stores a tuple whole, so each rank keeps its own
        else:  # the groups list all stages' parameters, as they would in one process
            for each, parts in zip(groups, zip(*on_ranks)):
                each["params"] = list(dict.fromkeys(name for part in parts for name in part["params"]))
    for key, moments in optimizer.state.items():
        if not isinstance(key, torch.Tensor):  # some optimizers keep a counter there
            state["other_state"] = (*state.get("other_state", ()), (key, moments))
        elif key in names and key not in trained.later_copies:
            # torch cannot store SGD's sparse momentum, and a dense one gives the same steps.
            dense = pytree.tree_map_only(
                torch.Tensor, lambda each: each.to_dense() if each.is_sparse else each, moments
            )
            state["state"][names[key]] = dense
    return state


def take(trained: Trained, stored: Stored) -> Callable[[], None]:
    """Read the stored state, and check that it fits. The function returned gives it to the optimizer."""
    if isinstance(optimizer := trained.optimizer, ShardedAdamW):
        return _take_sharded(trained, optimizer, stored)
    prefix = "model." * ("outside" in stored.tree)
    names, holder = _names(trained, prefix), _fsdp1_holder(trained, bool(prefix))
    if holder is not None:
        here = [each["params"] for each in _fsdp1_state(trained, holder)["param_groups"]]
        weights = {prefix + name: value for name, value in trained.state()["model"].items()}
    else:
        here = [[names[parameter] for parameter in each["params"]] for each in optimizer.param_groups]
        weights = {name: parameter.detach() for parameter, name in names.items()}

    there, tree = stored.take(stored.find("optimizer", "param_groups")), stored.tree["optimizer"]
    found = tree.get("state", {})
    # Where each stage had settings of its own, the stored groups list only the parameters that this rank had.
    settings = _match_groups(stored, here, [there], must_be_listed=found if trained.staged else ())
    # A later torch may have more options, which are off by default.
    needed = {name for name, value in optimizer.defaults.items() if value is not None and value is not False}
    if missing := needed - set(settings[0]):
        raise stored.misfit(f"it has no optimizer.param_groups.0.{min(missing)}, so it is another optimizer's")

    moments, other = {}, stored.take(tree["other_state"]) if "other_state" in tree else ()
    for name in filter(found.__contains__, itertools.chain(*here)):
        weight: Any = weights.get(name)  # if it is sharded, so are its moments
        is_divided = (is_sharded(weight) or hasattr(weight, "local_shards")) and len(weight.shape) > 0
        moments[name] = stored.take(found[name], dict.fromkeys(found[name], weight if is_divided else None))

    def restore() -> None:
        # The groups keep what the saved run did not have, such as a scheduler's notes.
        groups = [_settings_of(now) | then for now, then in zip(optimizer.param_groups, settings)]
        if holder is not None:
            return _restore_fsdp1(trained, holder, moments, [each | {"params": own} for each, own in zip(groups, here)])
        state, numbers, keys = dict(other), itertools.count(), _names(trained, "model.")
        for index, parameter in enumerate(trained.optimized):
            if own := moments.get(names[parameter]):  # the copies of a tied weight must not share their moments
                state[index] = copy.deepcopy(own) if parameter in trained.later_copies else own
        groups = [each | {"params": [next(numbers) for _ in own]} for each, own in zip(groups, here)]
        # torch casts all state to its parameter's dtype. That is undone, unless the model was cast since it was saved.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Optimizer.load_state_dict currently casts")
            optimizer.load_state_dict({"state": state, "param_groups": groups})
        for index, parameter in enumerate(trained.optimized):
            was_cast = stored.dtypes.get(keys[parameter]) != parameter.dtype
            for part, value in () if was_cast else state.get(index, {}).items():
                if torch.is_tensor(value) and (cast := optimizer.state[parameter][part]).dtype != value.dtype:
                    optimizer.state[parameter][part] = value.to(cast.device)

    return restore


def _names(trained: Trained, prefix: str = "") -> dict[torch.Tensor, str]:
    outside = {parameter: f"outside.{index}" for index, parameter in enumerate(trained.outside)}
    return {parameter: prefix + name for parameter, name in trained.names.items()} | outside


def _settings_of(group: State) -> State:
    return {name: value for name, value in group.items() if name not in ("params", "param_names")}


def _match_groups(
    stored: Stored, here: list[list[str]], saved: list[list[State]], must_be_listed: Iterable[str] = ()
) -> list[State]:
    """Each group of names gets the settings that its members had in any `saved` param_groups, or else in the last."""
    if len(saved[-1]) != len(here):
        raise stored.misfit(f"its optimizer has {len(saved[-1])} parameter groups, and this one {len(here)}")
    origins: dict[str, tuple[int, State]] = dict.fromkeys(must_be_listed, (-1, {}))
    for groups in saved:
        origins |= {name: (number, _settings_of(each)) for number, each in enumerate(groups) for name in each["params"]}
    matched = []
    for number, names in enumerate(here):
        known = {name: origins[name] for name in names if name in origins}
        _, settings = next(iter(known.values()), (number, _settings_of(saved[-1][number])))
        if moved := [name for name, origin in known.items() if repr(origin) != repr((number, settings))]:
            raise stored.misfit(f"{moved[0]} is in another parameter group there")
        matched.append(settings)
    return matched


# FSDP1


def _fsdp1_holder(trained: Trained, has_outside: bool) -> nn.Module | None:
    """Under FSDP1, one module that holds every parameter, which torch's functions need."""
    if not trained.has_fsdp1:
        return None
    outside = nn.ParameterList(trained.outside)
    return nn.ModuleDict({"model": trained.module, "outside": outside}) if has_outside else trained.module


def _fsdp1_state(trained: Trained, holder: nn.Module) -> State:
    """torch takes its trial step if the optimizer has no state. Empty entries keep it from that."""
    with contextlib.ExitStack() as undo:
        if not (state := trained.optimizer.state):
            undo.callback(state.clear)
            trainable = [each for each in trained.optimized if each.requires_grad]
            state.update({each: {} for each in trainable or trained.optimized})
        return get_optimizer_state_dict(holder, trained.optimizer)


def _restore_fsdp1(trained: Trained, holder: nn.Module, moments: State, groups: list[State]) -> None:
    """torch would drop the state of a parameter that is frozen now, and mix up the settings beside an empty group."""
    optimizer, state = trained.optimizer, dict[str, Any](state=moments, param_groups=[g for g in groups if g["params"]])
    optimizer.state.setdefault(trained.optimized[0], {})  # again, so that there is no trial step
    with contextlib.ExitStack() as undo:
        for frozen in (each for each in trained.optimized if each.is_floating_point() and not each.requires_grad):
            undo.callback(frozen.requires_grad_(True).requires_grad_, False)
        undo.callback(setattr, optimizer, "param_groups", optimizer.param_groups)
        optimizer.param_groups = [each for each in optimizer.param_groups if each["params"]]
        set_optimizer_state_dict(holder, optimizer, state, options=StateDictOptions(strict=False))
    for now, then in zip(optimizer.param_groups, groups):
        now.update(_settings_of(then))


# ShardedAdamW


class _Source(NamedTuple):
    """Where a checkpoint has one parameter's state."""

    buffer: str  # such as "group0"
    start: int
    name: str
    shape: tuple[int, ...]
    steps: int


def _own_names(trained: Trained, optimizer: ShardedAdamW, group: Group) -> tuple[str, dict[str, str]]:
    """The checkpoint's name for this rank's buffer, and for each of the optimizer's names. It is a collective."""
    first, names = ranks_of(optimizer.group)[0], _names(trained)
    number = sorted(set(exchange(first, group))).index(first)  # the groups are in the order of their first ranks
    names |= {parameter: own for parameter, own in optimizer.names.items() if trained.staged and LATER_COPY in own}
    return f"group{number}", {own: names.get(parameter, own) for parameter, own in optimizer.names.items()}


def _sharded_state(trained: Trained, optimizer: ShardedAdamW, group: Group) -> State:
    own, names = _own_names(trained, optimizer, group)
    slices, shards, missed = optimizer._export()
    first, *others = optimizer.param_groups
    state, length = _settings_of(first), slices.buffer.length
    for part, shard in shards.items():  # without their padding, and as parts of whole vectors
        state[part] = shard[: max(length - slices.start, 0)]
        if slices.size > 1:
            mesh = DeviceMesh.from_group(slices.group or dist.group.WORLD, slices.device.type)  # type: ignore[arg-type]
            state[part] = DTensor.from_local(state[part], mesh, [Shard(0)], shape=torch.Size([length]), stride=(1,))
    state["layout"] = repr({names[name]: shape for name, shape in optimizer.layout.items()})
    state["steps"] = optimizer.steps
    # These two are tuples because torch stores a tuple as one value.
    if missed:
        state["missed"] = tuple((names[name], count) for name, count in missed.items())
    if others:
        members = [[names[optimizer.names[parameter]] for parameter in each["params"]] for each in others]
        state["more_groups"] = tuple(zip(members, map(_settings_of, others)))
    return {own: state}


def _take_sharded(trained: Trained, optimizer: ShardedAdamW, stored: Stored) -> Callable[[], None]:
    own_buffer, names = _own_names(trained, optimizer, stored.group)
    stored.find("optimizer", "group0", "layout")
    buffers, saved_groups, found = stored.tree["optimizer"], [], {}
    for key in sorted(buffers, key=lambda key: (key == own_buffer, key == "group0")):  # the last has the last word
        stored.unplaced -= {buffers[key][part] for part in PARTS}
        first = stored.take({name: buffers[key][name] for name in sorted(buffers[key].keys() - PARTS)})
        layout, steps, missed = ast.literal_eval(first.pop("layout")), first.pop("steps"), dict(first.pop("missed", ()))
        more = [settings | {"params": members} for members, settings in first.pop("more_groups", ())]
        saved_groups.append([first | {"params": list(layout)}, *more])
        for (name, shape), start in zip(layout.items(), FlatBuffer(layout, 1).starts):
            found[name] = _Source(key, start, name, shape, steps - missed.get(name, 0))

    # Earlier releases stored the optimizer's own names, or names with wrappers' parts.
    by_name, sources = {_WRAPPER.sub("", name): source for name, source in found.items()} | found, {}
    for parameter, own in optimizer.names.items():
        spellings = names[own], names[own].replace(LATER_COPY, ""), own, _WRAPPER.sub("", own)
        if source := next((by_name[each] for each in spellings if each in by_name), None):
            if source.shape != (shape := tuple(numbers_of(parameter).shape)):
                key = source.name if source.name.startswith("outside.") else f"model.{source.name}"
                raise stored.misfit(f"{key} has shape {list(source.shape)} there, and {list(shape)} on this rank")
            sources[own] = source
    unmatched = found.keys() - {source.name for source in sources.values()}
    stored.unplaced |= {f"optimizer's state of {name}" for name in unmatched if LATER_COPY not in name}
    here = [[optimizer.names[parameter] for parameter in each["params"]] for each in optimizer.param_groups]
    matched = _match_groups(
        stored, [[sources[own].name for own in each if own in sources] for each in here], saved_groups
    )

    def whence(piece: Piece) -> tuple[str, int]:
        """The buffer that has the piece, and how much further on. Each read takes a whole file, so alike ones join."""
        source = sources[piece.name]
        return source.buffer, source.start + piece.in_parameter.start - piece.in_stretch.start

    slices = optimizer._new_slices(sorted(sources, key=lambda name: sources[name][:2]))
    for (key, shift), run in itertools.groupby(slices.own.values(), whence):
        places = [piece.in_stretch for piece in run]
        for part, shard in slices.shards.items():
            stored.read(buffers[key][part], shard[places[0].start : places[-1].stop], places[0].start + shift)

    def restore() -> None:
        for now, then in zip(optimizer.param_groups, matched):
            now.update(then)
        counts = {name: source.steps for name, source in sources.items()}
        optimizer._install(slices, max([steps, *counts.values()]), counts)

    return restore
