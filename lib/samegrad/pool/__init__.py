"""Real worker processes, driven over torch RPC. docs/architecture.md shows how the parts fit."""

from samegrad.pool.devices import current_device
from samegrad.pool.driver import Pool
from samegrad.pool.errors import CollectiveError, PoolError, WorkerError

__all__ = ["CollectiveError", "Pool", "PoolError", "WorkerError", "current_device"]
