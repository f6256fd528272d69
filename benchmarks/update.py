"""A whole update of two HTTP engines, from the request to the last reply."""

import statistics

import torch

from benchmarks.measure import DEVICE, duration, race, row
from samegrad.serving import EngineServer, WeightSender
from samegrad.workloads.hub import SMOLLM_INSTRUCT
from samegrad.workloads.llama import smollm


def run(rounds: int) -> None:
    model = smollm(dtype=torch.bfloat16).to(DEVICE)
    with (
        EngineServer(SMOLLM_INSTRUCT) as first,
        EngineServer(SMOLLM_INSTRUCT) as second,
        WeightSender([first, second]) as sender,
    ):
        times = race({"ours": lambda: sender.send(model)}, rounds)["ours"]
    verdict = "met" if statistics.median(times) < 3 else "**missed**"
    row("A whole update of two HTTP engines with that model", duration(times), "", "", "", f"3 s: {verdict}")
