"""What is served comes from a whole import, or tld refuses it."""

import json
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import tld
from harness import IMPORTS, SUPPORT, Workspace, line_of, scale_kernel
from plain_workers import kernel

CONFIG = """
import json
FACTOR = 1
TABLE = {"f": 1}
def set_factor(value):
    global FACTOR
    FACTOR = value
def load(path):
    set_factor(json.load(open(path)))
"""
# Each changes one of the three things that the kernel reads, by way of `{value}`.
EFFECTS = [
    "config.FACTOR = {value}",
    "n = {value}\nconfig.FACTOR = n",
    "config.set_factor({value})",
    "setattr(config, 'FACTOR', {value})",
    "alias = config.TABLE\nalias['f'] = {value}",
    "for table in [config.TABLE]:\n    table.update(f={value})",
    "if torch.zeros(1).sum() == 0:\n    n = {value}\n    config.FACTOR = n",
    "(lambda module: module.set_factor({value}))(config)",
    "globals()['OWN'] = {value}",
    "def later():\n    global OWN\n    OWN = {value}\nlater()",
    "@(lambda f: f())\ndef at_once():\n    config.TABLE['f'] = {value}",
    "scale.get_tir(8)\nOWN = {value}",
    "config.load('data.json')",
]
VALUES = [
    "2",
    "torch.finfo(torch.float16).bits // 8",
    "int(torch.arange(3).sum())",
    "int(numpy.loadtxt('data.json'))",
    "os.path.getsize('data.json')",
    "len(os.listdir('folder'))",
    "int(os.environ.copy().get('KNOB', 1))",
    "__import__('extra').VALUE",
    "config.FACTOR + 1",
]
FACTOR = "float((config.FACTOR + config.TABLE['f'] * 2 + OWN) % 3 + 2)"
KERNEL = scale_kernel(factor=FACTOR)


def edit_an_input(workspace, chance, variables):
    value = chance.randrange(1, 4)
    match chance.randrange(5):
        case 0:
            workspace.write("data.json", f"{value}" + " " * chance.randrange(3))
        case 1:
            workspace.write("data.json", f"{value},")
        case 2:
            workspace.write(f"folder/{chance.random()}", "")
        case 3:
            workspace.write("extra.py", f"VALUE = {value}")
        case 4:
            variables["KNOB"] = str(value)


@pytest.fixture(scope="module")
def stock():
    command = [sys.executable, SUPPORT / "stock_oracle.py"]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as oracle:

        def factor(folder, variables):
            print(json.dumps([str(folder), variables]), file=oracle.stdin, flush=True)
            tir = json.loads(oracle.stdout.readline())
            return tir and float(re.search(r"\* T.float32\((.*)\)", tir)[1])

        yield factor


@pytest.mark.slow
@pytest.mark.parametrize(("home", "count"), [("shared_home", 8), ("unobserved_home", 5)])
def test_what_is_served_is_what_stock_elaborates(
    home, count, stock, request, tmp_path, monkeypatch
):
    monkeypatch.setenv("TLD_HOME", str(request.getfixturevalue(home)))
    chance, seen = random.Random(home), []
    for number in range(count):
        workspace = Workspace.at(tmp_path / str(number), request.getfixturevalue(home))
        steps = [chance.choice(EFFECTS).format(value=chance.choice(VALUES)) for _ in range(4)]
        head = IMPORTS + "import os, numpy, torch, config\nOWN = 1\n"
        text = workspace.write("k.py", head + KERNEL + "\n".join(steps)).read_text()
        files = {"config.py": CONFIG, "extra.py": "VALUE = 1", "data.json": "1", "folder/a": ""}
        for name, contents in files.items():
            workspace.write(name, contents)
        monkeypatch.chdir(workspace.root)
        variables = {"KNOB": "1"}
        for _ in range(4):
            monkeypatch.setenv("KNOB", variables["KNOB"])
            try:
                served = tld.load("k.py", target="c").compile()(torch.ones(256))[0].item()
            except tld.CompileError:
                served = None
            assert served == stock(workspace.root, variables), text
            seen.append(served)
            edit_an_input(workspace, chance, variables)
    assert len(set(seen)) >= 3, "the cases are too alike to mean anything"


def test_a_statement_that_fails_stops_the_build_on_its_line_but_not_the_check(workspace):
    workspace.write("c.json", '{"f": 3,}')
    path = workspace.write(
        "k.py", IMPORTS + "import json\nc = json.load(open('c.json'))" + scale_kernel()
    )
    assert [each["severity"] for each in workspace.json("check")["diagnostics"]] == ["warning"]
    (error,) = workspace.json("build", status=1)["diagnostics"]
    assert (error["line"], error["severity"]) == (line_of(path, "json.load"), "error")
    assert "JSONDecodeError" in error["message"]


LAUNCH = "x = torch.ones(256, device='cuda')\ny = scale()(x)\n"
ON_CPU = "x, y = torch.ones(256), torch.zeros(256)\nin_place()(x, y)\n"
# Unguarded scripts whose made-up results cannot have reached the kernel.
UNREACHED = {
    "assert": LAUNCH + "assert torch.allclose(y, x * 7), y",
    "assert_close": LAUNCH + "torch.testing.assert_close(y, x * 7)\nprint('fine', y.sum().item())",
    "a loop with results": LAUNCH
    + "errors = []\nfor n in SIZES:\n    errors.append((y - x).max().item())\nprint(max(errors))",
    "a function": "def main():\n    x = torch.ones(256).cuda()\n"
    "    if scale()(x).sum() != 0:\n        raise SystemExit(1)\nmain()",
    "a benchmark": "kernel = scale()\nms = kernel.get_profiler().do_bench()\n"
    "print(kernel.get_kernel_source())",
    "on the CPU": ON_CPU + "assert y[0] == 7",
    "a setting afterwards": LAUNCH + "assert y.sum() == 0\nconfig.FACTOR = 1",
}
REACHED = {
    "a value": LAUNCH + "OWN = y[0].item()",
    "a branch that is not taken": LAUNCH + "if y.sum() < 0:\n    OWN = 2",
    "another module": LAUNCH + "if y.sum() < 0:\n    config.FACTOR = 2",
    "a setter": LAUNCH + "bad = bool(y.sum() < 0)\nif bad:\n    config.set_factor(2)",
    "an alias": "alias = config.TABLE\n" + LAUNCH + "if y.sum() < 0:\n    alias['f'] = 2",
    "reflection": LAUNCH + "if y.sum() < 0:\n    globals().update(OWN=2)",
    "an import": LAUNCH + "if y.sum() < 0:\n    import plugin",
    "a view on the CPU": "x, y = torch.ones(256), torch.zeros(256)\nview = y[:4]\n"
    "in_place()(x, y)\nOWN = view[0].item()",
    "a copy to the CPU": LAUNCH + "host = torch.zeros(256)\nhost[:] = y\nOWN = host[0].item()",
    "a failed check": LAUNCH + "try:\n    assert y.sum() < 0\nexcept AssertionError:\n    OWN = 2",
    "a timing": "OWN = tilelang.profiler.do_bench(lambda: None)",
    "a refused write": "import ctypes\nOWN = ctypes.CDLL(None).creat(b'new', 0o600)",
}


NEED_TILELANG = ["a benchmark", "a timing"]
END_TO_END = [*NEED_TILELANG, "a function", "a value", "a view on the CPU"]


@pytest.mark.parametrize(
    "name", [name for name in UNREACHED | REACHED if name not in NEED_TILELANG]
)
def test_a_kernel_is_unservable_only_if_made_up_results_may_reach_it(plain, name):
    plain.write("config.py", CONFIG)
    script = (UNREACHED | REACHED)[name]
    script = script.replace("scale()(", "T.launch(").replace("in_place()(", "T.launch_in_place(")
    result = plain.elaborate(
        "import torch, config\nOWN = 1\nSIZES = [1, 2]" + kernel(FACTOR) + script
    )
    assert result.unit and not result.import_failure
    assert bool(result.unservable) == (name in REACHED)


@pytest.fixture(scope="module")
def scripts(tmp_path_factory, shared_home):
    workspace = Workspace.at(tmp_path_factory.mktemp("scripts"), shared_home)
    workspace.write("config.py", CONFIG)
    workspace.write("tld.toml", 'rehearse = false\ntarget = "c"')
    head = IMPORTS + "import torch, config\nOWN = 1\nSIZES = [1, 2]\n"
    for name in END_TO_END:
        script = (UNREACHED | REACHED)[name]
        workspace.write(
            f"{name}.py", head + KERNEL + scale_kernel("in_place", 2.0, jit="") + script
        )
    report = workspace.json("build", *(f"{name}.py:scale" for name in END_TO_END), status=1)
    return {Path(each["file"]).stem: each for each in report["kernels"]}, report["diagnostics"]


@pytest.mark.parametrize("script", [name for name in END_TO_END if name in UNREACHED])
def test_a_script_that_checks_made_up_results_is_built(scripts, script):
    assert scripts[0][script]["library"], scripts[1]


@pytest.mark.parametrize("script", [name for name in END_TO_END if name in REACHED])
def test_a_kernel_that_made_up_results_may_reach_is_refused(scripts, script):
    refused = scripts[0][script]
    assert refused["library"] is None
    assert [each["code"] for each in scripts[1] if each["file"] == refused["file"]] == ["pretence"]
