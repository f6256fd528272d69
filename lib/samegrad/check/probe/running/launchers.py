"""What torchrun, and inside a Slurm allocation srun, would tell each rank in its environment."""

from pathlib import Path

from samegrad._runtime.wire import LOOPBACK
from samegrad.check.probe.running.jobs import PARENT, Job

_SLURM_TASKS = ("SLURM_NTASKS", "SLURM_NPROCS", "SLURM_TASKS_PER_NODE")
_SLURM_TASKS_IF_SET = ("SLURM_NTASKS_PER_NODE", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE")
_SLURM_GPUS_IF_SET = ("SLURM_GPUS", "SLURM_GPUS_ON_NODE", "SLURM_GPUS_PER_NODE")


def environment_of(job: Job, rank: int) -> dict[str, str]:
    """The whole environment of one rank, or of the `PARENT`."""
    found = dict(job.environment)
    if found.keys() & {"SLURM_JOB_ID", "SLURM_PROCID", "SLURM_NTASKS"}:
        found |= _as_under_srun(job, rank)
    return found if rank == PARENT else found | _as_under_torchrun(job, rank)


def _as_under_torchrun(job: Job, rank: int) -> dict[str, str]:
    """What `torchrun --standalone` tells a worker."""
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(job.world_size)),
        "GROUP_RANK": "0",
        "GROUP_WORLD_SIZE": "1",
        "ROLE_NAME": "default",
        "MASTER_ADDR": LOOPBACK,
        "MASTER_PORT": str(job.port),
        "TORCHELASTIC_RUN_ID": f"{Path(job.scratch).name}-{Path(job.folder).name}",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "False",
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": job.environment.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
    }


def _as_under_srun(job: Job, rank: int) -> dict[str, str]:
    """One node, with a task for each rank, or one task that starts them. The job's id and its resources stay."""
    tasks = "1" if rank == PARENT else str(job.world_size)
    return {
        **dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID"), str(max(rank, 0))),
        **dict.fromkeys((*_SLURM_TASKS, *(job.environment.keys() & _SLURM_TASKS_IF_SET)), tasks),
        **dict.fromkeys(job.environment.keys() & _SLURM_GPUS_IF_SET, str(job.world_size)),
        **dict.fromkeys(("SLURM_NNODES", "SLURM_JOB_NUM_NODES", "SLURM_STEP_NUM_NODES"), "1"),
        **dict.fromkeys(("SLURM_NODELIST", "SLURM_JOB_NODELIST", "SLURM_STEP_NODELIST"), "localhost"),
        "SLURM_NODEID": "0",
        "SLURM_GTIDS": ",".join(map(str, range(int(tasks)))),
        # Under this name, Lightning starts its own ranks, and does not take them for Slurm's tasks.
        **({"SLURM_JOB_NAME": "interactive"} if rank == PARENT else {}),
    }
