"""Helpers shared by the tests."""

import contextlib
import os
import queue
import re
import runpy
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

import psutil

import samegrad

ROOT = Path(__file__).parents[1]
TEST_DEVICE = os.environ.get("SAMEGRAD_TEST_DEVICE", "cpu")  # scripts/run_on_gpu.py runs the fault suite on CUDA
_shared = {}


def shared_pool(size, device=TEST_DEVICE):
    pool = _shared.get(device)
    if pool is None or pool.closed:
        close_shared_pool()
        pool = _shared[device] = samegrad.Pool(size, device=device)
    if pool.world_size != size:
        pool.restart(size)
    pool.guard = True
    return pool


def close_shared_pool():
    while _shared:
        _shared.popitem()[1].close()


def on_nccl(pool):
    return pool.pull("dist.get_backend()", ranks=0) == ["nccl"]


def assert_next_cell_is_right(pool):
    """A stale collective, send or recv from an earlier cell would spoil one of these."""
    size = pool.world_size
    pool.execute(
        "probe = torch.full((2,), rank + 1.0, device=device)\n"
        "dist.all_reduce(probe)\n"
        "got = {peer: torch.zeros(2, device=device) for peer in range(world_size) if peer != rank}\n"
        "ops = [dist.P2POp(dist.isend, probe + rank, peer) for peer in got]\n"
        "ops += [dist.P2POp(dist.irecv, got[peer], peer) for peer in got]\n"
        "for work in dist.batch_isend_irecv(ops) if ops else []:\n"
        "    work.wait()"
    )
    total = size * (size + 1) / 2
    assert pool.pull("probe.tolist(), {peer: value.tolist() for peer, value in got.items()}") == [
        ([total] * 2, {peer: [total + peer] * 2 for peer in range(size) if peer != rank}) for rank in range(size)
    ]


def error_on_every_rank(pool, call, message):
    """A rank that did not raise would be left waiting under torchrun."""

    def attempt():
        try:
            call()
        except Exception as error:
            return str(error)

    for text in pool.run(attempt):
        assert re.search(message, text or "no error"), text


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "the condition never became true"
        time.sleep(0.05)


def run_script(script, environment):
    """Turn a forked process into one that runs `script` in its folder, and prints to a log beside it."""
    os.chdir(script.parent)
    os.environ.update(environment)
    log = os.open(script.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(log, 1)
    os.dup2(log, 2)
    sys.argv = [script.name]
    runpy.run_path(script.name, run_name="__main__")


def alive(pids):
    found = []
    for pid in pids:
        with contextlib.suppress(psutil.NoSuchProcess):
            if psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
                found.append(pid)
    return found


def listening_hosts(pids):
    connections = [each for pid in pids for each in psutil.Process(pid).net_connections("inet")]
    return {each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN}


@dataclass
class Reply:
    stdout: str = ""
    stderr: str = ""
    error: str = ""
    displays: list = field(default_factory=list)
    updates: list = field(default_factory=list)


class Kernel:
    """A real Jupyter kernel with the extension loaded."""

    def __init__(self, **environment):
        from jupyter_client import KernelManager

        self.manager = KernelManager()
        self.manager.kernel_spec.argv[0] = sys.executable
        self.manager.start_kernel(env=os.environ | environment)
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(timeout=120)
        self.pid = self.manager.provisioner.pid
        self.run("%load_ext samegrad")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)

    def run(self, code):
        reply = self.attempt(code)
        assert not reply.error, reply.error
        return reply

    def attempt(self, code, interrupt_on=None):
        """Run a cell that may fail. Interrupt the kernel once the text `interrupt_on` has been shown."""
        request, reply = self.client.execute(code, stop_on_error=False), Reply()
        while True:
            try:
                message = self.client.get_iopub_msg(timeout=180)
            except queue.Empty:
                raise AssertionError(f"the cell hangs: {reply}") from None
            if message["parent_header"].get("msg_id") != request:
                continue
            kind, content = message["msg_type"], message["content"]
            if kind == "status" and content["execution_state"] == "idle":
                return reply
            if kind == "stream":
                setattr(reply, content["name"], getattr(reply, content["name"]) + content["text"])
            elif kind == "error":
                reply.error = re.sub(r"\x1b\[[0-9;]*m", "", "\n".join(content["traceback"])) or content["ename"]
            elif kind in ("display_data", "execute_result"):
                reply.displays.append(content["data"])
            elif kind == "update_display_data":
                reply.updates.append(content["data"])
            if interrupt_on and interrupt_on in reply.stdout + str(reply.updates):
                interrupt_on = None
                self.manager.interrupt_kernel()


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "placements") else tensor
