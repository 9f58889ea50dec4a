"""Runs a command beside two Ray nodes on this host, each with a store: local_ray.py COMMAND...

The nodes have the resources "node0" and "node1". The command finds them through RAY_ADDRESS, uses
the first one's store, and gets both stores' directories in LOCAL_RAY_STORES.

Ray listens on every interface, with no password. So all of this runs in a network namespace that
has only loopback, and with a home and temporary folder that go at the end.
"""

import fcntl
import os
import socket
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

import tensorshm

PROGRAM = Path(tensorshm._core.__file__).parent / "bin" / "tensorshm"
SIOCGIFFLAGS, SIOCSIFFLAGS, IFF_UP = 0x8913, 0x8914, 1
SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # On any system, this keeps Ray from probing for the route to a public address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_memory_monitor_refresh_ms": "0",
}


def enter_namespace() -> None:
    if sys.argv[1] != "--inside":
        as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
        os.execvp(
            "unshare",
            ["unshare", "--net", *as_root, sys.executable, __file__, "--inside", *sys.argv[1:]],
        )
    if [name for _, name in socket.if_nameindex() if is_up(name)]:
        sys.exit("this is not a new network namespace")
    with socket.socket() as control:
        fcntl.ioctl(control, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def is_up(interface: str) -> bool:
    with socket.socket() as control:
        answer = fcntl.ioctl(control, SIOCGIFFLAGS, struct.pack("40s", interface.encode()))
    return bool(struct.unpack("16sH22x", answer)[1] & IFF_UP)


def run_beside_ray(command: list[str], stores: list[str]) -> int:
    import ray._private.node
    from ray.cluster_utils import Cluster

    # That server asks a cloud's metadata address, even with no dashboard and no usage statistics.
    ray._private.node.Node.start_api_server = lambda *arguments, **options: None
    cluster = Cluster()
    try:
        for number, store in enumerate(stores):
            os.environ["TENSORSHM_DIR"] = store
            cluster.add_node(
                node_ip_address="127.0.0.1",
                num_cpus=2,
                resources={f"node{number}": 1000, "TPU": 0},  # Nor is it to ask about TPUs.
                object_store_memory=int(os.environ.get("LOCAL_RAY_OBJECT_BYTES", 300 << 20)),
                include_dashboard=False,
                no_monitor=True,
            )
        found = {"RAY_ADDRESS": cluster.address, "LOCAL_RAY_STORES": os.pathsep.join(stores)}
        return subprocess.call(command, env={**os.environ, **found, "TENSORSHM_DIR": stores[0]})
    finally:
        cluster.shutdown()


def main() -> int:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    enter_namespace()
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as scratch:
        os.environ.update(SETTINGS, HOME=scratch, TMPDIR=scratch, RAY_TMPDIR=scratch)
        stores = [str(Path(scratch, f"store{it}")) for it in range(2)]
        try:
            return run_beside_ray(sys.argv[2:], stores)
        finally:
            for store in filter(os.path.exists, stores):
                subprocess.run([PROGRAM, "stop", "--force", "--dir", store], capture_output=True)


if __name__ == "__main__":
    sys.exit(main())
