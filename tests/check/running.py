"""Helpers for the tests of how `samegrad check` runs a script. The scripts are short, so each test holds its own."""

import os
import textwrap
from pathlib import Path

from verdicts import check_script

HEAD = """
import os, sys, torch, torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

def train(factor=1, after_step=lambda: None):
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = DDP(nn.Linear(4, 2))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for rows in torch.linspace(-1, 1, 96).sin().view(4, 6, 4):
        optimizer.zero_grad()
        (factor * model(rows.chunk(dist.get_world_size())[dist.get_rank()]).square().mean()).backward()
        optimizer.step()
        after_step()

RANK, WORLD = int(os.environ.get("RANK", -1)), int(os.environ.get("WORLD_SIZE", 0))
"""


def write(body, name="train.py"):
    Path(name).write_text(HEAD + textwrap.dedent(body))
    return name


def check(body, args=(), **options):
    return check_script(write(body), args, **options)


def failure(report):
    """The message of a check that could not compare."""
    assert report.exit_status == 2 and [finding.kind for finding in report.findings] == ["setup"], report
    return report.findings[0].message


def snapshot(top):
    """Everything under a folder: each file's content, mode and time, and each link's target."""
    found = {}
    for path in top.rglob("*"):
        status = path.lstat()
        if path.is_symlink():
            found[path] = os.readlink(path)
        else:
            found[path] = (status.st_mode, path.is_file() and (path.read_bytes(), status.st_mtime_ns))
    return found
