"""The daemon starts and stops cleanly, and builds survive the killing of any of its processes."""

import contextlib
import importlib.util
import json
import os
import shutil
import stat

import psutil
import pytest

from harness import IMPORTS, REPOSITORY, TLD, Workspace, light_kernel, scale_kernel, wait_until

# Holds the elaboration until the test lets it go.
GATE = """
import os, time
while not os.access({gate!r}, os.F_OK):
    time.sleep(0.01)
"""


@pytest.fixture
def light(own_workspace):
    own_workspace.use_light_compiler()
    own_workspace.write("kernel.py", light_kernel())
    return own_workspace


def daemon_of(workspace):
    return psutil.Process(workspace.json("status")["pid"])


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def scratch_folders(workspace):
    return [path for path in workspace.home.glob("scratch/*/*") if path.is_dir()]


def start_gated(workspace, value):
    """Returns a client whose job is under way, and the file that lets the job go on."""
    gate = workspace.root / f"gate{value}"
    workspace.write("kernel.py", light_kernel(value, GATE.format(gate=str(gate))))
    client = workspace.start([*TLD, "inspect", "kernel.py", "--stage", "tir"])
    wait_until(lambda: workspace.json("status").get("jobs", {}).get("running"), "a job runs")
    return client, gate


def checks_anew(workspace):
    workspace.write("kernel.py", light_kernel())
    done = workspace.tld("check")
    assert done.stdout == "1 checked\n"
    return done.stderr


@pytest.mark.slow
def test_eight_clients_at_once_start_one_daemon_and_build_once(light):
    clients = [light.start([*TLD, "check", "--json"], {"RANK": str(rank)}) for rank in range(8)]
    keys = {json.loads(client.communicate()[0])["kernels"][0]["key"] for client in clients}

    assert len(keys) == 1
    assert (light.counters()["elaborations"], light.counters()["lowerings"]) == (1, 1)
    assert light.here("logs").stdout.count(" started, ") == 1

    family = [daemon_of(light), *daemon_of(light).children(recursive=True)]
    light.tld("stop")
    wait_until(lambda: not any(map(is_alive, family)), "all its processes have ended")
    assert scratch_folders(light) == []
    assert light.json("status")["running"] is False

    assert light.json("check")["kernels"][0]["status"] == "cached"
    assert daemon_of(light).children() == [], "a hit needs no compiler"


@pytest.mark.slow
def test_a_build_survives_the_killing_of_its_job_its_server_and_its_daemon(light):
    victims = {
        "job": lambda daemon: [
            job for server in daemon.children() for job in server.children() if is_worker(job)
        ],
        "server": lambda daemon: daemon.children(),
        "daemon": lambda daemon: [daemon],
    }

    def is_worker(process):
        return os.getpgid(process.pid) == process.pid

    light.here("check")
    for value, (part, find) in enumerate(victims.items(), 2):
        client, gate = start_gated(light, value)
        daemon = daemon_of(light)
        family, scratch = daemon.children(recursive=True), scratch_folders(light)
        for victim in find(daemon):
            victim.kill()
        gate.touch()

        stdout, stderr = client.communicate()
        assert f"T.float32({value}.0)" in stdout, f"{part}: {stderr}"
        if part != "job":
            wait_until(lambda: not any(map(is_alive, family)), "the orphans have ended")  # noqa: B023
    light.stop()
    assert scratch and scratch_folders(light) == []

    client, _ = start_gated(light, 9)
    client.kill()
    client.communicate()
    idle = {"running": 0, "queued": 0}
    wait_until(lambda: light.json("status")["jobs"] == idle, "a killed client's job ends")


@pytest.mark.slow
def test_a_stopped_server_is_replaced_and_a_cleaner_does_no_harm(light):
    light.here("check")
    (server,) = daemon_of(light).children()
    for process in [server, *server.children()]:
        process.suspend()
    assert "server does not answer, so another is started" in checks_anew(light)
    assert not is_alive(server)

    def is_cleaned():
        shutil.rmtree(light.home / "scratch", ignore_errors=True)  # new workers add folders
        return not (light.home / "scratch").exists()

    wait_until(is_cleaned, "the scratch folder is gone")
    assert checks_anew(light) == ""


@pytest.mark.slow
def test_two_versions_get_two_daemons_and_share_the_store(light):
    light.here("check")
    light.write(
        "later/sitecustomize.py",
        "import sys\nif 'boot.py' not in str(sys.orig_argv):\n"
        "    import tld\n    tld.__version__ = '99.0'",
    )
    path = [str(light.root / "later"), os.environ.get("PYTHONPATH")]
    later = {"PYTHONPATH": os.pathsep.join(filter(None, path))}
    try:
        assert light.tld("check", "kernel.py", env=later).stdout == "1 cached\n"
        theirs = json.loads(light.tld("status", "--json", env=later).stdout)
        assert theirs["pid"] != light.json("status")["pid"]
    finally:
        light.tld("stop", env=later)


@pytest.mark.slow
def test_a_compiler_upgraded_under_a_running_daemon_is_noticed(light):
    script = '#!/bin/sh\n[ "$1" = --version ] && echo "c++ 1" || exec g++ "$@"\n'
    (path := light.write("bin/c++", script)).chmod(0o755)
    before = light.json("check", env={"CXX": str(path)})["kernels"][0]["key"]
    light.edit("bin/c++", "c++ 1", "c++ 2")
    assert light.json("check", env={"CXX": str(path)})["kernels"][0]["key"] != before


def test_an_edit_to_tilelangs_own_headers_is_noticed(workspace):
    tilelang = os.path.dirname(importlib.util.find_spec("tilelang").origin)
    shutil.copytree(f"{tilelang}/src/tl_templates", workspace.root / "src" / "tl_templates")
    workspace.write("kernel.py", IMPORTS + scale_kernel())
    own = {"TL_TEMPLATE_PATH": str(workspace.root / "src")}
    before = workspace.json("check", "kernel.py", env=own)["kernels"][0]["key"]
    workspace.edit("src/tl_templates/cuda/reduce.h", "#pragma once", "#pragma once // edited")
    assert workspace.json("check", "kernel.py", env=own)["kernels"][0]["key"] != before


def test_it_gives_way_to_new_code_of_the_same_version(own_workspace):
    checkout = own_workspace.root / "checkout"
    for package in ("tld", "compiler/tld_compiler"):
        shutil.copytree(REPOSITORY / package, checkout / package)
    env = {"PYTHONPATH": f"{checkout}:{checkout}/compiler"}

    def pid():
        own_workspace.tld("cache", "record", env=env)
        return json.loads(own_workspace.tld("status", "--json", env=env).stdout)["pid"]

    first = pid()
    (checkout / "tld/_paths.py").touch()
    assert pid() == first
    own_workspace.edit(checkout / "compiler/tld_compiler/checking/limits.py", "1024", "2048")
    assert pid() != first


def test_it_leaves_when_idle_but_not_while_it_serves(own_workspace):
    env = {"TLD_IDLE_SECONDS": "0.4"}
    idler = Workspace.at(own_workspace.root, own_workspace.home.parent / "other")
    own_workspace.tld("serve", env=env)
    idler.tld("check", env=env)
    wait_until(lambda: "stopped" in idler.here("logs").stdout, "the idle daemon has left")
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
        (socket,) = (workspace.home / "run").glob("*/*.sock")
        for path in (workspace.home, socket.parent, socket):
            assert stat.S_IMODE(path.stat().st_mode) & 0o077 == 0
    finally:
        assert workspace.tld("stop").stdout == "stopped\n"
