"""A two-node Ray cluster that cannot reach any network.

Starting a Ray node asks cloud metadata addresses about the machine, so it runs only in a network
namespace that holds nothing but loopback. The benchmarks use this too.
"""

import contextlib
import os
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path


def _unshare():
    as_root = [] if os.geteuid() == 0 else ["--map-root-user"]
    return ["unshare", "--net", *as_root, "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def can_isolate():
    if not shutil.which("unshare") or not shutil.which("ip"):
        return False
    return subprocess.run([*_unshare(), "true"], capture_output=True).returncode == 0


def run_isolated(command, timeout, environment=os.environ):
    """Run a command in a new namespace, and return its exit code."""
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        environment = {
            **environment,
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        process = subprocess.Popen([*_unshare(), *command], env=environment, start_new_session=True)
        try:
            return process.wait(timeout)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@contextlib.contextmanager
def two_nodes():
    """Yield a connected cluster. Only for a command started by `run_isolated`."""
    routes = Path("/proc/self/net/route").read_text().splitlines()[1:]
    if routes or not Path.home().joinpath("ray_bootstrap_config.yaml").exists():
        raise RuntimeError("Ray may be started only through run_isolated()")
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        for _ in range(2):
            add_node(cluster)
        ray.init(address=cluster.address, log_to_driver=False)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()


def add_node(cluster, **options):
    options = {"num_cpus": 1, "resources": {"seat": 2}, **options}
    return cluster.add_node(**options, object_store_memory=200 << 20, include_dashboard=False)
