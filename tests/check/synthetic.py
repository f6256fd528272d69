"""Writes the records of one step on one rank from given gradients, so that a verdict can be tested without a run."""

import torch

from samegrad.check.diagnosis.judge import judge
from samegrad.check.records import RANKS

SETTINGS = {"steps": 1, "dropout": True, "interleave": False, "shared_draws": [], "alike": False}


def draw(seed):
    generator = torch.Generator().manual_seed(seed)
    shapes = {"body": (30, 20), "head": (20,), "scale": ()}
    return {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}


def write(store, run, gradient):
    weights = {name: store.put(torch.ones_like(each)) for name, each in gradient.items()}
    flags = {"buffer": False, "changes": False, **dict.fromkeys(["in_model", "trained", "used", "has_gradient"], True)}
    step = {"unclipped": None, "rescaled": None, "options": {}, "state": {}, "reduced_by": "nothing"}
    steps = {name: step | {"gradient": store.put(each), "after": weights[name]} for name, each in gradient.items()}
    replicas = {key: [[{"rank": 0, "key": key, "dim": None, "indices": []}]] for key in weights}
    record = {
        "weights": {k: flags | {"label": k, "aliases": [], "shape": list(g.shape)} for k, g in gradient.items()},
        "updates": [{"optimizer": "torch.optim.SGD", "before": weights, "parameters": steps}],
        "progress": {"steps": 1, "enough_at": 1, "ended": False},
        "layout": {"replicas": replicas, "guessed": [], "misfits": {}, "loaded": False, "scales": {}},
        **{name: [] for name in ("dtypes", "reduction_dtypes", "conditions", "loaders", "dropout_states")},
        **{"draws": {}, "masks_redrawn": False},
    }
    store.write(run, "rank0", record)


def verdict(store, gradient, noise):
    write(store, RANKS, gradient)
    return judge(store, 1, SETTINGS, None, False, noise).run
