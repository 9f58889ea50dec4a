import importlib.util
import os
import shutil
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def install_cpu_operators(folder):
    shutil.copy(HERE / "cpu_ops.py", folder)
    (info := folder / "cpu_ops-0.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: cpu-ops\nVersion: 0\n")
    (info / "entry_points.txt").write_text("[vllm.general_plugins]\ncpu_ops = cpu_ops:register\n")
    return folder


@pytest.fixture(scope="session")
def vllm_environment(request, tmp_path_factory):
    if importlib.util.find_spec("vllm") is None:
        pytest.skip("vLLM is not installed; `make test-vllm` installs it")
    from support.engines import QUIET

    with pytest.MonkeyPatch.context() as patch:
        for name, value in QUIET.items():
            patch.setenv(name, value)
        cache = HERE.parents[1] / "build/vllm/cache"
        patch.setenv("VLLM_CACHE_ROOT", os.environ.get("VLLM_CACHE_ROOT", str(cache)))
        patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        if request.config.getoption("--backend") == "host":
            patch.setenv("VLLM_TARGET_DEVICE", "cpu")
            plugin = install_cpu_operators(tmp_path_factory.mktemp("plugin"))
            patch.setenv("PYTHONPATH", str(plugin), prepend=os.pathsep)
            patch.syspath_prepend(plugin)
        yield


@pytest.fixture(scope="session")
def checkpoints(vllm_environment, tmp_path_factory):
    from support.engines import Checkpoints

    return Checkpoints(tmp_path_factory.mktemp("checkpoints"))


@pytest.fixture
def processes(vllm_environment, directory, rig, tmp_path):
    """Starts engines and trainers, which end with the test."""
    from support.engines import Processes

    with Processes(directory, rig.is_gpu, tmp_path) as started:
        yield started
