import os

import pytest

from tests.cuda.stand_in import OnHost

GPUS = [name for name in os.environ.get("DEVFW_TEST_DEVICES", "").replace(",", " ").split() if name.startswith("cuda")]


@pytest.fixture(params=GPUS or ["cuda_on_host"])
def cuda(request, register):
    """The cuda devices among DEVFW_TEST_DEVICES, or else the same plugin on torch's CPU."""
    if not GPUS:
        register(request.param, OnHost)
    return request.param


@pytest.fixture
def gpu():
    return GPUS[0] if GPUS else pytest.skip("needs cuda:0 in DEVFW_TEST_DEVICES")
