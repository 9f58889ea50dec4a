"""MIG instances, and devices that have one UUID between them."""

import os
import subprocess

import pytest

from support import groups
from support.system import PROGRAM

pytestmark = pytest.mark.gpu
MIG = {"STANDIN_DEVICES": "mig"}
TWINS = {"STANDIN_DEVICES": "twins"}
FIRST = "a0a0a0a0-a0a0-50a0-a0a0-a0a0a0a0a0a0"
SECOND = "a1a1a1a1-a1a1-50a1-a1a1-a1a1a1a1a1a1"


@pytest.fixture(autouse=True)
def standin(rig):
    if rig.device != "cuda:0" or not rig.driver.is_standin:
        pytest.skip("needs the CUDA back end on the stand-in driver")


def printed_by(directory, command, env):
    arguments = [PROGRAM, command, "--dir", directory]
    return subprocess.run(arguments, capture_output=True, text=True, env=os.environ | env).stdout


def writer(store, rig, device):
    yield groups.error_of(store.put, "a", b"abc", device=device)


def reader(store, rig):
    yield groups.error_of(store.get, "a"), store.list()[0].devices


def test_a_mig_instance_is_named_as_the_driver_takes_it(store, spawn):
    assert spawn(writer, "cuda:1", env=MIG).step() == ("nothing", "")
    (kind, text), devices = spawn(reader, env=MIG | {"CUDA_VISIBLE_DEVICES": "0"}).step()
    assert (kind, devices) == ("DeviceError", [f"cuda:MIG-{SECOND}"])
    assert f"it is on MIG-{SECOND}, and this process sees only MIG-{FIRST}" in text

    only_it = MIG | {"CUDA_VISIBLE_DEVICES": f"MIG-{SECOND}"}
    assert spawn(reader, env=only_it).step() == (("nothing", ""), ["cuda:0"])
    assert f'uuid="MIG-{SECOND}"' in printed_by(store.directory, "metrics", only_it)
    assert f"cuda:0: MIG-{SECOND}" in printed_by(store.directory, "doctor", only_it)


def test_with_no_gpu_to_ask_both_spellings_are_offered(spawn):
    spawn(writer, "cuda:0", env=MIG).step()
    (_, text), _ = spawn(reader, env=MIG | {"CUDA_VISIBLE_DEVICES": ""}).step()
    assert f"as MIG-{FIRST} if it is a MIG instance and else as GPU-{FIRST}" in text


def test_two_devices_with_one_uuid_are_refused_until_one_is_hidden(store, spawn):
    refused = spawn(writer, "cuda:1", env=TWINS).step()
    assert spawn(writer, "cuda:0", env=TWINS | {"CUDA_VISIBLE_DEVICES": "0"}).step()[0] == "nothing"
    for kind, text in refused, spawn(reader, env=TWINS).step()[0]:
        assert kind == "DeviceError"
        assert "have the same UUID" in text and "CUDA_VISIBLE_DEVICES" in text
    printed = printed_by(store.directory, "doctor", TWINS)
    assert "FAILED cuda:1: another device has the same UUID" in printed
