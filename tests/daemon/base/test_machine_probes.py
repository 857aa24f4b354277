"""The daemon learns the GPUs, cores and memory that it may use."""

from types import SimpleNamespace

import pytest

from harness import write_files
from rig import until
from tld._daemon.base import gpu, machine
from tld._protocol import wire
from tld._protocol.model import Device, Gpu, Gpus


async def test_a_gpu_probe_that_hangs_is_given_up_and_tried_again(rig, monkeypatch):
    python = rig.write("python", "#!/bin/sh\nexec sleep 600")
    python.chmod(0o755)
    monkeypatch.setattr(gpu, "sys", SimpleNamespace(executable=str(python)))
    for name, value in {"_DRIVER_FILES": ["/"], "_PROBE_SECONDS": 0.2, "_RETRY_SECONDS": 0}.items():
        monkeypatch.setattr(gpu, name, value)
    monkeypatch.setattr(gpu, "_probes", {})
    assert await gpu.local_device(rig.context) is None

    answer = rig.root / "answer"
    answer.write_bytes(wire.pack(Gpus([Gpu(Device("GPU", 9, 0, 1, 1, 1, 1, 1, 1), "", [])])))
    rig.write("python", f"#!/bin/sh\ncat {answer}")
    monkeypatch.setattr(gpu, "_PROBE_SECONDS", 60)
    await until(lambda: not gpu._probes, "the failure is forgotten")
    assert (await gpu.local_device(rig.context)).name == "GPU"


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
    write_files(tmp_path, files | {"groups": groups, "meminfo": f"MemTotal: {1 << 30} kB"})
    monkeypatch.setattr(machine, "GROUPS", tmp_path / "groups")
    monkeypatch.setattr(machine, "MEMORY", tmp_path / "meminfo")
    assert (machine.job_slots(), machine.job_memory_limit()) == (1, 3 << 30)
