"""A production library builds as it is installed, by module address."""

import shutil
import tomllib

from harness import DATA

SETTINGS = DATA / "tile_kernels" / "tld.toml"


def test_kernels_build_with_arguments_from_the_settings(workspace):
    shutil.copy(SETTINGS, workspace.root)
    addresses = [each["address"] for each in tomllib.loads(SETTINGS.read_text())["kernel"]]

    report, built = workspace.json("check", *addresses), workspace.json("build", *addresses[:2])

    assert report["diagnostics"] == built["diagnostics"] == []
    stated = [kernel for kernel in report["kernels"] if kernel["args_from"] == "settings"]
    assert [kernel["name"] for kernel in stated] == [each.partition(":")[2] for each in addresses]
    assert len(stated) >= 10
    assert all(kernel["library"] for kernel in built["kernels"])
