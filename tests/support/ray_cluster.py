"""Runs a Ray cluster on loopback. As a script, it starts a node for each line that it reads."""

import contextlib
import json
import os
import secrets
import subprocess
import sys

import psutil

from tld._ray import session


class Cluster:
    def __init__(self, home):
        self._folder = session.short_temporary_folder()
        self.environ = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex()}
        own = {"RAY_TMPDIR": self._folder.name, "TLD_HOME": str(home)}
        self.process = subprocess.Popen(
            [sys.executable, __file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | self.environ | own | session.NO_REPORTS | session.STAY_ON_LOOPBACK,
        )
        self._raylets = {}

    def add(self, name, **environ):
        """A node with one CPU. The first is the head."""
        print(json.dumps([name, environ]), file=self.process.stdin, flush=True)
        self.address, pid = json.loads(self.process.stdout.readline())
        self._raylets[name] = psutil.Process(pid)

    def compilers(self, name):
        """A node's toolchain server and its forks."""
        found = []
        for each in self._raylets[name].children(recursive=True):
            with contextlib.suppress(psutil.NoSuchProcess):
                if any(word.endswith("/boot.py") for word in each.cmdline()):
                    found.append(each)
        return found

    def cut_power(self, name):
        raylet = self._raylets.pop(name)
        for each in [raylet, *raylet.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                each.kill()

    def close(self):
        for name in list(self._raylets):
            self.cut_power(name)
        self.process.communicate()
        self._folder.cleanup()


def _serve():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    from ray import cluster_utils

    cluster = cluster_utils.Cluster()
    for line in sys.stdin:
        name, environ = json.loads(line)
        before = os.environ.copy()
        os.environ.update(environ)
        with session.without_dashboard():
            node = cluster.add_node(
                node_name=name,
                node_ip_address=session.LOOPBACK,
                resources={"TPU": 0},
                include_dashboard=False,
                include_log_monitor=False,
                no_monitor=True,
            )
        os.environ.clear()
        os.environ.update(before)
        raylet = node.all_processes["raylet"][0].process.pid
        print(json.dumps([cluster.address, raylet]), file=replies, flush=True)


if __name__ == "__main__":
    _serve()
