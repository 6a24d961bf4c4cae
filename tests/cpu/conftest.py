import pytest

from devfw_cpu import isa


@pytest.fixture
def best():
    """The best code path that this machine can run."""
    return next(iter(isa.runnable().values()))
