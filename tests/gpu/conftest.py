import pytest


@pytest.fixture(autouse=True)
def on_a_real_gpu(real_gpu):
    pass
