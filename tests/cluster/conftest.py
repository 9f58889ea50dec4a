import gc
import importlib
import os

import pytest


@pytest.fixture(scope="session")
def cluster():
    if "LOCAL_RAY_STORES" not in os.environ:
        pytest.skip("needs the two Ray nodes that `make test-ray` starts")
    ray = importlib.import_module("ray")
    ray.init(os.environ["RAY_ADDRESS"], namespace="tests", log_to_driver=False)
    yield
    ray.shutdown()


@pytest.fixture(autouse=True)
def leaves_nothing(cluster):
    yield
    gc.collect()
    actors = importlib.import_module("support.actors")
    assert actors.become_empty(), actors.entries()


@pytest.fixture(scope="session")
def workers(cluster):
    """Two on the first node, and two on the second."""
    return [importlib.import_module("support.actors").start(node) for node in (0, 0, 1, 1)]


@pytest.fixture
def device(rig):
    """PyTorch's."""
    if rig.is_gpu and rig.driver.is_standin:
        pytest.skip("PyTorch cannot use the stand-in driver")
    return "cuda" if rig.is_gpu else "cpu"
