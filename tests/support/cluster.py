"""A real Ray cluster of `ray start` processes, in a network that has nothing but loopback.

Ray adds no second node in its loopback mode, and otherwise listens on every interface. So the
cluster, and all that talks to it, runs in a Linux network namespace: see `in_own_network`.
"""

import http.server
import os
import secrets
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from scripts.services import HOST, START_SECONDS, free_port

# Ray would swap 127.0.0.1 for an address that it finds by routing toward the internet.
HEAD, WORKER = "127.0.0.2", "127.0.0.3"

# What `ip link set lo up` does, since a slim system has no `ip`: SIOCSIFFLAGS with IFF_UP.
_RAISE_LOOPBACK_AND_RUN = """
import fcntl, os, socket, struct, sys
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))
os.execvp(sys.argv[1], sys.argv[1:])
"""


def in_own_network(*command):
    """A command line that runs `command` where only loopback exists."""
    return ["unshare", "-rn", sys.executable, "-c", _RAISE_LOOPBACK_AND_RUN, *command]


def has_only_loopback():
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def kill_tree(pid):
    """Ends one of our own processes and all its descendants at once, as a power cut would."""
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


class Node:
    def __init__(self, cluster, name, address, arguments):
        self._cluster = cluster
        self._log = cluster.home / f"{name}.log"
        self._command = [sys.executable, "-m", "ray.scripts.scripts", "start", "--block"]
        self._command += [f"--node-ip-address={address}", "--disable-usage-stats", "--num-cpus=1"]
        self._command += ["--object-store-memory=80000000", f'--resources={{"{name}": 1}}']
        # Port 0 is any free port, so that clusters on one machine do not collide.
        self._command += ["--min-worker-port=0", "--max-worker-port=0"]
        self._command += ["--dashboard-agent-listen-port=0", *arguments]
        self.process = None

    def start(self):
        cluster = self._cluster
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                self._command,
                env=cluster.environment | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"},
                cwd=cluster.home,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=subprocess.STDOUT,
            )
        deadline = time.monotonic() + START_SECONDS
        while b"Ray runtime started" not in self._log.read_bytes():
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"Ray did not start:\n{self._log.read_text()[-2000:]}")
            time.sleep(0.05)

    def kill(self):
        if self.process and self.process.poll() is None:
            kill_tree(self.process.pid)
            self.process.wait()

    def actors(self):
        found = []
        with suppress(psutil.NoSuchProcess):
            for process in psutil.Process(self.process.pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    if "".join(process.cmdline()).startswith("ray::RoleActor"):
                        found.append(process)
        return found


class Cluster:
    """Each node offers one of a resource with its own name: `head` or `worker`."""

    def __init__(self, home, report_url):
        self.home = home
        port = free_port()
        self.address = f"{HEAD}:{port}"
        # Without this file in its home, Ray asks cloud metadata addresses where it runs.
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        self.environment = os.environ | {
            "HOME": str(home),
            "PYTHONUNBUFFERED": "1",
            "RAY_TMPDIR": str(home),
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": report_url,
            "RAY_worker_niceness": "0",  # by default 15, which starves actors on a busy machine
            "RAY_health_check_initial_delay_ms": "1000",
            "RAY_health_check_period_ms": "500",
        }
        self.head = Node(
            self, "head", HEAD, ["--head", f"--port={port}", "--include-dashboard=false"]
        )
        self.worker = Node(self, "worker", WORKER, [f"--address={self.address}"])


class _Sink(http.server.BaseHTTPRequestHandler):
    """Takes the notice that a cluster sends to say that usage reporting is off."""

    def do_POST(self):
        self.send_response(200)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def two_nodes():
    if not has_only_loopback():
        raise RuntimeError("A test cluster is started only under `in_own_network`.")
    # The folder's name is short because Ray's socket paths must fit in 107 bytes.
    with (
        tempfile.TemporaryDirectory(prefix="r", dir="/tmp", ignore_cleanup_errors=True) as home,
        http.server.HTTPServer((HOST, 0), _Sink) as sink,
    ):
        threading.Thread(target=sink.serve_forever, daemon=True).start()
        cluster = Cluster(Path(home), f"http://{HOST}:{sink.server_port}/")
        try:
            cluster.head.start()
            cluster.worker.start()
            yield cluster
        finally:
            cluster.worker.kill()
            cluster.head.kill()
            sink.shutdown()
