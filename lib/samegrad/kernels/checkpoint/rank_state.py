"""What each rank stores for itself: its random state, its loader's position, and values that are not replicas."""

import contextlib
import copy
import pickle
from collections.abc import Mapping
from typing import Any, TypedDict

import torch
from torch.distributed.checkpoint import DefaultSavePlanner
from torch.distributed.checkpoint.stateful import Stateful

from samegrad.kernels._common.exchange import digest, exchange, one_verdict
from samegrad.kernels._common.groups import Group, is_sharded, local, rank_in, size_of
from samegrad.kernels._common.ownership import shard_index
from samegrad.kernels._common.random_state import RandomState
from samegrad.kernels._common.torch_internals import pytree
from samegrad.kernels.replicas import hash_tensor


class RankState(TypedDict):
    """The content of a rank's file. It holds plain containers only, so torch alone can read it."""

    random: dict[str, bytes]  # each generator's pickled state
    companions: dict[str, tuple[str, Any]]  # for "scheduler", "loader" and "scaler": its class's name and its state
    own: dict[str, Any]  # by key, where this rank's value is not the one in torch's files


def given_companions(**arguments: Stateful | None) -> dict[str, Stateful]:
    """The arguments that are not None. Raises a TypeError for one that cannot save its state."""
    for name, value in arguments.items():
        if not isinstance(value, Stateful | None):
            kind, hint = type(value).__name__, " torchdata's StatefulDataLoader has them." if name == "loader" else ""
            raise TypeError(f"{name} needs state_dict() and load_state_dict(), which a {kind} lacks.{hint}")
    return {name: value for name, value in arguments.items() if value is not None}


def restore_companions(companions: dict[str, Stateful], states: dict[str, Any], group: Group) -> None:
    """Only loading a state shows whether it fits. If one does not, all get their earlier state back."""
    with contextlib.ExitStack() as undo:
        with one_verdict(group):
            for name, companion in companions.items():
                undo.callback(companion.load_state_dict, copy.deepcopy(companion.state_dict()))
                companion.load_state_dict(states[name])
        undo.pop_all()


def random_state_for(saved: list[RankState], is_resized: bool, group: Group) -> RandomState:
    """This rank's. On another number of ranks, only the generators that all ranks shared then and share now are set.

    The others follow no rule that could be carried over, so they keep the seeds that the script has given them.
    """
    state = RandomState()
    now = exchange({name: digest(each) for name, each in state.items()}, group) if is_resized else [{}]
    for name in state:
        then = {each["random"].get(name) for each in saved}
        if len(then) == 1 and len({each.get(name) for each in now}) == 1:
            state[name] = then.pop() or state[name]
    return state


def find_own_values(state: dict[str, Any], group: Group) -> dict[str, Any]:
    """This rank's values that differ from the lowest rank's under the same key.

    torch takes values with one key for replicas, and stores only one of them. But BatchNorm's statistics are each
    rank's own, and so are experts, and hand-made stages that number their layers from 0.
    """
    with one_verdict(group) as call:
        values = _by_flat_key(state)
        places = [(key, shard_index(value) if is_sharded(value) else None) for key, value in values.items()]
        on_ranks = call.share({place: _hash(values[place[0]]) for place in places if size_of(group) > 1})
    lowest = {place: found for hashes in reversed(on_ranks) for place, found in hashes.items()}
    differing = [[place for place, found in hashes.items() if found != lowest[place]] for hashes in on_ranks]
    if drifted := [key for places in differing for key, shard in places if shard is not None]:
        raise ValueError(
            f"Several ranks hold the same part of the DTensor {drifted[0]}, with different values. Have the replicas "
            "drifted apart, or do two pipeline stages use this name?"
        )
    return {key: values[key] for key, _ in differing[rank_in(group)]}


def _by_flat_key(state: dict[str, Any]) -> dict[str, Any]:
    """Each value under the key that torch gives it, such as "optimizer.state.bias.step"."""
    planner = DefaultSavePlanner(flatten_sharded_tensors=False)
    planner.set_up_planner(state)
    for key, path in planner.mappings.items():
        inner: Any = state
        for part in path:
            if isinstance(inner, Mapping) and part not in inner:
                raise TypeError(f"In {key}, {part} is not a string, and a checkpoint would turn it into one.")
            inner = inner[part]
    return planner.state_dict


def _hash(value: Any) -> int:
    """Equal tensors may pickle differently, and unequal ones may print alike, so they are found wherever they lie."""
    if hasattr(value, "local_shards"):  # a ShardedTensor of FSDP1, whose parts torch keeps apart
        return 0
    leaves, nesting = pytree.tree_flatten(value)
    dense = [local(each.detach()).to_dense() if torch.is_tensor(each) else each for each in leaves]
    return digest([nesting, *(hash_tensor(each) if torch.is_tensor(each) else pickle.dumps(each) for each in dense)])
