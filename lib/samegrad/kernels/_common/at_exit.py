"""Lets gloo's threads finish before the interpreter does.

After a collective, the thread that ran it lets go of its tensors, which takes the GIL. If the script has ended by then,
Python kills the thread, and the job aborts with "terminate called without an active exception". `destroy_process_group`
joins these threads only if nothing else holds the group, and a `DeviceMesh` does, as do torch's own default arguments.
"""

import contextlib
import os
import threading
import time
from pathlib import Path

_PATIENCE = 5.0  # seconds


def wait_for_gloo_threads() -> None:
    """A thread that waits for the GIL is woken whenever this one lets go of it, so it does not look asleep."""
    deadline, quiet_rounds = time.monotonic() + _PATIENCE, 0
    while quiet_rounds < 2 and time.monotonic() < deadline:
        time.sleep(0.001)
        quiet_rounds = 0 if _is_any_busy() else quiet_rounds + 1


def _is_any_busy() -> bool:
    """torch 2.10 does not name gloo's threads, so they have the process's name. Python's own threads do not count."""
    pythons = {threading.get_native_id(), *(each.native_id for each in threading.enumerate())}  # stale after a fork
    stats = {}
    for file in Path("/proc/self/task").glob("*/stat"):
        with contextlib.suppress(OSError):  # the thread has ended
            stats[int(file.parent.name)] = file.read_bytes()
    own_name = stats.get(os.getpid(), b"").partition(b"(")[2].rpartition(b")")[0]
    marks = b"(pt_gloo_runloop) R", b"(%b) R" % own_name
    return any(mark in stat for thread, stat in stats.items() if thread not in pythons for mark in marks)
