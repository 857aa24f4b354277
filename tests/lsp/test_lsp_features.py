"""The editor gets hover, hints, lenses, symbols, actions and panes. `$0` marks the cursor."""

import re
from pathlib import Path

import pytest
import pytest_asyncio
from lsprotocol import types
from markdown_it import MarkdownIt
from pygls.exceptions import JsonRpcInvalidParams

from harness import EXAMPLES, IMPORTS, LOOP, Workspace, scale_kernel
from lsp_harness import GEMM, Editor, codes, until
from tld._protocol.model import Launch
from tld._resources import occupancy
from tld_lsp.documents import path_of

pytestmark = pytest.mark.asyncio(loop_scope="module")

# What `tld profile` does with its measurements.
KEEP_A_PROFILE = """
from tld._cli import options
from tld._client import connection
from tld._protocol.benching import *
from tld._protocol.requests import Done

found = []
selection = options.selection(["gemm.py"], target=["sm_90a"], arg=[], pass_config=[])
connection.ask(BuildCandidates(selection), CandidatesBuilt, found.append)
(gemm,) = (each for each in found if isinstance(each, BenchCandidate))
site = [each.line for each in gemm.sites].index({line}) + 1
profile = Profile("GPU", 1.0, 0.0, 0.0, 0.0, 0.0, 0.0, [SiteCost(site, Cost(5, {{"waits": 5}}))])
connection.ask(KeepProfile(gemm.fetched.key, gemm.report.file, profile), Done)
"""


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def editor(tmp_path_factory, shared_home):
    editor = await Editor(Workspace.at(tmp_path_factory.mktemp("lsp"), shared_home)).start()
    yield editor
    await editor.stop()


@pytest_asyncio.fixture(loop_scope="module")
async def opened(editor):
    """Opens a file and waits until it is checked."""
    buffers = []

    async def open_file(name, text):
        buffers.append(editor.open(name, text))
        await editor.settled()
        return buffers[-1]

    yield open_file
    for each in buffers:
        each.close()


@pytest_asyncio.fixture(loop_scope="module")
async def gemm(opened):
    buffer = await opened("gemm.py", GEMM)
    assert buffer.shown == []
    return buffer


@pytest.mark.parametrize(
    ("place", "expected"),
    [
        ("T.gemm", ["**TIR**", "T.gemm(", "**Lowered TIR**", "**CUDA**", "WGMMA"]),
        ("T.copy(A", ["TMA", "tma_load"]),
        ("acc[i, j] $0= acc", ["T.float32(1.25)", "1.250000e+00"]),
        ("$0a = T.alloc", ["a: float16[64, 32]", "shared", "4 KiB × 3 stages = 12 KiB"]),
        ("T.clear($0acc", ["acc: float32[64, 64]", "fragment", "**Layout**", "**Thread map**"]),
        ("T.copy($0A[", ["A: float16[512, 1024]", "global", "1 MiB"]),
        ("T.Pipelined($0steps", ["steps = 32"]),
        ("by * $0block, k", ["block = 64"]),
        ("def $0gemm", ["`4 × 8 × 1`", "`256 × 1 × 1`", "25 KiB", "spills: 0 B", "occupancy"]),
        ("with T.$0Kernel", ["a thread", "from the defaults"]),
    ],
)
async def test_hover(gemm, place, expected):
    shown = await gemm.hover(place)
    assert [each for each in expected if each not in shown] == [], shown
    assert "Stale" not in shown


async def test_hover_leads_with_the_answer(gemm):
    titles = re.findall(r"(?m)^\*\*(.*?)\*\*", await gemm.hover("T.gemm"))
    assert titles == ["Instructions", "CUDA", "TIR", "Lowered TIR"]


async def test_hover_says_what_the_dry_run_found_and_covered(gemm):
    assert "sectors" in await gemm.hover("T.$0copy(acc")
    assert "**Dry run**" in await gemm.hover("def $0gemm")


async def test_a_macros_names_are_its_own(opened):
    macros = await opened("row_macros.py", (EXAMPLES / "row_macros.py").read_text())
    kernel = await opened("rms_norm.py", (EXAMPLES / "rms_norm.py").read_text())
    assert "rows = " not in await kernel.hover("ceildiv($0rows")
    assert "band = 4" in await kernel.hover("ceildiv(rows, $0band")
    assert "rows = 4" in await macros.hover("T.Parallel($0rows):")


async def test_hover_leaves_plain_python_to_others(gemm):
    assert await gemm.hover("import tilelang") == await gemm.hover("$0return main") == ""
    assert await gemm.hover(types.Position(999, 999)) == ""
    assert gemm.editor.initialized.capabilities.completion_provider is None


@pytest.mark.parametrize("mistake", ["T.clear(acc", "T.clear(missing)"])
async def test_a_broken_text_gets_the_last_good_hover(gemm, mistake):
    good = await gemm.hover("T.gemm")
    gemm.set("# one\n# two\n" + GEMM.replace("T.clear(acc)", mistake))
    assert (await gemm.hover("T.gemm")).endswith(good), "at once, and on the line's new place"
    assert await gemm.diagnostics()
    shown = await gemm.hover("T.gemm")
    assert shown.endswith(good) and "last good" in shown
    gemm.type(mistake, "T.clear(acc)")
    await gemm.diagnostics()
    assert await gemm.hover("T.gemm") == good


async def test_hover_does_not_wait_for_a_build(opened):
    buffer = await opened("hangs.py", IMPORTS + scale_kernel(factor="2.0"))
    buffer.type("    @T.prim_func", "    while True:\n        pass\n\n    @T.prim_func")
    status = buffer.editor.workspace.json
    await until(lambda: status("status")["jobs"]["running"], "the job is under way")
    assert "T.float32(2.0)" in await buffer.hover("] $0= x")
    assert (await buffer.editor.request("tld/status")).state == "busy"


async def test_hover_in_a_macro_and_on_its_call(opened):
    macro = "\n@T.macro\ndef triple(y, i):\n    y[i] = 3.0\n"
    module = await opened("macros.py", IMPORTS + macro)
    kernel = re.sub(r"y\[block.*", "triple(y, block * 128 + i)", scale_kernel())
    user = await opened("caller.py", IMPORTS + "from macros import triple\n" + kernel)
    assert "T.float32(3.0)" in await user.hover("triple(y")
    assert "T.float32(3.0)" in await module.hover("y[i] $0=")


async def test_users_text_stays_text(opened):
    text = "``` [a](command:x) <img src=x> `` **b**\\n```\\n# c"
    kernel = scale_kernel(factor="len(tag)", parameters=f'n=256, tag="{text}"')
    buffer = await opened("marked.py", IMPORTS + kernel)
    for place in ("len($0tag", "def $0scale"):
        html = MarkdownIt().render(await buffer.hover(place))
        assert "[a](command:x) &lt;img src=x&gt;" in html
        assert not re.search("<a |<img|<h1|<strong>b", html)


async def test_hints(gemm):
    hints = await gemm.hints()
    assert (
        hints['a = T.alloc_shared((block, 32), "float16")'] == "[64, 32] 4 KiB × 3 stages = 12 KiB"
    )
    assert hints["for k in T.Pipelined(steps, num_stages=3):"] == "32 iterations"
    assert hints["for i, j in T.Parallel(block, block):"] == "64 × 64 iterations"
    gemm.type("T.Pipelined(steps,", "T.Pipelined(steps,,")
    assert "32 iterations" not in (await gemm.hints()).values()
    gemm.set(GEMM.replace("block=64", "block=8"))
    assert await gemm.diagnostics()
    assert (await gemm.hints())["for i, j in T.Parallel(block, block):"].endswith("(stale)")


async def test_symbols_outlast_a_syntax_error(gemm):
    for _ in range(2):
        params = types.DocumentSymbolParams(gemm.id)
        (kernel,) = await gemm.client.text_document_document_symbol_async(params)
        assert (kernel.name, kernel.selection_range.start) == ("gemm", gemm.at("def gemm"))
        assert {"a", "b", "acc"} <= {each.name for each in kernel.children}
        gemm.set("(\n" + gemm.text)


async def test_lenses_show_resources_and_open_the_code(gemm):
    lenses = await gemm.lenses()
    assert any(re.fullmatch(r"256 threads · 25 KiB shared · \d+ registers .*", t) for t in lenses)
    await gemm.editor.command(lenses["show CUDA"].command, *lenses["show CUDA"].arguments)
    copy = Path(path_of(gemm.client.shown_documents[-1].uri))
    inspected = gemm.editor.workspace.here("inspect", "gemm.py", "--target", "sm_90a").stdout
    assert copy.read_text().strip() == inspected.strip()


@pytest.mark.parametrize(
    ("stage", "word"), [("tir", "gemm"), ("lowered", "wgmma"), ("cuda", "wgmma")]
)
async def test_a_pane_marks_the_lines_of_the_cursors_statement(gemm, stage, word):
    request = gemm.editor.request
    code = await request("tld/code", uri=gemm.uri, stage=stage, line=gemm.at("T.gemm").line)
    marked = "\n".join(code.text.split("\n")[line] for line in code.lines)
    assert word in marked and "tma_load" not in marked
    assert (code.file, code.stale) == ("gemm.py", False) and code.focus in code.lines
    with pytest.raises(JsonRpcInvalidParams):
        await request("tld/code", uri=gemm.uri, stage="ptx")


async def test_a_pane_goes_to_a_copy_and_not_to_its_prefetch(gemm):
    line = gemm.at("T.copy(A").line
    code = await gemm.editor.request("tld/code", uri=gemm.uri, stage="cuda", line=line)
    assert "prefetch" not in code.text.split("\n")[code.focus]


async def test_the_sass_pane_and_the_last_profile_follow_the_library(gemm):
    def sass():
        line = gemm.at("T.gemm").line
        return gemm.editor.request("tld/code", uri=gemm.uri, stage="sass", line=line)

    async def profiled():
        return (await gemm.hints()).get("T.gemm(a, b, acc)")

    code = await until(sass, "the library is disassembled")
    assert any("HGMMA" in code.text.split("\n")[line] for line in code.lines), code

    gemm.editor.workspace.python(KEEP_A_PROFILE.format(line=gemm.at("T.gemm").line + 1))
    assert await until(profiled, "the profile is shown") == "100% of the time, waits"
    assert "**Profile** 100.0% of the time, waits" in await gemm.hover("T.gemm")
    gemm.type("1.25", "1.5")
    await gemm.diagnostics()
    assert not await profiled()


async def test_choosing_a_specialization(opened):
    kernel = scale_kernel(factor="2.0").replace(
        "@tile", '# tld[target="c"]: n=sweep(256, 512)\n@tile'
    )
    buffer = await opened("choice.py", IMPORTS + kernel)
    assert "n = 256" in await buffer.hover("ceildiv($0n")
    command = (await buffer.lenses())["n=256 for c (1 of 2)"]
    buffer.editor.answer = lambda actions: actions[1]
    await buffer.editor.command(command.command, *command.arguments)

    async def is_chosen():
        return "n = 512" in await buffer.hover("ceildiv($0n")

    await until(is_chosen, "the second is shown")
    assert "n=512 for c (2 of 2)" in await buffer.lenses()
    asked = {"uri": buffer.uri, "kernel": "scale"}
    found = await buffer.editor.request("tld/specializations", **asked, detailed=True)
    assert [each["current"] for each in found] == [False, True]
    assert await buffer.editor.request("tld/specializations", **asked) == [
        e["label"] for e in found
    ]

    buffer.type("512", "640")
    await buffer.diagnostics()
    assert "n = 640" in await buffer.hover("ceildiv($0n"), "an edit does not undo the choice"
    buffer.type(", 640", "")
    await buffer.diagnostics()
    assert "n=256 for c (the chosen one is gone)" in await buffer.lenses()


async def test_a_choice_made_before_the_target_is_known_holds(opened):
    directive = '# tld[target="c"]: n=sweep(256, 512)\n@tile'
    kernel = scale_kernel(factor="missing").replace("@tile", directive)
    buffer = await opened("early.py", IMPORTS + kernel)
    command = (await buffer.lenses())["n=256 (1 of 2)"]
    buffer.editor.answer = lambda actions: actions[1]
    await buffer.editor.command(command.command, *command.arguments)
    buffer.type("missing", "2.0")
    await buffer.diagnostics()

    assert "n=512 for c (2 of 2)" in await buffer.lenses()


async def test_a_chosen_specialization_that_fails_shows_no_others_code(opened):
    directives = '# tld[target="c"]: n=256, kind=T.half\n# tld[target="c"]: n=0, kind=T.half\n@tile'
    kernel = scale_kernel(factor="(1 // n)", parameters="n, kind").replace("@tile", directives)
    buffer = await opened("fails.py", IMPORTS + kernel)
    command = (await buffer.lenses())["n=256 for c (1 of 2)"]
    assert "kind=float16" in await buffer.hover("def $0scale")
    buffer.editor.answer = lambda actions: actions[1]
    await buffer.editor.command(command.command, *command.arguments)

    async def is_chosen():
        return "n=0 (2 of 2)" in await buffer.lenses()

    await until(is_chosen, "the second is shown")
    assert await buffer.hover("ceildiv($0n") == ""
    assert await buffer.editor.request("tld/code", uri=buffer.uri, stage="tir") is None


async def test_guessed_arguments_become_a_directive(opened):
    buffer = await opened("bare.py", IMPORTS + scale_kernel(factor="2.0", parameters="n"))
    assert "guessed" in await buffer.hover("def $0scale")
    actions = await buffer.actions("def scale")
    buffer.apply(actions["Insert a directive with arguments for scale"])
    assert re.search(r"\n# tld: n=\d+\n@tilelang", buffer.text)
    assert await buffer.diagnostics() == []
    assert "from a directive" in await buffer.hover("def $0scale")


async def test_a_warning_outlasts_a_typo_and_can_be_ignored(opened):
    racy = scale_kernel(factor="2.0").replace("y[block * 128 + i] =", "y[block] =")
    racy = racy.replace("out_idx=[-1]", "").replace(LOOP, "T.Parallel")
    buffer = await opened("racy.py", IMPORTS + racy)
    assert codes(buffer.shown) == ["data-race"]
    seen = len(buffer.history)
    for old, new in [("threads=128", "threads=th"), ("=th", "=(th"), ("=(th", "=128")]:
        buffer.type(old, new)
        await buffer.diagnostics()
    assert all("data-race" in codes(each.diagnostics) for each in buffer.history[seen:])
    line = buffer.text.split("\n")[buffer.shown[0].range.start.line]
    buffer.apply((await buffer.actions(line))["Ignore data-race on this line"])
    assert await buffer.diagnostics() == []


@pytest.mark.parametrize(
    ("right", "wrong", "place"),
    [
        ("T.copy(acc", "T.cpy(acc", "T.cpy"),
        ("(block, block):", "(block, block)", "for i, j"),
    ],
)
async def test_a_quick_fix_undoes_a_slip(opened, right, wrong, place):
    buffer = await opened("typo.py", GEMM.replace(right, wrong))
    (fix,) = [each for each in (await buffer.actions(place)).values() if each.is_preferred]
    buffer.apply(fix)
    assert buffer.text == GEMM


async def test_the_stages_that_fit_are_a_quick_fix(opened):
    buffer = await opened("deep.py", GEMM.replace("num_stages=3", "num_stages=30"))
    assert codes(buffer.shown) == ["shared-memory-limit"]
    buffer.apply((await buffer.actions("with T.Kernel"))["Use num_stages=28"])
    assert await buffer.diagnostics() == []


async def test_an_inserted_directive_keeps_defaults_and_asks_for_the_rest(opened):
    kernel = scale_kernel(factor="shape.factor", parameters="shape, n=256")
    buffer = await opened("needy.py", IMPORTS + kernel)
    status = await buffer.editor.request("tld/status")
    assert status.message.startswith("not checked: needy.py:scale")
    first, *_, last = (await buffer.actions("def scale")).values()
    assert last.title.startswith("Ignore")
    buffer.apply(first)
    assert "# tld: shape=..., n=256\n" in buffer.text
    assert (await buffer.diagnostics())[0].message.startswith("fill in shape")


@pytest.mark.parametrize(
    ("target", "threads", "registers", "shared", "expected"),
    [
        ("sm_90a", 256, 32, 0, (8, 100, "threads")),
        ("sm_90a", 32, 16, 0, (32, 50, "blocks per SM")),
        ("sm_80", 128, 65, 0, (7, 44, "registers")),
        ("sm_90a", 128, 32, 114 << 10, (1, 6, "shared memory")),
    ],
)
async def test_occupancy(target, threads, registers, shared, expected):
    launch = Launch("k", ["1"], [str(threads)], shared, registers=registers)
    assert occupancy(launch, target) == expected
