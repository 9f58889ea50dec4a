import contextlib
import gc
import multiprocessing
import os

import pytest
from hypothesis import HealthCheck, settings

import tensorshm
from support import tiers
from support.driver import DriverError
from support.peers import Peer, eventually
from support.rigs import make_everything_transient, make_rig
from support.system import cli, daemon_pids, segment_bytes, serving

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--backend",
        choices=["host", "cuda", "hip"],
        default="host",
        help="cuda uses whichever libcuda.so.1 is found: the real one, or the stand-in. "
        "hip likewise uses AMD's runtime, or the shim",
    )


def pytest_configure(config):
    multiprocessing.set_start_method("fork", force=True)  # As before Python 3.14.
    if config.getoption("--backend") == "hip":
        os.environ["TENSORSHM_GPU"] = "hip"


@pytest.fixture
def backend(request):
    return request.config.getoption("--backend")


@pytest.fixture(autouse=True)
def rig(request, backend):
    rig = make_rig(backend)
    marks = {mark.name for mark in request.node.iter_markers()}
    if not rig.is_gpu and marks & {"gpu", "two_gpus"}:
        pytest.skip("the host has no streams or GPUs")
    if "two_gpus" in marks and rig.driver.device_count() < 2:
        pytest.skip("this machine has one GPU")
    for mark in request.node.iter_markers("needs"):
        if mark.args[0] not in rig.features:
            pytest.skip(f"{rig.device} lacks {mark.args[0]}")
    if "virtual_memory" not in rig.features:
        os.environ["TEST_ALL_TRANSIENT"] = "1"
        make_everything_transient()
    yield rig
    if rig.is_gpu:
        try:
            rig.free_all()
        except DriverError:
            pytest.exit("a test left the GPU faulted", 1)


@pytest.fixture
def real_gpu(rig):
    if not rig.is_gpu or rig.driver.is_standin:
        pytest.skip("needs a real GPU, and --backend cuda")


@pytest.fixture
def directories(tmp_path_factory):
    """A function that makes some, whose daemons end with the test."""
    made = []

    def make(count):
        made.extend(tmp_path_factory.mktemp("store") for _ in range(count))
        return made[-count:]

    yield make
    for path in made:
        cli(path, "stop", "--force", status=None)


@pytest.fixture
def directory(directories):
    return directories(1)[0]


@pytest.fixture
def store(directory):
    with tensorshm.connect(directory) as store:
        yield store


@pytest.fixture
def limited(directory, rig):
    """A function that serves under limits in MiB, on the device and on the host, and connects."""
    with contextlib.ExitStack() as stack:

        def serve(device, host=None):
            stack.enter_context(serving(directory, *tiers.limits(rig, device, host)))
            return stack.enter_context(tensorshm.connect(directory))

        yield serve


@pytest.fixture
def peers():
    started = []
    yield started
    for peer in started:
        peer.close()


@pytest.fixture
def spawn(directory, backend, peers):
    def spawn(function, *arguments, directory=directory, **options):
        peers.append(Peer(function, arguments, directory, backend, **options))
        return peers[-1]

    return spawn


@pytest.fixture
def used_bytes(store, rig, peers):
    """A function that gives the device memory in use beyond what was at the start of the test."""
    if rig.is_gpu and not rig.driver.is_standin:
        # This makes the streams and staging buffers that the library keeps.
        store.put("warm", bytes(200 << 20), device=rig.device)
        store.remove("warm")

        def total():
            with rig.on() as driver:
                return driver.used_bytes()
    else:
        label = "standin-gpu" if rig.is_gpu else "tensorshm-segment"
        own = [os.getpid(), *daemon_pids(store.directory)]

        def total():
            return segment_bytes(own + [peer.pid for peer in peers], label)

    gc.collect()
    history = [total()]
    eventually(
        lambda: history.append(total()) or (len(history) > 20 and len(set(history[-20:])) == 1)
    )
    return lambda: total() - history[-1]
