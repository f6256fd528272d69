"""The global random generators, saved so that a forward draws the same dropout masks again, or a run resumes."""

import pickle
import random
from collections.abc import Iterable

import numpy as np
import torch


class RandomState(dict[str, bytes]):
    """The pickled states, as checkpoints store them: Python's, NumPy's, the CPU's, the current GPU's and `devices`'."""

    def __init__(self, devices: Iterable[torch.device] = ()) -> None:
        states = {"python": random.getstate(), "numpy": np.random.get_state(legacy=False)}
        others = [str(each) for each in devices if each.type not in ("cpu", "meta")]
        for name in {"torch", *others, *["cuda"] * torch.cuda.is_initialized()}:
            state = torch.get_rng_state() if name == "torch" else torch.get_device_module(name).get_rng_state(name)
            states[name] = state.tolist()
        super().__init__({name: pickle.dumps(state) for name, state in states.items()})

    def restore(self) -> None:
        states = {name: pickle.loads(pickled) for name, pickled in self.items()}
        random.setstate(states.pop("python"))
        np.random.set_state(states.pop("numpy"))
        for name, numbers in states.items():
            state = torch.frombuffer(bytearray(numbers), dtype=torch.uint8)
            torch.set_rng_state(state) if name == "torch" else torch.get_device_module(name).set_rng_state(state, name)
