"""A job on gloo aborts if one of gloo's threads still needs the GIL when the interpreter shuts down."""

import subprocess
import sys

import pytest

SCRIPT = """
import atexit, sys, time, weakref
import torch, torch.distributed as dist

handlers, register = [], atexit.register
atexit.register = lambda function, *args, **kwargs: handlers.append(function) or function
import samegrad.kernels
atexit.register = register

def leave_a_thread_waiting():
    '''This never lets go of the GIL, which gloo's thread needs in order to free the tensor.'''
    tensor = torch.ones(1 << 22)
    sent, work = weakref.ref(tensor), dist.all_reduce(tensor, async_op=True)
    del work, tensor
    end = time.monotonic() + 0.2
    while time.monotonic() < end:
        pass
    return sent

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
sys.setswitchinterval(100)
sent = next(each for each in (leave_a_thread_waiting() for _ in range(100)) if each() is not None)
for handler in handlers:
    if getattr(handler, "__module__", "").startswith("samegrad"):
        handler()
assert sent() is None
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="threads are watched through /proc")
def test_the_kernels_let_gloos_threads_finish_at_exit(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    result = subprocess.run([sys.executable, "-c", SCRIPT], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
