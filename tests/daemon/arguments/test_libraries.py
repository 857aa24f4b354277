"""A library is checked as it is: its kernels by what they are, with its tests' arguments."""

import json
import shutil

import pytest
import yaml

from harness import DATA, IMPORTS, REPOSITORY, Workspace, line_of, scale_kernel
from lsp_harness import Editor, until

MILLION = str(1 << 20)
# Kernel: some of the arguments of each specialization.
EXPECTED = {
    "eager": [{"n": MILLION, "factor": "1.5"}],
    "lazy": [{"n": MILLION}],
    "doubled": [{"n": MILLION}],
    "cached": [{"n": MILLION}],
    "nested": [{"n": MILLION, "tile": "64"}],
    "two_stages": [{"_jit": "'second'", "tile": "64"}, {"_jit": "'first'"}],
    "helper": [{"n": str(2000 * 128)}],
    "Scale.program": [{}, {}],
}


@pytest.fixture(scope="module")
def library(tmp_path_factory, shared_home):
    workspace = Workspace.at(tmp_path_factory.mktemp("library"), shared_home)
    shutil.copytree(DATA / "library", workspace.root, dirs_exist_ok=True)
    toolkit = next((REPOSITORY / ".venv").glob("lib/*/site-packages/nvidia/*/bin"))
    workspace.environ["PATH"] += f":{toolkit}"
    return workspace


@pytest.fixture(scope="module")
def report(library):
    return library.json("check")


def named(report, name):
    return [kernel for kernel in report["kernels"] if kernel["name"] == name]


@pytest.mark.parametrize("name", EXPECTED)
def test_a_kernel_gets_the_arguments_of_the_tests(report, name):
    kernels = named(report, name)
    assert [(kernel["args_from"], bool(kernel["key"])) for kernel in kernels] == [
        ("rehearsal", True)
    ] * len(EXPECTED[name])
    for kernel, expected in zip(kernels, EXPECTED[name], strict=True):
        assert expected.items() <= kernel["args"].items()


def test_the_gate_says_what_it_has_not_checked_and_why(library, report):
    assert (report["summary"]["found"], report["summary"]["checked"]) == (10, 8)
    assert {found["code"] for found in report["diagnostics"]} == {"unspecialized"}
    line = line_of(library.root / "tests/test_ops.py", "no weights")
    stopped = named(report, "behind_a_failure")[0]["reason"]
    assert "test_ops.py::test_with_weights stopped here: Failed: there are no weights" in stopped
    assert f"test_ops.py:{line}" in stopped
    assert "no test or script leads to it" in named(report, "uncalled")[0]["reason"]
    assert (
        "8 of 10 kernels checked" in library.here("check", "--strict", "--no-full", status=1).stdout
    )


def test_one_file_gets_the_same_and_nothing_is_rehearsed_twice(library, report):
    before = library.counters()["rehearsals"]
    alone = library.json("check", "src/shelf/factories.py:nested")
    assert [k["key"] for k in alone["kernels"]] == [k["key"] for k in named(report, "nested")]

    library.edit("src/shelf/factories.py", "* 6.0", "* T.cpy(6.0)")
    library.write("tests/test_unrelated.py", "def test_nothing(): ...")
    (error,) = library.json("check", "src/shelf/factories.py:nested", status=1)["diagnostics"]
    library.edit("src/shelf/factories.py", "* T.cpy(6.0)", "* 6.0")

    assert error["args"]["n"] == MILLION
    assert library.counters()["rehearsals"] == before


async def test_an_editor_gets_the_arguments_of_the_tests_with_no_check_before_it(workspace):
    workspace.write("pyproject.toml", "")
    workspace.write("k.py", IMPORTS + scale_kernel(parameters="n"))
    tests = workspace.write("tests/test_k.py", "import k\ndef test_it():\n    k.scale(128 * 37)")
    editor = await Editor(workspace).start()
    buffer = editor.open("k.py")

    async def shows(size):
        return f"n={size}" in await buffer.hover("def $0scale")

    try:
        await until(lambda: shows(128 * 37), "the test's size is shown")
        workspace.edit(tests, "37", "41")
        await until(lambda: shows(128 * 41), "the edited test's size is shown")
    finally:
        await editor.stop()


def test_a_helper_is_built_with_its_callers_options(library, report):
    command = ("check", "src/shelf/factories.py:helper", "--arg", f"n={2000 * 128}")
    (plain,) = library.json(*command)["kernels"]
    assert plain["key"] != named(report, "helper")[0]["key"]


@pytest.mark.parametrize(
    ("address", "given", "n"),
    [
        ("wrapped.py:doubled", 128, "256"),
        ("wrapped.py:lazy", 128, "128"),
        ("factories.py:cached", 256, "256"),
    ],
)
def test_stated_arguments_go_through_the_wrapper(library, address, given, n):
    (kernel,) = library.json("check", f"src/shelf/{address}", "--arg", f"n={given}")["kernels"]
    assert (kernel["args"]["n"], bool(kernel["key"])) == (n, True)


def test_guesses_check_what_nothing_calls(library, report):
    (kernel,) = library.json("check", "src/shelf/factories.py:uncalled", "--guess")["kernels"]
    assert (kernel["args_from"], bool(kernel["key"])) == ("guess", True)


def test_the_suggested_directive_works_when_it_is_filled_in(workspace):
    shutil.copytree(DATA / "library/src", workspace.root, dirs_exist_ok=True)
    kernels = {"nested": "factories", "eager": "wrapped", "uncalled": "factories"}
    addresses = [f"shelf/{file}.py:{name}" for name, file in kernels.items()]
    workspace.write("shelf/__init__.py", "")
    for note in reversed(workspace.json("check", *addresses)["diagnostics"]):
        directive = note["notes"][-1].partition("it: ")[2].replace("...", "128")
        workspace.edit(
            note["file"], f"def {note['kernel']}(", f"{directive}\ndef {note['kernel']}("
        )
    checked = workspace.json("check", *addresses)["kernels"]
    assert [(k["args_from"], bool(k["key"])) for k in checked] == [("directive", True)] * 3


def test_an_error_that_no_argument_could_mend_needs_none(workspace):
    plain = scale_kernel(parameters="n, other")
    kernels = {
        "misspelt": plain.replace("T.Parallel", "T.Paralel"),
        "undefined": plain.replace("x[block", "z[block"),
        "in_a_macro": "\n@T.macro\ndef fill(y):\n    T.cpy(y)\n"
        + plain.replace("for i", "fill(y)\n            for i"),
        "avoidable": plain.replace(
            "for i", "if other:\n                T.cpy(x)\n            for i"
        ),
    }
    paths = {name: workspace.write(f"{name}.py", IMPORTS + text) for name, text in kernels.items()}
    found = workspace.json("check", status=1)["diagnostics"]
    assert [(d["file"], d["line"]) for d in found if d["severity"] == "error"] == [
        (str(paths[name]), line_of(paths[name], text))
        for name, text in [("in_a_macro", "T.cpy"), ("misspelt", "Paralel("), ("undefined", "z[")]
    ]


def test_a_macros_file_stands_for_its_users(workspace):
    macros = workspace.write("macros.py", IMPORTS + "@T.macro\ndef body(x):\n    T.no_such(x)")
    user = scale_kernel().replace("for i", "body(x)\n            for i")
    workspace.write("user.py", IMPORTS + "from macros import body" + user + scale_kernel("other"))
    report = workspace.json("check", "macros.py", status=1)
    assert [kernel["name"] for kernel in report["kernels"]] == ["scale"]
    assert [found["file"] for found in report["diagnostics"]] == [str(macros)]


def test_a_named_test_that_reaches_no_kernel_is_a_warning(workspace):
    path = workspace.write("test_it.py", "def test_it():\n    open('absent')")
    (warning,) = workspace.json("check", "test_it.py", "--strict", status=1)["diagnostics"]
    assert (warning["code"], warning["line"]) == ("no-kernel-reached", line_of(path, "absent"))


def test_the_target_reaches_the_pretend_gpu_and_nvml(workspace):
    workspace.write(
        "k.py", IMPORTS + scale_kernel("old", parameters="n") + scale_kernel("new", parameters="n")
    )
    workspace.write(
        "use.py",
        """
        import k, pynvml, torch
        pynvml.nvmlInit()
        major, _ = pynvml.nvmlDeviceGetCudaComputeCapability(pynvml.nvmlDeviceGetHandleByIndex(0))
        (k.new if torch.cuda.get_device_capability()[0] >= 10 else k.old)(128 * major)
        """,
    )
    for target, expected in [("sm_100a", ("new", "1280")), ("sm_80", ("old", "1024"))]:
        (kernel,) = workspace.json("check", "use.py", "--target", target)["kernels"]
        assert (kernel["name"], kernel["args"]["n"]) == expected


def test_half_a_table_never_becomes_an_argument(workspace):
    driver = (
        "table = []\nfor i in range(10**8):\n    table.append(i)\nscale(len(table))\nscale(256)"
    )
    workspace.write("k.py", f"{IMPORTS}{scale_kernel(parameters='n')}\n{driver}")
    assert [kernel["args"] for kernel in workspace.json("check")["kernels"]] == [{"n": "256"}]


def test_a_test_that_crashes_spares_the_others(workspace):
    workspace.write("k.py", IMPORTS + scale_kernel(parameters="n"))
    tests = "def test_a():\n    ctypes.string_at(0) or k.scale(1)\ndef test_b():\n    k.scale(256)"
    workspace.write("test_k.py", f"import ctypes, k\n{tests}")
    assert [kernel["args"] for kernel in workspace.json("check")["kernels"]] == [{"n": "256"}]


def test_the_pre_commit_hook_fails_on_a_broken_kernel(scripted):
    (hook,) = yaml.safe_load((REPOSITORY / ".pre-commit-hooks.yaml").read_text())
    scripted.write("k.py", IMPORTS + scale_kernel(factor="T.cast_misspelt"))
    assert "k.py:" in scripted.here(*hook["entry"].split()[1:], status=1).stdout


SERVE = """
import json, torch, tld
from shelf import factories, wrapped
x = torch.ones(128)
results = [
    factories.nested(128)(64)(x),
    factories.two_stages(128)(x),
    factories.cached(128)(x),
    factories.Scale(128).kernel(x),
    wrapped.doubled(64)(x),
    tld.load("shelf/factories.py:nested", target="c")(256)(tile=32)(torch.ones(256)),
    tld.load("shelf/wrapped.py:lazy", target="c")(128)(x),
]
print(json.dumps([result[0].item() for result in results]))
try:
    factories.Scale(128, lambda value: value + 1)
except tld.CompileError:
    print("not built")
try:
    tld.load("shelf/wrapped.py:doubled", target="c")(64)
except tld.CompileError as error:
    print(error)
"""


def test_whatever_runs_is_deployed_or_named(workspace, own_workspace):
    shutil.copytree(DATA / "library/src", workspace.root, dirs_exist_ok=True)
    workspace.write("shelf/__init__.py", "")
    workspace.write("serve.py", SERVE)
    workspace.write("tld.toml", 'target = "c"\nrecords = "kernels.toml"')
    env = {"TILELANG_DEFAULT_TARGET": "c"}
    ran = workspace.tld("run", "serve.py", env=env)
    assert json.loads(ran.stdout.splitlines()[0]) == [6, 56, 5, 10, 4, 6, 3]
    assert "does more than call its jit function" in ran.stdout
    exported = workspace.here("cache", "export", "kernels.tar", "kernels.toml")
    for output in (ran.stderr, exported.stderr):
        assert output.count("not recorded") == 1
        assert "factories.py:Scale.program" in output

    image = Workspace.at(own_workspace.home.parent / "image", own_workspace.home)
    shutil.copytree(workspace.root, image.root, dirs_exist_ok=True)
    image.write("tld.toml", 'target = "c"\nno-compile = true')
    image.here("cache", "import", "kernels.tar")
    served = image.tld("run", "serve.py", env=env)
    assert served.stdout.splitlines()[:2] == [ran.stdout.splitlines()[0], "not built"]
    assert image.counters()["lowerings"] == 0
