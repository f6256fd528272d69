"""What the processes of a check tell one another about running the script. This module needs no torch.

check_script --Job--> supervisor --(Job, ranks)--> a starter for each hash seed --fork--> the script
             <-Ending-           <-(rank, exit code)-                  output, and a RankEnd, in the job's folder
"""

import contextlib
import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TypedDict

from samegrad.check.records import Settings

PARENT = -1  # in place of a rank: the process of a script that starts its own ranks


@dataclass(frozen=True)
class Program:
    target: str  # a script's path, or a module's name
    args: list[str]
    is_module: bool = False
    is_shell: bool = False  # then `target` is a shell script, which calls a launcher
    rank_option: str = ""  # in which the launcher would pass the local rank
    accelerate_options: list[str] | None = None  # of `accelerate launch`
    more_args: list[str] = field(default_factory=list)  # for the script that a shell script launches
    variables: dict[str, str] = field(default_factory=dict)  # that the command sets


@dataclass(frozen=True)
class Installation:
    """What a starter finds in the script's environment."""

    cards: int  # the GPUs that there are
    may_have_cards: bool  # False if there are none, and not merely because they were hidden
    libraries: list[str]  # the folders of Python and of the installed packages


@dataclass(frozen=True)
class RankEnd:
    """A rank has finished, was stopped after its last step, or has failed."""

    error: str = ""
    internal: bool = False  # the error is samegrad's, and not the script's
    updates: int = 0  # how often it stepped
    skipped: int = 0  # steps that GradScaler left out
    time: float = 0.0


@dataclass(frozen=True)
class Restart:
    """Once a job has ended, the script is started again, on the files that it has left."""

    program: Program
    settings: Settings
    store: str


@dataclass(frozen=True)
class Job:
    """One attempt to run the script."""

    program: Program
    world_size: int
    run: int  # records.RANKS or records.SINGLE
    settings: Settings
    scratch: str  # the check's temporary folder, which holds the next two
    store: str  # for what the probe measures
    folder: str  # for this attempt's output, stacks and journal
    python: str
    directory: str
    environment: dict[str, str]
    timeout: float | None
    device: str  # "auto", "cpu" or "cuda"
    gpus_wanted: int  # the world size of the N-rank run. Both runs are placed alike.
    claimed_gpus: int  # how many GPUs the script is told of where there are too few. With 0 it is told the truth.
    spawns: bool = False  # the script starts its own ranks
    guarded: bool = False  # the guard watches the collectives, to explain a hang
    may_overlay: bool = True  # False for a script that failed on what an overlay cannot do
    patience: float = 30.0  # seconds for which ranks that may spin can stand still, before the guard is asked
    conditions: tuple[str, ...] = ()  # sentences for the report, about how the script is run
    restart: Restart | None = None
    keeps_python: bool = True  # False if a shell script may choose another interpreter
    # The supervisor fills these in.
    cards: int = 0  # the GPUs that there are
    port: int = 0  # its MASTER_PORT
    overlay: int = 0  # the process whose view of the files the script is to share, if there is one

    @property
    def may_spin(self) -> bool:
        """Whether the ranks can use NCCL, which keeps a core busy as it waits."""
        return self.world_size > 1 and self.cards >= self.gpus_wanted

    def path(self, name: str, rank: int | None = None) -> Path:
        return Path(self.folder, name if rank is None else f"{name}{rank}")

    def read(self, name: str, rank: int | None = None) -> str:
        with contextlib.suppress(FileNotFoundError):
            return self.path(name, rank).read_text(errors="replace")
        return ""

    def last_output(self, rank: int) -> str:
        return "\n".join(self.read("output", rank)[-3000:].strip().splitlines()[-20:])

    def write_end(self, rank: int, end: RankEnd) -> None:
        partial = self.path(f"partial{os.getpid()}")
        partial.write_text(json.dumps(asdict(end)))
        partial.replace(self.path("end", rank))

    def read_end(self, rank: int) -> RankEnd | None:
        text = self.read("end", rank)
        return RankEnd(**json.loads(text)) if text else None


class Waiting(TypedDict):
    """A rank's call that can never meet the others'."""

    rank: int
    call: str
    inside: str  # "DDP", "FSDP2" and the like, or empty if the script made it
    file: str
    line: int
    source: str


@dataclass(frozen=True)
class Ending:
    """How a job went. By the time that it is sent, the job's processes are gone and the user's files are restored."""

    failure: str = ""
    hung: bool = False
    ask_guard: bool = False  # the ranks' collectives may not have met, which a guarded run would show
    table: str = ""  # the guard's explanation, with its table of who called what
    waiting: list[Waiting] = field(default_factory=list)  # the table's rows
    never_stepped: bool = False
    restarted: bool = False  # it is the ending of the job's `restart`
    internal: bool = False  # the failure is samegrad's
    spawns: bool = False  # the script was about to start its own ranks, and has to be run again as their parent
    stands_still: bool = False  # no rank gets on. That is a hang in a collective, or one long call.
    overlaid: bool = False  # an overlay took its writes
    unrestored: list[str] = field(default_factory=list)  # a sentence for each file that could not be put back
    contested: list[str] = field(default_factory=list)  # and for each that another program has changed too
