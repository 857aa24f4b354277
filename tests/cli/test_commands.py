"""The commands print what they should, name the user's mistakes, and set the exit status."""

import click
import pytest

from harness import IMPORTS, TLD, line_of, scale_kernel
from tld._cli import main


@pytest.fixture
def project(workspace):
    workspace.write("kernel.py", IMPORTS + scale_kernel(factor=2))
    workspace.write("two.py", IMPORTS + scale_kernel("one", 2) + scale_kernel("other", 2, "n"))
    return workspace


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("build missing.py", "no such file or folder: missing.py"),
        ("build missing.module:name", "no such file, folder or module: missing.module"),
        ("build kernel.py:scael", "has no kernel `scael`; did you mean `scale`?"),
        ("build kernel.py --arg nn=1", "has no argument `nn`; did you mean `n`?"),
        ("build kernel.py --arg n", "expected --arg NAME=EXPR"),
        ("build kernel.py --arg n=nothing", "cannot evaluate `n=nothing`"),
        ("build kernel.py --target sm_42", "unknown target `sm_42`"),
        (
            "build kernel.py --pass-config tl.enable_fastmath=1",
            "did you mean `tl.enable_fast_math`?",
        ),
        ("build kernel.py --pass-config tl.enable_fast_math=maybe", "cannot be 'maybe'"),
        ("inspect two.py", "has several kernels; name one of one, other"),
        ("inspect two.py:other", "needs a value for n"),
        ("serve missing", "no such file, folder or module: missing"),
    ],
)
def test_a_mistake_in_the_command_gets_one_line(project, command, words):
    done = project.here(*command.split(), status=2)
    assert done.stdout == ""
    assert words in done.stderr
    assert done.stderr.count("\n") == 1


def test_a_syntax_error_is_a_diagnostic(project):
    project.edit("kernel.py", "T.Parallel(128):", "T.Parallel(128)")
    for address in ("kernel.py", "kernel.py:scale"):
        (diagnostic,) = project.json("check", address, status=1)["diagnostics"]
        assert diagnostic["code"] == "syntax"
        assert diagnostic["line"] == line_of(project.root / "kernel.py", "T.Parallel")


def test_build_reports_each_field_and_copies_the_library(project):
    (kernel,) = project.json("build", "kernel.py", "--target", "c", "--output", "out")["kernels"]
    assert kernel.pop("status") in ("built", "cached")
    with open(kernel.pop("library"), "rb") as library:
        assert library.read() == (project.root / "out" / "scale.so").read_bytes()
    assert kernel == {
        "file": str(project.root / "kernel.py"),
        "name": "scale",
        "args": {"n": "256"},
        "args_from": "defaults",
        "target": "c",
        "launches": [],
        "instructions": [],
        "key": project.json("check", "kernel.py", "--target", "c")["kernels"][0]["key"],
    }


@pytest.mark.parametrize(
    ("stage", "words"),
    [
        ("tir", "for i in T.parallel(128)"),
        ("lowered", "threadIdx.x"),
        ("cuda", "__global__ void"),
        ("host", "__tvm_ffi_main"),
        ("ptx", ".entry main_kernel"),
        ("passes", "== tl.LayoutInference: "),
        ("resources", "128 × 1 × 1"),
        ("key", "sm_90a"),
    ],
)
def test_inspect_prints_each_stage(project, stage, words):
    shown = project.here("inspect", "kernel.py", "--stage", stage, "--target", "sm_90a")
    assert words in shown.stdout
    assert shown.stderr == ""


def test_strict_fails_on_an_unspecialized_kernel(project):
    report = project.json("check", "two.py")
    assert report["kernels"][1]["status"] == "unspecialized"
    assert "# tld: n=" in project.here("check", "two.py", "--strict", status=1).stdout


def test_directives_and_settings_each_give_specializations(workspace):
    directives = "\nSIZE = 128\n# tld: n=sweep(SIZE, 2 * SIZE)\n# tld[target='sm_80']: n=384"
    workspace.write("kernel.py", IMPORTS + directives + scale_kernel(factor=2, parameters="n")[1:])
    workspace.write(
        "pyproject.toml",
        """
        [tool.tld]
        target = "c"
        [[tool.tld.kernel]]
        address = "kernel:scale"
        args = { n = "4 * SIZE" }
        """,
    )
    kernels = workspace.json("check")["kernels"]
    assert sorted((k["args"]["n"], k["args_from"], k["target"]) for k in kernels) == [
        ("128", "directive", "c"),
        ("256", "directive", "c"),
        ("384", "directive", "sm_80"),
        ("512", "settings", "c"),
    ]


def test_the_first_stated_target_wins(workspace):
    workspace.write("kernel.py", IMPORTS + scale_kernel(factor=2))
    env = {}

    def target(*flags):
        return workspace.json("check", *flags, env=env)["kernels"][0]["target"]

    env["TILELANG_DEFAULT_TARGET"] = '{"kind": "cuda", "arch": "sm_75"}'
    assert target() == "sm_75"
    workspace.write("tld.toml", 'target = "sm_80"')
    assert target() == "sm_80"
    env["TLD_TARGET"] = "sm_86"
    assert target() == "sm_86"
    workspace.edit("kernel.py", "out_idx", 'target="c", out_idx')
    assert target() == "c"
    workspace.edit("kernel.py", "@tilelang", '# tld[target="sm_89"]:\n@tilelang')
    assert target() == "sm_89"
    assert target("--target", "SM90A") == "sm_90a"


def every_command(group=main, path=()):
    for name in group.list_commands(None):
        command = group.get_command(None, name)
        yield " ".join((*path, name)), command
        if isinstance(command, click.Group):
            yield from every_command(command, (*path, name))


def test_the_help_of_every_command_has_an_example():
    assert [name for name, command in every_command() if f"  tld {name}" not in command.help] == []


def test_the_shell_completes_commands_and_choices(scripted):
    def completions(line):
        env = {
            "_TLD_COMPLETE": "bash_complete",
            "COMP_WORDS": line,
            "COMP_CWORD": str(line.count(" ")),
        }
        return scripted.tld(env=env).stdout.split()

    assert completions("tld ins") == ["plain,inspect"]
    assert completions("tld inspect k.py --stage p") == ["plain,ptx", "plain,passes"]


def test_a_failure_under_the_defaults_names_them(workspace):
    workspace.write("kernel.py", IMPORTS + scale_kernel(factor="nothing"))
    assert "with n=256, from the defaults" in workspace.here("check", status=1).stdout


def test_a_top_level_mistake_that_no_kernel_needs_is_a_warning(workspace):
    path = workspace.write("kernel.py", IMPORTS + "UNUSED = 1 / 0\n" + scale_kernel(factor=2))
    (diagnostic,) = workspace.json("check")["diagnostics"]
    assert (diagnostic["code"], diagnostic["severity"]) == ("module-error", "warning")
    assert diagnostic["line"] == line_of(path, "UNUSED")


def test_closed_and_full_streams_and_a_plain_locale_do_no_harm(scripted):
    scripted.write("größe.py", IMPORTS + scale_kernel())
    command = " ".join([*TLD, "build", "größe.py"])
    plain = {"LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    assert "größe.py:scale" in scripted.run(["sh", "-c", f"{command} 2>&-"], env=plain).stdout
    full = scripted.run(["sh", "-c", f"{command} >/dev/full"], status=3)
    assert full.stderr == "error: cannot write the output: No space left on device\n"
