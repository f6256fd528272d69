"""Pickling for the trip between driver and workers: functions go by value, and tensors land on the CPU."""

import io
import linecache
import marshal
import pickle
import sys
from types import CodeType
from typing import Any

import cloudpickle
import torch


class _Globals(dict[str, Any]):
    """Globals of a travelled function. What its home did not define, such as `rank`, it finds on the worker."""

    def __missing__(self, name: str) -> Any:
        return vars(sys.modules["__main__"])[name]


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.sources: dict[str, list[str]] = {}
        self.globals_ref[id(vars(sys.modules["__main__"]))] = _Globals()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):
            entry = linecache.cache.get(value.co_filename, ())
            if len(entry) == 4 and entry[1] is None:  # a cell: no file holds its lines
                self.sources[value.co_filename] = entry[2]
            return marshal.loads, (marshal.dumps(value),)  # cloudpickle would drop the file name, and so the lines
        elif isinstance(value, torch.TypedStorage) and value._untyped_storage.device.type == "cuda":
            on_host = torch.TypedStorage(wrap_storage=value._untyped_storage.cpu(), dtype=value.dtype, _internal=True)
            return on_host.__reduce__()
        elif type(value) is torch.nn.Parameter and value.grad is not None:  # torch would drop the gradient
            return (*value.__reduce_ex__(self.proto)[:2], value.grad, None, None, _set_grad)
        return super().reducer_override(value)


def _set_grad(parameter: torch.nn.Parameter, grad: torch.Tensor) -> None:
    parameter.grad = grad


def remember_source(filename: str, lines: list[str]) -> None:
    linecache.cache[filename] = (sum(map(len, lines)), None, lines, filename)


def pack(value: Any) -> bytes:
    file = io.BytesIO()
    pickler = _Pickler(file)
    pickler.dump(value)
    pickle.dump(pickler.sources, file)
    return file.getvalue()


def unpack(data: bytes) -> Any:
    file = io.BytesIO(data)
    value = pickle.load(file)
    for filename, lines in pickle.load(file).items():
        remember_source(filename, lines)
    return value
