"""Clusters, containers, and CUDA as it is really installed."""

import asyncio
import os
import sys
from types import SimpleNamespace

import pytest

from harness import IMPORTS, scale_kernel
from tld import _device_compiler, _home
from tld._daemon.base import machine, mounts
from tld._daemon.incremental.watcher import Watcher
from tld._daemon.scratch import scratch_folder
from tld._protocol import targets
from tld_compiler.frontends.interface import Installation
from tld_compiler.native import tools


@pytest.fixture
def mounted(tmp_path, monkeypatch):
    """Takes mounts as (root, point, kind, options)."""

    def mount(*listed):
        rows = [("/", "/", "ext4", "rw"), *listed]
        text = "".join(f"1 0 0:1 {r} {p} rw - {kind} none {o}\n" for r, p, kind, o in rows)
        (tmp_path / "mountinfo").write_text(text)
        monkeypatch.setattr(mounts, "TABLE", tmp_path / "mountinfo")

    return mount


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_a_runtime_folder_from_another_host_is_not_used(tmp_path, monkeypatch):
    monkeypatch.delenv("TLD_HOME", raising=False)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    monkeypatch.setenv("XDG_RUNTIME_DIR", str(tmp_path / "absent"))
    assert _home.current().run.startswith(f"{tmp_path}/tld/run/")
    (tmp_path / "absent").mkdir()
    assert _home.current().run == f"{tmp_path}/absent/tld"


def test_hosts_that_share_a_home_share_only_what_is_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("TLD_HOME", str(tmp_path))
    seen = []
    for host in ("node1", "node2"):
        monkeypatch.setattr(os, "uname", lambda host=host: SimpleNamespace(nodename=host))
        home = _home.current()
        seen.append({home.socket, home.log, home.scratch, home.store})
    assert seen[0] & seen[1] == {f"{tmp_path}/store"}


def test_scratch_files_stay_off_the_network(tmp_path, mounted):
    mounted(("/", f"{tmp_path}/n\\040fs", "nfs4", "rw"))
    for name, is_inside in [("n fs", False), ("disk", True)]:
        with scratch_folder(_home.Home("", f"{tmp_path}/{name}", "")) as folder:
            assert folder.startswith(str(tmp_path)) == is_inside
        assert not os.path.exists(folder)


@pytest.mark.parametrize(("kind", "forced"), [("lustre", False), ("ext4", True)])
async def test_where_events_cannot_be_trusted_it_polls(tmp_path, mounted, kind, forced):
    mounted(("/", tmp_path, kind, "rw"))
    heard = asyncio.Queue()
    watcher = Watcher(heard.put_nowait)
    watcher.watch({str(tmp_path)}, forced)
    watcher.close()
    assert heard.get_nowait() is None


def test_the_setting_forces_polling(own_scripted):
    own_scripted.write("tld.toml", "poll = true")
    own_scripted.write("k.py", IMPORTS + scale_kernel())
    own_scripted.here("serve")
    own_scripted.counters()
    assert "files are polled" in own_scripted.here("logs").stdout


@pytest.mark.parametrize("version", [1, 2])
def test_the_limits_of_its_own_control_group_count(tmp_path, mounted, monkeypatch, version):
    if version == 1:
        groups = "4:memory:/docker/7/job\n3:cpu,cpuacct:/job/step"
        files = {"m/job/memory.limit_in_bytes": str(12 << 30), "c/job/step/cpu.cfs_quota_us": "-1"}
        files |= {"c/job/cpu.cfs_quota_us": "50000", "c/job/cpu.cfs_period_us": "100000"}
        mounted(
            ("/docker/7", tmp_path / "m", "cgroup", "rw,memory"),
            ("/", tmp_path / "c", "cgroup", "rw,cpu,cpuacct"),
        )
    else:
        groups = "0::/job/step"
        files = {"job/memory.max": str(12 << 30), "job/step/memory.max": "max"}
        files |= {"job/cpu.max": "max 100000", "job/step/cpu.max": "50000 100000"}
        mounted(("/", tmp_path, "cgroup2", "rw"))
    write(tmp_path, files | {"groups": groups, "meminfo": f"MemTotal: {1 << 30} kB"})
    monkeypatch.setattr(machine, "GROUPS", tmp_path / "groups")
    monkeypatch.setattr(machine, "MEMORY", tmp_path / "meminfo")
    assert (machine.job_slots(), machine.job_memory_limit()) == (1, 3 << 30)


def test_the_wheels_that_torch_needs_are_no_toolkit(tmp_path, monkeypatch):
    runtime = {"include/cuda_runtime_api.h": "#define CUDART_VERSION 13020"}
    parts = {"include/crt/host_defines.h": "", "include/cccl/cuda/std/utility": ""}
    write(tmp_path / "site/nvidia/cu13", runtime | {"include/vector_types.h": "", "bin/other": ""})
    write(tmp_path / "cuda", runtime | parts)
    monkeypatch.setattr(tools, "_pip_folders", lambda name: [f"{tmp_path}/site/nvidia/cu13/{name}"])
    monkeypatch.setattr(tools, "_USUAL_HOME", str(tmp_path / "cuda"))
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path)})
    found = tools.NativeTools(Installation("", [], [], {}, {}, [], [], []), str(tmp_path)).found
    assert found["toolkit"] == f"CUDA 13.2 at {tmp_path}/cuda"


def test_nvccs_variables_become_flags_as_stock_would_have_them():
    environ = {"NVCC_PREPEND_FLAGS": "-ccbin /conda/c++ -O2 -DA", "PTXAS_FLAGS": "-O1 -v"}
    flags = _device_compiler.resolve(["-DB"], environ, "/", [], lambda _: None)
    assert flags.plain == ["-DA", "-DB", "--ptxas-options=-O1", "--ptxas-options=-v"]


@pytest.mark.parametrize(("target", "shared"), [("sm_61", 96), ("sm_101a", 227), ("sm_130a", 99)])
def test_a_gpu_that_is_not_in_the_table_gets_the_nearest_ones_facts(target, shared):
    card = targets.usual_card(target)
    assert (targets.of_device(card), card.shared_per_block) == (target, shared << 10)


@pytest.mark.parametrize(("hip", "shared"), [("6.2", None), (None, 227 << 10)])
def test_rocm_and_an_older_torch_are_no_obstacle(monkeypatch, hip, shared):
    from tld._client import driver

    gpu = SimpleNamespace(name="G", major=9, minor=0, multi_processor_count=8, total_memory=1)
    cuda = SimpleNamespace(
        is_available=lambda: True, current_device=lambda: 0, get_device_properties=lambda _: gpu
    )
    torch = SimpleNamespace(version=SimpleNamespace(hip=hip), cuda=cuda)
    monkeypatch.setitem(sys.modules, "torch", torch)
    assert getattr(driver.current_gpu(), "shared_per_block", None) == shared


def test_code_that_is_too_new_for_the_driver_is_refused_with_the_cure(workspace):
    workspace.write("driver.c", "int cuDriverGetVersion(int *version) { *version = 12080; }")
    workspace.run(["gcc", "-shared", "-Wl,-soname,libcuda.so.1", "-o", "driver.so", "driver.c"])
    workspace.write("k.py", IMPORTS + scale_kernel())
    loading = "import ctypes, torch, tld; ctypes.CDLL('./driver.so'); "
    said = workspace.python(f"{loading}tld.load('k.py', target='sm_90a')()", status=1).stderr
    assert "CUDA 13 needs driver 580, and this one supports CUDA 12.8" in said
