"""Kernels build on a real Ray cluster, whose nodes are all on loopback."""

import json
import os
import shutil
from collections import Counter
from pathlib import Path

import psutil
import pytest

import ray_cluster
import servers
from harness import IMPORTS, TLD, Workspace, fresh_number, light_kernel, scale_kernel, wait_until
from tld._protocol.jobs import Library
from tld._store import entries

SIZES = 4


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, prebuilt):
    home = tmp_path_factory.mktemp("nodes")
    shutil.copytree(prebuilt / "store", home / "ray")
    cluster = ray_cluster.Cluster(home)
    try:
        cluster.add("head")
        cluster.add("second")
        yield cluster
    finally:
        cluster.close()


@pytest.fixture
def alone(tmp_path, module_home):
    """A workspace that knows of no cluster."""
    workspace = Workspace.at(tmp_path / "client", module_home)
    workspace.environ = {k: v for k, v in workspace.environ.items() if not k.startswith("RAY_")}
    return workspace


@pytest.fixture
def client(alone, cluster):
    alone.environ |= cluster.environ
    alone.write("tld.toml", f'executor = "ray://{cluster.address}"\ntarget = "sm_90a"')
    return alone


def sweep(count=SIZES):
    return f"{IMPORTS}\n# tld: n=sweep(*range(128, {128 * count + 1}, 128)){scale_kernel()[1:]}"


def counters(workspace):
    return Counter(workspace.json("status")["counters"])


def keys_and_cuda(report):
    def cuda(kernel):
        data = Path(kernel["library"]).read_bytes()
        return entries.decode("library", kernel["key"], data, Library).device_source

    return [(kernel["key"], cuda(kernel)) for kernel in report["kernels"]]


def built_locally(workspace, text):
    workspace.write("k.py", text)
    return keys_and_cuda(workspace.json("build", "k.py", "--target", "sm_90a"))


def warm(client, cluster, *nodes):
    client.write("warm.py", IMPORTS + scale_kernel())
    client.here("check", "warm.py")
    wait_until(lambda: all(len(cluster.compilers(n)) > 2 for n in nodes), "the nodes are warm", 300)


def test_a_sweep_gives_the_keys_and_cuda_of_a_local_build(workspace, client, cluster):
    client.write("k.py", text := sweep())
    before = counters(client)
    found = keys_and_cuda(client.json("build", "k.py"))
    assert (counters(client) - before)["ray_jobs"] == 2 * SIZES
    assert found == built_locally(workspace, text)
    assert len({cuda for _, cuda in found}) > 1 and len(found) == SIZES
    assert servers.addresses_in_use(cluster.process.pid) == {servers.LOOPBACK}

    warm(client, cluster, "head", "second")
    server = cluster.compilers("head")[0]
    client.write("k.py", sweep(2))
    client.here("build", "k.py")
    assert cluster.compilers("head")[0] == server


def test_headers_travel_with_the_job(client, cluster):
    header = client.write("include/mine.h", "// only on the client\n")
    kernel = scale_kernel(jit=f"out_idx=[-1], compile_flags=['-I{header.parent}']")
    client.write("k.py", IMPORTS + kernel.replace("=128", "=128, prelude='#include \"mine.h\"'"))
    warm(client, cluster, "head", "second")
    client.here("check", "k.py")
    compilers = [*cluster.compilers("head"), *cluster.compilers("second")]
    for each in compilers:
        each.suspend()
    with client.start([*TLD, "build", "k.py"]) as build:
        try:
            wait_until(lambda: client.json("status")["jobs"]["running"], "the job has left")
            header.unlink()
        finally:
            for each in reversed(compilers):  # a server kills the forks that it finds stopped
                each.resume()
        stdout, stderr = build.communicate()
    assert build.returncode == 0, stdout + stderr
    assert "1 built" in stdout


def test_an_autotune_sweep_follows_the_setting_and_is_wider_than_this_machine(client):
    kernel = scale_kernel(factor=f"{fresh_number()} * weight", parameters="weight=1, n=256")
    tuning = """
from tilelang.autotuner import AutoTuner
import threading

together = threading.Barrier(3, timeout=120)

def configured(weight):
    if threading.current_thread() is not threading.main_thread():
        together.wait()
    return scale(weight)

tuner = AutoTuner.from_kernel(configured, [{"weight": each} for each in (1, 2, 3)])
tuner.set_compile_args(out_idx=[-1]).set_profile_args(backend="wall").run(warmup=1, rep=1)
"""
    client.write("main.py", IMPORTS + kernel.replace("@tilelang.jit(out_idx=[-1])", "") + tuning)
    before = counters(client)
    one_core = {"TILELANG_AUTO_TUNING_CPU_UTILITIES": "0", "CUDA_VISIBLE_DEVICES": ""}
    client.tld("run", "main.py", env=one_core | {"TILELANG_DEFAULT_TARGET": "c"})
    assert (counters(client) - before)["ray_jobs"] == 6


def test_a_kernels_fault_reads_as_it_does_locally(workspace, client):
    call = "T.call_extern('float32', 'no_such_function', 1)"
    found = []
    for each in (workspace, client):
        each.write("k.py", IMPORTS + scale_kernel(factor=call))
        report = each.json("build", "k.py", "--target", "sm_90a", status=1)
        found.append([(d["line"], d["code"], d["message"]) for d in report["diagnostics"]])
    assert found[0] == found[1] != []


def test_a_node_with_another_toolchain_is_refused_by_name(client, cluster):
    cluster.add("odd-one", CXX="g++ -fno-plt")

    def warning():
        client.write("k.py", IMPORTS + scale_kernel())
        return client.here("check", "k.py").stderr

    said = wait_until(warning, "the node has been examined", 300)
    assert said.startswith("warning: the Ray node odd-one (127.0.0.1) is refused: its c++ is ")
    assert "-fno-plt, not " in said
    wait_until(lambda: not cluster.compilers("odd-one"), "its server has left")
    cluster.cut_power("odd-one")


def test_a_cluster_in_which_no_node_fits_is_the_toolchains_fault(client):
    client.use_light_compiler((client.root / "tld.toml").read_text())
    client.write("k.py", light_kernel())
    said = client.here("build", "k.py", env={"CXX": "g++ -fno-common"}, status=3).stderr
    assert "no node can take the jobs; " in said
    assert "the Ray node head (127.0.0.1) is refused: its c++ is " in said


def test_a_sweep_survives_the_loss_of_a_node(workspace, client, cluster):
    """It comes after the tests that need both nodes, so that none has to start again."""
    warm(client, cluster, "head", "second")
    client.write("k.py", text := sweep())
    before = counters(client)
    for each in cluster.compilers("second"):
        each.suspend()  # so that it is sure to hold a job when it goes
    with client.start([*TLD, "build", "k.py", "--json"]) as build:
        try:
            wait_until(lambda: (counters(client) - before)["ray_jobs"] >= SIZES, "half is done")
            assert build.poll() is None
        finally:
            cluster.cut_power("second")
        stdout, stderr = build.communicate()
    assert build.returncode == 0, stderr
    assert "warning: lost the Ray node second (127.0.0.1)" in stderr
    assert (counters(client) - before)["ray_retries"] >= 1
    assert keys_and_cuda(json.loads(stdout)) == built_locally(workspace, text)


@pytest.mark.parametrize(
    ("address", "said"),
    [("127.0.0.1:{}", "nothing answers at 127.0.0.1:"), ("127.0.0.1", "must be HOST:PORT")],
)
def test_a_wrong_address_gets_one_message(alone, address, said):
    alone.write("k.py", IMPORTS + scale_kernel())
    executor = f"ray://{address.format(*servers.free_ports(1))}"
    (line,) = alone.here("build", "k.py", "--executor", executor, status=3).stderr.splitlines()
    assert line.startswith("error: cannot use Ray: ") and said in line


def test_without_an_address_a_private_ray_runs_on_loopback_and_ends_with_the_daemon(alone):
    alone.use_light_compiler()
    alone.write("k.py", light_kernel())
    before = counters(alone)
    alone.here("build", "k.py", "--executor", "ray")
    assert (counters(alone) - before)["ray_jobs"] == 2

    daemon = alone.json("status")["pid"]
    started = psutil.Process(daemon).children(recursive=True)
    programs = {os.path.basename(word) for each in started for word in each.cmdline()[:3]}
    assert "raylet" in programs and "dashboard.py" not in programs
    assert servers.addresses_in_use(daemon) == {servers.LOOPBACK}
    assert "_raylet" not in Path(f"/proc/{daemon}/maps").read_text()

    alone.here("stop")
    wait_until(lambda: not any(map(is_alive, started)), "Ray has ended")


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
