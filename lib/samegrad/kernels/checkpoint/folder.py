"""The files of a checkpoint: writing them so that all are there or none, and making sure later that they are whole."""

import contextlib
import dataclasses
import errno
import hashlib
import os
import re
import shutil
import warnings
from collections.abc import Container, Iterator
from pathlib import Path
from typing import IO, Any

import torch
import torch.distributed.checkpoint as dcp

from samegrad.kernels._common.exchange import exchange, one_verdict
from samegrad.kernels._common.groups import Group, rank_in, size_of
from samegrad.kernels.checkpoint.rank_state import RankState

INDEX = ".metadata"  # torch's name
CHECKSUMS = "SHA256SUMS"  # in the format of `sha256sum`
RANK_FILE = "rank-{}.pt"


def write(final: Path, state: dict[str, Any], rank_state: RankState, group: Group) -> None:
    """The folder gets its `final` name last. If a phase fails on one rank, the folder is removed and all raise."""
    partial, rank = final.with_suffix(".partial"), rank_in(group)
    try:
        with one_verdict(group), naming_the_cause(rank):
            if rank == 0:
                shutil.rmtree(partial, ignore_errors=True)  # left by a save that was killed
                partial.mkdir(parents=True)
        with one_verdict(group) as call, naming_the_cause(rank):
            dcp.save(state, storage_writer=_Writer(partial), planner=_Planner(rank_state["own"]), process_group=group)
            with _synced(own_file := partial / RANK_FILE.format(rank)) as stream:
                torch.save(rank_state, stream)
            files = [own_file, *partial.glob(f"__{rank}_*.distcp"), *([partial / INDEX] if rank == 0 else [])]
            by_rank = call.share({file.name: _checksum(file) for file in files})
        checksums = {name: value for each in by_rank for name, value in each.items()}
        with one_verdict(group), naming_the_cause(rank):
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


class _Planner(dcp.DefaultSavePlanner):
    """Leaves out this rank's own values, which its own file holds. torch would take them for replicas."""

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
def naming_the_cause(rank: int, alone: bool = False) -> Iterator[None]:
    """Turns any error into a ValueError that says which rank met what. torch's own is not even an Exception."""
    try:
        with warnings.catch_warnings():  # one process needs no process group
            warnings.filterwarnings("ignore", "torch.distributed is .*unavailable or uninitialized")
            yield
    except (Exception, dcp.CheckpointException) as error:
        culprit, (cause, *_) = next(iter(getattr(error, "failures", {rank: [error]}).items()))
        cause = _root_cause(cause)
        culprit = rank if alone else culprit  # to torch, a rank that reads alone is rank 0
        text = f"rank {culprit} met {type(cause).__name__}: {cause}"
        is_full = isinstance(cause, OSError) and cause.errno in (errno.ENOSPC, errno.EDQUOT)
        raise ValueError(f"the disk is full ({text}). Earlier checkpoints are intact." if is_full else text) from cause


@contextlib.contextmanager
def _synced(file: Path) -> Iterator[IO[bytes]]:
    with file.open("wb") as stream:
        yield stream
        stream.flush()
        os.fsync(stream.fileno())


def _checksum(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def newest(directory: Path) -> Path:
    """The complete checkpoint with the highest step in `directory`, or `directory` itself if it is a checkpoint."""
    if re.fullmatch(r"step-\d+", directory.name) and directory.is_dir():
        return directory
    found = [each for each in directory.glob("step-*") if re.fullmatch(r"step-\d+", each.name)]
    if not found:
        raise FileNotFoundError(f"There is no complete checkpoint in {directory}.")
    return max(found, key=lambda each: int(each.name.removeprefix("step-")))


def verify(folder: Path, group: Group) -> tuple[dict[str, str], dcp.Metadata]:
    """Each file's checksum, and torch's index of the stored values. Each rank hashes only its share of the files.

    The first layout has neither checksums nor the ranks' files, so there only the files' sizes can be checked.
    """

    def damage(cause: str) -> ValueError:
        return ValueError(f"{folder} is damaged: {cause}.")

    checksums: dict[str, str] = {}
    rank_files = [file.name for file in folder.glob(RANK_FILE.format("*"))]
    if (folder / CHECKSUMS).exists():
        text = (folder / CHECKSUMS).read_text(encoding="ascii", errors="replace").removesuffix("\n")
        lines = [re.fullmatch(r"([0-9a-f]{64})  ([\w.-]+)", line) for line in text.split("\n")]
        checksums = {line[2]: line[1] for line in lines if line}
        if not all(lines) or {INDEX, RANK_FILE.format(0), *rank_files} - set(checksums):
            raise damage(f"{CHECKSUMS} is incomplete or cannot be read")
    elif rank_files:
        raise damage(f"{CHECKSUMS} is missing")
    try:
        if checksums and _checksum(folder / INDEX) != checksums[INDEX]:
            raise ValueError("it does not match its checksum")
        index = dcp.FileSystemReader(folder).read_metadata()
    except Exception as error:  # unpickling half a file can raise anything
        raise damage(f"its {INDEX} cannot be read ({error})") from error

    needed = dict.fromkeys(checksums, 0)  # each file's least size
    for item in index.storage_data.values():
        needed[item.relative_path] = max(needed.get(item.relative_path, 0), item.offset + item.length)
    for name, size in needed.items():
        if not (folder / name).exists() or (folder / name).stat().st_size < size:
            raise damage(f"{name} is {'truncated' if (folder / name).exists() else 'missing'}")
    for name in sorted(needed)[rank_in(group) :: size_of(group)] if checksums else ():
        if _checksum(folder / name) != checksums.get(name):
            raise damage(f"{name} does not match its line in {CHECKSUMS}")
    return checksums, index
