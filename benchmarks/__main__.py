"""Runs the benchmarks, each in a process of its own, and prints a table."""

import argparse
import importlib
import os
import platform
import subprocess
import sys

NAMES = (
    "gradcache",
    "loss",
    "broadcast",
    "update",
    "pool",
    "compare",
    "sliced",
    "zero",
    "guard",
    "sft",
    "fsdp",
    "pipeline",
    "overlap",
    "waits",
    "ring",
    "growth",
    "link",
    "published",
)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(NAMES)}")
    parser.add_argument("--rounds", type=int, default=3, help="interleaved rounds of each contender (default: 3)")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if set(options.names) - set(NAMES) or options.rounds < 1:
        parser.error(f"the benchmarks are {', '.join(NAMES)}, and need at least one round")
    if options.here:
        importlib.import_module(f"benchmarks.{options.names[0]}").run(options.rounds)
        return 0
    import torch

    from benchmarks.measure import DEVICE

    hardware = torch.cuda.get_device_name() if DEVICE.type == "cuda" else f"{os.cpu_count()} {platform.machine()} cores"
    print(f"torch {torch.__version__} on {hardware}; {options.rounds} rounds\n")
    print("| Work | Ours | Beside | Theirs | Ratio |\n|---|---|---|---|---|", flush=True)
    command = [sys.executable, "-m", "benchmarks", "--here", "--rounds", str(options.rounds)]
    return max(subprocess.run([*command, name]).returncode for name in options.names or NAMES)


if __name__ == "__main__":
    sys.exit(main())
