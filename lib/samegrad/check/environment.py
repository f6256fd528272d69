"""The environment variables that all processes of a checked script share. `launchers.py` adds each rank's own."""

import os
from pathlib import Path

from samegrad._runtime import network, processes
from samegrad._runtime.wire import LOOPBACK
from samegrad.check.probe.running import uploads
from samegrad.check.probe.running.jobs import Job

_BOOT = str(Path(__file__).parent / "probe" / "boot")

# What torchrun, MPI and DeepSpeed tell one task about its place. Scripts and frameworks would believe it.
_LEFT_OVER = (
    *("RANK", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "ROLE_RANK", "CROSS_RANK", "CROSS_SIZE", "LOCAL_SIZE"),
    *("WORLD_SIZE", "LOCAL_WORLD_SIZE", "GROUP_WORLD_SIZE", "ROLE_WORLD_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
)
_OVERRULED = ("NCCL_COMM_ID", "NCCL_SOCKET_FAMILY", "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE")  # by the settings below
_LEFT_OVER_PREFIXES = ("TORCHELASTIC_", "OMPI_", "PMI_", "PMIX_", "MV2_COMM_WORLD_", "PALS_", "JSM_NAMESPACE_")

# Each tracker's own switch. Those that cannot be switched off are kept offline.
_TRACKERS_OFF = {
    "WANDB_MODE": "disabled",
    "SWANLAB_MODE": "disabled",
    "NEPTUNE_MODE": "offline",
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_START_ONLINE": "0",
    "COMET_AUTO_LOG_DISABLE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_NO_TF32 = {"NVIDIA_TF32_OVERRIDE": "0", "TRITON_F32_DEFAULT": "ieee"}  # for code that does not ask torch


def shared(job: Job) -> dict[str, str]:
    """The user's variables, less what the launcher of their shell has left in them, and with our own settings."""
    kept = {
        name: value
        for name, value in job.environment.items()
        if name not in (*_LEFT_OVER, *_OVERRULED) and not name.startswith(_LEFT_OVER_PREFIXES)
    }
    python_path = (
        os.path.normpath(os.path.join(job.directory, each))
        for each in kept.get("PYTHONPATH", "").split(os.pathsep)
        if each
    )

    return {
        "MPLBACKEND": "agg",
        **kept,
        **_TRACKERS_OFF,
        **_NO_TF32,
        **network.interface_settings(LOOPBACK),
        **uploads.stop_git_pushes(kept),
        uploads.VARIABLE: str(job.path("uploads")),
        "NCCL_NET": "Socket",  # and not InfiniBand or a cloud's plugin. Cards of one machine talk directly anyway.
        "MLFLOW_TRACKING_URI": Path(job.scratch, "mlflow").as_uri(),
        **processes.FORKING_ENVIRONMENT,
        "PATH": os.pathsep.join([os.path.dirname(job.python), *os.get_exec_path(kept)]),
        "PYTHONPATH": os.pathsep.join(dict.fromkeys([_BOOT, *python_path])),  # the first makes samegrad importable
        "PYTHONUNBUFFERED": "1",
    }
