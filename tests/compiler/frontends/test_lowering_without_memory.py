"""A lowering that runs out of memory gives no result, wherever that happens."""

import pytest

LOWER = """
import tilelang
from tld_compiler.frontends.interface import ToolchainError
from tld_compiler.frontends.tilelang import warm_kernels
from tld_compiler.frontends.tilelang.ir import site_recovery, units
from tld_compiler.frontends.tilelang.lower import lowering
from tld_compiler.frontends.tilelang.private import pipeline

pipeline.defer_device_compiles()
unit, _ = units.unit_of(warm_kernels.ALL[0](), "sm_90a", [-1], {}, [])
for failure in (KeyError, MemoryError):
    def restore(*_):
        raise failure

    site_recovery.SiteRecovery.restore = restore
    try:
        outcome = "lowered" if lowering.try_lowering(unit).signature else "failed"
    except ToolchainError:
        outcome = "no-result"
    print(failure.__name__, outcome)
"""


@pytest.mark.slow
def test_the_recovery_of_sites_is_left_out_for_its_own_faults_only(workspace):
    printed = workspace.python_with("tilelang", LOWER).stdout.splitlines()
    assert printed[-2:] == ["KeyError lowered", "MemoryError no-result"]
