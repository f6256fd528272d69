"""A teaching inference engine whose weights a trainer can replace while it runs. It is not for production."""

from samegrad.serving.client import EngineClient, EngineServer
from samegrad.serving.engine import Engine
from samegrad.serving.errors import EngineError
from samegrad.serving.group import UpdateGroup
from samegrad.serving.sender import WeightSender

__all__ = ["Engine", "EngineClient", "EngineError", "EngineServer", "UpdateGroup", "WeightSender"]
