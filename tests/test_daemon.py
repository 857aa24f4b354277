"""The daemon's life: starting, stopping, being killed, and having its parts killed."""

import contextlib
import importlib.util
import json
import os
import shutil
import stat

import psutil
import pytest

from harness import IMPORTS, TLD, Workspace, scale_kernel, wait_until

# Holds the elaboration until the test lets it go.
GATED = """
import os, time
def gate():
    while not os.access({gate!r}, os.F_OK):
        time.sleep(0.01)
"""


def daemon_of(workspace):
    return psutil.Process(workspace.json("status")["pid"])


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def scratch_folders(workspace):
    return [path for path in (workspace.home / "scratch").iterdir() if path.is_dir()]


def gated_kernel(workspace, factor):
    gate = workspace.root / "gate"
    gate.unlink(missing_ok=True)
    kernel = scale_kernel(factor=factor).replace("    @T.prim_func", "    gate()\n    @T.prim_func")
    workspace.write("kernel.py", IMPORTS + GATED.format(gate=str(gate)) + kernel)
    return gate


def await_running_job(workspace):
    wait_until(lambda: workspace.json("status").get("jobs", {}).get("running"), "a job runs")


def test_eight_clients_at_once_start_one_daemon_and_build_once(own_workspace):
    own_workspace.write("kernel.py", IMPORTS + scale_kernel())
    command = [*TLD, "build", "--target", "c", "--json"]
    clients = [own_workspace.start(command, {"RANK": str(rank)}) for rank in range(8)]
    keys = {json.loads(client.communicate()[0])["kernels"][0]["key"] for client in clients}

    assert len(keys) == 1
    counters = own_workspace.counters()
    assert (counters["elaborations"], counters["lowerings"], counters["device_compiles"]) == (
        1,
        1,
        1,
    )
    assert own_workspace.tld("logs").stdout.count(" started, ") == 1

    family = [daemon_of(own_workspace), *daemon_of(own_workspace).children(recursive=True)]
    own_workspace.tld("stop")
    wait_until(lambda: not any(map(is_alive, family)), "all its processes have ended")
    assert scratch_folders(own_workspace) == []
    assert own_workspace.json("status")["running"] is False

    assert own_workspace.json("build", "--target", "c")["kernels"][0]["status"] == "cached"
    assert daemon_of(own_workspace).children() == [], "a hit needs no compiler"


def test_a_build_survives_the_killing_of_its_job_its_server_and_its_daemon(own_workspace):
    workspace = own_workspace
    victims = {
        "job": lambda daemon: [job for server in daemon.children() for job in server.children()],
        "server": lambda daemon: daemon.children(),
        "daemon": lambda daemon: [daemon],
    }
    workspace.write("kernel.py", IMPORTS + scale_kernel())
    workspace.tld("check")
    for factor, (part, find) in enumerate(victims.items(), 2):
        gate = gated_kernel(workspace, factor)
        client = workspace.start([*TLD, "inspect", "kernel.py", "--stage", "tir"])
        await_running_job(workspace)
        daemon = daemon_of(workspace)
        family, scratch = daemon.children(recursive=True), scratch_folders(workspace)
        for victim in find(daemon):
            victim.kill()
        gate.touch()

        stdout, stderr = client.communicate()
        assert f"T.float32({factor}.0)" in stdout, f"{part}: {stderr}"
        if part != "job":
            wait_until(lambda: not any(map(is_alive, family)), "the orphans have ended")  # noqa: B023
    assert not scratch[0].exists()
    assert len(scratch_folders(workspace)) == 1


def test_the_job_of_a_killed_client_is_ended(workspace):
    workspace.write("kernel.py", IMPORTS + scale_kernel())
    workspace.tld("check")
    gated_kernel(workspace, 2)
    client = workspace.start([*TLD, "check"])
    await_running_job(workspace)
    client.kill()
    client.communicate()
    wait_until(
        lambda: workspace.json("status")["jobs"] == {"running": 0, "queued": 0}, "the job ends"
    )


def test_a_module_that_changes_during_a_build_is_not_served_stale(workspace):
    workspace.write("factor.py", "FACTOR = 2")
    gate = gated_kernel(workspace, "FACTOR")
    workspace.edit("kernel.py", "import os", "from factor import FACTOR\nimport os")
    command = [*TLD, "inspect", "kernel.py", "--stage", "tir"]
    early = workspace.start(command)
    await_running_job(workspace)
    workspace.write("factor.py", "FACTOR = 3")
    late = workspace.start(command)
    gate.touch()
    early.communicate()
    assert "T.float32(3.0)" in late.communicate()[0]
    assert "T.float32(3.0)" in workspace.run(command).stdout


def test_it_leaves_when_idle_but_not_while_it_serves(own_workspace):
    env = {"TLD_IDLE_SECONDS": "0.4"}
    idler = Workspace.at(own_workspace.root, own_workspace.home.parent / "other")
    own_workspace.tld("serve", env=env)
    idler.tld("check", env=env)
    wait_until(lambda: "stopped" in idler.tld("logs").stdout, "the idle daemon has left")
    assert not idler.json("status")["running"]
    assert own_workspace.json("status")["running"]


def test_in_the_foreground_it_logs_to_stderr_and_stops_on_sigterm(own_workspace):
    daemon = own_workspace.start([*TLD, "serve", "--foreground"])
    wait_until(lambda: own_workspace.json("status").get("paths"), "it serves")
    assert own_workspace.json("status")["pid"] == daemon.pid
    own_workspace.tld("serve", "--foreground", status=2)
    daemon.terminate()
    assert "stopped" in daemon.communicate()[1]
    assert daemon.returncode == 0


def test_a_home_too_long_for_a_socket_path_works_and_is_private(tmp_path):
    workspace = Workspace.at(tmp_path / "work", tmp_path / ("long" * 40))
    try:
        workspace.tld("serve")
        (socket,) = (workspace.home / "run").glob("*.sock")
        for path in (workspace.home, socket.parent, socket):
            assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0
    finally:
        assert workspace.tld("stop").stdout == "stopped\n"


def test_two_versions_get_two_daemons_and_share_the_store(own_workspace):
    own_workspace.write("kernel.py", IMPORTS + scale_kernel())
    own_workspace.tld("build", "--target", "c")
    own_workspace.write("later/sitecustomize.py", "import tld\ntld.__version__ = '99.0'")
    path = [str(own_workspace.root / "later"), os.environ.get("PYTHONPATH")]
    later = {"PYTHONPATH": os.pathsep.join(filter(None, path))}
    try:
        report = own_workspace.json("build", "kernel.py", "--target", "c", env=later)
        assert report["kernels"][0]["status"] == "cached"
        assert own_workspace.json("status", env=later)["pid"] != own_workspace.json("status")["pid"]
    finally:
        own_workspace.tld("stop", env=later)


@pytest.mark.parametrize("upgraded", ["compiler", "headers"])
def test_a_toolchain_upgraded_under_a_running_daemon_is_noticed(own_workspace, upgraded):
    workspace = own_workspace
    if upgraded == "compiler":
        path = workspace.write(
            "bin/c++", '#!/bin/sh\n[ "$1" = --version ] && echo "c++ 1" || exec g++ "$@"\n'
        )
        path.chmod(0o755)
        env, change = {"CXX": str(path)}, ("bin/c++", "c++ 1", "c++ 2")
    else:
        tilelang = os.path.dirname(importlib.util.find_spec("tilelang").origin)
        shutil.copytree(f"{tilelang}/src/tl_templates", workspace.root / "src" / "tl_templates")
        env = {"TL_TEMPLATE_PATH": str(workspace.root / "src")}
        change = ("src/tl_templates/cuda/reduce.h", "#pragma once", "#pragma once // edited")
    workspace.write("kernel.py", IMPORTS + scale_kernel())

    def key():
        return workspace.json("check", "kernel.py", env=env)["kernels"][0]["key"]

    before = key()
    workspace.edit(*change)
    assert key() != before
