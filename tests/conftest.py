import pytest
import torch

from support import close_shared_pool, shared_pool


def pool_size(item):
    return getattr(getattr(item, "callspec", None), "params", {}).get("size", 0)


def pytest_collection_modifyitems(items):
    """Changing the pool's size costs its workers their imports, so run each file's tests size by size."""
    files = {path: index for index, path in enumerate(dict.fromkeys(item.path for item in items))}
    items.sort(key=lambda item: (files[item.path], pool_size(item)))
    for item in items:
        if pool_size(item) > 3:
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))


@pytest.fixture(scope="session", autouse=True)
def _close_at_the_end():
    yield
    close_shared_pool()


@pytest.fixture
def pool():
    return shared_pool(3)


@pytest.fixture
def sized_pool(size):
    """For tests parametrised over `size`."""
    return shared_pool(size)


@pytest.fixture
def no_pool():
    """For tests that open a pool themselves: a process can have only one."""
    close_shared_pool()
