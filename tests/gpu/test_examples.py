import pytest

from support.examples import EXAMPLES, check_example
from support.tutorial import check_tutorial


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_runs_on_the_gpu(name):
    assert "cpu" not in check_example(name)


@pytest.mark.timeout(300)  # It starts PyTorch about ten times.
def test_the_tutorial_runs_on_the_gpu(directory):
    assert "cpu" not in check_tutorial(directory)
