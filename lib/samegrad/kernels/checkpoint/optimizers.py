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
import math
import re
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

from samegrad.kernels._common.exchange import digest, exchange
from samegrad.kernels._common.groups import Group, is_sharded, ranks_of
from samegrad.kernels._common.ownership import stage_of
from samegrad.kernels._common.torch_internals import FSDP1, is_a, pytree
from samegrad.kernels.checkpoint.stored import Stored
from samegrad.kernels.checkpoint.trained import State, Trained
from samegrad.kernels.zero.core import PARTS
from samegrad.kernels.zero.flat_buffer import Piece, numbers_of
from samegrad.kernels.zero.optimizer import LATER_COPY, ShardedAdamW

_WRAPPER = re.compile(r"(^|(?<=\.))(module|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")

Origin = tuple[int, State]  # the number and the settings of the parameter group in which a parameter was saved


def state_of(trained: Trained, group: Group) -> State:
    """What is stored under "optimizer". It is a collective."""
    if isinstance(trained.optimizer, ShardedAdamW):
        return _sharded_state(trained, trained.optimizer, group)
    return _torch_state(trained, any(exchange(bool(trained.outside), group)), group)


def take(trained: Trained, stored: Stored) -> Callable[[], None]:
    """Make room for the stored state, and check that it fits. The function returned gives it to the optimizer."""
    if isinstance(trained.optimizer, ShardedAdamW):
        return _take_sharded(trained, trained.optimizer, stored)
    return _take_torch(trained, stored)


def _names(trained: Trained, prefix: str = "") -> dict[torch.Tensor, str]:
    outside = {parameter: f"outside.{index}" for index, parameter in enumerate(trained.outside)}
    return {parameter: prefix + name for parameter, name in trained.names.items()} | outside


def _settings_of(group: State) -> State:
    return {name: value for name, value in group.items() if name not in ("params", "param_names")}


def _match_groups(stored: Stored, here: list[list[str]], there: list[State], origins: dict[str, Origin]) -> list[State]:
    """Each group of names gets the settings that its members had, perhaps on other ranks, or else those `there`."""
    if len(there) != len(here):
        raise stored.misfit(f"its optimizer has {len(there)} parameter groups, and this one {len(here)}")
    matched = []
    for number, names in enumerate(here):
        known = {name: origins[name] for name in names if name in origins}
        _, settings = next(iter(known.values()), (number, there[number]))
        if moved := [name for name, origin in known.items() if repr(origin) != repr((number, settings))]:
            raise stored.misfit(f"{moved[0]} is in another parameter group there")
        matched.append(settings)
    return matched


# torch's optimizers


def _torch_state(trained: Trained, has_outside: bool, group: Group) -> State:
    optimizer, names = trained.optimizer, _names(trained, "model." * has_outside)
    if (holder := _fsdp1_holder(trained, has_outside)) is not None:
        return _fsdp1_state(trained, holder)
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
        elif key in names and not _is_later_copy(trained, key):
            state["state"][names[key]] = pytree.tree_map_only(torch.Tensor, _dense, moments)
    return state


def _take_torch(trained: Trained, stored: Stored) -> Callable[[], None]:
    optimizer, prefix = trained.optimizer, "model." * ("outside" in stored.tree)
    names, holder = _names(trained, prefix), _fsdp1_holder(trained, bool(prefix))
    if holder is not None:
        here = [each["params"] for each in _fsdp1_state(trained, holder)["param_groups"]]
        examples = {prefix + name: value for name, value in trained.state()["model"].items()}
    else:
        here = [[names[parameter] for parameter in each["params"]] for each in optimizer.param_groups]
        examples = {name: parameter.detach() for parameter, name in names.items()}

    there, found = stored.take(stored.find("optimizer", "param_groups")), stored.tree["optimizer"].get("state", {})
    # Where each stage had settings of its own, the stored groups list only the parameters that this rank had.
    origins: dict[str, Origin] = dict.fromkeys(found if trained.staged else (), (-1, {}))
    origins |= {name: (number, _settings_of(each)) for number, each in enumerate(there) for name in each["params"]}
    settings = _match_groups(stored, here, [_settings_of(each) for each in there], origins)
    # A later torch may have more options, which are off by default.
    needed = {name for name, value in optimizer.defaults.items() if value is not None and value is not False}
    if missing := needed - set(settings[0]):
        raise stored.misfit(f"it has no optimizer.param_groups.0.{min(missing)}, so it is another optimizer's")

    moments = {}
    for name in filter(found.__contains__, itertools.chain(*here)):
        like = {part: _moment_like(examples.get(name), stored.shape(node)) for part, node in found[name].items()}
        moments[name] = stored.take(found[name], like)
    other = stored.take(stored.tree["optimizer"]["other_state"]) if "other_state" in stored.tree["optimizer"] else ()

    def restore() -> None:
        # The groups keep what the saved run did not have, such as a scheduler's notes.
        groups = [_settings_of(now) | then for now, then in zip(optimizer.param_groups, settings)]
        if holder is not None:
            return _restore_fsdp1(trained, holder, moments, [each | {"params": own} for each, own in zip(groups, here)])
        state, numbers = dict(other), itertools.count()
        for index, parameter in enumerate(trained.optimized):
            if own := moments.get(names[parameter]):  # the copies of a tied weight must not share their moments
                state[index] = copy.deepcopy(own) if _is_later_copy(trained, parameter) else own
        groups = [each | {"params": [next(numbers) for _ in own]} for each, own in zip(groups, here)]
        # torch casts all state to its parameter's dtype. That is undone, unless the model was cast since it was saved.
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Optimizer.load_state_dict currently casts")
            optimizer.load_state_dict({"state": state, "param_groups": groups})
        for index, parameter in enumerate(trained.optimized):
            key = f"model.{trained.names[parameter]}" if parameter in trained.names else names[parameter]
            for part, value in state.get(index, {}).items() if stored.dtypes.get(key) == parameter.dtype else ():
                if torch.is_tensor(value) and (cast := optimizer.state[parameter][part]).dtype != value.dtype:
                    optimizer.state[parameter][part] = value.to(cast.device)

    return restore


def _dense(moment: torch.Tensor) -> torch.Tensor:
    """torch cannot store SGD's sparse momentum, and a dense one gives the same steps."""
    return moment.to_dense() if moment.is_sparse else moment


def _is_later_copy(trained: Trained, parameter: torch.Tensor) -> bool:
    """A weight that is tied across stages is stored once."""
    stage = stage_of(parameter)
    return trained.staged is not None and stage is not None and not stage.is_first_copy


def _moment_like(weight: Any, shape: list[int] | None) -> torch.Tensor | None:
    """A sharded weight's moments are sharded, as optimizers make them. Other state needs no example."""
    if not shape or not (is_sharded(weight) or hasattr(weight, "local_shards")):
        return None
    return weight if shape == list(weight.shape) else weight.new_zeros(shape)


def _fsdp1_holder(trained: Trained, has_outside: bool) -> nn.Module | None:
    """Under FSDP1, one module that holds every parameter, which torch's functions need."""
    if not any(is_a(module, FSDP1) for module in trained.module.modules()):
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
    """torch would drop the state of a parameter that is frozen now, although it may be unfrozen again."""
    state: Any = {"state": moments, "param_groups": groups}
    trained.optimizer.state.setdefault(trained.optimized[0], {})  # again, so that there is no trial step
    with contextlib.ExitStack() as undo:
        for frozen in (each for each in trained.optimized if each.is_floating_point() and not each.requires_grad):
            undo.callback(frozen.requires_grad_(True).requires_grad_, False)
        set_optimizer_state_dict(holder, trained.optimizer, state, options=StateDictOptions(strict=False))


# ShardedAdamW


class _Source(NamedTuple):
    """Where a checkpoint has one parameter's state."""

    buffer: str  # such as "group0"
    start: int
    name: str
    shape: tuple[int, ...]
    steps: int
    origin: Origin


def _own_buffer(optimizer: ShardedAdamW, group: Group) -> str:
    """The data-parallel groups are numbered in the order of their first ranks."""
    first = ranks_of(optimizer.group)[0]
    return f"group{sorted(set(exchange(first, group))).index(first)}"


def _stored_names(trained: Trained, optimizer: ShardedAdamW) -> dict[str, str]:
    """From the optimizer's name for a parameter to the checkpoint's."""
    names = _names(trained)
    copies = {own for own in optimizer.names.values() if trained.staged and own.endswith(LATER_COPY)}
    return {own: own if own in copies else names.get(parameter, own) for parameter, own in optimizer.names.items()}


def _sharded_state(trained: Trained, optimizer: ShardedAdamW, group: Group) -> State:
    own, names = _own_buffer(optimizer, group), _stored_names(trained, optimizer)
    slices, missed = optimizer._export()
    first, *others = optimizer.param_groups
    state, length = _settings_of(first), slices.buffer.length
    for part, shard in slices.shards.items():  # without their padding, and as parts of whole vectors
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
    own = _own_buffer(optimizer, stored.group)
    stored.find("optimizer", "group0", "layout")
    buffers = {key: _read_buffer(stored, key) for key in stored.tree["optimizer"]}
    steps, there, _ = buffers.get(own, buffers["group0"])
    everything = [source for key in sorted(buffers, key=own.__eq__) for source in buffers[key][2]]  # its own win
    sources = _match_names(trained, optimizer, everything, stored)
    unmatched = {each.name for each in everything} - {each.name for each in sources.values()}
    stored.unplaced |= {f"optimizer's state of {name}" for name in unmatched if not name.endswith(LATER_COPY)}
    here = [[optimizer.names[parameter] for parameter in each["params"]] for each in optimizer.param_groups]
    settings = _match_groups(stored, here, there, {name: source.origin for name, source in sources.items()})

    def whence(piece: Piece) -> tuple[str, int]:
        """The buffer that has the piece, and how much further on. Each read takes a whole file, so alike ones join."""
        source = sources[piece.name]
        return source.buffer, source.start + piece.in_parameter.start - piece.in_stretch.start

    slices = optimizer._new_slices(sorted(sources, key=lambda name: sources[name][:2]))
    for (buffer, shift), run in itertools.groupby(
        slices.buffer.pieces(slices.start, slices.buffer.slice_length), whence
    ):
        places = [piece.in_stretch for piece in run]
        start, stop, keys = places[0].start, places[-1].stop, stored.tree["optimizer"][buffer]
        stored.stretches += [(keys[part], start + shift, shard[start:stop]) for part, shard in slices.shards.items()]

    def restore() -> None:
        for now, then in zip(optimizer.param_groups, settings):
            now.update(then)
        counts = {name: source.steps for name, source in sources.items()}
        optimizer._install(slices, max([steps, *counts.values()]), counts)

    return restore


def _read_buffer(stored: Stored, key: str) -> tuple[int, list[State], list[_Source]]:
    """One data-parallel group's count of steps, the settings of its parameter groups, and its parameters."""
    node = stored.tree["optimizer"][key]
    stored.unplaced -= {node[part] for part in PARTS}
    first = stored.take({name: node[name] for name in sorted(node.keys() - PARTS)})
    layout, steps, missed = ast.literal_eval(first.pop("layout")), first.pop("steps"), dict(first.pop("missed", ()))
    more = first.pop("more_groups", ())
    origins = {name: (number, settings) for number, (members, settings) in enumerate(more, 1) for name in members}
    starts = itertools.accumulate(map(math.prod, layout.values()), initial=0)
    sources = [
        _Source(key, start, name, shape, steps - missed.get(name, 0), origins.get(name, (0, first)))
        for (name, shape), start in zip(layout.items(), starts)
    ]
    return steps, [first, *(settings for _, settings in more)], sources


def _match_names(trained: Trained, optimizer: ShardedAdamW, found: list[_Source], stored: Stored) -> dict[str, _Source]:
    """By the optimizer's names. Earlier releases stored those names themselves, or names with wrappers' parts."""
    by_name = {_WRAPPER.sub("", each.name): each for each in found} | {each.name: each for each in found}
    names, sources = _stored_names(trained, optimizer), {}
    for parameter, own in optimizer.names.items():
        spellings = names[own], names[own].removesuffix(LATER_COPY), own, _WRAPPER.sub("", own)
        if source := next((by_name[each] for each in spellings if each in by_name), None):
            if source.shape != (shape := tuple(numbers_of(parameter).shape)):
                key = source.name if source.name.startswith("outside.") else f"model.{source.name}"
                raise stored.misfit(f"{key} has shape {list(source.shape)} there, and {list(shape)} on this rank")
            sources[own] = source
    return sources
