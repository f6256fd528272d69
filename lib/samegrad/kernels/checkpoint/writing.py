"""Writing a checkpoint's files, so that all are there or none."""

import contextlib
import dataclasses
import errno
import os
import pickle
import shutil
import warnings
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import torch
import torch.distributed.checkpoint as dcp

from samegrad.kernels._common.exchange import Verdict, digest, exchange, one_verdict
from samegrad.kernels._common.groups import Group, is_sharded, local, rank_in, size_of
from samegrad.kernels._common.ownership import shard_index
from samegrad.kernels._common.random_state import RandomState
from samegrad.kernels._common.torch_internals import pytree
from samegrad.kernels.checkpoint.stored import CHECKSUMS, INDEX, RANK_FILE, State, checksum
from samegrad.kernels.replicas import hash_tensor


def write(final: Path, state: State, companions: State, group: Group) -> None:
    """The folder gets its `final` name last. If a phase fails on one rank, the folder is removed and all raise."""
    partial, rank, own = final.with_suffix(".partial"), rank_in(group), _own_values(state, group)
    try:
        with _phase(group):
            if rank == 0:
                shutil.rmtree(partial, ignore_errors=True)  # left by a save that was killed
                partial.mkdir(parents=True)
        with _phase(group) as call, warnings.catch_warnings():  # one process needs no process group
            warnings.filterwarnings("ignore", "torch.distributed is .*unavailable or uninitialized")
            dcp.save(state, storage_writer=_Writer(partial), planner=_Planner(own), process_group=group)
            with _synced(own_file := partial / RANK_FILE.format(rank)) as stream:  # torch alone can read these types
                torch.save({"random": dict(RandomState()), "companions": companions, "own": own}, stream)
            files = [own_file, *partial.glob(f"__{rank}_*.distcp"), *([partial / INDEX] if rank == 0 else [])]
            by_rank = call.share({file.name: checksum(file) for file in files})
        checksums = {name: value for each in by_rank for name, value in each.items()}
        with _phase(group):
            if rank == 0:
                if absent := [name for name in checksums if not (partial / name).exists()]:
                    raise FileNotFoundError(f"{absent[0]} is not there. All ranks must save into one shared folder.")
                with _synced(partial / CHECKSUMS) as stream:
                    stream.writelines(f"{checksums[name]}  {name}\n".encode() for name in sorted(checksums))
                partial.rename(final)
    except ValueError as error:
        shutil.rmtree(partial, ignore_errors=True)
        exchange(None, group)  # no rank returns while another is still removing files
        raise RuntimeError(f"Could not save {final}: {error}") from error


def _own_values(state: State, group: Group) -> State:
    """This rank's values that differ from the lowest rank's under the same key.

    torch takes values with one key for replicas, and stores only one of them. But BatchNorm's statistics are each
    rank's own, and so are experts, and hand-made stages that number their layers from 0.
    """
    with one_verdict(group) as call:
        planner = dcp.DefaultSavePlanner(flatten_sharded_tensors=False)
        planner.set_up_planner(state)
        values = planner.state_dict  # each under the key that torch gives it, such as "optimizer.state.bias.step"
        for key, path in planner.mappings.items():
            inner: Any = state
            for part in path:
                if isinstance(inner, Mapping) and part not in inner:
                    raise TypeError(f"In {key}, {part} is not a string, and a checkpoint would turn it into one.")
                inner = inner[part]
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


def _hash(value: Any) -> int:
    """Equal tensors may pickle differently, and unequal ones may print alike, so they are found wherever they lie."""
    if hasattr(value, "local_shards"):  # a ShardedTensor of FSDP1, whose parts torch keeps apart
        return 0
    leaves, nesting = pytree.tree_flatten(value)
    dense = [local(each.detach()).to_dense() if torch.is_tensor(each) else each for each in leaves]
    return digest([nesting, *(hash_tensor(each) if torch.is_tensor(each) else pickle.dumps(each) for each in dense)])


class _Planner(dcp.DefaultSavePlanner):
    """Leaves out this rank's own values, which its own file holds."""

    def __init__(self, own: Container[str]) -> None:
        super().__init__()
        self._own = own

    def create_local_plan(self) -> dcp.SavePlan:
        plan = super().create_local_plan()
        return dataclasses.replace(plan, items=[item for item in plan.items if item.index.fqn not in self._own])


class _Writer(dcp.FileSystemWriter):
    """Raises the operating system's own error, since only the outermost one reaches the other ranks."""

    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError as error:
            raise _root_cause(error) from None


def _root_cause(error: BaseException) -> BaseException:
    """When a write fails, torch.save raises "unexpected pos" while it is handling the OSError."""
    return error.__context__ if isinstance(error, RuntimeError) and isinstance(error.__context__, OSError) else error


@contextlib.contextmanager
def _phase(group: Group) -> Iterator[Verdict]:
    """Any error becomes a ValueError on all ranks, which says who met what. torch's own is not even an Exception."""
    with one_verdict(group) as call:
        try:
            yield call
        except (Exception, dcp.CheckpointException) as error:
            culprit, (cause, *_) = next(iter(getattr(error, "failures", {rank_in(group): [error]}).items()))
            cause = _root_cause(cause)
            text = f"rank {culprit} met {type(cause).__name__}: {cause}"
            if isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT):
                text = f"the disk is full ({text}). Earlier checkpoints are intact."
            raise ValueError(text) from cause


@contextlib.contextmanager
def _synced(file: Path) -> Iterator[IO[bytes]]:
    with file.open("wb") as stream:
        yield stream
        stream.flush()
        os.fsync(stream.fileno())
