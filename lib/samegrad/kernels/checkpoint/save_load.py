"""Saving a run, and resuming it. Loading reads and checks everything before it changes anything."""

import contextlib
import copy
import numbers
import os
from pathlib import Path

import torch
from torch.distributed.checkpoint.stateful import Stateful

from samegrad.kernels._common.exchange import digest, exchange, one_verdict
from samegrad.kernels._common.groups import Group, size_of
from samegrad.kernels._common.random_state import RandomState
from samegrad.kernels.checkpoint import optimizers, positions, writing
from samegrad.kernels.checkpoint.stored import State, Stored
from samegrad.kernels.checkpoint.trained import Model, Trained


def save_checkpoint(
    directory: str | os.PathLike[str],
    model: Model,
    optimizer: torch.optim.Optimizer,
    step: int,
    group: Group = None,
    *,
    scheduler: Stateful | None = None,
    loader: Stateful | None = None,
    scaler: Stateful | None = None,
) -> Path:
    """Write `directory/step-N` and return its path. It also holds each rank's random state, and checksums.

    The folder gets that name only once it is complete, so a save that is cut short leaves the last one the newest.
    Earlier checkpoints are never touched, and the run goes on as if nothing had been saved.

    Args:
        directory: A folder on a file system that all ranks share.
        model: A plain module, or one under DDP, FSDP or tensor parallelism. Or a `Pipeline`, or the model that it was
            made from: then the stages are saved, under the model's names.
        optimizer: A `ShardedAdamW` or a torch optimizer. Parameters that it trains beside the model are saved too.
        step: N, which must be the same on all ranks.
        group: All the ranks that train the model, not only the data-parallel ones.
        scheduler, loader, scaler: Objects with `state_dict` and `load_state_dict`. Each rank's state is kept.

    Raises:
        ValueError: If `step` is not valid, or differs between the ranks.
        FileExistsError: If that step has been saved before.
        RuntimeError: On all ranks, if writing fails, as on a full disk. What was written is removed.
    """
    with one_verdict(group) as call:
        trained = Trained(model, optimizer)
        call.alike(trained.staged is None, "Only some ranks' optimizers train the pipeline. Pass it as the model.")
        if not isinstance(step, numbers.Integral) or step < 0:
            raise ValueError(f"step must be a whole number of at least 0, not {step!r}.")
        step, final = int(step), Path(directory, f"step-{step}").expanduser()
        steps, exists = call.share(step), call.share(final.exists())
        given = _companions(scheduler=scheduler, loader=loader, scaler=scaler)
        companions = {name: (type(each).__name__, each.state_dict()) for name, each in given.items()}
    if len(set(steps)) > 1:
        raise ValueError(f"All ranks must save the same step, but they pass {steps}. Count the optimizer's steps.")
    if any(exists):
        raise FileExistsError(f"{final} already exists. Remove it, or save under another step.")

    with one_verdict(group):
        state = trained.state(later_copies=False) | {"optimizer": optimizers.state_of(trained, group), "step": step}
    writing.write(final, state, companions, group)
    return final


def load_checkpoint(
    directory: str | os.PathLike[str],
    model: Model,
    optimizer: torch.optim.Optimizer,
    group: Group = None,
    *,
    scheduler: Stateful | None = None,
    loader: Stateful | None = None,
    scaler: Stateful | None = None,
    random_state: bool = True,
    same_schedule: bool = False,
) -> int:
    """Resume from a checkpoint of `save_checkpoint`, and return its step.

    Args:
        directory: A folder of checkpoints, of which the newest is taken, or one `step-N` folder.
        model, optimizer, group: As for `save_checkpoint`. The number of data-parallel ranks may be another, and so
            may a pipeline's mesh and schedule.
        scheduler, loader, scaler: These get their saved state back. A loader needs the same number of ranks.
        random_state: Whether to restore the global generators of torch, NumPy and Python. On another number of ranks,
            only those are restored that all ranks have in common.
        same_schedule: For a pipeline's checkpoint that lists the layers by position: your word that it was saved under
            this schedule, where its weights cannot show that.

    Raises:
        FileNotFoundError: If there is no complete checkpoint.
        ValueError: On all ranks and before anything changes, if the checkpoint is damaged or does not fit.
    """
    stored = Stored(Path(directory).expanduser(), group)
    with one_verdict(group):
        trained = Trained(model, optimizer)
        companions = _companions(scheduler=scheduler, loader=loader, scaler=scaler)
        states = {name: _companion_state(name, each, stored) for name, each in companions.items()}
        by_position = trained.staged if trained.staged and positions.is_by_position(stored, trained.staged) else None
        if by_position:
            trained = Trained(model, optimizer, by_stage_names=False)
            by_position.source.release_weights()
        weights, step = trained.take(stored), stored.take(stored.find("step"))
        if by_position and not isinstance(model, torch.nn.Module) and "model" in stored.tree:
            weights["model"] = stored.take(stored.tree["model"])  # the untrained model that the stages were made from
    with one_verdict(group):
        restore_optimizer = optimizers.take(trained, stored)
    if lost := set.intersection(*exchange(stored.unplaced, group)):
        raise stored.misfit(f"there is no place for its {min(lost)}")
    if by_position and not same_schedule:
        positions.require_same_order(stored, by_position, trained, weights)
    generators = _random_state(stored)

    # Only loading a companion's state shows whether it fits. If one does not, all get their earlier state back.
    with contextlib.ExitStack() as undo:
        with one_verdict(group):
            for name, companion in companions.items():
                undo.callback(companion.load_state_dict, copy.deepcopy(companion.state_dict()))
                companion.load_state_dict(states[name])
        undo.pop_all()
    trained.load(weights)
    restore_optimizer()
    if random_state:
        generators.restore()
    return int(step)


def _companions(**arguments: Stateful | None) -> dict[str, Stateful]:
    """The arguments that are not None. Raises a TypeError for one that cannot save its state."""
    for name, value in arguments.items():
        if not isinstance(value, Stateful | None):
            kind, hint = type(value).__name__, " torchdata's StatefulDataLoader has them." if name == "loader" else ""
            raise TypeError(f"{name} needs state_dict() and load_state_dict(), which a {kind} lacks.{hint}")
    return {name: value for name, value in arguments.items() if value is not None}


def _companion_state(name: str, companion: Stateful, stored: Stored) -> State:
    """The stored state for the argument called `name`."""
    if not stored.rank_files or name not in stored.rank_files[0]["companions"]:
        raise stored.misfit(f"it was saved without {name}=")
    if name == "loader" and stored.is_resized:
        raise stored.misfit(
            f"its loaders' positions are those of {stored.saved_ranks} ranks, and now there are "
            f"{size_of(stored.group)}. Leave out loader=, and start the data from a place that you choose"
        )
    class_name, state = stored.rank_files[0]["companions"][name]
    if class_name != type(companion).__name__:
        raise stored.misfit(f"its {name} is a {class_name}, and this one a {type(companion).__name__}")
    return state


def _random_state(stored: Stored) -> RandomState:
    """This rank's. On another number of ranks, only the generators that all ranks shared then and share now are set.

    The others follow no rule that could be carried over, so they keep the seeds that the script has given them.
    """
    state = RandomState()
    now = exchange({name: digest(each) for name, each in state.items()}, stored.group) if stored.is_resized else [{}]
    for name in state:
        then = {each["random"].get(name) for each in stored.rank_files}
        if len(then) == 1 and len({each.get(name) for each in now}) == 1:
            state[name] = then.pop() or state[name]
    return state
